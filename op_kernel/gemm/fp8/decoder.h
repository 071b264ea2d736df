// Decodes an FP8 operand piece by piece: value times scale in float, rounded once.
#pragma once

#include "../../common/cube/fp8_io.h"
#include "../../common/vector/fp8_rows.h"
#include "plan.h"

namespace mindspeed_ops {

// The scales of an FP8 operand that has one for each row, in any layout.
//
// A piece needs one column of them, and a copy of single floats costs more than the piece itself. So a patch of
// several columns stays in the unified buffer.
class RowScales {
public:
    __aicore__ __inline__ explicit RowScales(AscendC::TPipe& pipe)
        : patch_(AllocateFloats(pipe, kPatchWords)), offsets_(AllocateFloats(pipe, kFp8Block)) {}

    // dst gets the scales of `outer` for one block of k, times kFp8OverHalf. The next calls will be for parts of
    // `strip`, which has up to kGemmWideSide rows, and for later blocks.
    __aicore__ __inline__ void Get(const Floats& dst, const Fp8Operand& operand, int64_t group, const Range& outer,
                                   int64_t block, const Range& strip, int64_t k) {
        const GemmOperand& scales = operand.scales;
        const int64_t perWord = operand.packed ? 4 : 1, word = block / perWord;
        const Matrix stored{At(scales.address) + group * scales.groupStride * sizeof(float), scales.pitch, kFloat32};
        if (stored.data != source_ || outer.begin < outer_.begin || outer.end > outer_.end || word < words_.begin ||
            word >= words_.end) {
            Fetch(stored, scales.transposed, strip, word, (k - 1) / (kFp8Block * perWord) + 1);
            if (!operand.packed) AscendC::Muls(patch_, patch_, kFp8OverHalf, kPatchWords);
        }
        const int32_t count = outer.Size();
        const uint32_t first = (outer.begin - outer_.begin) * outerStep_ + (word - words_.begin) * wordStep_;
        AscendC::Gather(dst, patch_, offsets_.ReinterpretCast<uint32_t>(), first * sizeof(float), count);
        if (operand.packed) Unpack(dst, block % perWord, count);
    }

private:
    static constexpr uint32_t kPatchWords = kGemmWideSide * kBlockFloats;

    __aicore__ __inline__ void Fetch(const Matrix& stored, bool transposed, const Range& strip, int64_t word,
                                     int64_t words) {
        const uint32_t height = RoundUp(strip.Size(), kBlockFloats);
        const int64_t width = kPatchWords / height / kBlockFloats * kBlockFloats;
        source_ = stored.data;
        outer_ = strip;
        words_ = Range{word / width * width, word / width * width + width}.Within({0, words});
        const Range &rows = transposed ? words_ : outer_, &cols = transposed ? outer_ : words_;
        const uint32_t pitch = RoundUp(cols.Size(), kBlockFloats);
        Order<AscendC::HardEvent::V_MTE2>();
        stored.CopyIn(patch_.ReinterpretCast<uint8_t>(), {rows.begin, cols.begin, static_cast<uint32_t>(rows.Size()),
                                                          static_cast<uint32_t>(cols.Size()), pitch});
        Order<AscendC::HardEvent::MTE2_V>();
        wordStep_ = transposed ? pitch : 1;
        if (const uint32_t step = transposed ? 1 : pitch; step != outerStep_) {
            const AscendC::LocalTensor<int32_t> offsets = offsets_.ReinterpretCast<int32_t>();
            AscendC::CreateVecIndex(offsets, 0, kFp8Block);
            AscendC::Muls(offsets, offsets, static_cast<int32_t>(step * sizeof(float)), kFp8Block);
            outerStep_ = step;
        }
    }

