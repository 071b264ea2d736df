// Decodes an FP8 operand piece by piece: value times scale in float, rounded once.
#pragma once

#include "../../common/vector/fp8_rows.h"
#include "scales.h"

namespace mindspeed_ops {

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
