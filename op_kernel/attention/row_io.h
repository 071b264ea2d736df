// A vector core's two queues, and the way of HeadRows through them.
#pragma once

#include "../common/vector/reduce.h"
#include "rows.h"

namespace mindspeed_ops {

constexpr float kInfinity = __builtin_inff();
// A running maximum starts here, so that a row of masked scores gives exp(-inf), and not NaN.
constexpr float kLowest = -3.0e38f;
constexpr uint32_t kMaxCoreRows = kMaxResident / kVectorsPerCube;

__aicore__ __inline__ float ToFloat(int64_t value) {
    return static_cast<float>(static_cast<int32_t>(value));
}

// Rows on chip, with no place of their own in global memory.
__aicore__ __inline__ Tile TileOf(int64_t rows, uint32_t cols, uint32_t multiple = kPitchMultiple) {
    return {0, 0, static_cast<uint32_t>(rows), cols, RoundUp(cols, multiple)};
}

class RowIo {
public:
    // The most floats that go out at once.
    static constexpr uint32_t kOutFloats = 4096;

    __aicore__ __inline__ RowIo(AscendC::TPipe& pipe, uint32_t inFloats) {
        pipe.InitBuffer(in, 2, inFloats * sizeof(float));
        pipe.InitBuffer(out, 2, kOutFloats * sizeof(float));
    }

    // The rows of so many channels that Read and Write take at once: a multiple of eight.
    __aicore__ __inline__ static uint32_t BandRows(uint32_t cols) {
        return Least(kOutFloats / RoundUp(cols, kPitchMultiple) / kBlockFloats * kBlockFloats, kRepeatFloats);
    }

    __aicore__ __inline__ void Read(const Floats& dst, const HeadTensor& src, const HeadRows& rows, uint32_t cols) {
        const Tile tile = TileOf(rows.rows.Size(), cols);
        Bytes raw = Receive(src, rows, tile);
        Matrix{nullptr, 0, src.type}.ToFloats(dst, raw, tile);
        in.FreeTensor(raw);
    }

    __aicore__ __inline__ void Write(const HeadTensor& dst, const Floats& src, const HeadRows& rows, uint32_t cols) {
        const Tile tile = TileOf(rows.rows.Size(), cols);
        const Bytes raw = out.AllocTensor<uint8_t>();
        Matrix{nullptr, 0, dst.type}.FromFloats(raw, src, tile);
        Send(dst, raw, rows, tile);
    }

    // This also gives `rounded` the values as they were written. It may be src.
    __aicore__ __inline__ void WriteRounded(const HeadTensor& dst, const Floats& src, const Floats& rounded,
                                            const HeadRows& rows, uint32_t cols) {
        const Tile tile = TileOf(rows.rows.Size(), cols);
        Send(dst, Round(dst.type, src, rounded, tile), rows, tile);
    }

    // These two move one float for each row, which on its way has a block to itself.
    __aicore__ __inline__ void ReadEach(const Floats& dst, const HeadTensor& src, const HeadRows& rows) {
        const Tile tile = TileOf(rows.rows.Size(), 1, kBlockFloats);
        Bytes raw = Receive(src, rows, tile);
        ReduceRepeats<Arithmetic::kMax>(dst, raw.ReinterpretCast<float>(), 1, tile.rows, 1);
        in.FreeTensor(raw);
    }

    __aicore__ __inline__ void WriteEach(const HeadTensor& dst, const Floats& src, const HeadRows& rows) {
        const Tile tile = TileOf(rows.rows.Size(), 1, kBlockFloats);
        const Bytes raw = out.AllocTensor<uint8_t>();
        Spread(raw.ReinterpretCast<float>(), src, tile);
        Send(dst, raw, rows, tile);
    }

    // Starts a copy, whose tile a later in.DeQue gives.
    __aicore__ __inline__ void Fetch(const Matrix& src, const Tile& tile) {
        const Bytes raw = in.AllocTensor<uint8_t>();
        src.CopyIn(raw, tile);
        in.EnQue(raw);
    }

    __aicore__ __inline__ void Read(const Floats& dst, const Matrix& src, const Tile& tile) {
        Fetch(src, tile);
        Bytes raw = in.DeQue<uint8_t>();
        src.ToFloats(dst, raw, tile);
        in.FreeTensor(raw);
    }

    __aicore__ __inline__ void Write(const Matrix& dst, const Floats& src, const Tile& tile) {
        const Bytes raw = out.AllocTensor<uint8_t>();
        dst.FromFloats(raw, src, tile);
        Send(dst, raw, tile);
    }

    // This leaves `values` as they were written.
    __aicore__ __inline__ void WriteRounded(const Matrix& dst, const Floats& values, const Tile& tile) {
        Send(dst, Round(dst.type, values, values, tile), tile);
    }

    __aicore__ __inline__ void ReadSinks(const Floats& dst, const AttentionPlan& plan, const Task& task,
                                         const Range& rows) {
        const Matrix sinks{At(plan.sinks), plan.sinksPitch, kFloat32};
        Read(dst, sinks.From(task.keyHead, rows.begin % plan.shape.group), TileOf(1, rows.Size()));
    }

    AscendC::TQue<AscendC::TPosition::VECIN, 2> in;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> out;

private:
    __aicore__ __inline__ static Tile TileOfRun(const Run& run, const Tile& tile) {
        return {0, 0, run.count, tile.cols, run.step * tile.pitch};
    }

    __aicore__ __inline__ Bytes Receive(const HeadTensor& src, const HeadRows& rows, const Tile& tile) {
        const Bytes raw = in.AllocTensor<uint8_t>();
        const Runs runs(src, rows);
        for (uint32_t i = 0; i < runs.Count(); ++i) {
            const Run run = runs[i];
            Matrix{run.data, run.pitch, src.type}.CopyIn(raw[run.first * tile.pitch * ElementBytes(src)],
                                                         TileOfRun(run, tile));
        }
        in.EnQue(raw);
        return in.DeQue<uint8_t>();
    }

    __aicore__ __inline__ Bytes Round(FloatType type, const Floats& src, const Floats& rounded, const Tile& tile) {
        const Bytes raw = out.AllocTensor<uint8_t>();
        const Matrix typed{nullptr, 0, type};
        typed.FromFloats(raw, src, tile);
        typed.ToFloats(rounded, raw, tile);
        return raw;
    }

    __aicore__ __inline__ void Send(const Matrix& dst, Bytes raw, const Tile& tile) {
        out.EnQue(raw);
        raw = out.DeQue<uint8_t>();
        dst.CopyOut(raw, tile);
        out.FreeTensor(raw);
    }

    __aicore__ __inline__ void Send(const HeadTensor& dst, Bytes raw, const HeadRows& rows, const Tile& tile) {
        out.EnQue(raw);
        raw = out.DeQue<uint8_t>();
        const Runs runs(dst, rows);
        for (uint32_t i = 0; i < runs.Count(); ++i) {
            const Run run = runs[i];
            Matrix{run.data, run.pitch, dst.type}.CopyOut(raw[run.first * tile.pitch * ElementBytes(dst)],
                                                          TileOfRun(run, tile));
        }
        out.FreeTensor(raw);
    }
};

}  // namespace mindspeed_ops
