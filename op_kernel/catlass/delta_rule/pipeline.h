// Runs a stage on a block. A stage is phases of products on the cube, each followed by work on a vector core:
//
//   kPhases                                 how many
//   Order(plan)                             which chunks make a task, and in what order
//   Begin(bench, task, tokens)              on the vector core, before a chunk's first products
//   Multiply(cube, task, phase)             on the cube
//   Finish(bench, task, tokens, phase)      on the vector core, after those products
//
// Each vector core has two tasks. While it works on one, the cube works on the other and on its neighbour's.
#pragma once

#include "../common/block_multiplier.h"
#include "workbench.h"

namespace mindspeed_ops {

template <typename Stage>
class Pipeline {
public:
    // Tasks go to every block before any block gets a second.
    __aicore__ __inline__ explicit Pipeline(const DeltaPlan& plan) : plan_(plan) {
        const int64_t blocks = AscendC::GetBlockNum();
        for (uint32_t slot = 0; slot < kDeltaSlots; ++slot) {
            walks_[slot % kWays][slot / kWays] = ChunkWalk(At(plan.cuSeqlens), plan.sequences, Stage::Order(plan),
                                                           slot * blocks + BlockIndex(), kDeltaSlots * blocks);
        }
    }

    __aicore__ __inline__ void RunCube(AscendC::TPipe& pipe) {
        BlockMultiplier<128, 128, 128> cube(pipe, plan_.type);
        for (uint32_t phase = 0; Busy(0) || Busy(1); phase = (phase + 1) % Stage::kPhases) {
            for (uint16_t way = 0; way < kWays; ++way) {
                if (!Busy(way)) continue;
                ToCube(way).Wait();
                for (uint32_t vector = 0; vector < kVectorsPerCube; ++vector) {
                    if (walks_[way][vector].Done()) continue;
                    const Task task = TaskOf(way, vector);
                    if (task.Rows() > 0) Stage::Multiply(cube, task, phase);
                }
                cube.Flush();
                CrossCoreFlag{way}.SetAfterWrites();
                if (phase == Stage::kPhases - 1) Advance(way);
            }
        }
        cube.Close();
    }

    __aicore__ __inline__ void RunVector(AscendC::TPipe& pipe) {
        Workbench bench(pipe);
        const TokenValues tokens[kWays] = {TokenValues(pipe), TokenValues(pipe)};
        const uint32_t own = VectorIndex();
        for (uint16_t way = 0; way < kWays; ++way) Begin(bench, tokens[way], way);
        for (uint32_t phase = 0; Busy(0) || Busy(1); phase = (phase + 1) % Stage::kPhases) {
            for (uint16_t way = 0; way < kWays; ++way) {
                if (!Busy(way)) continue;
                CrossCoreFlag{way}.Wait();
                if (!walks_[way][own].Done()) Stage::Finish(bench, TaskOf(way, own), tokens[way], phase);
                if (phase < Stage::kPhases - 1) {
                    PassToCube(way);
                } else {
                    Advance(way);
                    Begin(bench, tokens[way], way);
                }
            }
        }
    }

private:
    static constexpr uint32_t kWays = kDeltaSlots / kVectorsPerCube;

    __aicore__ __inline__ static CrossCoreFlag ToCube(uint16_t way) { return {static_cast<uint16_t>(kWays + way)}; }

    __aicore__ __inline__ static void PassToCube(uint16_t way) {
        Order<AscendC::HardEvent::MTE2_MTE3>();
        ToCube(way).SetAfterWrites();
    }

    __aicore__ __inline__ bool Busy(uint32_t way) const { return !walks_[way][0].Done() || !walks_[way][1].Done(); }

    __aicore__ __inline__ Task TaskOf(uint32_t way, uint32_t vector) const {
        return {plan_, walks_[way][vector].Current(), BlockIndex() * kDeltaSlots + way * kVectorsPerCube + vector};
    }

    __aicore__ __inline__ void Advance(uint32_t way) {
        for (uint32_t vector = 0; vector < kVectorsPerCube; ++vector) {
            if (!walks_[way][vector].Done()) walks_[way][vector].Advance();
        }
    }

    __aicore__ __inline__ void Begin(Workbench& bench, const TokenValues& tokens, uint16_t way) {
        if (!walks_[way][VectorIndex()].Done()) Stage::Begin(bench, TaskOf(way, VectorIndex()), tokens);
        if (Busy(way)) PassToCube(way);
    }

    const DeltaPlan& plan_;
    ChunkWalk walks_[kWays][kVectorsPerCube];
};

}  // namespace mindspeed_ops
