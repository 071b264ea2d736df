#include "copies.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "ascendc/copy.h"
#include "elements.h"
#include "footprint.h"

namespace mindspeed_sim {
namespace {

using AscendC::SliceInfo;

// Where each piece of a slice starts, in elements.
std::vector<Field> PiecesOf(const SliceInfo* slice, uint32_t dimensions, Field elementBytes, Site site) {
    std::vector<Field> starts = {0};
    Field pitch = 1;
    for (const SliceInfo* axis = slice; axis < slice + dimensions; pitch *= axis++->shapeValue) {
        const Field length = axis == slice ? axis->burstLen * kBlockBytes / elementBytes : 1,
                    step = length + axis->stride;
        const Field span = Field{axis->endIndex} + 1 - axis->startIndex;
        if (length == 0 || span < length || (span - length) % step != 0 || (axis != slice && axis->burstLen != 1))
            Fault("DataCopy: field out of range: a slice ends with a whole piece, and outer pieces have burstLen 1",
                  site);
        std::vector<Field> outer;
        for (Field index = axis->startIndex; index <= axis->endIndex; index += step) {
            for (const Field start : starts) outer.push_back(index * pitch + start);
        }
        starts = std::move(outer);
    }
    return starts;
}

}  // namespace

AscendC::DataCopyExtParams Extended(const AscendC::DataCopyParams& params, Site site) {
    if ((params.blockLen | params.srcStride | params.dstStride) >> 16 != 0)
        Fault("DataCopy: field out of range: the length and the gaps of DataCopyParams take 0 to 65535", site);
    return {params.blockCount, params.blockLen, params.srcStride, params.dstStride, 0};
}

void CopyBlocks(Pipe pipe, LocalAddress local, uint8_t* global, const AscendC::DataCopyParams& params, Site site) {
    AscendC::DataCopyExtParams bytes = Extended(params, site);
    bytes.blockLen *= kBlockBytes;
    (pipe == Pipe::kMte2 ? bytes.srcStride : bytes.dstStride) *= kBlockBytes;
    CopyInstruction copy = CopyOf(pipe, local, global, bytes, site);
    copy.wholeBlocks = true;
    Issue(copy);
}

void CopyPadded(LocalAddress local, uint8_t* global, const AscendC::DataCopyExtParams& params, Field leftBytes,
                Field rightBytes, Site site) {
    if (std::min(leftBytes, rightBytes) < 0 || std::max(leftBytes, rightBytes) > kBlockBytes)
        Fault("DataCopyPad: field out of range: the padding on a side takes up to 32 bytes", site);
    CopyInstruction copy = CopyOf(Pipe::kMte2, local, global, params, site, leftBytes + rightBytes);
    copy.leftPadding = leftBytes;
    copy.rightPadding = rightBytes;
    if (copy.bytes != 0) Issue(copy);
}

void CopySlices(Pipe pipe, LocalAddress local, uint8_t* global, const SliceInfo* localSlice,
                const SliceInfo* globalSlice, uint32_t dimensions, Field elementBytes, Site site) {
    const std::vector<Field> near = PiecesOf(localSlice, dimensions, elementBytes, site);
    const std::vector<Field> far = PiecesOf(globalSlice, dimensions, elementBytes, site);
    if (near.size() != far.size() || localSlice->burstLen != globalSlice->burstLen)
        Fault("DataCopy: field out of range: the two slices differ in their pieces", site);
    for (size_t piece = 0; piece < near.size(); ++piece) {
        CopyBlocks(pipe, {local.at + near[piece] * elementBytes, local.end}, global + far[piece] * elementBytes,
                   {1, localSlice->burstLen, 0, 0}, site);
    }
}

StreamedOutputs::StreamedOutputs(const Launch& launch) {
    constexpr uint64_t kLeastBytes = 8 << 20;
    // The cores of a mixed block hand their results on through global memory.
    if (launch.mixed) return;
    for (const Argument& output : launch.arguments) {
        // An argument that changes in place is an input too, and only a workspace has reserved bytes.
        const auto isRead = [&](const Argument& other) { return !other.writable && other.data == output.data; };
        if (output.bytes >= kLeastBytes && output.reserved == 0 &&
            std::none_of(launch.arguments.begin(), launch.arguments.end(), isRead))
            outputs_.push_back(&output);
    }
}

bool StreamedOutputs::Take(const CopyInstruction& copy) const {
    if (copy.pipe != Pipe::kMte3) return false;
    // Only a kernel that does nothing but copy writes bursts this long.
    constexpr int64_t kLongBurstBytes = 64 * 1024;
    return copy.bytes >= kLongBurstBytes || std::any_of(outputs_.begin(), outputs_.end(), [&](const Argument* output) {
               return copy.global >= output->data && copy.global < output->data + output->bytes;
           });
}

void CopyWithPadding(const CopyInstruction& copy, const Core& core) {
    const Footprint local = FootprintOf(copy);
    for (int64_t burst = 0; burst < copy.bursts; ++burst) {
        uint8_t* row = local.At(burst, 0);
        const auto fill = [&](int64_t byte, int64_t end) {
            for (; core.padValue && byte < end; ++byte) row[byte] = *core.padValue >> byte % 4 * 8;
        };
        fill(0, copy.leftPadding);
        std::memcpy(row + copy.leftPadding, copy.global + burst * copy.globalPitch, copy.bytes);
        fill(copy.leftPadding + copy.bytes, local.bytes);
    }
}

void CopyAtomically(const CopyInstruction& copy, Atomic atomic) {
    static std::mutex lock;
    const std::lock_guard guard(lock);
    for (int64_t burst = 0; burst < copy.bursts; ++burst) {
        JoinEachLane(atomic, copy.global + burst * copy.globalPitch, copy.local.at + burst * copy.localPitch,
                     copy.bytes / ElementBytes(atomic.type));
    }
}

}  // namespace mindspeed_sim
