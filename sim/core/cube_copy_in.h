// What Nd2Nz moves. Only cube_unit.cpp includes this, once for each instruction set.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>

#include "cube_unit.h"
#include "prefetch.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// Moves the next cache line of the first rows. Rows lie too far apart for the CPU to guess the later ones.
template <int64_t rows, int64_t rowsAhead>
C10_ALWAYS_INLINE void MovePiece(PendingCopy& copy) {
    const int64_t pitch = copy.pitch, blockStep = copy.blockStep, done = copy.done;
    const uint8_t* src = copy.src + done;
    uint8_t* dst = copy.dst + done / kBlockBytes * blockStep;
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; row += 2, src += 2 * pitch, dst += 2 * kBlockBytes) {
        for (const int64_t later : {rowsAhead, rowsAhead + 1})
            Prefetch(reinterpret_cast<uintptr_t>(src) + later * pitch);
#if defined(CPU_CAPABILITY_AVX512)
        const __m512i upper = _mm512_loadu_si512(src), lower = _mm512_loadu_si512(src + pitch);
        _mm512_storeu_si512(dst, _mm512_shuffle_i64x2(upper, lower, 0x44));
        _mm512_storeu_si512(dst + blockStep, _mm512_shuffle_i64x2(upper, lower, 0xEE));
#else
#pragma GCC unroll 4
        for (int64_t i = 0; i < 4; ++i)
            std::memcpy(dst + i / 2 * blockStep + i % 2 * kBlockBytes, src + i % 2 * pitch + i / 2 * kBlockBytes,
                        kBlockBytes);
#endif
    }
    copy.done = done + kCacheLineBytes;
    if (copy.done < copy.bytes) return;
    copy.src += rows * pitch, copy.dst += rows * kBlockBytes;
    copy.rows -= rows, copy.done = 0;
}

// A product calls this after each fractal of k. A piece this small fits in the shadow of its arithmetic.
C10_ALWAYS_INLINE void AdvanceCopies(PendingCopies& pending) {
    if (pending.Size() == 0) return;
    PendingCopy& copy = pending.Oldest();
    MovePiece<2, 4>(copy);
    if (copy.rows == 0) pending.Pop();
}

// A row's blocks tend to share one cache set, so taller pieces are faster.
void FinishCopies(PendingCopies& pending, uint32_t count) {
    constexpr int64_t kTall = 8;
    for (; count > 0; --count, pending.Pop()) {
        PendingCopy copy = pending.Oldest();
        while (copy.done != 0 || copy.rows % kTall != 0) MovePiece<2, kTall>(copy);
        while (copy.rows != 0) MovePiece<kTall, kTall>(copy);
    }
}

void CopyIn(const FractalCopy& copy, PendingCopies& pending) {
    if (copy.rows <= 0 || copy.cols <= 0) return;
    const int64_t bytes = copy.cols * 2, pitch = copy.globalPitch * 2;
    const int64_t rowStep = copy.rowStride * kBlockBytes, blockStep = copy.blockStride * kBlockBytes;
    const int64_t pairedRows = copy.rowStride == 1 ? copy.rows / 2 * 2 : 0;
    const int64_t wholeLines = bytes / kCacheLineBytes * kCacheLineBytes;
    const int64_t reach = (copy.rows - 1) * rowStep + (Fractals(copy.cols) - 1) * blockStep + kBlockBytes;
    // What the pieces leave over moves at once, and so after earlier copies to the same place.
    if (pairedRows < copy.rows || wholeLines < bytes) FinishCopies(pending, pending.Writing(copy.local.at, reach));
    for (int64_t row = wholeLines < bytes ? 0 : pairedRows; row < copy.rows; ++row) {
        for (int64_t done = row < pairedRows ? wholeLines : 0; done < bytes; done += kBlockBytes) {
            uint8_t* block = copy.local.at + row * rowStep + done / kBlockBytes * blockStep;
            if (done + kBlockBytes <= bytes) {
                std::memcpy(block, copy.global + row * pitch + done, kBlockBytes);
            } else {
                std::memset(block, 0, kBlockBytes);
                std::memcpy(block, copy.global + row * pitch + done, bytes - done);
            }
        }
    }
    if (pairedRows == 0 || wholeLines == 0) return;
    if (pending.Size() == PendingCopies::kCapacity) FinishCopies(pending, 1);
    pending.Push({copy.global, copy.local.at, copy.local.at + reach, pairedRows, wholeLines, pitch, blockStep, 0});
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
