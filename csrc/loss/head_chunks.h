// An LM head, a chunk of tokens at a time. For each chunk, logits = hidden weight^T. A row function reads those and may
// write their gradient, which two more products carry on to hidden and weight, and a third to the bias.
#pragma once

#include "gemm/gemm.h"
#include "logits.h"
#include "module.h"
#include "op_host/loss/slabs.h"
#include "partials.h"

namespace mindspeed_ops::loss {

// The tokens from `first` on.
struct Chunk {
    int64_t first;
    int64_t rows;

    Tensor Of(const Tensor& tensor) const { return tensor.narrow(0, first, rows); }
    OptionalTensor Of(const OptionalTensor& tensor) const { return tensor ? OptionalTensor(Of(*tensor)) : tensor; }
    Targets Of(const Targets& targets) const { return targets.OfRows(first, rows); }
};

inline void CheckChunkSize(const char* op, const c10::SymInt& chunkSize) {
    TORCH_CHECK_VALUE(chunkSize > 0, op, ": chunk_size must be above zero, got ", chunkSize);
}

class Head {
public:
    Head(const char* name, const Tensor& givenHidden, const Tensor& givenWeight, Transform transform, int64_t chunkSize)
        : op(name),
          hidden(Rows(givenHidden)),
          weight(Dense(givenWeight).to(hidden.scalar_type())),
          chunkRows(std::min(chunkSize, hidden.size(0))),
          transform_(std::move(transform)),
          pitch_(CeilDiv(Classes(), kLineFloats) * kLineFloats),
          logits_(Output(hidden, {chunkRows * pitch_}, at::kFloat)) {}

    int64_t Classes() const { return weight.size(0); }

    // They are float32, and last until the next call of this or of Borrow.
    Logits Project(const Chunk& chunk) const {
        const Tensor logits = Borrow({chunk.rows, pitch_}).narrow(1, 0, Classes());
        gemm::Run(op, {{chunk.Of(hidden), weight.t(), logits}});
        return Logits(logits, transform_);
    }

    // Floats that take the logits' memory if they fit.
    Tensor Borrow(at::IntArrayRef shape) const {
        const int64_t count = c10::multiply_integers(shape);
        return (count <= logits_.numel() ? logits_.narrow(0, 0, count) : Output(hidden, {count}, at::kFloat))
            .view(shape);
    }

    const char* const op;
    const Tensor hidden;
    const Tensor weight;
    const int64_t chunkRows;

private:
    static constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);

    Transform transform_;
    int64_t pitch_;
    Tensor logits_;
};

// Room for the logits' gradient of so many tokens.
inline Tensor NewSlabs(const Tensor& hidden, const c10::SymInt& tokens, int64_t classes) {
    const Slabs slabs = SlabsOf(classes);
    return Output(hidden, {slabs.count, tokens, slabs.pitch}, hidden.scalar_type());
}

// Slabs of one width, as a batch of matrices [slabs, tokens, classes] for a GEMM.
struct SlabBatch {
    Tensor dlogits;
    int64_t firstClass;

    int64_t Count() const { return dlogits.size(0); }

    // The slabs' rows of a matrix [V, n]. A result that is not wanted stays as it is.
    Tensor RowsOf(const Tensor& matrix) const {
        if (matrix.numel() == 0) return matrix;
        return matrix.narrow(0, firstClass, Count() * dlogits.size(2)).view({Count(), dlogits.size(2), matrix.size(1)});
    }

    gemm::Gemm WeightProduct(const Tensor& hidden, const Tensor& dweight, bool adds = false) const {
        const Tensor d = RowsOf(dweight);
        return {dlogits.mT(), hidden.expand({Count(), -1, -1}), d, adds ? OptionalTensor(d) : std::nullopt};
    }
};

// The whole slabs, and then the classes that are left over, if any are.
inline std::vector<SlabBatch> BatchesOf(const Tensor& dlogits, int64_t classes) {
    const Slabs slabs = SlabsOf(classes);
    std::vector<SlabBatch> batches{{dlogits.narrow(2, 0, slabs.classes), 0}};
    if (const int64_t whole = slabs.count * slabs.classes; whole < classes)
        batches.push_back({dlogits.narrow(0, slabs.count - 1, 1).narrow(2, slabs.classes, classes - whole), whole});
    return batches;
}

// One that is not wanted has no elements. With several chunks, the weight's and the bias's are float32.
struct HeadGradients {
    Tensor hidden;
    Tensor weight;
    Tensor bias;
    // If they are given, these slabs keep the logits' gradient of all the tokens.
    OptionalTensor kept = {};

    bool Any() const { return hidden.numel() > 0 || weight.numel() > 0 || bias.numel() > 0 || kept; }
};

