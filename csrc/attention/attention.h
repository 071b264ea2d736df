// Plans and launches of the attention kernels, for dense and for block-sparse attention.
#pragma once

#include <functional>

#include "op_kernel/attention/plan.h"
#include "workspace.h"

namespace mindspeed_ops::attention {

// This launches one kernel on so many blocks, with the plan as it stands by then.
using Launch = std::function<void(int64_t blocks)>;
using Outputs = std::tuple<Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

struct Scoring {
    double scale = 1;
    // Below zero, a side of the window has no end.
    int64_t left = -1;
    int64_t right = -1;
    double softcap = 0;
};

// Each may be absent. See CacheLayout.
struct Cache {
    OptionalTensor pages = {};
    OptionalTensor lengths = {};
    OptionalTensor rows = {};
    OptionalTensor starts = {};
    int64_t added = 0;
};

// If there are offsets, only the sequences of these lengths are served, and the others' results are left as they are.
struct Lengths {
    OptionalTensor offsets = {};
    int64_t least = 0;
    int64_t most = kUnbounded;
};

// q, k and v are [outer, token, head, channel], or lack the first if they are packed.
struct Inputs {
    Tensor q;
    Tensor k;
    Tensor v;
    OptionalTensor sinks = {};
    Scoring scoring = {};
    OptionalTensor queryOffsets = {};
    OptionalTensor keyOffsets = {};
    Cache cache = {};
    Lengths only = {};
};

// A forward's inner tiles may be long, and a gradient's loop has two products for each of them.
enum class TileLoop { kForward, kShortForward, kQueryGradient, kKeyGradient };

// A tiling divides a launch's work into tasks. It follows from the shapes alone, so the bits do not depend on the
// cores.
struct Tiling {
    int64_t resident;
    // No task's inner loop is longer than this.
    int64_t innerLength;
    int64_t tasks;
    int64_t splits = 1;
    // Of the tasks, so many are not split.
    int64_t whole = 0;
};

inline const std::vector<Limit> kLimits{{"D", 1, kMaxHeadDim}, {"Dv", 1, kMaxHeadDim}, {"Hq", 1, kMaxQueryHeads}};

// Raises for what the table of shapes cannot say, and on the CPU for bad contents.
void Check(const char* op, const Inputs& in);
void CheckOffsets(const char* op, const char* name, const Tensor& offsets, std::optional<int64_t> tokens);

// out, and lse as [outer, head, token].
Outputs OutputsOf(const Inputs& in);
Gradients GradientsOf(const Inputs& in);

// A call's tensors, as the kernels take them.
class HeadCall : public DirectCall {
public:
    using DirectCall::DirectCall;

    // It needs no copy if its channels are dense.
    HeadTensor ReadsHeads(const char* name, const Tensor& tensor);
    HeadTensor WritesHeads(const char* name, const Tensor& tensor);
    IndexTensor ReadsIndices(const char* name, const OptionalTensor& tensor);
    AttentionShape ShapeOf(const Inputs& in);
};

class Attention {
public:
    Attention(const char* op, const Inputs& in);

    Tiling DenseTiling(bool keysResident, bool maySplit) const;
    Tiling Split(Tiling tiling, bool areAlike = false) const;
    int64_t MostResident() const;
    int64_t MostKeys() const;

    void Forward(const Outputs& outputs, const Launch& launch, const Tiling& tiling);
    // This allocates the results of this many splits, which Combine then joins.
    void PrepareSplits(int64_t splits);
    void Combine(const Tensor& out, const Tensor& lse, int64_t splits);

    // Comes before the passes, and gives the sinks' gradient.
    void PrepareBackward(const Tensor& dOut, const Outputs& outputs, const Gradients& gradients);
    void DenseBackward();

    // This is one launch of the attention body.
    void RunTileLoop(TileLoop loop, const Launch& launch, const Tiling& tiling);
    Launch LaunchOf(ForwardStage stage);
    Launch LaunchOf(BackwardStage stage);

    // `rest` follows the shared part in the kernel's own plan.
    template <typename Plan, typename... Rest>
    Launch LaunchOf(void (*launcher)(const Plan*, uint32_t, void*), Rest... rest) {
        return [this, launcher, rest...](int64_t blocks) { call.Launch(launcher, Plan{plan, rest...}, blocks); };
    }

    Tensor Scratch(at::IntArrayRef shape, at::ScalarType type) const;

    HeadCall call;
    AttentionPlan plan{};

private:
    int64_t PartsOfDq(const Tiling& byKeys) const;
    void ForEachRow(const Launch& launch);

    Tensor q_;
    int64_t inputBytes_;
};

// Appends k and v to the caches, which are in.k and in.v. Returns q as rotated, or no elements without tables.
Tensor Append(const char* op, const Inputs& in, const Tensor& k, const Tensor& v, const OptionalTensor& cos,
              const OptionalTensor& sin, bool interleaved, bool queriesAdvance);

// This is Append as a kernel whose errors name `op`.
template <const char* const& op>
Tensor AppendToCache(const Tensor& q, const Tensor& keyCache, const Tensor& valueCache, const Tensor& k,
                     const Tensor& v, const OptionalTensor& cos, const OptionalTensor& sin, const Tensor& lengths,
                     const OptionalTensor& rows, const OptionalTensor& starts, const OptionalTensor& pages,
                     bool interleaved, bool queriesAdvance) {
    const Cache cache{pages, lengths, rows, starts, q.is_meta() ? 0 : k.size(1)};
    return Append(op, {q, keyCache, valueCache, {}, {}, {}, {}, cache}, k, v, cos, sin, interleaved, queriesAdvance);
}

void Record(Recording& call);

}  // namespace mindspeed_ops::attention
