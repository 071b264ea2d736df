// Reads pieces of an FP8 matrix as halves, and writes them out again. The A2 has no instruction for FP8.
#pragma once

#include "../fp8_layout.h"
#include "block.h"

namespace mindspeed_ops {

using Halves = AscendC::LocalTensor<half>;

__aicore__ __inline__ Tile Fp8Piece(int64_t rows, int64_t cols) {
    return {0, 0, static_cast<uint32_t>(rows), static_cast<uint32_t>(cols), kFp8Block};
}

// The part of `range` in the block where it begins.
__aicore__ __inline__ Range FirstBlockOf(const Range& range, int64_t block) {
    return {range.begin, Least(range.end, (range.begin / block + 1) * block)};
}

class Fp8Io {
public:
    __aicore__ __inline__ explicit Fp8Io(AscendC::TPipe& pipe) {
        pipe.InitBuffer(out_, 2, kFp8PieceElements * sizeof(half));
        pipe.InitBuffer(in_, 2, kFp8PieceElements);
        keptBits_ = AllocateFloats(pipe, kBankSkewFloats + kBlockFloats)[kBankSkewFloats].ReinterpretCast<uint16_t>();
        AscendC::Duplicate(keptBits_, kAllButTopExponentBit, kBlockBytes / sizeof(uint16_t));
    }

    // Gives the values over kFp8OverHalf, in a buffer that Put takes back. `spare` saves time, if there is one: it has
    // room for a piece of floats, in another 64 KiB than these buffers and a multiple of 512 bytes from them.
    __aicore__ __inline__ Bytes Widen(GM_ADDR corner, int64_t pitch, const Tile& piece, const Floats* spare = nullptr) {
        Bytes raw = in_.AllocTensor<uint8_t>();
        AscendC::GlobalTensor<uint8_t> source;
        source.SetGlobalBuffer(corner);
        const AscendC::DataCopyExtParams rows(piece.rows, piece.cols, pitch - piece.cols,
                                              (piece.pitch - piece.cols) / kBlockBytes, 0);
        const AscendC::DataCopyExtParams whole(1, piece.Count(), 0, 0, 0);
        const bool isDense = pitch == piece.pitch && piece.cols == piece.pitch;
        AscendC::DataCopyPad(raw, source, isDense ? whole : rows, AscendC::DataCopyPadExtParams<uint8_t>());
        in_.EnQue(raw);
        raw = in_.DeQue<uint8_t>();

        // In `spare` the rows keep to one half of the bank groups at a time, and the mask has the other half. It also
        // gives the last copy out of `wide` longer to end.
        Bytes wide = spare ? Bytes() : out_.AllocTensor<uint8_t>();
        const Halves near = spare ? spare->ReinterpretCast<half>() : wide.ReinterpretCast<half>();
        const Halves far = spare ? near[kFp8Block] : near;
        const uint8_t rowBlocks = spare ? 16 : 8;
        const uint64_t lanes = kFp8Block;
        const AscendC::UnaryRepeatParams down(1, 1, rowBlocks, rowBlocks);
        AscendC::Cast(near, raw.ReinterpretCast<int8_t>(), AscendC::RoundMode::CAST_NONE, lanes, piece.rows,
                      AscendC::UnaryRepeatParams(1, 1, rowBlocks, 4));
        in_.FreeTensor(raw);
        // Near 1536 a half counts in ones, so its low nine bits become the byte with its sign twice, plus one.
        AscendC::Adds(far, near, half(1537.0f), lanes, piece.rows, down);
        AscendC::ShiftLeft(near.ReinterpretCast<uint16_t>(), far.ReinterpretCast<uint16_t>(), uint16_t{7}, lanes,
                           piece.rows, down);
        if (spare) wide = out_.AllocTensor<uint8_t>();
        AscendC::And(wide.ReinterpretCast<uint16_t>(), near.ReinterpretCast<uint16_t>(), keptBits_, lanes, piece.rows,
                     AscendC::BinaryRepeatParams(1, 1, 0, 8, rowBlocks, 0));
        // Only for 0x7F and 0xFF has the one carried, which leaves no bit set. Taking it back then borrows a NaN.
        AscendC::Adds(wide.ReinterpretCast<int16_t>(), wide.ReinterpretCast<int16_t>(), int16_t{-(1 << 7)},
                      piece.Count());
        return wide;
    }

    __aicore__ __inline__ void Put(const Matrix& dst, Bytes raw, const Tile& tile) {
        out_.EnQue(raw);
        raw = out_.DeQue<uint8_t>();
        dst.CopyOut(raw, tile);
        out_.FreeTensor(raw);
    }

    // These three lend the buffers to a GEMM's epilogue, and do as TileIo's.
    __aicore__ __inline__ void Read(const Floats& dst, const Matrix& src, const Tile& tile) {
        Bytes raw = in_.AllocTensor<uint8_t>();
        src.CopyIn(raw, tile);
        in_.EnQue(raw);
        raw = in_.DeQue<uint8_t>();
        src.ToFloats(dst, raw, tile);
        in_.FreeTensor(raw);
    }

    __aicore__ __inline__ void ReadOrZero(const Floats& dst, const Matrix& src, const Tile& tile) {
        src.Present() ? Read(dst, src, tile) : AscendC::Duplicate(dst, 0.0f, tile.Count());
    }

    __aicore__ __inline__ void Write(const Matrix& dst, const Floats& src, const Tile& tile) {
        const Bytes raw = out_.AllocTensor<uint8_t>();
        dst.FromFloats(raw, src, tile);
        Put(dst, raw, tile);
    }

private:
    static constexpr uint16_t kAllButTopExponentBit = 0xBFFF;

    AscendC::TQue<AscendC::TPosition::VECIN, 1> in_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out_;
    AscendC::LocalTensor<uint16_t> keptBits_;
};

}  // namespace mindspeed_ops
