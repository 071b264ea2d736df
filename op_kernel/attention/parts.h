// The parts of dq that the sweep by keys adds to: cleared before it, and summed in their order after it.
#pragma once

#include "row_io.h"

namespace mindspeed_ops {

class DqParts {
public:
    __aicore__ __inline__ DqParts(AscendC::TPipe& pipe, const AttentionPlan& plan)
        : plan_(plan), io_(pipe, RowIo::kOutFloats), total_(AllocateFloats(pipe, RowIo::kOutFloats)) {}

    __aicore__ __inline__ void Run() {
        const bool sums = plan_.stage == AttentionStage::kSumParts;
        const uint32_t channels = plan_.shape.keyDim;
        TaskWalk<false> tasks(plan_.shape, kVectorsPerCube * RowIo::BandRows(channels), 1);
        for (Task task; tasks.Next(task);) {
            const Range rows = HalfOf(task.owned);
            if (rows.Empty()) continue;
            const Tile band = TileOf(0, RoundUp(channels, kPitchMultiple)).WithRows(rows);
            AscendC::Duplicate(total_, 0.0f, band.Count());
            for (int64_t part = 0; part < plan_.parts; ++part)
                sums ? Add(PartOfDq(plan_, task, part), band) : io_.Write(PartOfDq(plan_, task, part), total_, band);
            if (!sums) continue;
            AscendC::Muls(total_, total_, plan_.scale, band.Count());
            io_.Write(plan_.dq, total_, QueryRows(plan_.shape, task, rows), channels);
        }
    }

private:
    __aicore__ __inline__ void Add(const Matrix& part, const Tile& band) {
        io_.Fetch(part, band);
        Floats terms = io_.in.DeQue<float>();
        AscendC::Add(total_, total_, terms, band.Count());
        io_.in.FreeTensor(terms);
    }

    const AttentionPlan& plan_;
    RowIo io_;
    Floats total_;
};

}  // namespace mindspeed_ops
