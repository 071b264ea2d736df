// What the indexed block copies share: each core's share of the bytes, and a copier from global memory to global
// memory.
#pragma once

#include "../vector/id_list.h"
#include "../vector/ping_pong.h"
#include "tiling.h"

namespace mindspeed_ops {

// Visits this core's share of `count` blocks. A share is a run of bytes, so even one block spreads over the cores.
class PieceWalk {
public:
    __aicore__ __inline__ PieceWalk(int64_t count, int64_t blockBytes) : blockBytes_(blockBytes) {
        const int64_t total = count * blockBytes;
        const Range lines = CoreSlice(CeilDiv(total, kCacheLineBytes));
        left_ = {lines.begin * kCacheLineBytes, Least(lines.end * kCacheLineBytes, total)};
        if (!Done()) index_ = left_.begin / blockBytes;
    }

    __aicore__ __inline__ bool Done() const { return left_.Empty(); }
    __aicore__ __inline__ int64_t Index() const { return index_; }
    __aicore__ __inline__ void Advance() { left_.begin = ++index_ * blockBytes_; }

    // The share's bytes of this block.
    __aicore__ __inline__ Range Piece() const {
        const int64_t start = index_ * blockBytes_;
        return {left_.begin - start, Least(left_.end - start, blockBytes_)};
    }

private:
    int64_t blockBytes_;
    Range left_{};
    int64_t index_ = 0;
};

// A buffer takes many small pieces before it drains, and those that follow each other in the target leave in one copy.
class BlockCopier {
public:
    __aicore__ __inline__ explicit BlockCopier(AscendC::TPipe& pipe) : pipe_(pipe), pingPong_(pipe, kCopierBytes) {}

    // to[piece] = from[piece].
    __aicore__ __inline__ void Copy(GM_ADDR to, GM_ADDR from, const Range& piece) {
        for (int64_t at = piece.begin; at < piece.end; at += kCopierBytes) {
            const auto bytes = static_cast<uint32_t>(Least<int64_t>(piece.end - at, kCopierBytes));
            if (filled_ + bytes > kCopierBytes || runCount_ == kMaxRuns) SendCopied();
            AscendC::DataCopyPad(pingPong_.Filling()[filled_], Global(from + at), Burst(bytes),
                                 AscendC::DataCopyPadExtParams<uint8_t>());
            filled_ += RoundUp(bytes, kBlockBytes);
            if (runCount_ > 0 && runs_[runCount_ - 1].End() == to + at &&
                runs_[runCount_ - 1].bytes % kBlockBytes == 0) {
                runs_[runCount_ - 1].bytes += bytes;
            } else {
                runs_[runCount_++] = {to + at, bytes};
            }
        }
    }

    // to[piece] = 0.
    __aicore__ __inline__ void Clear(GM_ADDR to, const Range& piece) {
        for (int64_t at = piece.begin; at < piece.end; at += kZeroBytes) {
            const auto bytes = static_cast<uint32_t>(Least<int64_t>(piece.end - at, kZeroBytes));
            if (cleared_.End() != to + at || cleared_.bytes + bytes > kZeroBytes) {
                SendCleared();
                cleared_.start = to + at;
            }
            cleared_.bytes += bytes;
        }
    }

    __aicore__ __inline__ void Finish() {
        SendCopied();
        SendCleared();
    }

private:
    static constexpr uint32_t kMaxRuns = 16;

    // Bytes of the target that wait to be written.
    struct Run {
        GM_ADDR start;
        uint32_t bytes;

        __aicore__ __inline__ GM_ADDR End() const { return start + bytes; }
    };

    __aicore__ __inline__ AscendC::GlobalTensor<uint8_t> Global(GM_ADDR at) const {
        AscendC::GlobalTensor<uint8_t> tensor;
        tensor.SetGlobalBuffer(at);
        return tensor;
    }

    __aicore__ __inline__ AscendC::DataCopyExtParams Burst(uint32_t bytes) const {
        return AscendC::DataCopyExtParams(1, bytes, 0, 0, 0);
    }

    __aicore__ __inline__ void SendCopied() {
        if (runCount_ == 0) return;
        const Bytes filled = pingPong_.Swap();
        for (uint32_t run = 0, at = 0; run < runCount_; at += RoundUp(runs_[run++].bytes, kBlockBytes)) {
            AscendC::DataCopyPad(Global(runs_[run].start), filled[at], Burst(runs_[run].bytes));
        }
        runCount_ = filled_ = 0;
    }

    __aicore__ __inline__ void SendCleared() {
        if (cleared_.bytes == 0) return;
        if (!hasZeros_) {
            AscendC::TBuf<AscendC::TPosition::VECOUT> buffer;
            pipe_.InitBuffer(buffer, kZeroBytes);
            AscendC::Duplicate(buffer.Get<float>(), 0.0f, static_cast<int32_t>(kZeroBytes / sizeof(float)));
            Order<AscendC::HardEvent::V_MTE3>();
            zeros_ = buffer.Get<uint8_t>();
            hasZeros_ = true;
        }
        AscendC::DataCopyPad(Global(cleared_.start), zeros_, Burst(cleared_.bytes));
        cleared_.bytes = 0;
    }

    AscendC::TPipe& pipe_;
    PingPong pingPong_;
    Run runs_[kMaxRuns] = {};
    uint32_t runCount_ = 0;
    uint32_t filled_ = 0;
    Bytes zeros_;
    bool hasZeros_ = false;
    Run cleared_{};
};

}  // namespace mindspeed_ops