    // One byte of each word becomes a float's exponent. Zero stands for 2^-127, which is subnormal.
    __aicore__ __inline__ static void Unpack(const Floats& words, uint32_t byte, int32_t count) {
        const AscendC::LocalTensor<uint32_t> bits = words.ReinterpretCast<uint32_t>();
        AscendC::ShiftLeft(bits, bits, 24 - 8 * byte, count);
        AscendC::ShiftRight(bits, bits, 24u, count);
        AscendC::ShiftLeft(bits, bits, 23u, count);
        AscendC::Maxs(words.ReinterpretCast<int32_t>(), words.ReinterpretCast<int32_t>(), 1 << 22, count);
        AscendC::Muls(words, words, kFp8OverHalf, count);
    }

    Floats patch_;
    // In bytes, from one row's word in the patch to the same word of each later row.
    Floats offsets_;
    // These say what the patch holds.
    GM_ADDR source_ = nullptr;
    Range outer_{};
    Range words_{};
    uint32_t outerStep_ = 0;
    uint32_t wordStep_ = 0;
};

class Fp8Decoder {
public:
    // Allocated first, the floats, the halves and the bytes each lie in their own 64 KiB, and so in their own banks.
    __aicore__ __inline__ explicit Fp8Decoder(AscendC::TPipe& pipe)
        : values_(AllocateFloats(pipe, kFp8PieceElements)),
          io_(pipe),
          scales_(AllocateFloats(pipe, kFp8Block)),
          spread_(AllocateFloats(pipe, kFp8SpreadFloats)) {}

    // The most of the outer dimension that a piece has. Floats take twice the room on their way out.
    __aicore__ __inline__ static int64_t PieceSide(FloatType type) {
        return type == kFloat32 ? kFp8Block / 2 : kFp8Block;
    }

    // Writes `strip` of the outer dimension, for one block of k, to the corner of dst. It lies as the operand does.
    __aicore__ __inline__ void Decode(const Matrix& dst, const Fp8Operand& operand, RowScales& rowScales, int64_t group,
                                      const Range& strip, int64_t block, int64_t k) {
        const GemmOperand& source = operand.values;
        const Range depth = FirstBlockOf({block * kFp8Block, k}, kFp8Block);
        const int64_t side = PieceSide(dst.type);
        for (Range rest = strip; !rest.Empty();) {
            const Range outer = operand.perRow ? rest.Within({0, rest.begin + side}) : FirstBlockOf(rest, side);
            const Range &rows = source.transposed ? depth : outer, &cols = source.transposed ? outer : depth;
            const Tile piece = Fp8Piece(rows.Size(), cols.Size());
            const Bytes raw =
                io_.Widen(At(source.address) + group * source.groupStride + rows.begin * source.pitch + cols.begin,
                          source.pitch, piece, &values_);
            AscendC::Cast(values_, raw.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, piece.Count());
            if (operand.perRow) {
                rowScales.Get(scales_, operand, group, outer, block, strip, k);
                source.transposed ? Scale(values_, EachRow(scales_), piece)
                                  : ScaleFp8Rows(values_, scales_, spread_, piece.rows);
            } else {
                const float scale = BlockScale(operand.scales, group, outer.begin / kFp8Block, block);
                AscendC::Muls(values_, values_, scale * kFp8OverHalf, piece.Count());
            }
            dst.FromFloats(raw, values_, piece);
            const int64_t done = outer.begin - strip.begin;
            io_.Put(source.transposed ? dst.From(0, done) : dst.From(done, 0), raw, piece);
            rest.begin = outer.end;
        }
    }

    // Between two pieces, these are free for other work.
    __aicore__ __inline__ Fp8Io& Io() { return io_; }
    __aicore__ __inline__ const Floats& Scratch() const { return values_; }

private:
    __aicore__ __inline__ static float BlockScale(const GemmOperand& scales, int64_t group, int64_t outer,
                                                  int64_t block) {
        AscendC::GlobalTensor<float> all;
        all.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(At(scales.address)));
        return all.GetValue(group * scales.groupStride +
                            (scales.transposed ? block * scales.pitch + outer : outer * scales.pitch + block));
    }

    Floats values_;
    Fp8Io io_;
    Floats scales_;
    Floats spread_;
};

}  // namespace mindspeed_ops
