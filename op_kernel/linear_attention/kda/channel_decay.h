// The scans' decay, with a gate for each channel.
#pragma once

#include "../delta_rule/scan.h"

namespace mindspeed_ops {

class ChannelDecay {
public:
    __aicore__ __inline__ explicit ChannelDecay(AscendC::TPipe& pipe)
        : gamma_(AllocateSquare(pipe)),
          betas_(AllocateFloats(pipe, kScanTokens)),
          whole_(AllocateFloats(pipe, kMaxDeltaDim / kVectorsPerCube * kBlockFloats)) {}

    __aicore__ __inline__ void Read(TileIo& io, const Task& task, const Range& tokens) {
        io.Read(betas_, task.BetaRow(), {0, tokens.begin, 1, static_cast<uint32_t>(tokens.Size()), kScanTokens});
    }

    __aicore__ __inline__ Floats Betas() const { return betas_; }

    __aicore__ __inline__ Operand Gamma(TileIo& io, const Task& task, const Tile& band) const {
        ReadGamma(io, task, band);
        return Full(gamma_, band);
    }

    __aicore__ __inline__ Operand Whole(TileIo& io, const Task& task, const Range& channels) const {
        const uint32_t count = static_cast<uint32_t>(channels.Size());
        ReadGamma(io, task, {task.Rows() - 1, channels.begin, 1, count, count});
        Spread(whole_, gamma_, {0, 0, count, 1, 1});
        return PerRow(whole_);
    }

private:
    __aicore__ __inline__ void ReadGamma(TileIo& io, const Task& task, const Tile& tile) const {
        AscendC::Exp(gamma_, io.Borrow(task.ChannelSums(), tile), tile.Count());
        io.Return();
    }

    Floats gamma_, betas_, whole_;
};

}  // namespace mindspeed_ops
