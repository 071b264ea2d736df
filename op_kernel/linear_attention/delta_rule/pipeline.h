// Runs a stage that takes every chunk at once. A chunk goes back and forth between a vector core and the cube:
//
//   Begin (AIV), FirstProducts (AIC), BetweenProducts (AIV), SecondProducts (AIC), End (AIV)
//
// One hand-over carries a chunk's second products and the next chunk's first, so the two must not share a region. Each
// vector core also alternates between a few ways: while it works on one, the cube works on another.
#pragma once

#include "../../common/cube/cross_core.h"
#include "chunk_cube.h"

namespace mindspeed_ops {

// A stage hides those that it needs. It also has Order(plan), which says what chunks follow each other in a way.
struct ChunkStage {
    static constexpr uint32_t kWays = kShortTurnWays;

    __aicore__ __inline__ void Begin(const Task&) {}
    // The products come in batches, each of which fits a part of L1.
    __aicore__ __inline__ static uint32_t FirstBatches(const Task& task) { return task.OpensGroup(); }
    __aicore__ __inline__ static uint32_t SecondBatches(const Task&) { return 0; }
    __aicore__ __inline__ static void SecondProducts(ChunkCube&, const Task&, uint32_t) {}
    __aicore__ __inline__ void End(const Task&) {}

    // A task is all the value heads of one key head.
    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, plan.chunk, plan.valueHeads, plan.valueHeads / plan.keyHeads};
    }

    __aicore__ __inline__ static uint32_t WayOf(const Task& task) { return task.slot / kVectorsPerCube; }
};

template <typename Stage>
class Pipeline {
    static constexpr uint32_t kWays = Stage::kWays;
    static constexpr uint32_t kSlots = kWays * kVectorsPerCube;

public:
    // Tasks go to every block before any block gets a second.
    __aicore__ __inline__ explicit Pipeline(const DeltaPlan& plan) : plan_(plan) {
        const int64_t blocks = AscendC::GetBlockNum();
        for (uint32_t slot = 0; slot < kSlots; ++slot) {
            walks_[slot] = ChunkWalk(At(plan.cuSeqlens), plan.sequences, Stage::Order(plan),
                                     slot * blocks + BlockIndex(), kSlots * blocks);
            current_[slot] = {};
            Advance(slot);
        }
    }

    __aicore__ __inline__ void Run(AscendC::TPipe& pipe) {
        if ASCEND_IS_AIC {
            RunCube(pipe);
        } else {
            RunVector(pipe);
        }
    }

private:
    __aicore__ __inline__ void RunCube(AscendC::TPipe& pipe) {
        ChunkCube cube(pipe, plan_);
        for (uint32_t way = 0; AnyBusy(); way = (way + 1) % kWays) {
            if (!Busy(way)) continue;
            toCube_.Wait();
            RunBatches(cube, way);
            for (uint32_t i = 0; i < kVectorsPerCube; ++i) Advance(way * kVectorsPerCube + i);
            toVectors_.SetAfterWrites();
        }
        cube.Close();
    }

    // A way has four runs of batches: the second products and then the first, for one vector core and then the other.
    __aicore__ __inline__ void RunBatches(ChunkCube& cube, uint32_t way) const {
        constexpr uint32_t kRuns = 2 * kVectorsPerCube;
        Task tasks[kRuns];
        uint32_t counts[kRuns], total = 0;
        for (uint32_t run = 0; run < kRuns; ++run) {
            const uint32_t slot = way * kVectorsPerCube + run / 2;
            const Task task = tasks[run] = run % 2 == 0 ? Previous(slot) : Current(slot);
            counts[run] = task.Rows() == 0 ? 0 : run % 2 == 0 ? Stage::SecondBatches(task) : Stage::FirstBatches(task);
            total += counts[run];
        }
        for (uint32_t loaded = 0, done = 0; done < total;) {
            const bool loads = loaded < Least(total, done + cube.Depth());
            uint32_t batch = loads ? loaded++ : done++, run = 0;
            while (batch >= counts[run]) batch -= counts[run++];
            cube.BeginBatch(loads ? ChunkCube::kLoads : ChunkCube::kProducts);
            run % 2 == 0 ? Stage::SecondProducts(cube, tasks[run], batch)
                         : Stage::FirstProducts(cube, tasks[run], batch);
            cube.EndBatch();
        }
    }

    // In its first turn a way has nothing to wait for, and only begins.
    __aicore__ __inline__ void RunVector(AscendC::TPipe& pipe) {
        Stage stage(pipe, plan_);
        for (uint32_t turn = 0; AnyBusy(); ++turn) {
            const uint32_t way = turn % kWays, slot = way * kVectorsPerCube + VectorIndex();
            if (Busy(way) && turn >= kWays) {
                toVectors_.Wait();
                if (previous_[slot].rows > 0) stage.End(Previous(slot));
                if (current_[slot].rows > 0) stage.BetweenProducts(Current(slot));
                for (uint32_t i = 0; i < kVectorsPerCube; ++i) Advance(way * kVectorsPerCube + i);
            }
            if (!Busy(way)) continue;
            if (current_[slot].rows > 0) stage.Begin(Current(slot));
            // The cube may now overwrite what this core has read, so the flag follows the reads too.
            Order<AscendC::HardEvent::MTE2_MTE3>();
            toCube_.SetAfterWrites();
        }
    }

    __aicore__ __inline__ bool AnyBusy() const {
        bool busy = false;
        for (uint32_t way = 0; way < kWays; ++way) busy |= Busy(way);
        return busy;
    }

    __aicore__ __inline__ bool Busy(uint32_t way) const {
        const uint32_t slot = way * kVectorsPerCube;
        return previous_[slot].rows + current_[slot].rows + previous_[slot + 1].rows + current_[slot + 1].rows > 0;
    }

    __aicore__ __inline__ Task Previous(uint32_t slot) const {
        return {&plan_, previous_[slot], slot, parity_[slot] ^ 1};
    }
    __aicore__ __inline__ Task Current(uint32_t slot) const { return {&plan_, current_[slot], slot, parity_[slot]}; }

    __aicore__ __inline__ void Advance(uint32_t slot) {
        parity_[slot] ^= 1;
        previous_[slot] = current_[slot];
        current_[slot].rows = 0;
        if (walks_[slot].Done()) return;
        current_[slot] = walks_[slot].Current();
        walks_[slot].Advance();
    }

    const DeltaPlan& plan_;
    const CrossCoreFlag toCube_{0};
    const CrossCoreFlag toVectors_{1};
    ChunkWalk walks_[kSlots];
    // With no rows where there is none.
    Chunk previous_[kSlots];
    Chunk current_[kSlots];
    uint32_t parity_[kSlots] = {};
};

}  // namespace mindspeed_ops
