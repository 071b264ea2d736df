// A row of scores with a label each, in UB: a stable sort, and changes to ranges of its lanes.
#pragma once

#include "../../attention/row_io.h"
#include "../../common/vector/select.h"
#include "plan.h"

namespace mindspeed_ops {

using Integers = AscendC::LocalTensor<int32_t>;

// Sends a buffer of io.out, which holds `count` int32.
__aicore__ __inline__ void SendIntegers(RowIo& io, GM_ADDR dst, Integers integers, uint32_t count) {
    io.out.EnQue(integers);
    Bytes raw = io.out.DeQue<uint8_t>();
    if (count > 0) Matrix{dst, count, kFloat32}.CopyOut(raw, TileOf(1, count));
    io.out.FreeTensor(raw);
}

// Packs those of `count` values whose bit is set, and returns how many they are.
template <typename T>
__aicore__ __inline__ uint32_t Pack(const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& values,
                                    const Bits& bits, uint32_t count) {
    uint64_t kept = 0;
    AscendC::GatherMask(dst, values, bits.ReinterpretCast<uint32_t>(), true, count,
                        AscendC::GatherMaskParams(1, 1, 0, 0), kept);
    return kept;
}

class Sorter {
public:
    static constexpr uint32_t kLanes = kMaxChosenBlocks + 1024;

    // Sort32 needs its operands on 256 bytes, so a kernel makes this first.
    __aicore__ __inline__ explicit Sorter(AscendC::TPipe& pipe)
        : scores(AllocateFloats(pipe, kLanes)),
          labels(AllocateFloats(pipe, kLanes)),
          counting(AllocateFloats(pipe, kLanes)),
          pairs_(AllocateFloats(pipe, 2 * kLanes)),
          merged_(AllocateFloats(pipe, 2 * kLanes)),
          bits_(AllocateBits(pipe, kLanes)) {
        for (int32_t i = 0; i < static_cast<int32_t>(kBlockFloats); ++i) counting.SetValue(i, static_cast<float>(i));
        for (int32_t known = kBlockFloats; known < static_cast<int32_t>(kLanes); known *= 2)
            AscendC::Adds(counting[known], counting, static_cast<float>(known), Least<int32_t>(known, kLanes - known));
    }

    // Leaves the `kept` highest of `count` scores in front, with their labels. Both are whole repeats.
    __aicore__ __inline__ void Sort(uint32_t count, uint32_t kept) const {
        constexpr uint32_t kFirstRun = 32, kWays = 4;
        Floats from = pairs_, to = merged_;
        AscendC::Sort32(from, scores, labels.ReinterpretCast<uint32_t>(), count / kFirstRun);
        for (uint32_t run = kFirstRun; run < count; run *= kWays) {
            for (uint32_t start = 0; start < count; start += kWays * run) {
                uint16_t lengths[kWays] = {};
                Floats lists[kWays] = {from, from, from, from};
                uint32_t ways = 0;
                for (uint32_t at = start; ways < kWays && at < count; at += run, ++ways) {
                    lengths[ways] = Least(Least(run, kept), count - at);
                    lists[ways] = from[2 * at];
                }
                if (ways == 1) {
                    CopyFloats(to[2 * start], lists[0], 2 * lengths[0]);
                } else {
                    AscendC::MrgSort(to[2 * start],
                                     AscendC::MrgSortSrcList<float>(lists[0], lists[1], lists[2], lists[3]),
                                     AscendC::MrgSort4Info(lengths, false, (1 << ways) - 1, 1));
                }
            }
            const Floats done = to;
            to = from;
            from = done;
        }
        const AscendC::GatherMaskParams everyRepeat(1, 2 * kept / kRepeatFloats, 8, 0);
        uint64_t unused = 0;
        for (uint8_t half = 1; half <= 2; ++half)
            AscendC::GatherMask(half == 1 ? scores : labels, from, half, false, 0, everyRepeat, unused);
    }

    // Sets these of the `count` lanes of `values`.
    __aicore__ __inline__ void Fill(const Floats& values, uint32_t count, const Range& lanes, float value) const {
        const Range within = lanes.Within({0, count});
        if (!within.Empty()) Keep(values, count, counting, within, AscendC::CMPMODE::GT, value);
    }

    // Replaces the whole numbers that lie outside the range.
    __aicore__ __inline__ void KeepWithin(const Floats& values, uint32_t count, const Range& range,
                                          float otherwise) const {
        Keep(values, count, values, range, AscendC::CMPMODE::LE, otherwise);
    }

    // The manual gives a sort no order for NaN, or for zeros of both signs. NaN ranks as -inf.
    __aicore__ __inline__ void MakeSortable(const Floats& values, int32_t count) const {
        AscendC::Adds(values, values, 0.0f, count);
        Where(bits_, values, AscendC::CMPMODE::GE, -kInfinity, count);
        KeepOr(values, bits_, -kInfinity, count);
    }

    const Floats scores;
    const Floats labels;
    // 0, 1, 2 and so on.
    const Floats counting;

private:
    // Keeps each value whose key's distance from the middle of the range compares so with that of its ends.
    __aicore__ __inline__ void Keep(const Floats& values, int32_t count, const Floats& keys, const Range& range,
                                    AscendC::CMPMODE mode, float otherwise) const {
        AscendC::Adds(pairs_, keys, -0.5f * ToFloat(range.begin + range.end - 1), count);
        AscendC::Abs(pairs_, pairs_, count);
        Where(bits_, pairs_, mode, 0.5f * ToFloat(range.Size() - 1), count);
        KeepOr(values, bits_, otherwise, count);
    }

    // A sort's (score, label) pairs go back and forth between these.
    Floats pairs_;
    Floats merged_;
    Bits bits_;
};

}  // namespace mindspeed_ops
