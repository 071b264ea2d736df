// Reading a call and the platform, and fitting tiles to the unified buffer.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../../op_kernel/common/layout.h"
#include "ceil_div.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace mindspeed_ops {

inline uint32_t PitchOf(int64_t cols) {
    return static_cast<uint32_t>(CeilDiv(cols, kPitchMultiple) * kPitchMultiple);
}

inline FloatType TypeOf(const gert::CompileTimeTensorDesc* tensor) {
    if (tensor->GetDataType() == ge::DT_BF16) return kBFloat16;
    return tensor->GetDataType() == ge::DT_FLOAT16 ? kFloat16 : kFloat32;
}

inline FloatType InputType(const gert::TilingContext* context, size_t input) {
    return context->GetOptionalInputShape(input) ? TypeOf(context->GetOptionalInputDesc(input)) : kAbsent;
}

inline FloatType OutputType(const gert::TilingContext* context, size_t output, bool wanted = true) {
    return wanted ? TypeOf(context->GetOutputDesc(output)) : kAbsent;
}

inline const gert::Shape& InputShape(const gert::TilingContext* context, size_t input) {
    return context->GetOptionalInputShape(input)->GetStorageShape();
}

struct Platform {
    explicit Platform(const gert::TilingContext* context) {
        const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
        uint64_t size = 0;
        platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, size);
        bufferBytes = static_cast<int64_t>(size);
        vectorCores = platform.GetCoreNumAiv();
        systemWorkspaceBytes = platform.GetLibApiWorkSpaceSize();
    }

    int64_t bufferBytes;
    int64_t vectorCores;
    int64_t systemWorkspaceBytes;
};

inline ge::graphStatus SetLaunch(gert::TilingContext* context, int64_t blocks, int64_t workspaceBytes = 0) {
    context->GetWorkspaceSizes(1)[0] = workspaceBytes > 0 ? Platform(context).systemWorkspaceBytes + workspaceBytes : 0;
    return context->SetBlockDim(static_cast<uint32_t>(blocks));
}

// Tiling lists what its kernel allocates, and gets back the largest tile that fits.
class BufferPlan {
public:
    explicit BufferPlan(const Platform& platform) : capacity_(platform.bufferBytes) {}

    // A TileReader or a TileWriter. An absent tensor takes nothing.
    BufferPlan& Read(FloatType type) { return Stream(type, readers_); }
    BufferPlan& Write(FloatType type) { return Stream(type, writers_); }

    // Floats: as many as a tile has, as one of its rows has, this many for each of its rows, or just this many.
    BufferPlan& Tiles(int64_t count) { return Add(tileFloats_, count); }
    BufferPlan& Rows(int64_t count) { return Add(rowFloats_, count); }
    BufferPlan& PerRow(int64_t count) { return Add(perRowFloats_, count); }
    BufferPlan& Floats(int64_t count) { return Add(fixedFloats_, count); }
    BufferPlan& RowDots() { return Add(rowDots_, 1); }

    // The tallest tile of this width, up to `maxRows`. It has no rows if none fits.
    TileShape Tallest(int64_t cols, int64_t maxRows) const {
        // Below this, short copies and instructions cost more than a second tile in flight gains.
        constexpr uint32_t kEfficientElements = 6144;
        if (cols > kMaxTileCols) return {};
        const TileShape deep = TallestAt(cols, maxRows, MaxDepth(1));
        const TileShape shallow = TallestAt(cols, maxRows, 1);
        return deep.rows * deep.pitch < kEfficientElements && shallow.rows > deep.rows ? shallow : deep;
    }

    // The widest tile of one row. Its width keeps copies on the 512-byte boundaries where they run fastest.
    TileShape Widest() const {
        constexpr uint32_t step = 256;
        TileShape shape{1, kMaxTileCols / step * step, kMaxTileCols / step * step, MaxDepth(2)};
        while (Bytes(shape) > capacity_) shape.pitch = shape.cols -= step;
        return shape;
    }

private:
    BufferPlan& Add(int64_t& total, int64_t count) {
        total += count;
        return *this;
    }

    BufferPlan& Stream(FloatType type, int64_t& streams) {
        if (type == kAbsent) return *this;
        ++streams;
        return Add(streamBytes_, type == kFloat32 ? 4 : 2);
    }

    // Two pipes have eight event ids between them. Every buffer of a stream holds one, and Load and Store borrow one.
    uint32_t MaxDepth(int64_t perRowStreams) const {
        return 2 * std::max(readers_, writers_) + perRowStreams < 8 ? 2 : 1;
    }

    TileShape TallestAt(int64_t cols, int64_t maxRows, uint32_t depth) const {
        const auto rows = static_cast<uint32_t>(std::clamp<int64_t>(maxRows, 1, kMaxTileRows));
        TileShape shape{rows, static_cast<uint32_t>(cols), PitchOf(cols), depth};
        while (shape.rows > 0 && Bytes(shape) > capacity_) --shape.rows;
        return shape;
    }

    int64_t Bytes(const TileShape& shape) const {
        const int64_t elements = int64_t{shape.rows} * shape.pitch;
        const int64_t dotFloats = shape.pitch <= kNarrowCols ? shape.rows * kRepeatFloats : kFoldFloats;
        const int64_t floats = tileFloats_ * (elements + kBankSkewFloats) + rowFloats_ * shape.pitch +
                               perRowFloats_ * PitchOf(shape.rows) + rowDots_ * dotFloats + fixedFloats_;
        return streamBytes_ * shape.depth * elements + floats * 4;
    }

    int64_t capacity_;
    int64_t readers_ = 0;
    int64_t writers_ = 0;
    int64_t streamBytes_ = 0;
    int64_t tileFloats_ = 0;
    int64_t rowFloats_ = 0;
    int64_t perRowFloats_ = 0;
    int64_t fixedFloats_ = 0;
    int64_t rowDots_ = 0;
};

}  // namespace mindspeed_ops
