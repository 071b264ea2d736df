// out[g, c] = the sum over group g's members m of softmax(gate[m, c] + bias[m, c]) * kv[m, c], and its gradients.
//
// A group is `ratio` tokens of one sequence. With overlap its members are the last half of its own tokens' channels,
// and the first half of the previous group's. The vector cores take a run of groups at a time, and go through the
// members one by one, so every instruction covers a tile of groups by channels. One pass finds the maximum and a second
// the sums. The backward repeats both, and writes the gradients in a third.
#include "../../common/vector/id_list.h"
#include "lanes.h"

namespace mindspeed_ops::dsa {
namespace {

class Compressor {
    // Successive groups of one sequence, as a tile of out. Member m of the first is token `token + m`.
    struct Groups {
        Tile tile;
        int64_t token;
        bool beginsSequence;
    };

    // One member of each of those groups that has it. Their rows lie `place` floats into the groups' tiles.
    struct Members {
        int64_t index;
        int64_t token;
        Tile tile;
        uint32_t place;
    };

public:
    __aicore__ __inline__ Compressor(AscendC::TPipe& pipe, const CompressionPlan& plan)
        : plan_(plan),
          tileFloats_(plan.backward ? TileIo::kElements * 3 / 4 : TileIo::kElements),
          io_(pipe),
          bias_(AllocateFloats(pipe, kBiasFloats)),
          weights_(AllocateFloats(pipe, tileFloats_ + kBankSkewFloats)),
          dbias_(plan.backward ? AllocateFloats(pipe, kBiasFloats) : Floats()),
          values_(AllocateFloats(pipe, tileFloats_)),
          max_(AllocateFloats(pipe, tileFloats_)),
          sum_(AllocateFloats(pipe, tileFloats_)),
          out_(AllocateFloats(pipe, tileFloats_)) {}

    __aicore__ __inline__ void Run() {
        if (!plan_.backward && AscendC::GetBlockIdx() + 1 == VectorCores()) WriteOffsets();
        const int64_t strips = CeilDiv(plan_.width, plan_.stripCols);
        for (int64_t task = AscendC::GetBlockIdx(); task < strips * plan_.rowSlices; task += VectorCores()) {
            col_ = task % strips * plan_.stripCols;
            cols_ = Least<int64_t>(plan_.stripCols, plan_.width - col_);
            MoveBias(nullptr);
            if (plan_.backward) AscendC::Duplicate(dbias_, 0.0f, kBiasFloats);
            RunSlice(task / strips);
            const Matrix partials{At(plan_.biasPartials), plan_.channels, kFloat32};
            const Matrix own = partials.From(task / strips * plan_.ratio, 0);
            if (plan_.backward) MoveBias(&own);
        }
    }

private:
    // The offsets may hold anything.
    __aicore__ __inline__ Range NextSequence(const Range& last, int64_t index) const {
        if (last.end == plan_.tokens) return {last.end, last.end};
        const int64_t end = IdList{At(plan_.tokenOffsets), plan_.offsetBytes}.At(index + 1);
        return {last.end, Least(Greatest(end, last.end), plan_.tokens)};
    }

    // An offset takes one word or two, the low one first.
    __aicore__ __inline__ void WriteOffsets() {
        const Integers words = values_.ReinterpretCast<int32_t>();
        const uint32_t width = plan_.offsetBytes / sizeof(int32_t), batch = tileFloats_ / width;
        Range tokens{};
        int64_t rows = 0;
        for (int64_t first = 0; first <= plan_.sequences; first += batch) {
            const uint32_t count = Least<int64_t>(batch, plan_.sequences + 1 - first);
            for (uint32_t i = 0; i < count; ++i) {
                if (first + i > 0) rows += (tokens = NextSequence(tokens, first + i - 1)).Size() / plan_.ratio;
                words.SetValue(i * width, static_cast<int32_t>(rows));
                if (width == 2) words.SetValue(i * width + 1, static_cast<int32_t>(rows >> 32));
            }
            io_.Write(Matrix{At(plan_.rowOffsets), width, kFloat32}.From(first, 0), values_, RowOf(count * width));
        }
    }

    // A member of the previous group is negative, and takes the first half of the channels.
    __aicore__ __inline__ int64_t ColumnOf(int64_t member) const {
        return col_ + (plan_.overlap && member >= 0 ? plan_.width : 0);
    }

