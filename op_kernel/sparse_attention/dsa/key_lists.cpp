// Two passes over the queries' lists of keys, on the vector cores.
//
// Before the other kernels, one finds where each list ends, so that they skip its trailing padding.
//
// After a backward, the other adds each slot's row of gradients to its key's. Core c of n owns the keys c, c + n and so
// on. It collects its slots in batches, sorts each by key, and adds the rows in float, one at a time in the order of
// the slots. So the sum's bits depend neither on the cores nor on where batches and launches end.
#include "lanes.h"

namespace mindspeed_ops::dsa {
namespace {

__aicore__ __inline__ void Measure(AscendC::TPipe& pipe, const KeyLists& lists) {
    constexpr int64_t kBatchQueries = 256;
    const uint32_t lanes = RoundUp(Greatest(lists.length, 1u), kRepeatFloats);
    ListReader reader(pipe, lists, lanes);
    TileIo io(pipe);
    const Floats ends = AllocateFloats(pipe, lanes), packed = AllocateFloats(pipe, kGatherBytes / sizeof(float));
    const Floats extents = AllocateFloats(pipe, 2 * kBatchQueries);
    if (AscendC::GetBlockIdx() == 0) {
        const Tile zeros = RowOf(kGatherBytes / sizeof(float));
        AscendC::Duplicate(packed, 0.0f, zeros.Count());
        Order<AscendC::HardEvent::V_MTE3>();
        Matrix{At(lists.zeros), zeros.cols, kFloat32}.CopyOut(packed.ReinterpretCast<uint8_t>(), zeros);
        Order<AscendC::HardEvent::MTE3_V>();
    }
    const Range own = EvenSlice(lists.endQuery, AscendC::GetBlockIdx(), VectorCores());
    if (own.Empty()) return;
    FillSteps(ends.ReinterpretCast<int32_t>(), 1, lanes);
    reader.Fetch(own.begin * lists.length, lists.length);
    for (int64_t query = own.begin; query < own.end; ++query) {
        reader.Take(lanes);
        if (query + 1 < own.end) reader.Fetch((query + 1) * lists.length, lists.length);
        const int32_t count = Pack(packed, ends, reader.listed, lanes);
        const uint32_t place = (query - own.begin) % kBatchQueries;
        const int32_t end = count == 0 ? 0 : packed.ReinterpretCast<int32_t>().GetValue(count - 1) + 1;
        extents.ReinterpretCast<int32_t>().SetValue(2 * place, end);
        extents.ReinterpretCast<int32_t>().SetValue(2 * place + 1, count);
        if (place + 1 == kBatchQueries || query + 1 == own.end)
            io.Write(Matrix{At(lists.extents), 2, kFloat32}.From(query - place, 0), extents, RowOf(2 * place + 2));
    }
}

class RowScatter {
    // A core scans this many slots at a time, and sorts up to this many of its own.
    static constexpr uint32_t kScanSlots = 2048;
    static constexpr uint32_t kBatchSlots = 4096;
    // A group's rows fill its buffer from the front, and the sums of the keys that begin in it from the back.
    static constexpr uint32_t kGroupBytes = 26 * 1024;
    static constexpr uint32_t kGroupRows = 32;
    static constexpr uint32_t kWideFloats = 8 * kMaxLatentDim;

    // The sort takes floats. A key added to these bits is one, in the keys' order, and is quick to get back.
    static constexpr int32_t kBitsOfOne = 0x3F800000;

    struct Group {
        uint32_t rows;
        // The rows' keys, with the one before them and the one after.
        int32_t keys[kGroupRows + 2];
    };

public:
    __aicore__ __inline__ RowScatter(AscendC::TPipe& pipe, const ListPlan& plan)
        : plan_(plan),
          row_(RowOf(plan.dim)),
          sorter_(pipe, kBatchSlots),
          reader_(pipe, plan.lists, kScanSlots),
          counting_(AllocateFloats(pipe, kScanSlots)),
          work_(AllocateFloats(pipe, kScanSlots + kBankSkewFloats)),
          wide_(AllocateFloats(pipe, kWideFloats)),
          running_(AllocateFloats(pipe, kMaxLatentDim)),
          owned_(AllocateBits(pipe, kScanSlots)) {
        pipe.InitBuffer(groupsIn_, 2, kGroupBytes);
        pipe.InitBuffer(sumsOut_, 3, kMaxLatentDim * sizeof(float));
        FillSteps(counting_.ReinterpretCast<int32_t>(), 1, kScanSlots);
    }

