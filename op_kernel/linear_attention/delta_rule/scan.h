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
//   kGateRows                       how many rows of G lie before the tokens' scalars
//   kTiles                          how many tiles of floats it needs
//   Fold(factors, gates)            multiplies the factors of this core's rows of K and Q by a gamma that they share
//   Gamma(io, task, band)           a tile of the gamma that each channel has for itself, if kTiles is 1
//   ScaleByWhole(state, ...)        multiplies this core's rows of the state by gamma[last]
#pragma once

#include "chunk_io.h"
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
              shape_(plan),
              channels_(EvenSlice(plan.keyDim, VectorIndex(), kVectorsPerCube)),
              halfState_(plan.keyDim / kVectorsPerCube * shape_.cols),
              elements_(ReadBuffers(TileIo::kElements) >= 2 ? TileIo::kElements : TileIo::kElements / 2),
              io_(pipe, {ReadBuffers(elements_), elements_}, {2, elements_ / 2}),
              states_(AllocateFloats(pipe, shape_.ways * halfState_ + 3 * kBankSkewFloats)[kBankSkewFloats]),
              operand_(AllocateFloats(pipe, elements_ + kBankSkewFloats)),
              decay_(pipe, elements_),
              identity_(AllocateFloats(pipe, kScanTokens * kDeltaChunk)),
              gates_(AllocateFloats(pipe, (Decay::kGateRows + kTokenScalars + 1) * kScanTokens)),
              factors_(AllocateFloats(pipe, 2 * kScanTokens * kBlockFloats)),
              gatesIo_(pipe, {2, kMaxDeltaDim / kVectorsPerCube}, {0, 0}) {
            AscendC::Duplicate(identity_, 0.0f, kScanTokens * kDeltaChunk);
            for (uint32_t i = 0; i < kScanTokens; ++i) identity_.SetValue(i * kDeltaChunk + FirstToken() + i, 1.0f);
        }

        // The first turn has no step yet, and the last ones only settle what is still under way.
        __aicore__ __inline__ void Run() {
            ScanSteps steps(plan_, shape_);
            ScanStep step{};
            for (ScanStep next = steps.Next(); step.Exists() || next.Exists() || waiting_ > 0;
                 step = next, next = steps.Next()) {
                if (next.task.Rows() > 0) WriteOperands(next);
                const bool ended = !step.Exists() && !next.Exists();
                while (ended ? waiting_ > 0 : step.Exists() && IsUnderWay(step.way)) SettleOldest(step);
                if (step.Exists() && step.Enters()) Enter(step);
                if (!ended) kStateReady.SetAfterWrites();
                if (step.Exists()) Start(step);
            }
        }

    private:
        // The reads get the room that the states, the writes and the tiles leave.
        __aicore__ __inline__ uint32_t ReadBuffers(uint32_t elements) const {
            constexpr uint32_t kSmallFloats = 4096, kMostBuffers = 4;
            constexpr uint32_t kFree = kUnifiedBufferBytes / sizeof(float) - kSmallFloats;
            const uint32_t tiles = (kFree - shape_.ways * halfState_) / elements;
            return Least(tiles - Least(tiles, 2 + Decay::kTiles), kMostBuffers);
        }

        __aicore__ __inline__ static uint32_t FirstToken() { return VectorIndex() * kScanTokens; }

        __aicore__ __inline__ Floats StateOf(const ScanStep& step, int64_t row) const {
            return states_[step.way * halfState_ + (row - channels_.begin) * step.cols];
        }

        __aicore__ __inline__ void WriteOperands(const ScanStep& step) {
            const Task& task = step.task;
            const Range tokens = Range{FirstToken(), FirstToken() + kScanTokens}.Within({0, task.Rows()});
            if (tokens.Empty()) return;
            const Tile gateRows{-int64_t{Decay::kGateRows}, tokens.begin, Decay::kGateRows + kTokenScalars,
                                static_cast<uint32_t>(tokens.Size()), kScanTokens};
            gatesIo_.Read(gates_, task.ScalarRows(), gateRows);
            const Floats beta = gates_[Decay::kGateRows * kScanTokens];
            const Floats ofKeys = beta[kScanTokens], ofQueries = beta[2 * kScanTokens];
            AscendC::Mul(ofKeys, ofKeys, beta, kScanTokens);
            AscendC::Muls(ofKeys, ofKeys, -1.0f, kScanTokens);
            if (step.UsesQueries()) AscendC::Muls(ofQueries, ofQueries, plan_.scale, kScanTokens);
            decay_.Fold(ofKeys, gates_);
            if (!step.reverse) WriteBetas(step, beta, Square(task.Rows()).WithRows(tokens));
            Spread(factors_, ofKeys, Square(2 * kScanTokens));
            for (TileWalk walk = TileIo::Bands(tokens, plan_.keyDim, elements_); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                const Floats gamma = decay_.Gamma(io_, task, band);
                for (uint32_t queries = 0; queries <= step.UsesQueries(); ++queries) {
                    io_.Read(operand_, queries ? task.Q() : task.K(), band);
                    if constexpr (Decay::kTiles > 0) AscendC::Mul(operand_, operand_, gamma, band.Count());
                    Scale(operand_, PerRow(factors_[(queries * kScanTokens + band.row - tokens.begin) * kBlockFloats]),
                          band);
                    io_.Write(queries ? step.Queries() : step.Keys(), operand_, band);
                }
            }
        }

        // This leaves the low part in `beta`.
        __aicore__ __inline__ void WriteBetas(const ScanStep& step, const Floats& beta, const Tile& rows) {
            WriteDiagonal(step.Betas().high, beta, rows);
            if (!step.BetasHaveLowPart()) return;
            const Tile row{0, 0, 1, kScanTokens, kScanTokens};
            const Floats high = beta[kTokenScalars * kScanTokens];
            const Bytes rounded = factors_.ReinterpretCast<uint8_t>();
            step.Betas().high.FromFloats(rounded, beta, row);
            step.Betas().high.ToFloats(high, rounded, row);
            AscendC::Sub(beta, beta, high, kScanTokens);
            WriteDiagonal(step.Betas().low, beta, rows);
        }

        __aicore__ __inline__ void WriteDiagonal(const Matrix& dst, const Floats& values, const Tile& rows) {
            Spread(factors_, values, rows);
            Elementwise<Arithmetic::kMul>(Full(operand_, rows), Full(identity_, rows), PerRow(factors_), rows);
            io_.Write(dst, operand_, rows);
        }

        __aicore__ __inline__ TileWalk StateBands(const ScanStep& step) const {
            return TileIo::Bands(channels_, step.cols, elements_);
        }

        __aicore__ __inline__ void Enter(const ScanStep& step) {
            for (TileWalk walk = StateBands(step); !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                io_.ReadOrZero(StateOf(step, band.row), step.Entering(), band);
                if (step.task.Rows() > 0) io_.Write(step.RoundedState(shape_.Hurries()), StateOf(step, band.row), band);
            }
        }

        // The state is kept, and decays, while the cube works out its increment.
        __aicore__ __inline__ void Start(const ScanStep& step) {
            underWay_[(oldest_ + waiting_++) % kMaxScanWays] = step;
            if (step.task.Rows() > 0 && shape_.Hurries() && step.KeptState().Present()) {
                for (TileWalk walk = StateBands(step); !walk.Done(); walk.Advance())
                    io_.Write(step.KeptState(), StateOf(step, walk.Current().row), walk.Current());
            }
            if (!step.GoesOn()) return;
            const Tile half = Tile{0, 0, 0, step.cols, step.cols}.WithRows(channels_);
            decay_.ScaleByWhole(StateOf(step, channels_.begin), gatesIo_, step.task, half);
        }

        __aicore__ __inline__ bool IsUnderWay(uint32_t way) const {
            bool found = false;
            for (uint32_t i = 0; i < waiting_; ++i) found |= underWay_[(oldest_ + i) % kMaxScanWays].way == way;
            return found;
        }

        // If `coming` goes on with this state, each band leaves for the cube as soon as it has its increment. A way's
        // next step comes before any other way has had two, so the oldest is its own unless that has left its sequence.
        __aicore__ __inline__ void SettleOldest(const ScanStep& coming) {
            const ScanStep& step = underWay_[oldest_];
            kIncrementReady.Wait();
            for (TileWalk walk = StateBands(step); step.GoesOn() && !walk.Done(); walk.Advance()) {
                const Tile band = walk.Current();
                const Floats state = StateOf(step, band.row);
                AscendC::Add(state, state, io_.Borrow(step.Increment(), band), band.Count());
                io_.Return();
                if (!step.Leaves()) io_.Write(coming.RoundedState(shape_.Hurries()), state, band);
            }
            if (step.Leaves() && step.Leaving().Present()) {
                for (TileWalk walk = TileIo::Bands(channels_, step.cols, elements_ / 2); !walk.Done(); walk.Advance())
                    io_.Write(step.Leaving(), StateOf(step, walk.Current().row), walk.Current());
            }
            oldest_ = (oldest_ + 1) % kMaxScanWays;
            --waiting_;
        }

        const DeltaPlan& plan_;
        ScanShape shape_;
        // This core's rows of each state, and their elements.
        Range channels_;
        uint32_t halfState_;
        // This is the most elements of a tile.
        uint32_t elements_;
        TileIo io_;
        Floats states_, operand_;
        Decay decay_;
        Floats identity_, gates_, factors_;
        // The gates are tiny, and would hold up the tiles' buffers.
        TileIo gatesIo_;
        // The steps whose increments have not come back yet, in order.
        ScanStep underWay_[kMaxScanWays];
        uint32_t oldest_ = 0;
        uint32_t waiting_ = 0;
    };

    const DeltaPlan& plan_;
};

