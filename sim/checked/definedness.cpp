#include "definedness.h"

#include <cstring>

#include "core/elements.h"
#include "core/vector_unit.h"

namespace mindspeed_sim {
namespace {

constexpr uint32_t kUndefined = UINT32_MAX;

bool AllZero(const uint8_t* at, int64_t bytes) {
    return bytes <= 0 || (*at == 0 && std::memcmp(at, at + 1, bytes - 1) == 0);
}

}  // namespace

void Definedness::Reset(const uint8_t* memory, int64_t bytes) {
    base_ = memory;
    selects_ = false;
    reach_ = 0;
    shadow_.assign(bytes, 0xFF);
    std::fill_n(&shadow_[kCompareBits], kBlockBytes, 0);
}

void Definedness::Reach(const uint8_t* end) {
    if (end - base_ <= kUnifiedBufferBytes) reach_ = std::max(reach_, end - base_);
}

int64_t Definedness::JunkAtEnd(const uint8_t* at, int64_t bytes) {
    int64_t junk = 0;
    while (junk < bytes && *Shadow(at + bytes - 1 - junk) != 0) ++junk;
    return junk;
}

void Definedness::Mark(const uint8_t* at, int64_t bytes, bool defined) {
    Reach(at + bytes);
    std::memset(Shadow(at), defined ? 0 : 0xFF, bytes);
}

void Definedness::Require(const uint8_t* at, int64_t bytes, const Access& access) {
    if (!AllZero(Shadow(at), bytes)) {
        const int64_t offset =
            std::find_if(Shadow(at), Shadow(at + bytes), [](uint8_t bits) { return bits != 0; }) - shadow_.data();
        access.Fail("the value at byte " + std::to_string(offset) +
                    " of the unified buffer depends on uninitialised memory");
    }
}

template <typename Dst, typename Src>
void Definedness::Elementwise(const Footprints& all, bool readsDst) {
    const Footprint& second = all.src1.Empty() ? all.src0 : all.src1;
    const int64_t lanes = all.dst.bytes / sizeof(Dst);
    const bool adjacent =
        all.dst.blockStep == kBlockBytes && all.src0.blockStep == kBlockBytes && second.blockStep == kBlockBytes;
    const int64_t run = adjacent ? lanes : kBlockBytes / std::max(sizeof(Dst), sizeof(Src));
    const Dst kept = readsDst ? Dst(kUndefined) : 0;
    for (int64_t repeat = 0; repeat < all.dst.repeats; ++repeat) {
        for (int64_t first = 0; first < lanes; first += run) {
            Dst* dst = Shadow<Dst>(all.dst.At(repeat, first * sizeof(Dst)));
            const Src* a = Shadow<Src>(all.src0.At(repeat, first * sizeof(Src)));
            const Src* b = Shadow<Src>(second.At(repeat, first * sizeof(Src)));
            const int64_t count = std::min(run, lanes - first);
            // Most runs hold no junk. These two loops become SIMD even where dst is a source.
            Src junk = 0;
            for (int64_t lane = 0; lane < count; ++lane) junk |= a[lane] | b[lane];
            if (junk == 0) {
                for (int64_t lane = 0; lane < count; ++lane) dst[lane] = (dst[lane] & kept) ? Dst(kUndefined) : 0;
                continue;
            }
            for (int64_t lane = 0; lane < count; ++lane)
                dst[lane] = (a[lane] | b[lane] | (dst[lane] & kept)) ? Dst(kUndefined) : 0;
        }
    }
}

// For the casts between sizes that are too rare to have a loop of their own.
void Definedness::Cast(const VectorInstruction& in) {
    const uint32_t from = ElementBits(in.src0.type), to = ElementBits(in.dst.type);
    // Both int4s of a byte go together.
    const int64_t together = std::min(from, to) == 4 ? 2 : 1;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t lane = 0; lane < in.lanes; lane += together) {
            Mark(in.dst.address.at + BitOf(in.dst, repeat, lane) / 8, together * to / 8,
                 AllZero(Shadow(in.src0.address.at + BitOf(in.src0, repeat, lane) / 8), together * from / 8));
        }
    }
}