    __aicore__ __inline__ int64_t EarliestMember() const { return plan_.overlap ? -plan_.ratio : 0; }

    __aicore__ __inline__ uint32_t BiasPlace(int64_t member) const {
        return (member - EarliestMember()) * RoundUp(cols_, kPitchMultiple);
    }

    // Reads the strip's bias, or else writes its gradient.
    __aicore__ __inline__ void MoveBias(const Matrix* gradient) {
        const Matrix bias{At(plan_.bias.address), plan_.channels, plan_.bias.type};
        for (int64_t member = EarliestMember(); member <= 0; member += plan_.ratio) {
            for (TileWalk walk = TileIo::Bands({0, plan_.ratio}, cols_); !walk.Done(); walk.Advance()) {
                const uint32_t place = BiasPlace(member + walk.Current().row);
                gradient == nullptr ? io_.Read(bias_[place], bias.From(0, ColumnOf(member)), walk.Current())
                                    : io_.Write(gradient->From(0, ColumnOf(member)), dbias_[place], walk.Current());
            }
        }
    }

    __aicore__ __inline__ void RunSlice(int64_t slice) {
        const Range own = EvenSlice(plan_.tokens / plan_.ratio, slice, plan_.rowSlices);
        const uint32_t pitch = RoundUp(cols_, kPitchMultiple), most = Least(tileFloats_ / pitch, kMaxTileRows);
        Range tokens{}, rows{};
        for (int64_t sequence = 0; sequence < plan_.sequences && tokens.end < plan_.tokens; ++sequence) {
            tokens = NextSequence(tokens, sequence);
            rows = {rows.end, rows.end + tokens.Size() / plan_.ratio};
            for (Range rest = rows.Within(own); !rest.Empty();) {
                const uint32_t count = CeilDiv(rest.Size(), CeilDiv(rest.Size(), most));
                Compress({{rest.begin, col_, count, cols_, pitch},
                          tokens.begin + (rest.begin - rows.begin) * plan_.ratio,
                          rest.begin == rows.begin});
                rest.begin += count;
            }
            if (plan_.backward && sequence % plan_.rowSlices == slice) {
                const int64_t grouped = tokens.begin + rows.Size() * plan_.ratio;
                ClearGradients({grouped, tokens.end}, rows.Empty() ? grouped : grouped - plan_.ratio);
            }
        }
        if (plan_.backward) {
            const Range rest = EvenSlice(plan_.tokens - tokens.end, slice, plan_.rowSlices);
            ClearGradients({tokens.end + rest.begin, tokens.end + rest.end}, tokens.end + rest.begin);
        } else {
            Clear({At(plan_.out.address), plan_.width, plan_.out.type}, own.Within({rows.end, own.end}), col_);
        }
    }

    __aicore__ __inline__ void Clear(const Matrix& dst, const Range& rows, int64_t col) {
        if (rows.Empty()) return;
        AscendC::Duplicate(values_, 0.0f, tileFloats_);
        const uint32_t pitch = RoundUp(cols_, kPitchMultiple);
        for (TileWalk walk({tileFloats_ / pitch, cols_, pitch, 1}, rows, {col, col + cols_}); !walk.Done();
             walk.Advance())
            io_.Write(dst, values_, walk.Current());
    }

    // These tokens are in no group. With overlap, neither is the first half of the channels from `lastGroup` on.
    __aicore__ __inline__ void ClearGradients(const Range& tokens, int64_t lastGroup) {
        for (uint32_t i = 0; i < 2; ++i) {
            const Matrix dst{At(i == 0 ? plan_.dkv : plan_.dgate), plan_.channels,
                             i == 0 ? plan_.kv.type : plan_.gate.type};
            Clear(dst, tokens, ColumnOf(0));
            if (plan_.overlap) Clear(dst, {lastGroup, tokens.end}, ColumnOf(-1));
        }
    }

    // A sequence's first group has none before it.
    __aicore__ __inline__ Members MembersOf(const Groups& groups, int64_t index) const {
        const uint32_t skipped = index < 0 && groups.beginsSequence, pitch = groups.tile.pitch;
        return {index,
                groups.token + skipped * plan_.ratio + index,
                {0, 0, groups.tile.rows - skipped, cols_, pitch},
                skipped * pitch};
    }