    __aicore__ __inline__ void Run() {
        if (plan_.clears) Clear();
        const int64_t first = plan_.lists.firstQuery * plan_.lists.length;
        const int64_t slots = plan_.lists.endQuery * plan_.lists.length - first;
        EmptyBatch();
        reader_.Fetch(first, Least<int64_t>(kScanSlots, slots));
        for (int64_t slot = 0; slot < slots; slot += kScanSlots) {
            reader_.Take(kScanSlots);
            const int64_t next = Least<int64_t>(slot + kScanSlots, slots);
            reader_.Fetch(first + next, Least<int64_t>(kScanSlots, slots - next));
            const uint32_t count = PackOwnKeys();
            if (filled_ + count > kBatchSlots) AddBatch();
            if (count > 0) Append(slot, count);
        }
        AddBatch();
        if (plan_.rounds) Round();
    }

private:
    // This core's rows of a matrix [keys, dim].
    __aicore__ __inline__ Matrix OwnRows(uint64_t address, FloatType type) const {
        return {Matrix{At(address), plan_.dim, type}.From(AscendC::GetBlockIdx(), 0).data, VectorCores() * plan_.dim,
                type};
    }

    __aicore__ __inline__ TileWalk OwnBands() const {
        const Range rows{0, CeilDiv(plan_.lists.keys - AscendC::GetBlockIdx(), VectorCores())};
        return TileWalk({kWideFloats / row_.pitch, row_.cols, row_.pitch, 1}, rows, {0, row_.cols});
    }

    __aicore__ __inline__ void Clear() {
        AscendC::Duplicate(wide_, 0.0f, kWideFloats);
        Order<AscendC::HardEvent::V_MTE3>();
        for (TileWalk walk = OwnBands(); !walk.Done(); walk.Advance())
            OwnRows(plan_.sums, kFloat32).CopyOut(wide_.ReinterpretCast<uint8_t>(), walk.Current());
        Order<AscendC::HardEvent::MTE3_V>();
    }

    __aicore__ __inline__ void Round() {
        Order<AscendC::HardEvent::MTE3_MTE2>();
        for (TileWalk walk = OwnBands(); !walk.Done(); walk.Advance()) {
            Bytes raw = groupsIn_.AllocTensor<uint8_t>();
            OwnRows(plan_.sums, kFloat32).CopyIn(raw, walk.Current());
            groupsIn_.EnQue(raw);
            raw = groupsIn_.DeQue<uint8_t>();
            Store(OwnRows(plan_.gradient, plan_.type), raw.ReinterpretCast<float>(), walk.Current(), wide_);
            groupsIn_.FreeTensor(raw);
        }
    }

    // A key is this core's if rounding it to the nearest that is leaves it unchanged.
    __aicore__ __inline__ uint32_t PackOwnKeys() {
        const float core = static_cast<int32_t>(AscendC::GetBlockIdx()), cores = static_cast<int32_t>(VectorCores());
        AscendC::Adds(work_, reader_.keys, -core, kScanSlots);
        AscendC::Muls(work_, work_, 1.0f / cores, kScanSlots);
        AscendC::Cast(work_, work_, AscendC::RoundMode::CAST_RINT, kScanSlots);
        AscendC::Muls(work_, work_, cores, kScanSlots);
        AscendC::Adds(work_, work_, core, kScanSlots);
        AscendC::Compare(owned_, work_, reader_.keys, AscendC::CMPMODE::EQ, kScanSlots);
        Intersect(owned_, reader_.listed, kScanSlots);
        return Pack(work_, reader_.keys, owned_, kScanSlots);
    }

    // An append starts on a block. The gaps hold -1, which the sort puts last.
    __aicore__ __inline__ void Append(int64_t firstSlot, uint32_t count) {
        AscendC::Adds(sorter_.scores[filled_].ReinterpretCast<int32_t>(), ToIntegers(work_, work_, count), kBitsOfOne,
                      count);
        Pack(work_, counting_, owned_, kScanSlots);
        AscendC::Adds(sorter_.labels[filled_].ReinterpretCast<int32_t>(), work_.ReinterpretCast<int32_t>(),
                      static_cast<int32_t>(firstSlot), count);
        filled_ += RoundUp(count, kBlockFloats);
        count_ += count;
    }

    __aicore__ __inline__ void EmptyBatch() {
        AscendC::Duplicate(sorter_.scores, -1.0f, 2 * kBatchSlots);
        filled_ = count_ = 0;
    }

    __aicore__ __inline__ void AddBatch() {
        if (count_ == 0) return;
        entries_ = sorter_.Sort(EntrySorter::LanesFor(filled_));
        // This batch reads the sums that the last one wrote.
        Order<AscendC::HardEvent::MTE3_MTE2>();
        Group groups[2];
        next_ = 0;
        Fetch(groups[0], -1, ReadNext());
        for (uint32_t i = 0; groups[i].rows > 0; i ^= 1) {
            Fetch(groups[i ^ 1], groups[i].keys[groups[i].rows], groups[i].keys[groups[i].rows + 1]);
            Add(groups[i]);
        }
        EmptyBatch();
    }

