#include "attention.h"
#include "partials.h"

namespace mindspeed_ops::attention {

// Tilings aim at a 910B1 whatever the chip.
constexpr int64_t kNominalBlocks = kMaxCubeCores;

HeadTensor LayoutOf(uint64_t address, const Tensor& tensor, FloatType type) {
    return {address, tensor.dim() == 4 ? tensor.stride(0) : 0, tensor.stride(-3), tensor.stride(-2), type};
}

Tensor AsHeads(const Tensor& lse) {
    return lse.transpose(-1, -2).unsqueeze(-1);
}

HeadTensor HeadCall::ReadsHeads(const char* name, const Tensor& given) {
    Tensor tensor = device::Plain(given);
    if (tensor.stride(-1) != 1 && tensor.size(-1) > 1) tensor = Dense(tensor);
    return LayoutOf(Reads(name, tensor), tensor, TypeOf(name, tensor));
}

HeadTensor HeadCall::WritesHeads(const char* name, const Tensor& tensor) {
    return LayoutOf(Writes(name, tensor), tensor, TypeOf(name, tensor));
}

IndexTensor HeadCall::ReadsIndices(const char* name, const OptionalTensor& tensor) {
    return {Reads(name, Dense(tensor)), IndexBytes(tensor)};
}

AttentionShape HeadCall::ShapeOf(const Inputs& in) {
    const auto side = [](int64_t keys) { return keys < 0 ? kUnbounded : std::min(keys, kUnbounded); };
    AttentionShape shape{};
    CacheLayout& cache = shape.cache;
    cache.starts = ReadsIndices("cache_leftpad", in.cache.starts);
    cache.lengths = ReadsIndices("cache_seqlens", in.cache.lengths);
    cache.rows = ReadsIndices("cache_batch_idx", in.cache.rows);
    cache.pages = ReadsIndices("block_table", in.cache.pages);
    cache.added = in.cache.added;
    cache.outers = in.k.size(0);
    cache.capacity = cache.pageTokens = in.k.size(-3);
    if (in.cache.pages) {
        cache.pagesPerSequence = in.cache.pages->size(-1);
        cache.capacity = cache.outers > 0 ? cache.pagesPerSequence * cache.pageTokens : 0;
    }
    shape.sequences = in.queryOffsets ? in.queryOffsets->size(0) - 1 : in.q.dim() == 4 ? in.q.size(0) : 1;
    shape.queries = {ReadsIndices("cu_seqlens_q", in.queryOffsets), in.q.size(-3)};
    shape.keys = {ReadsIndices("cu_seqlens_k", in.keyOffsets),
                  in.cache.pages && in.keyOffsets ? kUnbounded : cache.capacity};
    shape.filter = {ReadsIndices("the lengths' offsets", in.only.offsets), in.only.least, in.only.most};
    shape.endToken = kUnbounded;
    shape.keyHeads = in.k.size(-2);
    shape.group = in.q.size(-2) / shape.keyHeads;
    shape.keyDim = in.q.size(-1);
    shape.valueDim = in.v.size(-1);
    shape.left = side(in.scoring.left);
    shape.right = side(in.scoring.right);
    return shape;
}

Results ResultsOf(const Inputs& in, bool keepResidual) {
    std::vector<c10::SymInt> shape = in.q.sym_sizes().vec();
    shape.back() = in.v.sym_size(-1);
    const Tensor out = Output(in.q, shape, in.q.scalar_type());
    shape.pop_back();
    std::swap(shape.back(), shape[shape.size() - 2]);
    return {out, Output(in.q, shape, at::kFloat), OutputLike(out, keepResidual)};
}

Outputs WithoutResidual(const Results& results) {
    return {std::get<0>(results), std::get<1>(results)};
}

Gradients GradientsOf(const Inputs& in) {
    return {OutputLike(in.q), OutputLike(in.k), OutputLike(in.v), GradientOf(in.sinks, in.q)};
}

Attention::Attention(const char* op, const Inputs& in)
    : call(op, in.q),
      q_(in.q),
      widest_(std::max(in.q.size(-1), in.v.size(-1))),
      inputBytes_((in.q.numel() + in.k.numel() + in.v.numel()) * in.q.element_size()) {
    plan.shape = call.ShapeOf(in);
    plan.q = call.ReadsHeads("q", in.q);
    plan.k = call.ReadsHeads("k", in.k);
    plan.v = call.ReadsHeads("v", in.v);
    plan.allQueries = in.q.size(-3) * (in.q.dim() == 4 ? in.q.size(0) : 1);
    plan.scale = in.scoring.scale;
    plan.softcap = in.scoring.softcap;
    if (!in.sinks) return;
    const int64_t heads = plan.shape.keyHeads, group = plan.shape.group, repeats = 1 + CeilDiv(kMaxResident, group);
    const Tensor repeated = Scratch({heads, repeats, group}, at::kFloat);
    repeated.copy_(Dense(*in.sinks).view({heads, 1, group}).expand({heads, repeats, group}));
    plan.sinks = call.Reads("s_aux", repeated);
    plan.sinksPitch = repeats * group;
}

Tensor Attention::Scratch(at::IntArrayRef shape, at::ScalarType type) const {
    return Output(q_, c10::fromIntArrayRefSlow(shape), type);
}

int64_t Attention::MostResident() const {
    return widest_ * kMaxResident <= kAttentionSumFloats ? kMaxResident : kMaxResident / 2;
}

int64_t Attention::MostKeys() const {
    return plan.shape.cache.capacity;
}

// Packed sequences count as equally long.
Tiling Attention::DenseTiling(bool keysResident, bool maySplit) const {
    constexpr int64_t kLeastResident = 64;
    const AttentionShape& shape = plan.shape;
    const int64_t sequences = std::max<int64_t>(shape.sequences, 1), mostRows = shape.queries.tokens * shape.group;
    const bool packsKeys = shape.keys.offsets.bytes != 0 && shape.cache.pages.bytes == 0;
    const int64_t rows = CeilDiv(plan.allQueries * shape.group, sequences);
    const int64_t keys = packsKeys ? CeilDiv(MostKeys(), sequences) : MostKeys();
    const bool areAlike = shape.queries.offsets.bytes == 0 && shape.cache.lengths.bytes == 0 &&
                          shape.cache.starts.bytes == 0 && shape.left >= keys &&
                          (shape.right == kUnbounded || keys >= 8 * shape.queries.tokens);
    for (int64_t resident = MostResident();; resident /= 2) {
        const int64_t window = shape.left + shape.right + CeilDiv(resident, shape.group) + 1;
        Tiling tiling{resident, std::min(keys, window),
                      sequences * shape.keyHeads * CeilDiv(keysResident ? keys : rows, resident)};
        if (maySplit) tiling = Split(tiling, areAlike);
        if (tiling.tasks * tiling.splits < kNominalBlocks && resident > kLeastResident) continue;
        tiling.resident = std::clamp<int64_t>(keysResident ? MostKeys() : mostRows, 1, resident);
        tiling.innerLength = keysResident ? mostRows : std::min(MostKeys(), window);
        return tiling;
    }
}

// The splits that end soonest, if a task's start and end cost as much as some keys, and so does combining. If the
// tasks are alike, only those of the last round are split.
Tiling Attention::Split(Tiling tiling, bool areAlike) const {
    constexpr int64_t kOverheadKeys = 256, kLeastKeys = 512, kMostTasks = 16 * kNominalBlocks;
    tiling.whole = areAlike ? tiling.tasks / kNominalBlocks * kNominalBlocks : 0;
    const auto time = [&](int64_t splits) {
        return CeilDiv((tiling.tasks - tiling.whole) * splits, kNominalBlocks) *
                   (tiling.innerLength / splits + kOverheadKeys) +
               (splits > 1 ? kOverheadKeys + tiling.innerLength / 8 : 0);
    };
    const int64_t most = std::min<int64_t>(kMaxSplits, tiling.innerLength / kLeastKeys);
    for (int64_t splits = 2; splits <= most && tiling.tasks * splits <= kMostTasks; ++splits) {
        if (time(splits) < time(tiling.splits)) tiling.splits = splits;
    }
    return tiling;
}

int64_t Attention::MostRingBytes() const {
    constexpr int64_t kRingsPerInput = 16, kSmallRingBytes = 4 << 20;
    return std::max(kSmallRingBytes, kRingsPerInput * inputBytes_);
}

void Attention::RunTileLoop(TileLoop loop, const Launch& launch, const Tiling& tiling) {
    const bool keysResident = loop == TileLoop::kKeyGradient;
    const int64_t operands = keysResident || loop == TileLoop::kQueryGradient ? 2 : 1;
    // A launch takes longer to fill and drain its pipes with long steps, so only many of them pay.
    plan.hasLongSteps =
        loop == TileLoop::kForward && tiling.resident == kMaxResident && tiling.innerLength >= 8 * kLongStep;
    const auto scoresOf = [&](int64_t step) {
        const int64_t innerTile = std::clamp<int64_t>(tiling.innerLength, 1, step);
        return (keysResident ? innerTile : tiling.resident) *
               RoundedUp(keysResident ? tiling.resident : innerTile, kRepeatFloats);
    };
    constexpr int64_t kShortestStep = 128;
    const int64_t bytesPerScore = std::min(tiling.tasks * tiling.splits, kNominalBlocks) * operands * 2 * sizeof(float);
    plan.step = kMaxInnerTile;
    while (plan.step > kShortestStep && scoresOf(plan.step) * bytesPerScore > MostRingBytes()) plan.step /= 2;
    plan.hasLongSteps = plan.hasLongSteps && plan.step == kMaxInnerTile;
    const int64_t scores = scoresOf(plan.hasLongSteps ? kLongStep : plan.step);
    const int64_t sums = tiling.resident * RoundedUp(std::max(plan.shape.keyDim, plan.shape.valueDim), kPitchMultiple);
    plan.resident = tiling.resident;
    plan.splits = tiling.splits;
    plan.wholeTasks = tiling.whole;
    // Short steps need more of them in flight to hide the flags, and long ones must still fit the L2 cache.
    plan.stepsInFlight = scores > kMaxResident * kMaxInnerTile / 4 ? 2 : kMaxStepsInFlight;
    const int64_t blocks = call.Blocks(tiling.tasks * tiling.splits), slots = operands * plan.stepsInFlight;
    const uint64_t workspace = Workspace(blocks)
                                   .Add(plan.scores, slots, scores * sizeof(float))
                                   .Add(plan.sums, slots, sums * sizeof(float))
                                   .Allocate(call, q_);
    launch(blocks);
    call.KeepWritten(workspace);
    call.Release(workspace);
}

void Attention::ForEachRow(const Launch& launch) {
    const AttentionShape& shape = plan.shape;
    launch(call.Blocks(shape.keyHeads * (shape.sequences + plan.allQueries * shape.group / kRepeatFloats)));
    call.KeepWritten(0);
}

Launch AttentionForward::Stage(ForwardStage stage) {
    return LaunchOf(MINDSPEED_CATLASS(attention_forward), stage);
}

void AttentionForward::PrepareSplits(int64_t splits) {
    std::vector<int64_t> shape = q_.sizes().vec();
    shape.insert(shape.begin(), splits);
    const auto place = [&](const char* name, int64_t channels, HeadTensor& layout, int64_t& stride) {
        shape.back() = channels;
        const Tensor all = Scratch(shape, at::kFloat);
        layout = LayoutOf(call.Writes(name, all), all[0], kFloat32);
        stride = all.stride(0);
    };
    place("the splits' outputs", plan.shape.valueDim, tensors.splitOut, tensors.splitOutStride);
    place("the splits' lse", 1, tensors.splitLse, tensors.splitLseStride);
}

void AttentionForward::WriteTo(const Results& results) {
    const auto& [out, lse, residual] = results;
    tensors.out = call.WritesHeads("out", out);
    tensors.lse = call.WritesHeads("lse", AsHeads(lse));
    if (residual.numel() > 0) tensors.residual = call.WritesHeads("the residual of out", residual);
}

void AttentionForward::Combine(const Results& results, int64_t splits) {
    WriteTo(results);
    plan.splits = splits;
    ForEachRow(Stage(ForwardStage::kCombineSplits));
}

void AttentionForward::Run(const Results& results, const Launch& launch, const Tiling& tiling) {
    if (tiling.splits > 1) PrepareSplits(tiling.splits);
    if (tiling.splits == 1 || tiling.whole > 0) WriteTo(results);
    RunTileLoop(TileLoop::kForward, launch, tiling);
    if (tiling.splits > 1) Combine(results, tiling.splits);
}

void AttentionForward::RunDense(const Results& results) {
    widest_ = plan.shape.valueDim;
    Run(results, Stage(ForwardStage::kAttend), DenseTiling(false, true));
}

}  // namespace mindspeed_ops::attention
