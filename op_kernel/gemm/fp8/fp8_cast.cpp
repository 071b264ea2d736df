// scale = max(the largest |x| that shares it, 1e-4) / 448, and values = e4m3(x * (1 / scale)), for x [rows, cols].
//
// Each vector core takes a slice of the tasks. A task is one piece, which is read once, unless a scale serves a longer
// row.
#include "../../common/fp8_layout.h"
#include "../../common/vector/fp8_rows.h"
#include "../../common/vector/matrix.h"
#include "cast_tiling.h"

namespace mindspeed_ops {

// Rounds floats to e4m3, to the nearest and ties to even, with the instructions of an A2.

// The values lie within 464 of zero. `scratch` has room for as many halves. The result lies over the values, and is
// each byte's value as an int8, in a half: only those can be cast to bytes.
__aicore__ __inline__ AscendC::LocalTensor<half> EncodeFp8(const Floats& values, const Floats& scratch, int32_t count) {
    const Floats other = values[kBankSkewFloats];
    const AscendC::LocalTensor<int16_t> bits = scratch.ReinterpretCast<int16_t>();
    const AscendC::LocalTensor<int16_t> addend = other.ReinterpretCast<int16_t>();
    // Rounding to odd keeps a trace of all the bits that it drops, so that the second rounding is as good as the only.
    AscendC::Muls(values, values, 1.0f / kFp8OverHalf, count);
    AscendC::Cast(scratch.ReinterpretCast<half>(), values, AscendC::RoundMode::CAST_ODD, count);
    // Doubling all bits but the sign leaves the e4m3 in the high byte, and what is to be rounded off in the low one.
    AscendC::Abs(other.ReinterpretCast<half>(), scratch.ReinterpretCast<half>(), count);
    AscendC::Add(bits, bits, addend, count);
    // Add just under a half, or a half if the high byte is odd. A signed shift would leave the sign on top.
    const AscendC::LocalTensor<uint16_t> isOdd = other.ReinterpretCast<uint16_t>();
    AscendC::ShiftLeft(isOdd, scratch.ReinterpretCast<uint16_t>(), uint16_t{7}, count);
    AscendC::ShiftRight(isOdd, isOdd, uint16_t{15}, count);
    AscendC::Add(bits, bits, addend, count);
    AscendC::Adds(bits, bits, int16_t{0x7F}, count);
    AscendC::ShiftRight(bits, bits, int16_t{8}, count);
    AscendC::Cast(other.ReinterpretCast<half>(), bits, AscendC::RoundMode::CAST_NONE, count);
    return other.ReinterpretCast<half>();
}

class Fp8Cast {
public:
    __aicore__ __inline__ Fp8Cast(AscendC::TPipe& pipe, const Fp8CastTiling& plan, GM_ADDR x, GM_ADDR values,
                                  GM_ADDR scales)
        : plan_(plan), x_{x, plan.cols, plan.type}, valuesOut_(values), scalesOut_(scales) {
        values_ = AllocateFloats(pipe, kFp8PieceElements);
        scratch_ = AllocateFloats(pipe, kFp8PieceElements / 2);
        pipe.InitBuffer(out_, 1, kFp8PieceElements + kFp8Block * kBlockBytes);
        blockMaxima_ = AllocateFloats(pipe, kFp8PieceElements / kBlockFloats + kBankSkewFloats);
        scales_ = AllocateFloats(pipe, kFp8Block);
        factors_ = AllocateFloats(pipe, kFp8Block);
        largest_ = AllocateFloats(pipe, kFp8Block);
        ones_ = AllocateFloats(pipe, kFp8Block);
        AscendC::Duplicate(largest_, kLargestFp8, kFp8Block);
        AscendC::Duplicate(ones_, 1.0f, kFp8Block);
        pipe.InitBuffer(in_, plan.type == kFloat32 ? 1 : 2, kFp8PieceElements * x_.ElementBytes());
    }