// Bit by bit, since these combine the results of comparisons. A known 0 decides an And, and a known 1 an Or.
void Definedness::Logic(const VectorInstruction& in, const Footprints& all) {
    const uint8_t flip = in.op == VectorOp::kOr ? 0xFF : 0;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t first = 0; first < all.dst.bytes; first += kBlockBytes) {
            const uint8_t *a = all.src0.At(repeat, first), *b = all.src1.Empty() ? a : all.src1.At(repeat, first);
            const uint8_t *junkA = Shadow(a), *junkB = Shadow(b);
            uint8_t* dst = Shadow(all.dst.At(repeat, first));
            for (int64_t i = 0; i < std::min<int64_t>(kBlockBytes, all.dst.bytes - first); ++i)
                dst[i] = (junkA[i] & junkB[i]) | (junkA[i] & (b[i] ^ flip)) | (junkB[i] & (a[i] ^ flip));
        }
    }
}

template <typename T>
void Definedness::Compare(const Footprints& all) {
    const Footprint& second = all.src1.Empty() ? all.src0 : all.src1;
    for (int64_t repeat = 0; repeat < all.dst.repeats; ++repeat) {
        for (int64_t byte = 0; byte < all.dst.bytes; ++byte) {
            const T* a = Shadow<T>(all.src0.At(repeat, byte * 8 * sizeof(T)));
            const T* b = Shadow<T>(second.At(repeat, byte * 8 * sizeof(T)));
            uint8_t bits = 0;
            for (int lane = 0; lane < 8; ++lane) bits |= ((a[lane] | b[lane]) != 0) << lane;
            *Shadow(all.dst.At(repeat, byte)) = bits;
        }
    }
}

// Junk on the side that is not chosen does not reach dst.
template <typename T>
void Definedness::Select(const Footprints& all) {
    for (int64_t repeat = 0; repeat < all.dst.repeats; ++repeat) {
        for (int64_t first = 0; first < all.dst.bytes; first += 8 * sizeof(T)) {
            const uint8_t* bits = all.bits.At(repeat, first / (8 * sizeof(T)) % all.bits.bytes);
            const T* a = Shadow<T>(all.src0.At(repeat, first));
            const T* b = all.src1.Empty() ? nullptr : Shadow<T>(all.src1.At(repeat, first));
            T* dst = Shadow<T>(all.dst.At(repeat, first));
            for (int64_t lane = 0; lane < std::min<int64_t>(8, (all.dst.bytes - first) / sizeof(T)); ++lane) {
                const T* chosen = *bits >> lane & 1 ? a : b;
                dst[lane] = (*Shadow(bits) >> lane & 1) || (chosen && chosen[lane]) ? T(kUndefined) : 0;
            }
        }
    }
}

void Definedness::Reduce(const VectorInstruction& in, const Footprints& all) {
    const int64_t group = ReducedLanes(in) * ElementBytes(in.src0.type), bytes = ResultBytes(in);
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t first = 0; first < all.src0.bytes; first += group) {
            const Footprint joined{
                {all.src0.At(repeat, first)}, 1, 0, std::min(group, all.src0.bytes - first), all.src0.blockStep};
            bool defined = true;
            joined.ForEachRun([&](const uint8_t* at, int64_t count) { defined &= AllZero(Shadow(at), count); });
            Mark(all.dst.At(repeat, first / group * bytes), bytes, defined);
        }
    }
}

