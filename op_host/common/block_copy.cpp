// MindspeedBlockGather and MindspeedBlockTransfer: definitions, shape inference and tiling.
//
// A pool is the bytes from the start of its first block to the end of its last, with three attributes for its layout.
#include <string>

#include "../../op_kernel/common/block_copy/tiling.h"
#include "id_list.h"
#include "op_def.h"

namespace mindspeed_ops {
namespace {

struct BlockTypes {
    ge::DataType id;
    ge::DataType length;
    ge::DataType bytes = ge::DT_UINT8;
};

// Both operators start with two pools and their ids.
enum SharedInput : size_t { kFirstPool, kSecondPool, kIds, kSharedInputs };
constexpr size_t kPoolAttributes = 3;
constexpr size_t kSharedAttributes = 2 * kPoolAttributes;

PoolLayout LayoutOf(const gert::RuntimeAttrs* attributes, size_t pool) {
    const auto at = [&](size_t index) { return *attributes->GetInt(pool * kPoolAttributes + index); };
    return {at(0), at(1), at(2)};
}

// This tells whether the input holds this many blocks of the layout.
bool Holds(const gert::TilingContext* context, size_t pool, const PoolLayout& layout, int64_t blocks) {
    if (blocks < 0 || layout.bytes < 0 || layout.stride < 0) return false;
    return blocks == 0 || (blocks - 1) * layout.stride + layout.bytes <= InputShape(context, pool).GetShapeSize();
}

ge::graphStatus LaunchFor(gert::TilingContext* context, int64_t bytes) {
    // Less than this copies below the full rate.
    constexpr int64_t kMinCoreBytes = 16 * 1024;
    return SetLaunch(context, std::clamp<int64_t>(bytes / kMinCoreBytes, 1, Platform(context).vectorCores));
}

namespace gather {

enum Input : size_t { kLengths = kSharedInputs };
enum Attribute : size_t { kBlockTokens = kSharedAttributes };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    const gert::Shape& ids = *context->GetRequiredInputShape(kIds);
    for (size_t pool : {kFirstPool, kSecondPool}) {
        *context->GetOutputShape(pool) = gert::Shape({ids.GetShapeSize() * LayoutOf(context->GetAttrs(), pool).bytes});
    }
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    BlockGatherTiling& tiling = *context->GetTilingData<BlockGatherTiling>();
    tiling.first = LayoutOf(context->GetAttrs(), kFirstPool);
    tiling.second = LayoutOf(context->GetAttrs(), kSecondPool);
    tiling.ids = InputShape(context, kIds).GetShapeSize();
    tiling.idBytes = IdBytes(context, kIds);
    tiling.lengthBytes = IdBytes(context, kLengths);
    tiling.tableWidth = InputShape(context, kIds).GetDim(1);
    tiling.blockTokens = *context->GetAttrs()->GetInt(kBlockTokens);
    if (!Holds(context, kFirstPool, tiling.first, tiling.first.blocks) ||
        !Holds(context, kSecondPool, tiling.second, tiling.second.blocks) || tiling.blockTokens < 1) {
        return ge::GRAPH_FAILED;
    }
    return LaunchFor(context, tiling.ids * (tiling.first.bytes + tiling.second.bytes));
}

}  // namespace gather

namespace transfer {

enum Attribute : size_t { kStaged = kSharedAttributes };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = *context->GetRequiredInputShape(kSecondPool);
    return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tiling(gert::TilingContext* context) {
    BlockTransferTiling& tiling = *context->GetTilingData<BlockTransferTiling>();
    tiling.src = LayoutOf(context->GetAttrs(), kFirstPool);
    tiling.dst = LayoutOf(context->GetAttrs(), kSecondPool);
    tiling.pairs = InputShape(context, kIds).GetDim(0);
    tiling.idBytes = IdBytes(context, kIds);
    tiling.staged = *context->GetAttrs()->GetBool(kStaged);
    if (!Holds(context, kFirstPool, tiling.src, tiling.staged ? tiling.pairs : tiling.src.blocks) ||
        !Holds(context, kSecondPool, tiling.dst, tiling.dst.blocks) || tiling.src.bytes != tiling.dst.bytes) {
        return ge::GRAPH_FAILED;
    }
    return LaunchFor(context, tiling.pairs * tiling.dst.bytes);
}

}  // namespace transfer

class PoolsDef : public TypedOpDef<BlockTypes> {
protected:
    using TypedOpDef::TypedOpDef;

    void Pool(const std::string& name) {
        Required(name.c_str(), &BlockTypes::bytes);
        for (const char* field : {"_blocks", "_bytes", "_stride"}) Attr((name + field).c_str()).Int();
    }
};

struct MindspeedBlockGather : PoolsDef {
    explicit MindspeedBlockGather(const char* name)
        : PoolsDef(name, {{ge::DT_INT32, ge::DT_INT32},
                          {ge::DT_INT32, ge::DT_INT64},
                          {ge::DT_INT64, ge::DT_INT32},
                          {ge::DT_INT64, ge::DT_INT64}}) {
        Pool("first");
        Pool("second");
        Required("ids", &BlockTypes::id);
        Optional("lengths", &BlockTypes::length);
        Attr("block_tokens").Int();
        Result("first_gathered", &BlockTypes::bytes);
        Result("second_gathered", &BlockTypes::bytes);
        Implement(gather::InferShape, gather::Tiling);
    }
};

struct MindspeedBlockTransfer : PoolsDef {
    explicit MindspeedBlockTransfer(const char* name)
        : PoolsDef(name, {{ge::DT_INT32, ge::DT_INT32}, {ge::DT_INT64, ge::DT_INT64}}) {
        Pool("src");
        Pool("dst");
        Required("mapping", &BlockTypes::id);
        Attr("staged").Bool();
        Result("dst", &BlockTypes::bytes);
        Implement(transfer::InferShape, transfer::Tiling);
    }
};

}  // namespace

OP_ADD(MindspeedBlockGather);
OP_ADD(MindspeedBlockTransfer);

}  // namespace mindspeed_ops
