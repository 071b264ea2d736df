// Carries the state through a sequence, or its gradient back, a chunk at a time. With Kb = -beta gamma K and
// Qs = scale gamma Q:
//
//   R = diag(beta) V + Kb S        S' = gamma[last] S + W^T R                    O = Qs S + P R
//   dR = P^T dO + W dS'            dS = gamma[last] dS' + Qs^T dO + Kb^T dR
//
// The state stays in UB as floats, half of its rows on each vector core. A step crosses between the cores once: the
// state goes to the cube in 16 bits, and the increment comes back. Meanwhile the vector cores make the next step's Kb,
// Qs and diag(beta), half of the tokens each. All that depends on the kind of decay comes from `Decay`:
//
//   Read(io, task, tokens)      before the next two, for this core's tokens
//   Betas()                     a float for each of them
//   Gamma(io, task, band)       an operand for a band of Q or K
//   Whole(io, task, channels)   gamma[last], as an operand for those rows of the state
#pragma once

#include "../../common/vector/tile_io.h"
#include "../../common/vector/triangle.h"
#include "scan_cube.h"

namespace mindspeed_ops {

constexpr uint32_t kScanTokens = kDeltaChunk / kVectorsPerCube;

template <typename Decay>
class Scan {
public:
    __aicore__ __inline__ explicit Scan(const DeltaPlan& plan) : plan_(plan) {}

    __aicore__ __inline__ void Run(AscendC::TPipe& pipe) {
        if ASCEND_IS_AIC {
            ScanCube(pipe, plan_).Run();
        } else {
            Vector(pipe, plan_).Run();
        }
    }

private:
    class Vector {
    public:
        __aicore__ __inline__ Vector(AscendC::TPipe& pipe, const DeltaPlan& plan)
            : plan_(plan),
              channels_(EvenSlice(plan.keyDim, VectorIndex(), kVectorsPerCube)),
              states_(AllocateFloats(pipe, kDeltaWays * kHalfState + kBankSkewFloats)),
              io_(pipe),
              decay_(pipe),
              operand_(AllocateSquare(pipe)),
              identity_(AllocateFloats(pipe, kScanTokens * kDeltaChunk)),
              betas_(AllocateFloats(pipe, kScanTokens * kBlockFloats)) {
            AscendC::Duplicate(identity_, 0.0f, kScanTokens * kDeltaChunk);
            for (uint32_t i = 0; i < kScanTokens; ++i) identity_.SetValue(i * kDeltaChunk + FirstToken() + i, 1.0f);
        }

        // The first turn has no step yet, and the last ones only settle what is still under way.
        __aicore__ __inline__ void Run() {
            ScanSteps steps(plan_);
            ScanStep step{};
            for (ScanStep next = steps.Next(); step.Exists() || next.Exists() || waiting_ > 0;
                 step = next, next = steps.Next()) {
                if (next.task.Rows() > 0) WriteOperands(next);
                const bool ended = !step.Exists() && !next.Exists();
                while (ended ? waiting_ > 0 : step.Exists() && IsUnderWay(step.way)) SettleOldest();
                if (step.Exists()) WriteState(step);
                if (!ended) kStateReady.SetAfterWrites();
                if (step.Exists()) Start(step);
            }
        }

    private:
        static constexpr uint32_t kHalfState = kScanStateFloats / kVectorsPerCube;

        __aicore__ __inline__ static uint32_t FirstToken() { return VectorIndex() * kScanTokens; }

        __aicore__ __inline__ Floats StateOf(const ScanStep& step, int64_t row) const {
            return states_[step.way * kHalfState + (row - channels_.begin) * step.cols];
        }

        __aicore__ __inline__ void WriteOperands(const ScanStep& step) {
            const Task& task = step.task;
            const Range tokens = Range{FirstToken(), FirstToken() + kScanTokens}.Within({0, task.Rows()});
            if (tokens.Empty()) return;
            const Tile square = Square(task.Rows()).WithRows(tokens);
            decay_.Read(io_, task, tokens);
            Spread(betas_, decay_.Betas(), square);
            if (!step.Reverse()) WriteDiagonal(step, square);
            AscendC::Muls(betas_, betas_, -1.0f, kScanTokens * kBlockFloats);
            for (TileWalk walk = TileIo::Bands(tokens, plan_.keyDim); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                const Operand gamma = decay_.Gamma(io_, task, band);
                io_.Read(operand_, task.K(), band);
                Scale(operand_, gamma, band);
                Scale(operand_, PerRow(betas_[(band.row - tokens.begin) * kBlockFloats]), band);
                io_.Write(step.Keys(), operand_, band);
                if (!step.UsesQueries()) continue;
                io_.Read(operand_, task.Q(), band);
                Scale(operand_, gamma, band);
                AscendC::Muls(operand_, operand_, plan_.scale, band.Count());
                io_.Write(step.Queries(), operand_, band);
            }
        }

