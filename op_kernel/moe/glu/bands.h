// The vector cores' work on one band of a tile: the SwiGLU with the router's weights, and its gradients.
#pragma once

#include "../../common/vector/broadcast.h"
#include "../../common/vector/sort.h"
#include "../../common/vector/swiglu.h"
#include "../../gemm/epilogue.h"
#include "../permute/tiling.h"
#include "plan.h"

namespace mindspeed_ops {

// A band counts sorted rows and an expert's channels, of which it has a multiple of 16.
class GluBands {
public:
    __aicore__ __inline__ GluBands(AscendC::TPipe& pipe, const ExpertGluPlan& plan, uint32_t tiles)
        : plan_(plan),
          channels_(plan.gemms.plans[0].n),
          type_(plan.gemms.plans[0].operandType),
          io_(pipe),
          gate_(AllocateFloats(pipe, tiles * kTileStep)),
          up_(gate_[kTileStep]),
          scratch_(gate_[2 * kTileStep]),
          row_(AllocateFloats(pipe, 2 * kGemmWideSide)),
          weights_(AllocateFloats(pipe, kRepeatFloats * kBlockFloats)) {}

    // This writes the tiles that have no product.
    __aicore__ __inline__ Epilogue<TileIo> PlainEpilogue() { return {plan_.gemms.products, io_, gate_}; }

protected:
    static constexpr uint32_t kTileStep = TileIo::kElements + kBankSkewFloats;

    __aicore__ __inline__ Matrix Pairs(uint64_t address) const { return {At(address), 2 * channels_, type_}; }

    // Interleaved pairs pass through the scratch tile, half of the band's rows at a time.
    __aicore__ __inline__ static Tile PairsOfHalf(const Tile& band, uint32_t half) {
        const Range rows = EvenSlice(band.rows, half, 2);
        return {band.row + rows.begin, 2 * band.col, static_cast<uint32_t>(rows.Size()), 2 * band.cols, 2 * band.cols};
    }

    // Reads gate_up, and adds the expert's bias.
    __aicore__ __inline__ void ReadPairs(int64_t expert, const Tile& band) {
        for (uint32_t half = 0; half < 2; ++half) {
            const Tile part = plan_.interleaved
                                  ? PairsOfHalf(band, half)
                                  : Tile{band.row, band.col + half * channels_, band.rows, band.cols, band.pitch};
            if (part.rows == 0) continue;
            const Floats values = plan_.interleaved ? scratch_ : half == 0 ? gate_ : up_;
            io_.Read(values, Pairs(plan_.gateUp), part);
            if (plan_.biasType != kAbsent) {
                io_.Read(row_, {At(plan_.bias), 2 * channels_, plan_.biasType}, part.WithRows({expert, expert + 1}));
                Shift(values, EachRow(row_), part);
            }
            if (plan_.interleaved) Separate((part.row - band.row) * band.pitch, part.Count());
        }
    }

    __aicore__ __inline__ Operand ReadWeights(const Tile& band) {
        io_.Read(row_, {At(plan_.weights), 0, kFloat32}, {0, band.row, 1, band.rows, kRepeatFloats});
        Spread(weights_, row_, band);
        return PerRow(weights_);
    }

    const ExpertGluPlan& plan_;
    const int64_t channels_;
    const FloatType type_;
    TileIo io_;
    const Floats gate_, up_, scratch_;
    const Floats row_, weights_;

private:
    // GatherMask's patterns 1 and 2 keep the even lanes and the odd ones, of whole repeats.
    __aicore__ __inline__ void Separate(uint32_t offset, uint32_t count) const {
        const AscendC::GatherMaskParams repeats(1, CeilDiv(count, kRepeatFloats), 8, 0);
        uint64_t kept = 0;
        for (uint8_t pattern = 1; pattern <= 2; ++pattern)
            AscendC::GatherMask((pattern == 1 ? gate_ : up_)[offset], scratch_, pattern, false, 0, repeats, kept);
    }
};

// activations = weights * swiglu(gate, up). The cube has written gate_up itself.
class ForwardBands : public GluBands {
public:
    __aicore__ __inline__ ForwardBands(AscendC::TPipe& pipe, const ExpertGluPlan& plan)
        : GluBands(pipe, plan, 3), swiglu_(plan.constants) {}

