// Rows of logits and their labels, as the losses' kernels take them.
#pragma once

#include <cmath>

#include "op_kernel/loss/tiling.h"
#include "vocabulary.h"

namespace mindspeed_ops::loss {

inline int64_t CountRows(const Tensor& tensor) {
    return c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
}

// z = softcap * tanh(scale * (logits + bias) / softcap). A temperature divides both the scale and the cap.
struct Transform {
    Transform() = default;

    Transform(const char* op, const OptionalTensor& givenBias, double logitScale, double cap, double temperature = 1)
        : bias(givenBias ? OptionalTensor(Dense(*givenBias).to(at::kFloat)) : std::nullopt),
          scale(logitScale / temperature),
          softcap(cap / temperature) {
        TORCH_CHECK_VALUE(temperature > 0 && scale > 0 && std::isnormal(static_cast<float>(scale)) && softcap >= 0 &&
                              (softcap == 0 || std::isnormal(static_cast<float>(softcap))),
                          op, ": the scale, and any cap, over the temperature must be above zero and fit float32, got ",
                          logitScale, " and ", cap, " over ", temperature);
    }

    OptionalTensor bias;
    double scale = 1;
    double softcap = 0;
};

// Logits [..., V]. A slice of a batch along its tokens or its classes is read where it is, and others are copied.
struct Logits {
    explicit Logits(const Tensor& given, Transform givenTransform = {})
        : transform(std::move(givenTransform)),
          rows(CountRows(given)),
          classes(given.size(-1)),
          pitch(classes),
          batchRows(std::max<int64_t>(rows, 1)) {
        const Tensor plain = device::Plain(given);
        if (plain.is_contiguous() || !IsSlice(plain)) {
            span = Flat(plain);
            return;
        }
        pitch = plain.stride(-2);
        batchRows = plain.size(-2);
        if (plain.dim() == 3) batchStep = plain.stride(0) / pitch;
        span = plain.as_strided({((rows / batchRows - 1) * batchStep + batchRows - 1) * pitch + classes}, {1});
    }

    static bool IsSlice(const Tensor& logits) {
        if ((logits.dim() != 2 && logits.dim() != 3) || logits.stride(-1) != 1) return false;
        const int64_t pitch = logits.stride(-2);
        return pitch >= logits.size(-1) && pitch <= kMaxMatrixCols && logits.stride(0) % pitch == 0;
    }

    Transform transform;
    // It runs from the first row to the end of the last. RowsTiling explains the rest.
    Tensor span;
    int64_t rows;
    int64_t classes;
    int64_t pitch;
    int64_t batchRows;
    int64_t batchStep = 0;
};

// `picks` labels for each token. With none to pick, there may still be one that only masks the token.
struct Targets {
    Targets OfRows(int64_t first, int64_t rows) const {
        const int64_t each = std::max<int64_t>(picks, 1);
        return {labels ? OptionalTensor(labels->narrow(0, first * each, rows * each)) : labels, picks, ignoreIndex,
                vocabulary};
    }

    // They are flat.
    OptionalTensor labels;
    int64_t picks;
    int64_t ignoreIndex;
    Vocabulary vocabulary;
};

// Where a kernel writes the logits' gradient: dense rows, or its part of slabs that start `slabRows` rows apart.
struct Dlogits {
    Tensor span;
    int64_t slabRows = 0;
};

// Calls `launch` with the attributes that every kernel on rows of logits starts with.
template <typename Launch>
void WithRowsAttributes(const Logits& logits, const Targets& targets, const Launch& launch) {
    launch(logits.rows, logits.classes, targets.vocabulary.first, targets.vocabulary.all, logits.pitch,
           logits.batchRows, logits.batchStep, targets.picks, targets.ignoreIndex, logits.transform.scale,
           logits.transform.softcap);
}

}  // namespace mindspeed_ops::loss