// What only moves elements moves their shadows too. The offsets or bits that steer it must be known.
void Definedness::Rearrange(VectorInstruction in, const Footprints& all, const Access& access) {
    all.src1.ForEachRun([&](const uint8_t* at, int64_t bytes) { Require(at, bytes, access); });
    all.bits.ForEachRun([&](const uint8_t* at, int64_t bytes) {
        const int last = (1 << in.lanes % 8) - 1;
        Require(at, bytes - (last != 0 && (*Shadow(at + bytes - 1) & last) == 0), access);
    });
    if (all.dst.Empty() && in.blocks == nullptr) return;
    static const VectorUnit unit = SelectVectorUnit();
    Prefetcher idle;
    in.dst.address.at = Shadow(in.dst.address.at);
    in.src0.address.at = Shadow(in.src0.address.at);
    LocalAddress blocks[2 * kListedBlocks];
    for (int64_t i = 0; in.blocks && i < 2 * kListedBlocks; ++i) blocks[i].at = Shadow(in.blocks[i].at);
    in.blocks = blocks;
    unit.compute(in, idle);
}

void Definedness::KeepSelectScratchFree(const VectorInstruction& in, const Footprints& all, const Access& access) {
    selects_ |= IsSelect(in.op) && !ReusesBits(in);
    for (const Footprint* footprint : {&all.dst, &all.src0, &all.src1, &all.bits}) {
        if (!footprint->Empty()) Reach(footprint->address.end);
    }
    if (selects_ && reach_ > kUnifiedBufferBytes - kSelectScratchBytes) {
        access.Fail("buffer overflow: a buffer reaches byte " + std::to_string(reach_) +
                    ", and Select overwrites the last 8 KiB of the unified buffer");
    }
}

void Definedness::Propagate(const VectorInstruction& in, const Footprints& all, const Access& access) {
    if (in.blocks) return Rearrange(in, all, access);
    if (all.dst.Empty() && all.bits.Empty()) return;
    KeepSelectScratchFree(in, all, access);
    const bool wideSource = ElementBytes(in.src0.type) == 4;
    if (IsCompare(in.op)) return wideSource ? Compare<uint32_t>(all) : Compare<uint16_t>(all);
    if (IsSelect(in.op)) return wideSource ? Select<uint32_t>(all) : Select<uint16_t>(all);
    if (IsReduction(in.op)) return Reduce(in, all);
    switch (in.op) {
        case VectorOp::kSort32:
        case VectorOp::kMrgSort:
            // Junk could be NaN, and would decide where every other entry goes.
            for (const Footprint& source : {all.src0, all.src1})
                source.ForEachRun([&](const uint8_t* at, int64_t bytes) { Require(at, bytes, access); });
            [[fallthrough]];
        case VectorOp::kDuplicate:
        case VectorOp::kCreateVecIndex:
            return all.dst.ForEachRun([this](const uint8_t* at, int64_t bytes) { Mark(at, bytes, true); });
        case VectorOp::kDataCopy:
        case VectorOp::kCopy:
        case VectorOp::kBrcb:
        case VectorOp::kGather:
        case VectorOp::kGatherMask:
        case VectorOp::kGatherb:
        case VectorOp::kGetCmpMask:
        case VectorOp::kTranspose:
        case VectorOp::kTransposeImage:
            return Rearrange(in, all, access);
        case VectorOp::kAnd:
        case VectorOp::kOr:
        case VectorOp::kNot:
            return Logic(in, all);
        default:
            if (std::max(in.dst.type, in.src0.type) >= Element::kInt8) return Cast(in);
            const bool readsDst = ReadsDestination(in.op);
            if (ElementBytes(in.dst.type) == 4) {
                return wideSource ? Elementwise<uint32_t, uint32_t>(all, readsDst)
                                  : Elementwise<uint32_t, uint16_t>(all, readsDst);
            }
            return wideSource ? Elementwise<uint16_t, uint32_t>(all, readsDst)
                              : Elementwise<uint16_t, uint16_t>(all, readsDst);
    }
}

}  // namespace mindspeed_sim