// Takes one chunk's gradient of the logits through the head.
inline void Backpropagate(const Head& head, const Chunk& chunk, const Tensor& dlogits, const HeadGradients& gradients) {
    const std::vector<SlabBatch> batches = BatchesOf(dlogits, head.Classes());
    const int64_t width = head.weight.size(1), terms = batches[0].Count() + batches.size() - 1;
    const bool forHidden = gradients.hidden.numel() > 0, adds = chunk.first > 0;
    const Tensor dhidden = forHidden ? chunk.Of(Rows(gradients.hidden)) : gradients.hidden;
    const bool inParts = forHidden && terms > 1;
    const Tensor parts = inParts ? head.Borrow({terms, chunk.rows, width}) : dhidden.unsqueeze(0);
    int64_t term = 0;
    for (const SlabBatch& batch : batches) {
        const Tensor part = inParts ? parts.narrow(0, term, batch.Count()) : parts;
        term += batch.Count();
        gemm::Run(head.op, {{batch.dlogits, batch.RowsOf(head.weight), part},
                            batch.WeightProduct(chunk.Of(head.hidden), gradients.weight, adds)});
        if (gradients.bias.numel() == 0) continue;
        const Tensor ones = Output(dlogits, {1, 1, chunk.rows}, dlogits.scalar_type()).fill_(1);
        const Tensor dbias = batch.RowsOf(gradients.bias.unsqueeze(1)).mT();
        gemm::Run(head.op, {{ones.expand({batch.Count(), -1, -1}), batch.dlogits, dbias,
                             adds ? OptionalTensor(dbias) : std::nullopt}});
    }
    if (inParts) SumPartials(parts, dhidden);
}

// `ofRows(chunk, logits, dlogits)` gets each chunk's logits, and fills dlogits if that is present.
template <typename RowFunction>
void ForEachChunk(const Head& head, const std::optional<HeadGradients>& gradients, const RowFunction& ofRows) {
    const int64_t tokens = head.hidden.size(0);
    const bool differentiates = gradients && gradients->Any(), keeps = gradients && gradients->kept;
    const Tensor slabs =
        keeps ? *gradients->kept : NewSlabs(head.hidden, differentiates * head.chunkRows, head.Classes());
    // Without tokens it still goes round once, to zero the weight's gradient.
    for (int64_t first = 0; first < std::max<int64_t>(tokens, 1); first += std::max<int64_t>(head.chunkRows, 1)) {
        if (first > 0) HandleSignals();
        const Chunk chunk{first, std::min(head.chunkRows, tokens - first)};
        const int64_t slabRows = slabs.size(1), firstRow = keeps ? first : 0;
        std::optional<Dlogits> dlogits;
        if (differentiates)
            dlogits = {slabs.flatten(0, 1).narrow(0, firstRow, (slabs.size(0) - 1) * slabRows + chunk.rows), slabRows};
        if (chunk.rows > 0) ofRows(chunk, head.Project(chunk), dlogits);
        if (differentiates && !keeps) Backpropagate(head, chunk, slabs.narrow(1, 0, chunk.rows), *gradients);
    }
    // One product for all the tokens reads the weight only once.
    if (keeps) Backpropagate(head, {0, tokens}, slabs, *gradients);
}

// The inputs of a head whose backward makes the logits again, and which of them need a gradient.
struct HeadInputs {
    Tensor hidden;
    Tensor weight;
    OptionalTensor bias;
    bool forHidden;
    bool forWeight;
    bool forBias;
};

// Their gradients, in their own types. `fill(vocabulary, gradients)` runs the chunks, if there is anything to fill.
template <typename Fill>
std::tuple<Tensor, Tensor, Tensor> GradientsOf(const char* op, const HeadInputs& inputs, const c10::SymInt& chunkSize,
                                               const Share& share, const Fill& fill) {
    CheckChunkSize(op, chunkSize);
    const auto& [hidden, weight, bias, forHidden, forWeight, forBias] = inputs;
    const at::ScalarType biasType = bias ? bias->scalar_type() : at::kFloat;
    // Sums over the ranks, or over the chunks, are rounded once they are whole.
    const bool sumsChunks = !hidden.is_meta() && CountRows(hidden) > chunkSize.expect_int();
    const HeadGradients gradients{
        Output(hidden, hidden.sym_sizes(), share.ranks > 1 ? at::kFloat : hidden.scalar_type(), forHidden),
        Output(hidden, weight.sym_sizes(), sumsChunks ? at::kFloat : weight.scalar_type(), forWeight),
        Output(hidden, {weight.sym_size(0)}, at::kFloat, forBias && bias)};
    if (!hidden.is_meta() && gradients.Any()) {
        const Vocabulary vocabulary(op, weight.size(0), share.rank, share.ranks, share.group);
        fill(vocabulary, gradients);
        vocabulary.SumInPlace(gradients.hidden);
    }
    return {gradients.hidden.to(hidden.scalar_type()), gradients.weight.to(weight.scalar_type()),
            gradients.bias.to(biasType)};
}

}  // namespace mindspeed_ops::loss
