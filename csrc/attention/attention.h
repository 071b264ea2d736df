// Plans and launches of the attention kernels, for dense and for block-sparse attention.
#pragma once

#include <functional>

#include "op_kernel/attention/plan.h"
#include "workspace.h"

namespace mindspeed_ops::attention {

// This launches one kernel on so many blocks, with the plan as it stands by then.
using Launch = std::function<void(int64_t blocks)>;
using Outputs = std::tuple<Tensor, Tensor>;
// These are out, lse, and the residual: what rounding took from out, or no elements if no backward will follow.
using Results = std::tuple<Tensor, Tensor, Tensor>;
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

// What a backward takes beside the forward's inputs.
struct Upstream {
    Tensor dOut;
    Tensor out;
    Tensor lse;
    OptionalTensor residual;
    OptionalTensor dLse;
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
Results ResultsOf(const Inputs& in, bool keepResidual);
Outputs WithoutResidual(const Results& results);
Gradients GradientsOf(const Inputs& in);
// This is [outer, head, token] as a tensor of one channel.
Tensor AsHeads(const Tensor& lse);

inline int64_t RoundedUp(int64_t count, int64_t multiple) {
    return CeilDiv(count, multiple) * multiple;
}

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

    // This is one launch of the attention body.
    void RunTileLoop(TileLoop loop, const Launch& launch, const Tiling& tiling);
    Tensor Scratch(at::IntArrayRef shape, at::ScalarType type) const;

    HeadCall call;
    AttentionPlan plan{};

protected:
    void ForEachRow(const Launch& launch);
    // Small inputs take short steps, so that the rings stay in proportion to them.
    int64_t MostRingBytes() const;

    Tensor q_;
    // The widest result decides how many rows a task may have.
    int64_t widest_;

private:
    int64_t inputBytes_;
};

// `Tensors` are those that only one direction has.
template <typename Tensors>
class AttentionWith : public Attention {
public:
    using Attention::Attention;

    // `rest` follows the direction's plan in the kernel's own.
    template <typename Plan, typename... Rest>
    Launch LaunchOf(void (*launcher)(const Plan*, uint32_t, void*), Rest... rest) {
        return [this, launcher, rest...](int64_t blocks) {
            call.Launch(launcher, Plan{{plan, tensors}, rest...}, blocks);
        };
    }

    Tensors tensors{};
};

class AttentionForward : public AttentionWith<ForwardTensors> {
public:
    using AttentionWith::AttentionWith;

    Launch Stage(ForwardStage stage);
    void Run(const Results& results, const Launch& launch, const Tiling& tiling);
    void RunDense(const Results& results);
    // This allocates the results of this many splits, which Combine then joins.
    void PrepareSplits(int64_t splits);
    void Combine(const Results& results, int64_t splits);

private:
    void WriteTo(const Results& results);
};

class AttentionBackward : public AttentionWith<BackwardTensors> {
public:
    AttentionBackward(const char* op, const Inputs& in, const Upstream& upstream, const Gradients& gradients);

    void RunDense();

protected:
    // This comes before the two passes.
    void FindStatistics();

private:
    Launch Stage(BackwardStage stage, const OnePassPlan& onePass = {});
    // This gives nothing if two passes serve better.
    std::optional<OnePassPlan> PlanOnePass() const;
    void TileOnePass(const OnePassPlan& pass);
    void RunOnePass(OnePassPlan pass);
    void RunTwoPasses();
    int64_t Width(int operand) const;

    Tensor dSinks_;
    Tensor sinkTerms_;
    int64_t allKeys_;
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

// This tracks out and lse, and keeps them, the residual and these arguments.
void Record(Recording& call, Names arguments);
// This runs the backward `kernel`, whose results are the gradients of these arguments.
void Differentiate(Backward& call, std::string_view kernel, Names arguments);

}  // namespace mindspeed_ops::attention