    __aicore__ __inline__ Matrix RowsOf(const Members& members, uint64_t address, FloatType type) const {
        return {Matrix{At(address), plan_.channels, type}.From(members.token, ColumnOf(members.index)).data,
                plan_.ratio * plan_.channels, type};
    }

    __aicore__ __inline__ void ReadLogits(const Members& members) {
        const Tile& tile = members.tile;
        io_.Read(values_, RowsOf(members, plan_.gate.address, plan_.gate.type), tile);
        Elementwise<Arithmetic::kAdd>(Full(weights_, tile), Full(values_, tile),
                                      EachRow(bias_[BiasPlace(members.index)]), tile);
    }

    // Leaves the members' unnormalised weights, and their values.
    __aicore__ __inline__ void Read(const Members& members) {
        ReadLogits(members);
        AscendC::Sub(weights_, weights_, max_[members.place], members.tile.Count());
        AscendC::Exp(weights_, weights_, members.tile.Count());
        io_.Read(values_, RowsOf(members, plan_.kv.address, plan_.kv.type), members.tile);
    }

    __aicore__ __inline__ void Compress(const Groups& groups) {
        const int32_t count = groups.tile.Count();
        const int64_t first = groups.beginsSequence && groups.tile.rows == 1 ? 0 : EarliestMember();
        AscendC::Duplicate(max_, kLowest, count);
        AscendC::Duplicate(sum_, 0.0f, count);
        AscendC::Duplicate(out_, 0.0f, count);
        for (int64_t index = first; index < plan_.ratio; ++index) {
            const Members members = MembersOf(groups, index);
            ReadLogits(members);
            AscendC::Max(max_[members.place], max_[members.place], weights_, members.tile.Count());
        }
        for (int64_t index = first; index < plan_.ratio; ++index) {
            const Members members = MembersOf(groups, index);
            Read(members);
            AscendC::Add(sum_[members.place], sum_[members.place], weights_, members.tile.Count());
            AscendC::MulAddDst(out_[members.place], values_, weights_, members.tile.Count());
        }
        AscendC::Div(out_, out_, sum_, count);
        const Matrix out{At(plan_.out.address), plan_.width, plan_.out.type};
        if (!plan_.backward) return io_.Write(out, out_, groups.tile);
        io_.Read(values_, out, groups.tile);
        AscendC::Div(sum_, values_, sum_, count);
        for (int64_t index = first; index < plan_.ratio; ++index) WriteGradients(MembersOf(groups, index));
    }

    // dkv = weight * dout, and dgate = dkv * (kv - out). The sums have become dout over themselves.
    __aicore__ __inline__ void WriteGradients(const Members& members) {
        const Tile& tile = members.tile;
        Read(members);
        AscendC::Mul(weights_, weights_, sum_[members.place], tile.Count());
        io_.Write(RowsOf(members, plan_.dkv, plan_.kv.type), weights_, tile);
        AscendC::Sub(values_, values_, out_[members.place], tile.Count());
        AscendC::Mul(values_, values_, weights_, tile.Count());
        io_.Write(RowsOf(members, plan_.dgate, plan_.gate.type), values_, tile);
        AccumulateRows(dbias_[BiasPlace(members.index)], values_, tile);
    }

    const CompressionPlan& plan_;
    // The bias's gradient leaves less room for tiles.
    const uint32_t tileFloats_;
    TileIo io_;
    // In this order, the weights lie in other banks than the tiles that they meet.
    Floats bias_;
    Floats weights_;
    Floats dbias_;
    Floats values_;
    Floats max_;
    Floats sum_;
    Floats out_;
    // The task's strip of out's columns.
    int64_t col_ = 0;
    uint32_t cols_ = 0;
};

}  // namespace
}  // namespace mindspeed_ops::dsa

__global__ __mix__(1, 2) void MindspeedCompressKv(mindspeed_ops::dsa::CompressionPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::dsa::Compressor(pipe, plan).Run();
    }
}

void mindspeed_catlass_compress_kv(const mindspeed_ops::dsa::CompressionPlan* plan, uint32_t blocks, void* stream) {
    MindspeedCompressKv<<<blocks, nullptr, stream>>>(*plan);
}