    // The scalar unit waits for the vector unit at each read, so one read takes both the key and its slot.
    __aicore__ __inline__ int32_t ReadNext() {
        if (next_ == count_) return -1;
        const uint64_t entry = entries_.ReinterpretCast<uint64_t>().GetValue(next_);
        nextSlot_ = entry >> 32;
        return static_cast<int32_t>(entry) - kBitsOfOne;
    }

    __aicore__ __inline__ Matrix SumOf(int32_t key) const {
        return Matrix{At(plan_.sums), plan_.dim, kFloat32}.From(key, 0);
    }

    __aicore__ __inline__ void Fetch(Group& group, int32_t lastKey, int32_t firstKey) {
        group.rows = 0;
        if (next_ == count_) return;
        group.keys[0] = lastKey;
        group.keys[1] = firstKey;
        const Bytes raw = groupsIn_.AllocTensor<uint8_t>();
        const uint32_t rowBytes = 2 * row_.pitch;
        uint32_t front = 0, back = kGroupBytes;
        while (next_ < count_ && group.rows < kGroupRows && front + 3 * rowBytes <= back) {
            const int32_t key = group.keys[group.rows + 1];
            if (key != group.keys[group.rows]) SumOf(key).CopyIn(raw[back -= 2 * rowBytes], row_);
            Matrix{At(plan_.slotGradients), row_.pitch, plan_.type}.From(nextSlot_, 0).CopyIn(raw[front], row_);
            front += rowBytes;
            ++next_;
            group.keys[++group.rows + 1] = ReadNext();
        }
        groupsIn_.EnQue(raw);
    }

    __aicore__ __inline__ void Add(const Group& group) {
        Bytes raw = groupsIn_.DeQue<uint8_t>();
        const uint32_t widened = kWideFloats / row_.pitch;
        uint32_t back = kGroupBytes / sizeof(float);
        for (uint32_t i = 0, run; i < group.rows; i += run) {
            const uint32_t place = i % widened, most = Least(widened - place, group.rows - i);
            if (place == 0)
                Matrix{nullptr, 0, plan_.type}.ToFloats(wide_, raw[2 * i * row_.pitch], row_.WithRows({0, most}));
            const int32_t key = group.keys[i + 1];
            // Narrow rows are too short for an instruction each. The last row of a key goes alone, to its way out.
            const bool begins = key != group.keys[i], ends = key != group.keys[i + 2];
            for (run = 1; !begins && !ends && run < most && key == group.keys[i + run + 2];) ++run;
            if (run > 1 && run * kRepeatFloats > row_.cols) {
                AccumulateRows(running_, wide_[place * row_.pitch], row_.WithRows({0, run}));
                continue;
            }
            run = 1;
            const Floats before = begins ? raw.ReinterpretCast<float>()[back -= row_.pitch] : running_;
            Floats after = ends ? sumsOut_.AllocTensor<float>() : running_;
            AscendC::Add(after, before, wide_[place * row_.pitch], static_cast<int32_t>(row_.cols));
            if (!ends) continue;
            sumsOut_.EnQue(after);
            after = sumsOut_.DeQue<float>();
            SumOf(key).CopyOut(after.ReinterpretCast<uint8_t>(), row_);
            sumsOut_.FreeTensor(after);
        }
        groupsIn_.FreeTensor(raw);
    }

    const ListPlan& plan_;
    const Tile row_;
    EntrySorter sorter_;
    ListReader reader_;
    Floats counting_;
    Floats work_;
    Floats wide_;
    Floats running_;
    Bits owned_;
    AscendC::TQue<AscendC::TPosition::VECIN, 2> groupsIn_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> sumsOut_;
    // The batch has `count_` slots in `filled_` lanes. Once they are sorted, `next_` is the first that is not fetched.
    Floats entries_;
    uint32_t filled_ = 0;
    uint32_t count_ = 0;
    uint32_t next_ = 0;
    uint32_t nextSlot_ = 0;
};

}  // namespace
}  // namespace mindspeed_ops::dsa

__global__ __mix__(1, 2) void MindspeedListExtents(mindspeed_ops::dsa::ListPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::dsa::Measure(pipe, plan.lists);
    }
}

__global__ __mix__(1, 2) void MindspeedListScatter(mindspeed_ops::dsa::ListPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::dsa::RowScatter(pipe, plan).Run();
    }
}

void mindspeed_catlass_key_lists(const mindspeed_ops::dsa::ListPlan* plan, uint32_t blocks, void* stream) {
    if (plan->stage == mindspeed_ops::dsa::ListStage::kMeasure) {
        MindspeedListExtents<<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedListScatter<<<blocks, nullptr, stream>>>(*plan);
    }
}
