// Copies between global memory and a core's own.
#pragma once

#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

// Stores that bypass the cache need not read their lines first. They suit whole lines only.
bool StreamedOut([[maybe_unused]] const CopyInstruction copy) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    if ((copy.bytes | copy.globalPitch | reinterpret_cast<uintptr_t>(copy.global)) % kCacheLineBytes != 0) return false;
    for (int64_t burst = 0; burst < copy.bursts; ++burst) {
        auto* dst = reinterpret_cast<float*>(copy.global + burst * copy.globalPitch);
        const uint8_t* src = copy.local.at + burst * copy.localPitch;
        for (int64_t done = 0; done < copy.bytes; done += sizeof(Vec), dst += kWidth) {
#if defined(CPU_CAPABILITY_AVX512)
            _mm512_stream_ps(dst, Vec::loadu(src + done));
#else
            _mm256_stream_ps(dst, Vec::loadu(src + done));
#endif
        }
    }
    return true;
#else
    return false;
#endif
}

// glibc's memcpy uses `rep movsb` at these sizes, which is slower on some CPUs and cannot prefetch for us.
void Copy(const CopyInstruction& copy, bool streams, Prefetcher& prefetcher) {
    if (streams && StreamedOut(copy)) return;
    prefetcher.Notice(copy);
    const bool inbound = copy.pipe == Pipe::kMte2;
    const int64_t bursts = copy.bursts, bytes = copy.bytes, globalPitch = copy.globalPitch;
    const int64_t dstPitch = inbound ? copy.localPitch : globalPitch,
                  srcPitch = inbound ? globalPitch : copy.localPitch;
    uint8_t* dst = inbound ? copy.local.at : copy.global;
    const uint8_t* src = inbound ? copy.global : copy.local.at;
    // No guess may have fetched these lines, and a CPU does not look past a burst or a page.
    constexpr int64_t kBytesAhead = 2048;
    const bool along = bursts == 1 || bytes > kBytesAhead;
    uintptr_t later = reinterpret_cast<uintptr_t>(copy.global) +
                      (along ? kBytesAhead : kBytesAhead / std::max(bytes, kCacheLineBytes) * globalPitch);
    for (int64_t burst = 0; burst < bursts; ++burst, dst += dstPitch, src += srcPitch, later += globalPitch) {
        int64_t done = 0;
        for (; done + kRepeatBytes <= bytes; done += kRepeatBytes) {
            for (int64_t byte = 0; byte < kRepeatBytes; byte += kCacheLineBytes) Prefetch(later + done + byte);
            for (int64_t byte = 0; byte < kRepeatBytes; byte += sizeof(Vec))
                std::memcpy(dst + done + byte, src + done + byte, sizeof(Vec));
        }
        for (; done + kBlockBytes <= bytes; done += kBlockBytes) {
            Prefetch(later + done);
            std::memcpy(dst + done, src + done, kBlockBytes);
        }
        if (done < bytes) std::memcpy(dst + done, src + done, bytes - done);
    }
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