    __aicore__ __inline__ void Run() {
        const int64_t across = (plan_.cols - 1) / plan_.taskCols + 1;
        const Range tasks = CoreSlice(((plan_.rows - 1) / plan_.taskRows + 1) * across);
        const TileShape shape{plan_.taskRows, kFp8Block, kFp8Block, 1};
        for (int64_t task = tasks.begin; task < tasks.end; ++task) {
            const int64_t top = task / across * plan_.taskRows, left = task % across * plan_.taskCols;
            const Range rows{top, Least<int64_t>(top + plan_.taskRows, plan_.rows)};
            const Range cols{left, Least(left + plan_.taskCols, plan_.cols)};
            AscendC::Duplicate(scales_, kLeastMaximum, kFp8Block);
            for (TileWalk walk(shape, rows, cols); !walk.Done(); walk.Advance()) {
                Read(walk.Current());
                TakeMaxima(walk.Current());
            }
            MakeScales();
            for (TileWalk walk(shape, rows, cols); !walk.Done(); walk.Advance()) {
                const Tile piece = walk.Current();
                if (cols.Size() > kFp8Block) Read(piece);
                ScaleValues(piece);
                const AscendC::LocalTensor<half> codes = EncodeFp8(values_, scratch_, piece.Count());
                Bytes raw = out_.AllocTensor<uint8_t>();
                AscendC::Cast(raw.ReinterpretCast<int8_t>(), codes, AscendC::RoundMode::CAST_NONE, piece.Count());
                StageScales(raw[kFp8PieceElements].ReinterpretCast<float>(), piece, across);
                out_.EnQue(raw);
                raw = out_.DeQue<uint8_t>();
                WriteValues(raw, piece);
                if (piece.col == left) WriteScales(raw[kFp8PieceElements], piece, task, across);
                out_.FreeTensor(raw);
            }
        }
    }

private:
    static constexpr float kLeastMaximum = 1e-4f;
    static constexpr float kLargestFp8 = 448.0f;
    static constexpr uint32_t kBandRows = kFp8Block / 2;

    __aicore__ __inline__ void Read(const Tile& piece) {
        Bytes raw = in_.AllocTensor<uint8_t>();
        x_.CopyIn(raw, piece);
        in_.EnQue(raw);
        raw = in_.DeQue<uint8_t>();
        x_.ToFloats(values_, raw, piece);
        in_.FreeTensor(raw);
    }

    // The result has zeros past the last column.
    __aicore__ __inline__ void Magnitudes(const Floats& dst, const Floats& src, const Tile& band) {
        if (band.cols == kFp8Block) return AscendC::Abs(dst, src, band.Count());
        AscendC::Duplicate(dst, 0.0f, band.Count());
        constexpr uint32_t rowBlocks = kFp8Block / kBlockFloats;
        for (uint32_t col = 0; col < band.cols; col += kRepeatFloats) {
            AscendC::Abs(dst[col], src[col], uint64_t{Least(kRepeatFloats, band.cols - col)}, band.rows,
                         AscendC::UnaryRepeatParams(1, 1, rowBlocks, rowBlocks));
        }
    }

    // Raises scales_ to the piece's maxima: one for each row, or else for each column.
    __aicore__ __inline__ void TakeMaxima(const Tile& piece) {
        const bool byRow = plan_.sharing == Fp8Sharing::kRow;
        for (uint32_t row = 0; row < piece.rows; row += kBandRows) {
            const Tile band = piece.WithRows({row, Least(row + kBandRows, piece.rows)});
            Magnitudes(scratch_, values_[row * kFp8Block], band);
            if (byRow) {
                AscendC::BlockReduceMax(blockMaxima_[row * kFp8Block / kBlockFloats], scratch_, 2 * band.rows,
                                        static_cast<int32_t>(kRepeatFloats), 1, 1, 8);
            } else {
                Elementwise<Arithmetic::kMax>(EachRow(scales_), Full(scratch_, band), EachRow(scales_), band);
            }
        }
        if (!byRow) return;
        // A row has two blocks of maxima. They fold to one block, and that to one value.
        const uint32_t repeats = (piece.rows + 7) / 8;
        Repeat<Arithmetic::kMax>(scratch_, blockMaxima_, blockMaxima_[kBlockFloats], kRepeatFloats, repeats,
                                 AscendC::BinaryRepeatParams(1, 2, 2, 8, 16, 16));
        AscendC::BlockReduceMax(factors_, scratch_, repeats, static_cast<int32_t>(kRepeatFloats), 1, 1, 8);
        AscendC::Max(scales_, scales_, factors_, piece.rows);
    }

