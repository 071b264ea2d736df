// What makes sparse MLA's lists and keys: the lightning indexer, and the compression of groups of tokens.
#include "op_kernel/sparse_attention/dsa/plan.h"
#include "partials.h"
#include "workspace.h"

namespace mindspeed_ops::dsa::choosing {

constexpr const char* kIndexer = "lightning_indexer";
constexpr const char* kCompression = "compress_kv";
// A strip's rows are long enough to copy at full rate, and narrow enough that a tile holds many groups.
constexpr int64_t kMostStripCols = 128;

std::tuple<Tensor, Tensor> Index(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& starts,
                                 const Tensor& ends, c10::SymInt topk) {
    TORCH_CHECK_VALUE(q.sym_size(1) >= 1 && q.sym_size(1) <= kMaxHeads && q.sym_size(2) >= 1 &&
                          q.sym_size(2) <= kMaxIndexerDim && topk >= 0 && topk <= kMaxListLength &&
                          k.sym_size(0) <= kMaxKeys,
                      kIndexer, ": the kernel takes 1 to ", kMaxHeads, " heads of 1 to ", kMaxIndexerDim,
                      " and a topk from 0 to ", kMaxListLength, " among up to ", kMaxKeys, " keys, got ", q.sym_sizes(),
                      " and ", topk, " among ", k.sym_size(0));
    const Tensor indices = Output(q, {q.sym_size(0), topk}, at::kInt);
    const Tensor scores = Output(q, indices.sym_sizes(), at::kFloat);
    if (q.is_meta() || indices.numel() == 0) return {indices, scores};
    DirectCall call(kIndexer, q);
    IndexerPlan plan{};
    plan.q = call.Reads("q", Dense(q));
    plan.k = call.Reads("k", Dense(k));
    plan.headWeights = call.Reads("weights", Dense(weights));
    plan.starts = call.Reads("starts", Dense(starts));
    plan.ends = call.Reads("ends", Dense(ends));
    plan.indices = call.Writes("the indices", indices);
    plan.scores = call.Writes("the scores", scores);
    plan.startBytes = starts.element_size();
    plan.endBytes = ends.element_size();
    plan.queries = q.size(0);
    plan.keys = k.size(0);
    plan.heads = q.size(1);
    plan.dim = q.size(2);
    plan.topk = indices.size(1);
    plan.type = call.TypeOf("q", q);
    plan.headWeightType = call.TypeOf("weights", weights);
    const int64_t blocks = call.Blocks(CeilDiv(plan.queries, kVectorsPerCube));
    Workspace(blocks)
        .Add(plan.headScores, kIndexerSlots, kVectorsPerCube * plan.heads * kIndexerStepKeys * sizeof(float))
        .Allocate(call, q);
    call.Launch(MINDSPEED_CATLASS(lightning_indexer), plan, blocks);
    return {indices, scores};
}

// Checks the arguments, and gives the shape of the result.
std::vector<c10::SymInt> CompressedShape(const Tensor& kv, const Tensor& bias, const Tensor& offsets, bool overlap) {
    const c10::SymInt ratio = bias.sym_size(0), channels = kv.sym_size(1);
    TORCH_CHECK_VALUE(ratio >= 1 && ratio <= kMaxCompressionRatio && ratio * channels <= kMaxMatrixCols, kCompression,
                      ": the kernels take groups of 1 to ", kMaxCompressionRatio, " tokens and up to ", kMaxMatrixCols,
                      " elements, got ", bias.sym_sizes());
    TORCH_CHECK_VALUE(!overlap || channels % 2 == 0, kCompression, ": with overlap the channels must be even, got ",
                      channels);
    if (const std::vector<int64_t> given = EntriesOf(offsets); !given.empty()) {
        TORCH_CHECK_VALUE(
            given.front() == 0 && std::is_sorted(given.begin(), given.end()) && given.back() <= kv.size(0),
            kCompression, ": cu_seqlens must rise from 0 to at most the ", kv.size(0), " tokens, got ",
            c10::IntArrayRef(given));
    }
    return {kv.sym_size(0) / ratio, overlap ? channels / 2 : channels};
}

class CompressionCall : public DirectCall {
public:
    CompressionCall(const Tensor& kv, const Tensor& gate, const Tensor& bias, const Tensor& offsets, bool overlap)
        : DirectCall(kCompression, kv) {
        plan.kv = Input("kv", kv);
        plan.gate = Input("gate", gate);
        plan.bias = Input("position_bias", bias);
        plan.tokenOffsets = Reads("cu_seqlens", Dense(offsets));
        plan.offsetBytes = offsets.element_size();
        plan.sequences = offsets.size(0) - 1;
        plan.tokens = kv.size(0);
        plan.channels = kv.size(1);
        plan.width = overlap ? plan.channels / 2 : plan.channels;
        plan.ratio = bias.size(0);
        plan.overlap = overlap;
        const int64_t members = overlap ? 2 * plan.ratio : plan.ratio;
        plan.stripCols = std::min<int64_t>(kMostStripCols, kBiasFloats / members / kPitchMultiple * kPitchMultiple);
        const int64_t strips = std::max<int64_t>(CeilDiv(plan.width, plan.stripCols), 1);
        const int64_t rows = std::max<int64_t>(plan.tokens / plan.ratio, 1);
        blocks_ = Blocks(CeilDiv(strips * rows, kVectorsPerCube));
        plan.rowSlices = std::clamp<int64_t>(blocks_ * kVectorsPerCube / strips, 1, rows);
    }

