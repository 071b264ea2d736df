// The experts' SwiGLU, inside the grouped product that feeds it. For an expert's rows, with their tokens x and dy, and
// the router's weights p:
//
//   forward:   gate_up = x w13^T,    activations = p * swiglu(gate_up + bias)
//   backward:  t = dy w2,    dgate_up = p * swiglu'(gate_up + bias) t,    dp = swiglu(gate_up + bias) . t,
//              and beside those dw2 = dy^T activations
//
// The cube multiplies. The vector cores feed it from ahead, and finish its tiles from behind, while those are cached.
#include "../../gemm/feed.h"
#include "bands.h"

namespace mindspeed_ops {
namespace {

// It takes cross-core flags 0 and 1. In the forward it guards no memory.
__aicore__ __inline__ CrossCoreRing TileRing() {
    return CrossCoreRing(0, kGluBacklog);
}

__aicore__ __inline__ Matrix ProductIn(const ExpertGluPlan& plan, uint32_t slot, const GemmTile& tile) {
    return SlotOf(plan.gemms.products, slot, tile.N(), kFloat32);
}

// In the forward, a tile of channels is two tiles of gate_up, which share a.
__aicore__ __inline__ GemmTask HalfOf(const ExpertGluPlan& plan, GemmTask task, uint32_t half) {
    if (plan.isBackward) return task;
    const Range channels = task.tile.cols;
    const int64_t first =
        plan.interleaved ? 2 * channels.begin + half * channels.Size() : channels.begin + half * task.plan->n;
    task.tile.cols = {first, first + channels.Size()};
    task.opensA &= half == 0;
    task.opensStrip &= half == 0;
    return task;
}

// The tiles that wait for the vector cores. They are finished a band at a time, between the pieces that are fed.
template <typename Bands>
class Backlog {
public:
    __aicore__ __inline__ Backlog(const ExpertGluPlan& plan, Bands& bands)
        : plan_(plan), bands_(bands), ring_(TileRing()) {}

    __aicore__ __inline__ bool Empty() const { return finished_ == added_; }
    __aicore__ __inline__ void CountPiece() { ++pieces_; }
    __aicore__ __inline__ void Add(const GemmTile& tile) { waiting_[added_++ % kEntries] = {tile, pieces_}; }

    // The cube will want the oldest tile's slot. It has let that tile go, since as many pieces have followed it.
    __aicore__ __inline__ bool IsOverfull() const { return added_ - finished_ > kGluBacklog; }

    // The cube is done with the oldest tile if the feed has its full lead, so waiting for it would hold nothing up.
    __aicore__ __inline__ bool IsRipe(int64_t lead) const {
        return !Empty() &&
               pieces_ - waiting_[finished_ % kEntries].fedAt >= Greatest<int64_t>(lead + 2, kGemmStages - 1);
    }

    __aicore__ __inline__ void FinishBand() {
        const GemmTile& tile = waiting_[finished_ % kEntries].tile;
        if (walk_.Done()) {
            ring_.BeginDrain();
            product_ = ProductIn(plan_, ring_.NextSlot(), tile);
            walk_ = OwnBands(tile);
        }
        if (!walk_.Done()) {
            const Tile band = walk_.Current();
            bands_.Finish(tile.bGroup, band, product_.From(band.row - tile.rows.begin, 0));
            walk_.Advance();
        }
        if (!walk_.Done()) return;
        ring_.EndDrain();
        ++finished_;
    }

private:
    static_assert(kGluBacklog >= kGemmStages - 1, "the cube holds tiles back");
    static constexpr uint32_t kEntries = kGluBacklog + 1;

    struct Entry {
        GemmTile tile;
        // So many pieces had been fed at its end.
        int64_t fedAt;
    };

    // A full band has an even number of rows, so that half of them fit a tile at twice the width.
    __aicore__ __inline__ static TileWalk OwnBands(const GemmTile& tile) {
        const Range half = EvenSlice(tile.M(), VectorIndex(), kVectorsPerCube);
        const uint32_t most = Least(TileIo::kElements / tile.N(), kRepeatFloats) / 2 * 2;
        return TileWalk({most, tile.N(), tile.N(), 1}, {tile.rows.begin + half.begin, tile.rows.begin + half.end},
                        tile.cols);
    }

    const ExpertGluPlan& plan_;
    Bands& bands_;
    CrossCoreRing ring_;
    Entry waiting_[kEntries];
    int64_t added_ = 0;
    int64_t finished_ = 0;
    int64_t pieces_ = 0;
    // What is left of the oldest tile, if it has been begun.
    TileWalk walk_;
    Matrix product_{};
};

__aicore__ __inline__ void Multiply(AscendC::TPipe& pipe, const ExpertGluPlan& plan) {
    FedMultiplier cube(pipe, plan.gemms);
    CrossCoreRing ring = TileRing();
    LaunchScheduler scheduler(plan.gemms);
    for (GemmTask task; scheduler.Next(task);) {
        const GemmPlan& gemm = *task.plan;
        for (uint32_t half = plan.isBackward; half < 2 && !task.tile.depth.Empty(); ++half) {
            const GemmTask part = HalfOf(plan, task, half);
            Destination result{ResultPart(gemm, part.tile, gemm.d.address, gemm.dType)};
            if (half == 1 && &gemm == plan.gemms.plans) result.ring = &ring;
            if (result.ring && plan.isBackward) result.matrix = ProductIn(plan, ring.NextSlot(), task.tile);
            cube.Multiply(part, result);
        }
    }
    cube.Close();
    ring.Close();
}

template <typename Bands>
__aicore__ __inline__ void FeedAndFinish(AscendC::TPipe& pipe, const ExpertGluPlan& plan) {
    // This is what the backward leaves of the unified buffer.
    constexpr uint32_t kFeederElements = 11264;
    Bands bands(pipe, plan);
    Backlog<Bands> backlog(plan, bands);
    Feeder feeder(pipe, plan.gemms, kFeederElements);
    LaunchScheduler scheduler(plan.gemms);
    for (GemmTask task; scheduler.Next(task);) {
        const Range depth = task.tile.depth;
        if (depth.Empty()) bands.PlainEpilogue().Finish(*task.plan, task.tile);
        for (uint32_t half = plan.isBackward; half < 2; ++half) {
            for (int64_t front = depth.begin; front < depth.end; front += kGemmPieceDepth) {
                feeder.Fetch(HalfOf(plan, task, half), PieceFrom(front, task.tile));
                backlog.CountPiece();
                if (half == 1 && front + kGemmPieceDepth >= depth.end && task.plan == plan.gemms.plans)
                    backlog.Add(task.tile);
                for (bool due = backlog.IsRipe(feeder.Lead()); due || backlog.IsOverfull(); due = false)
                    backlog.FinishBand();
            }
        }
    }
    while (!backlog.Empty()) backlog.FinishBand();
    feeder.Close();
}

}  // namespace
}  // namespace mindspeed_ops

template <typename Bands>
__global__ __mix__(1, 2) void MindspeedExpertGlu(mindspeed_ops::ExpertGluPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::Multiply(pipe, plan);
    } else {
        mindspeed_ops::FeedAndFinish<Bands>(pipe, plan);
    }
}

void mindspeed_catlass_expert_glu(const mindspeed_ops::ExpertGluPlan* plan, uint32_t blocks, void* stream) {
    if (plan->isBackward) {
        MindspeedExpertGlu<mindspeed_ops::BackwardBands><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedExpertGlu<mindspeed_ops::ForwardBands><<<blocks, nullptr, stream>>>(*plan);
    }
}
