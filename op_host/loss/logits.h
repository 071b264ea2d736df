// What the operators on rows of logits share: their first inputs and attributes, and the layout of their gradient.
#pragma once

#include "../../op_kernel/common/soft_cap_tiling.h"
#include "../common/op_def.h"
#include "../common/row_tiles.h"
#include "slabs.h"

namespace mindspeed_ops::loss {

struct LossTypes {
    ge::DataType logits;
    ge::DataType gradient;
    ge::DataType labels = ge::DT_INT64;
    ge::DataType wide = ge::DT_FLOAT;
};

// With the 16-bit gradients of float logits, which the cube takes.
inline std::vector<LossTypes> Combinations(std::vector<ge::DataType> labelTypes = {ge::DT_INT32, ge::DT_INT64}) {
    std::vector<LossTypes> all;
    for (const ge::DataType labels : labelTypes) {
        for (const ge::DataType type : {ge::DT_BF16, ge::DT_FLOAT16, ge::DT_FLOAT}) {
            all.push_back({type, type, labels});
            if (type != ge::DT_FLOAT) all.push_back({ge::DT_FLOAT, type, labels});
        }
    }
    return all;
}

// `logits` is the flat span from the first row to the end of the last. RowsTiling explains the attributes.
enum RowsInput : size_t { kLogits, kLabels, kRowsInputs };
enum RowsAttribute : size_t {
    kRows,
    kClasses,
    kFirstClass,
    kAllClasses,
    kPitch,
    kRowsInBatch,
    kBatchStep,
    kPicks,
    kIgnoreIndex,
    kScale,
    kSoftcap,
    kRowsAttributes,
};
// An operator that writes the logits' gradient has this one next. Zero asks for dense rows in place of slabs.
enum GradientAttribute : size_t { kSlabRows = kRowsAttributes, kGradientAttributes };

class RowsDef : public TypedOpDef<LossTypes> {
protected:
    explicit RowsDef(const char* name, const char* first = "logits") : TypedOpDef(name, Combinations()) {
        Required(first, &LossTypes::logits);
        Optional("labels", &LossTypes::labels);
        for (const char* attribute : {"rows", "classes", "first_class", "all_classes", "pitch", "batch_rows",
                                      "batch_step", "picks", "ignore_index"})
            Attr(attribute).Int();
        for (const char* attribute : {"scale", "softcap"}) Attr(attribute).Float();
    }

    void Gradient() {
        Attr("slab_rows").Int();
        Result("dlogits", &LossTypes::gradient);
    }
};

template <typename Context>
int64_t IntOf(const Context* context, size_t attribute) {
    return *context->GetAttrs()->GetInt(attribute);
}

template <typename Context>
float FloatOf(const Context* context, size_t attribute) {
    return *context->GetAttrs()->GetFloat(attribute);
}

template <typename Context>
Slabs GradientSlabs(const Context* context) {
    const int64_t classes = IntOf(context, kClasses);
    return IntOf(context, kSlabRows) > 0 ? SlabsOf(classes) : Slabs{1, classes, classes};
}

// It runs from this launch's first row in the first slab to its last row in the last.
inline gert::Shape GradientShape(const gert::InferShapeContext* context) {
    const Slabs slabs = GradientSlabs(context);
    return gert::Shape({(slabs.count - 1) * IntOf(context, kSlabRows) + IntOf(context, kRows), slabs.pitch});
}

inline ge::graphStatus InferGradientShape(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = GradientShape(context);
    return ge::GRAPH_SUCCESS;
}

// This leaves out the tile, the bias and the gradient.
inline RowsTiling ReadRows(const gert::TilingContext* context) {
    RowsTiling tiling{};
    tiling.rows = IntOf(context, kRows);
    tiling.classes = IntOf(context, kClasses);
    tiling.firstClass = IntOf(context, kFirstClass);
    tiling.allClasses = IntOf(context, kAllClasses);
    tiling.pitch = IntOf(context, kPitch);
    tiling.batchRows = IntOf(context, kRowsInBatch);
    tiling.batchStep = IntOf(context, kBatchStep);
    tiling.picks = IntOf(context, kPicks);
    tiling.ignoreIndex = IntOf(context, kIgnoreIndex);
    if (context->GetOptionalInputShape(kLabels))
        tiling.labelBytes = context->GetOptionalInputDesc(kLabels)->GetDataType() == ge::DT_INT32 ? 4 : 8;
    tiling.form = {InputType(context, kLogits), kAbsent, FloatOf(context, kScale), FloatOf(context, kSoftcap)};
    return tiling;
}

inline void ReadGradient(const gert::TilingContext* context, size_t output, RowsTiling& tiling) {
    tiling.gradientType = OutputType(context, output);
    tiling.slabs = GradientSlabs(context);
    tiling.slabRows = IntOf(context, kSlabRows);
}

// A LogitsReader for each form, and their one SoftCap.
inline BufferPlan ReadingBuffers(const Platform& platform, std::initializer_list<LogitsForm> forms) {
    BufferPlan buffers(platform);
    bool caps = false;
    for (const LogitsForm& form : forms) {
        buffers.Read(form.type).Read(form.biasType);
        caps |= form.softcap != 0;
    }
    buffers.Floats(kSoftCapTiles * (kRepeatFloats + 2 * kBankSkewFloats) + kPitchMultiple);
    return caps ? buffers.Tiles(kSoftCapTiles).Floats(kMaxBitsFloats + kSelectScratchFloats) : buffers;
}

}  // namespace mindspeed_ops::loss