    TypedAddress Input(const char* name, const Tensor& tensor) {
        return {Reads(name, Dense(tensor)), TypeOf(name, tensor)};
    }

    void Run() { Launch(MINDSPEED_CATLASS(compress_kv), plan, blocks_); }

    CompressionPlan plan{};

private:
    int64_t blocks_;
};

std::tuple<Tensor, Tensor> Compress(const Tensor& kv, const Tensor& gate, const Tensor& bias, const Tensor& offsets,
                                    bool overlap) {
    const Tensor out = Output(kv, CompressedShape(kv, bias, offsets, overlap), kv.scalar_type());
    const Tensor rowOffsets = OutputLike(offsets);
    if (kv.is_meta()) return {out, rowOffsets};
    CompressionCall call(kv, gate, bias, offsets, overlap);
    call.plan.out = {call.Writes("out", out), call.plan.kv.type};
    call.plan.rowOffsets = call.Writes("its offsets", rowOffsets);
    call.Run();
    return {out, rowOffsets};
}

std::tuple<Tensor, Tensor, Tensor> Gradients(const Tensor& dout, const Tensor& kv, const Tensor& gate,
                                             const Tensor& bias, const Tensor& offsets, bool overlap) {
    const std::vector<c10::SymInt> shape = CompressedShape(kv, bias, offsets, overlap);
    TORCH_CHECK_VALUE(dout.sym_size(0) == shape[0] && dout.sym_size(1) == shape[1], kCompression,
                      ": dout must have shape ", c10::SymIntArrayRef(shape), ", got ", dout.sym_sizes());
    const Tensor dkv = OutputLike(kv), dgate = OutputLike(gate), dbias = OutputLike(bias);
    if (kv.is_meta()) return {dkv, dgate, dbias};
    CompressionCall call(kv, gate, bias, offsets, overlap);
    const Tensor partials = PartialsOf(bias, kv, call.plan.rowSlices);
    call.plan.backward = true;
    call.plan.out = call.Input("dout", dout);
    call.plan.dkv = call.Writes("dkv", dkv);
    call.plan.dgate = call.Writes("dgate", dgate);
    call.plan.biasPartials = call.Writes("the bias's partial sums", partials);
    call.Run();
    SumPartials(partials, dbias);
    return {dkv, dgate, dbias};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"kv", "gate", "position_bias", "cu_seqlens"});
}

void Differentiate(Backward& call) {
    call.Give({"kv", "gate", "position_bias"}, call.Run("compress_kv_backward", {{"dout", call.Upstream(0)}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Index>(library, kIndexer,
                  "lightning_indexer_kernel(Tensor q, Tensor k, Tensor weights, Tensor starts, Tensor ends, "
                  "SymInt topk) -> (Tensor, Tensor)")
        .Limits({{"H", 0, kMaxHeads}, {"D", 0, kMaxIndexerDim}, {"Tk", 0, kMaxKeys}});
    Define<Compress>(library, kCompression,
                     "compress_kv_forward(Tensor kv, Tensor gate, Tensor position_bias, Tensor cu_seqlens, "
                     "bool overlap) -> (Tensor, Tensor)")
        .Limits({{"r", 0, kMaxCompressionRatio}, {"r*C", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "compress_kv_backward(Tensor dout, Tensor kv, Tensor gate, Tensor position_bias, "
                              "Tensor cu_seqlens, bool overlap) -> (Tensor, Tensor, Tensor)");
}

}  // namespace mindspeed_ops::dsa::choosing