// One gate for each token.
class TokenDecay {
public:
    static constexpr uint32_t kGateRows = 1;
    static constexpr uint32_t kTiles = 0;

    __aicore__ __inline__ TokenDecay(AscendC::TPipe& pipe, uint32_t) : whole_(AllocateFloats(pipe, kRepeatFloats)) {}

    __aicore__ __inline__ void Fold(const Floats& factors, const Floats& gates) const {
        const Tile both{0, 0, 2, kScanTokens, kScanTokens};
        AscendC::Exp(gates, gates, kScanTokens);
        Scale(factors, EachRow(gates), both);
    }

    __aicore__ __inline__ Floats Gamma(TileIo&, const Task&, const Tile&) const { return whole_; }

    // Half a state is whole repeats, and in one run they meet fewer conflicts between banks than row by row.
    __aicore__ __inline__ void ScaleByWhole(const Floats& state, TileIo& io, const Task& task, const Tile& half) const {
        Spread(whole_, io.Borrow(task.GateRows(), {0, task.Rows() - 1, 1, 1, kPitchMultiple}), Square(1));
        io.Return();
        AscendC::Exp(whole_, whole_, kBlockFloats);
        Scale(state, {whole_, 0, 0}, {0, 0, half.Count() / kRepeatFloats, kRepeatFloats, kRepeatFloats});
    }

private:
    Floats whole_;
};

}  // namespace mindspeed_ops