    // Turns the maxima into scales, and puts their inverses in factors_.
    __aicore__ __inline__ void MakeScales() {
        if (plan_.sharing == Fp8Sharing::kSquare) {
            AscendC::Max(factors_, scales_, scales_[kRepeatFloats], kRepeatFloats);
            AscendC::WholeReduceMax(scales_, factors_, static_cast<int32_t>(kRepeatFloats), 1, 1, 1, 8,
                                    AscendC::ReduceOrder::ORDER_ONLY_VALUE);
        }
        AscendC::Div(scales_, scales_, largest_, kFp8Block);
        if (plan_.powersOfTwo) {
            // Any fraction carries into the exponent. A NaN would carry into the sign, so the maximum puts it back.
            const AscendC::LocalTensor<int32_t> bits = factors_.ReinterpretCast<int32_t>();
            AscendC::Adds(bits, scales_.ReinterpretCast<int32_t>(), (1 << 23) - 1, kFp8Block);
            AscendC::ShiftRight(bits, bits, 23, kFp8Block);
            AscendC::ShiftLeft(bits, bits, 23, kFp8Block);
            AscendC::Max(scales_, scales_, factors_, kFp8Block);
        }
        AscendC::Div(factors_, ones_, scales_, kFp8Block);
    }

    __aicore__ __inline__ void ScaleValues(const Tile& piece) {
        if (plan_.sharing == Fp8Sharing::kColumn) return Scale(values_, EachRow(factors_), piece);
        ScaleFp8Rows(values_, factors_, scratch_, piece.rows, plan_.sharing == Fp8Sharing::kRow);
    }

    // A column of scales that is not contiguous leaves in a burst for each, and each burst starts on a block.
    __aicore__ __inline__ void StageScales(const Floats& dst, const Tile& piece, int64_t across) {
        plan_.sharing == Fp8Sharing::kRow&& across > 1 ? Spread(dst, scales_, piece)
                                                       : CopyFloats(dst, scales_, kFp8Block);
    }

    __aicore__ __inline__ void WriteScales(const Bytes& src, const Tile& piece, int64_t task, int64_t across) {
        Matrix scales{scalesOut_, across, kFloat32};
        Tile tile{task / across, task % across, 1, 1, kBlockFloats};
        if (plan_.sharing == Fp8Sharing::kColumn) {
            scales.width = plan_.cols;
            tile = {task / across, piece.col, 1, piece.cols, kFp8Block};
        } else if (plan_.sharing == Fp8Sharing::kRow) {
            tile = across > 1 ? tile.WithRows(piece.Rows()) : Tile{0, piece.row, 1, piece.rows, kFp8Block};
        }
        scales.CopyOut(src, tile);
    }

    __aicore__ __inline__ void WriteValues(const Bytes& src, const Tile& piece) {
        AscendC::GlobalTensor<uint8_t> dst;
        dst.SetGlobalBuffer(valuesOut_ + piece.row * plan_.cols + piece.col);
        const AscendC::DataCopyExtParams rows(piece.rows, piece.cols, (kFp8Block - piece.cols) / kBlockBytes,
                                              plan_.cols - piece.cols, 0);
        AscendC::DataCopyPad(dst, src,
                             plan_.cols == kFp8Block ? AscendC::DataCopyExtParams(1, piece.Count(), 0, 0, 0) : rows);
    }

    const Fp8CastTiling& plan_;
    Matrix x_;
    GM_ADDR valuesOut_;
    GM_ADDR scalesOut_;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> in_;
    // A piece's values, and then its scales.
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
    Floats values_;
    Floats scratch_;
    Floats blockMaxima_;
    Floats scales_;
    Floats factors_;
    // There is no division by a scalar, or of one.
    Floats largest_;
    Floats ones_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_fp8_cast(GM_ADDR x, GM_ADDR values, GM_ADDR scales, GM_ADDR workspace,
                                                         GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::Fp8CastTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::Fp8Cast(pipe, plan, x, values, scales).Run();
}
