// Runs a stage that takes every chunk at once. A chunk goes back and forth between a vector core and the cube:
//
//   Begin (AIV), FirstProducts (AIC), BetweenProducts (AIV), SecondProducts (AIC), End (AIV)
//
// One hand-over carries a chunk's second products and the next chunk's first, so the two must not share a region. Each
// vector core also alternates between two ways: while it works on one, the cube works on the other.
#pragma once

#include "../../common/cube/cross_core.h"
#include "chunk_cube.h"

namespace mindspeed_ops {

// A stage hides those that it needs. It also has Order(plan), which says what chunks follow each other in a way.
struct ChunkStage {
    __aicore__ __inline__ void Begin(const Task&) {}
    __aicore__ __inline__ static void SecondProducts(ChunkCube&, const Task&) {}
    __aicore__ __inline__ void End(const Task&) {}

    // A task is all the value heads of one key head.
    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, plan.chunk, plan.valueHeads, plan.valueHeads / plan.keyHeads};
    }

    __aicore__ __inline__ static uint32_t WayOf(const Task& task) { return task.slot / kVectorsPerCube; }
};

template <typename Stage>
class Pipeline {
public:
    // Tasks go to every block before any block gets a second.
    __aicore__ __inline__ explicit Pipeline(const DeltaPlan& plan) : plan_(plan) {
        const int64_t blocks = AscendC::GetBlockNum();
        for (uint32_t slot = 0; slot < kChunkSlots; ++slot) {
            walks_[slot] = ChunkWalk(At(plan.cuSeqlens), plan.sequences, Stage::Order(plan),
                                     slot * blocks + BlockIndex(), kChunkSlots * blocks);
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
        for (uint32_t way = 0; Busy(0) || Busy(1); way = (way + 1) % kDeltaWays) {
            if (!Busy(way)) continue;
            toCube_.Wait();
            for (uint32_t slot = way * kVectorsPerCube; slot < (way + 1) * kVectorsPerCube; ++slot) {
                if (previous_[slot].rows > 0) Stage::SecondProducts(cube, {&plan_, previous_[slot], slot});
                if (current_[slot].rows > 0) Stage::FirstProducts(cube, {&plan_, current_[slot], slot});
                Advance(slot);
            }
            toVectors_.SetAfterWrites();
        }
        cube.Close();
    }

    // In its first turn a way has nothing to wait for, and only begins.
    __aicore__ __inline__ void RunVector(AscendC::TPipe& pipe) {
        Stage stage(pipe);
        for (uint32_t turn = 0; Busy(0) || Busy(1); ++turn) {
            const uint32_t way = turn % kDeltaWays, slot = way * kVectorsPerCube + VectorIndex();
            if (Busy(way) && turn >= kDeltaWays) {
                toVectors_.Wait();
                if (previous_[slot].rows > 0) stage.End({&plan_, previous_[slot], slot});
                if (current_[slot].rows > 0) stage.BetweenProducts({&plan_, current_[slot], slot});
                for (uint32_t i = 0; i < kVectorsPerCube; ++i) Advance(way * kVectorsPerCube + i);
            }
            if (!Busy(way)) continue;
            if (current_[slot].rows > 0) stage.Begin({&plan_, current_[slot], slot});
            // The cube may now overwrite what this core has read, so the flag follows the reads too.
            Order<AscendC::HardEvent::MTE2_MTE3>();
            toCube_.SetAfterWrites();
        }
    }

    __aicore__ __inline__ bool Busy(uint32_t way) const {
        const uint32_t slot = way * kVectorsPerCube;
        return previous_[slot].rows + current_[slot].rows + previous_[slot + 1].rows + current_[slot + 1].rows > 0;
    }

    __aicore__ __inline__ void Advance(uint32_t slot) {
        previous_[slot] = current_[slot];
        current_[slot].rows = 0;
        if (walks_[slot].Done()) return;
        current_[slot] = walks_[slot].Current();
        walks_[slot].Advance();
    }

    const DeltaPlan& plan_;
    const CrossCoreFlag toCube_{0};
    const CrossCoreFlag toVectors_{1};
    ChunkWalk walks_[kChunkSlots];
    // With no rows where there is none.
    Chunk previous_[kChunkSlots];
    Chunk current_[kChunkSlots];
};

}  // namespace mindspeed_ops