        __aicore__ __inline__ void WriteDiagonal(const ScanStep& step, const Tile& rows) {
            const Floats diagonal = operand_, rounded = operand_[kScanTokens * kDeltaChunk + kBankSkewFloats];
            Elementwise<Arithmetic::kMul>(Full(diagonal, rows), Full(identity_, rows), PerRow(betas_), rows);
            io_.Write(step.Betas().high, diagonal, rows, step.BetasHaveLowPart() ? &rounded : nullptr);
            if (!step.BetasHaveLowPart()) return;
            AscendC::Sub(diagonal, diagonal, rounded, rows.Count());
            io_.Write(step.Betas().low, diagonal, rows);
        }

        __aicore__ __inline__ void WriteState(const ScanStep& step) {
            for (TileWalk walk = TileIo::Bands(channels_, step.cols); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                if (step.Enters()) io_.ReadOrZero(StateOf(step, band.row), step.Entering(), band);
                if (step.task.Rows() > 0) io_.Write(step.RoundedState(), StateOf(step, band.row), band);
            }
        }

        // The state decays while the cube works out its increment.
        __aicore__ __inline__ void Start(const ScanStep& step) {
            underWay_[(oldest_ + waiting_++) % kDeltaWays] = step;
            if (!step.GoesOn()) return;
            const Tile half = Tile{0, 0, 0, step.cols, step.cols}.WithRows(channels_);
            Scale(StateOf(step, channels_.begin), decay_.Whole(io_, step.task, channels_), half);
        }

        __aicore__ __inline__ bool IsUnderWay(uint32_t way) const {
            return waiting_ == kDeltaWays || (waiting_ > 0 && underWay_[oldest_].way == way);
        }

        __aicore__ __inline__ void SettleOldest() {
            const ScanStep& step = underWay_[oldest_];
            kIncrementReady.Wait();
            for (TileWalk walk = TileIo::Bands(channels_, step.cols); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                const Floats state = StateOf(step, band.row);
                if (step.GoesOn()) {
                    AscendC::Add(state, state, io_.Borrow(step.Increment(), band), band.Count());
                    io_.Return();
                }
                if (step.Leaves() && step.Leaving().Present()) io_.Write(step.Leaving(), state, band);
            }
            oldest_ = (oldest_ + 1) % kDeltaWays;
            --waiting_;
        }

        const DeltaPlan& plan_;
        // This core's rows of each state.
        Range channels_;
        Floats states_;
        TileIo io_;
        Decay decay_;
        Floats operand_, identity_, betas_;
        // The steps whose increments have not come back yet, in order.
        ScanStep underWay_[kDeltaWays];
        uint32_t oldest_ = 0;
        uint32_t waiting_ = 0;
    };

    const DeltaPlan& plan_;
};

// One gate for each token.
class TokenDecay {
public:
    __aicore__ __inline__ explicit TokenDecay(AscendC::TPipe& pipe)
        : gates_(AllocateFloats(pipe, 2 * kScanTokens)),
          gammas_(AllocateFloats(pipe, kScanTokens * kBlockFloats)),
          whole_(AllocateFloats(pipe, kRepeatFloats)) {}

    __aicore__ __inline__ void Read(TileIo& io, const Task& task, const Range& tokens) {
        io.Read(gates_, task.GateRows(), {0, tokens.begin, 2, static_cast<uint32_t>(tokens.Size()), kScanTokens});
        AscendC::Exp(gates_, gates_, kScanTokens);
        Spread(gammas_, gates_, Square(kScanTokens));
    }

    __aicore__ __inline__ Floats Betas() const { return gates_[kScanTokens]; }

    __aicore__ __inline__ Operand Gamma(TileIo&, const Task&, const Tile& band) const {
        return PerRow(gammas_[band.row % kScanTokens * kBlockFloats]);
    }

    __aicore__ __inline__ Operand Whole(TileIo& io, const Task& task, const Range&) const {
        Spread(whole_, io.Borrow(task.GateRows(), {0, task.Rows() - 1, 1, 1, kPitchMultiple}), Square(1));
        io.Return();
        AscendC::Exp(whole_, whole_, kBlockFloats);
        return {whole_, 0, 0};
    }

private:
    Floats gates_, gammas_, whole_;
};

}  // namespace mindspeed_ops