    __aicore__ __inline__ void Finish(int64_t expert, const Tile& band, const Matrix&) {
        ReadPairs(expert, band);
        const Operand weights = ReadWeights(band);
        swiglu_.ActivateGate(gate_, scratch_, band.Count());
        swiglu_.TimesUp(gate_, up_, band.Count());
        Scale(gate_, weights, band);
        io_.Write({At(plan_.activations), channels_, type_}, gate_, band);
    }

private:
    const Swiglu swiglu_;
};

// From t, the activations' gradient: dgate_up = weights * swiglu'(gate, up) t, and partials = swiglu(gate, up) . t.
class BackwardBands : public GluBands {
public:
    __aicore__ __inline__ BackwardBands(AscendC::TPipe& pipe, const ExpertGluPlan& plan)
        : GluBands(pipe, plan, 4),
          upstream_(gate_[3 * kTileStep]),
          zip_(AllocateFloats(pipe, kZipped).ReinterpretCast<int32_t>()),
          gradient_(pipe, plan.constants, TileIo::kElements) {
        if (!plan.interleaved) return;
        // dup comes to lie two tiles after dgate.
        for (uint32_t i = 0; i < kBlockFloats; ++i) zip_.SetValue(i, (i / 2 + i % 2 * 2 * kTileStep) * sizeof(float));
        Continue(zip_, kBlockFloats, kBlockFloats / 2 * sizeof(float), kZipped);
    }

    // The band of t starts at the corner of `product`.
    __aicore__ __inline__ void Finish(int64_t expert, const Tile& band, const Matrix& product) {
        io_.Read(upstream_, product, {0, 0, band.rows, band.cols, band.pitch});
        ReadPairs(expert, band);
        const Operand weights = ReadWeights(band);
        gradient_.Apply(gate_, up_, upstream_, scratch_, band.Count(), plan_.partials != 0);
        if (plan_.partials != 0) WritePartials(gate_, band);
        Scale(up_, weights, band);
        Scale(upstream_, weights, band);
        WritePairs(band);
    }

private:
    // One Gather interleaves this many floats.
    static constexpr uint32_t kZipped = 1024;

    // The sums have fixed bounds, so that how the tiles are cut changes no bit.
    __aicore__ __inline__ void WritePartials(const Floats& terms, const Tile& band) {
        uint32_t count = 0;
        for (uint32_t col = 0; col < band.cols; col += kPartialChannels) {
            const int32_t lanes = Least<uint32_t>(kPartialChannels, band.cols - col), rows = band.rows;
            AscendC::WholeReduceSum(scratch_[count++], terms[col], lanes, rows, kBlockFloats, 1,
                                    band.pitch / kBlockFloats);
        }
        io_.Write({At(plan_.partials), CeilDiv(channels_, kPartialChannels), kFloat32}, scratch_,
                  {band.row, band.col / kPartialChannels, band.rows, count, kBlockFloats});
    }

    __aicore__ __inline__ void WritePairs(const Tile& band) {
        for (uint32_t half = 0; half < 2; ++half) {
            if (!plan_.interleaved) {
                io_.Write(Pairs(plan_.dgateUp).From(0, half * channels_), half == 0 ? up_ : upstream_, band);
                continue;
            }
            const Tile part = PairsOfHalf(band, half);
            const uint32_t count = part.Count(), offset = (part.row - band.row) * band.pitch;
            for (uint32_t done = 0; done < count; done += kZipped)
                Pick(gate_[done], up_, zip_, (offset + done / 2) * sizeof(float), Least(kZipped, count - done));
            if (count > 0) io_.Write(Pairs(plan_.dgateUp), gate_, part);
        }
    }

    const Floats upstream_;
    const Integers zip_;
    const SwigluGradient gradient_;
};

}  // namespace mindspeed_ops
