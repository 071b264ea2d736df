// The plans and launches of attention's backward.
#include "attention.h"
#include "partials.h"

namespace mindspeed_ops::attention {

AttentionBackward::AttentionBackward(const char* op, const Inputs& in, const Upstream& upstream,
                                     const Gradients& gradients)
    : AttentionWith(op, in),
      dSinks_(std::get<3>(gradients)),
      sinkTerms_(Output(q_, RowShape(q_), at::kFloat, in.sinks.has_value())),
      allKeys_(in.k.size(-3) * (in.k.dim() == 4 ? in.k.size(0) : 1)) {
    tensors.dOut = call.ReadsHeads("the gradient of out", Dense(upstream.dOut));
    tensors.out = call.ReadsHeads("out", Dense(upstream.out));
    tensors.lse = call.ReadsHeads("lse", AsHeads(Dense(upstream.lse)));
    if (upstream.residual) tensors.residual = call.ReadsHeads("the residual of out", Dense(*upstream.residual));
    if (upstream.dLse) tensors.dLse = call.ReadsHeads("the gradient of lse", AsHeads(Dense(*upstream.dLse)));
    tensors.dq = call.WritesHeads("dq", std::get<0>(gradients));
    tensors.dk = call.WritesHeads("dk", std::get<1>(gradients));
    tensors.dv = call.WritesHeads("dv", std::get<2>(gradients));
    if (in.sinks) tensors.dSinks = call.WritesHeads("the terms of the sinks' gradient", sinkTerms_.unsqueeze(-1));
}

Launch AttentionBackward::Stage(BackwardStage stage, const OnePassPlan& onePass) {
    return LaunchOf(MINDSPEED_CATLASS(attention_backward), onePass, stage);
}

void AttentionBackward::FindStatistics() {
    tensors.statistics =
        call.Writes("the rows' statistics", Scratch({plan.allQueries, q_.size(-2), kStatisticsFloats}, at::kFloat));
    ForEachRow(Stage(BackwardStage::kStatistics));
}

void AttentionBackward::RunTwoPasses() {
    FindStatistics();
    RunTileLoop(TileLoop::kQueryGradient, Stage(BackwardStage::kQueryGradient), DenseTiling(false, false));
    RunTileLoop(TileLoop::kKeyGradient, Stage(BackwardStage::kKeyGradient), DenseTiling(true, false));
}

// This is the pitch of a row of q or k for operand 0, and of dO or v for operand 1.
int64_t AttentionBackward::Width(int operand) const {
    return RoundedUp(operand == 0 ? plan.shape.keyDim : plan.shape.valueDim, kPitchMultiple);
}

std::optional<OnePassPlan> AttentionBackward::PlanOnePass() const {
    // The floats for dk and dv, with the rings, stay within a gibibyte.
    constexpr int64_t kMostSumBytes = (1024 - 112) << 20;
    // With few rows to a block and many keys, those floats cost more than the two products that they save.
    constexpr int64_t kFewRows = 256, kManyKeys = 2048;
    // Each panel rounds dq once more.
    constexpr int64_t kMostPanels = 8;
    const int64_t rows = plan.allQueries * q_.size(-2), mostBlocks = call.Blocks(kMaxCubeCores);
    if (rows < kFewRows * mostBlocks && MostKeys() >= kManyKeys) return std::nullopt;

    OnePassPlan pass{};
    pass.blocks = std::clamp<int64_t>(CeilDiv(rows, kRepeatFloats), 1, mostBlocks);
    pass.allKeys = allKeys_;
    // Only the device knows how long packed sequences are, so the panels must cover all the keys.
    const int64_t capacity = kMostSumBytes / ((Width(0) + Width(1)) * sizeof(float)), spares = pass.blocks - 1;
    const int64_t keys = std::max<int64_t>(MostKeys(), 1),
                  longest = (capacity - allKeys_) / std::max<int64_t>(spares, 1);
    if (longest * kMostPanels < keys) return std::nullopt;
    const auto evenly = [](int64_t count, int64_t most) { return CeilDiv(count, CeilDiv(count, most)); };
    pass.panelKeys = evenly(keys, longest);
    pass.heads = evenly(plan.shape.keyHeads, (capacity - spares * pass.panelKeys) / std::max<int64_t>(allKeys_, 1));
    // Outside this range of scales, float16 could not hold q k^T - lse / scale for every weight that counts.
    const float scale = std::abs(plan.scale);
    pass.subtractsOnCube = plan.q.type == kBFloat16 && plan.softcap == 0 && scale >= 0x1p-9f && scale <= 0x1p9f;
    return pass;
}

int64_t ScoreBytes(const OnePassPlan& pass) {
    return pass.subtractsOnCube ? 2 : 4;
}

// S and dP each have a slot for each of the two steps in flight.
constexpr int64_t kScoreSlots = 4;

// A task takes as many rows as L1 holds, since each sum that the cube adds to memory then has the most terms.
void AttentionBackward::TileOnePass(const OnePassPlan& pass) {
    const AttentionShape& shape = plan.shape;
    const auto tilesOf = [](int64_t length, int64_t most) {
        return std::max<int64_t>(std::min(CeilDiv(length, kTileSide), most), 1);
    };
    // Beside the rows, L1 has a step's keys and their selectors, and the streamed tiles. A wide head reads those of a
    // sum twice, so they must all be there together.
    const int64_t cols = (kL1Tiles - kLeastStreamedTiles - kMaxTilesAcross) * kTileSide - 2 * kStatisticsFloats;
    const int64_t most = std::min<int64_t>(widest_ > kTileSide ? kLeastStreamedTiles : kMaxTilesAcross,
                                           cols / (Width(0) + Width(1) + kStatisticsFloats));
    plan.resident = tilesOf(shape.queries.tokens * shape.group, most) * kTileSide;
    const int64_t window = shape.left + shape.right + CeilDiv(plan.resident, shape.group) + 1;
    const int64_t fitting =
        MostRingBytes() / (pass.blocks * kScoreSlots * plan.resident * kTileSide * ScoreBytes(pass));
    plan.step = tilesOf(std::min(MostKeys(), window), std::min<int64_t>(fitting, kMaxTilesAcross)) * kTileSide;
}

void AttentionBackward::RunOnePass(OnePassPlan pass) {
    TileOnePass(pass);
    // The statistics have a slot for each of the two tasks in flight, and one for each selector.
    const uint64_t workspace = Workspace(pass.blocks)
                                   .Add(plan.scores, kScoreSlots, ScoreBytes(pass) * plan.resident * plan.step)
                                   .Add(plan.sums, 2, plan.resident * Width(0) * sizeof(float))
                                   .Add(pass.statistics, 4, plan.resident * kStatisticsFloats * sizeof(uint16_t))
                                   .Allocate(call, q_);
    for (const int operand : {0, 1}) {
        const int64_t keys = pass.heads * allKeys_, spareKeys = (pass.blocks - 1) * pass.panelKeys;
        pass.keySums[operand] =
            call.Writes("the sums of dk or dv", Scratch({keys + spareKeys, Width(operand)}, at::kFloat));
        pass.spareSums[operand] = pass.keySums[operand] + keys * Width(operand) * sizeof(float);
    }
    for (; pass.firstHead < plan.shape.keyHeads; pass.firstHead += pass.heads) {
        pass.heads = std::min(pass.heads, plan.shape.keyHeads - pass.firstHead);
        for (pass.firstKey = 0; pass.firstKey < std::max<int64_t>(MostKeys(), 1); pass.firstKey += pass.panelKeys) {
            Stage(BackwardStage::kOnePass, pass)(pass.blocks);
            call.KeepWritten(workspace);
            Stage(BackwardStage::kSumKeys, pass)(call.Blocks(CeilDiv(pass.heads * allKeys_, kRepeatFloats)));
        }
    }
}

void AttentionBackward::RunDense() {
    const std::optional<OnePassPlan> pass = PlanOnePass();
    pass ? RunOnePass(*pass) : RunTwoPasses();
    plan.allQueries > 0 ? SumPartials(sinkTerms_, dSinks_) : void(dSinks_.zero_());
}

}  // namespace mindspeed_ops::attention
