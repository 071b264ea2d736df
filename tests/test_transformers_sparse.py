"""DeepSeek's sparse attention in patched models, with lists far shorter than the sequences."""

import contextlib
import sys

import pytest
import torch
from families import COUNTS_ITS_TOKENS, SPARSE_ATTENTION, build, with_scales_joined
from harness import DEVICE, KernelCalls
from qwen import CACHE, HALF, assert_near, counting, gradients, step, tokens
from torch.utils._python_dispatch import TorchDispatchMode

import mindspeed_ops
from mindspeed_ops import patch_transformers

pytestmark = pytest.mark.skipif(not COUNTS_ITS_TOKENS, reason="this version's sparse attention stays its own")
# With many heads, no two scores tie at zero.
FEW = {"index_n_heads": 16, "index_topk": 6}
SETTINGS = {
    "deepseek_v32": FEW,
    "glm_moe_dsa": FEW,
    "deepseek_v4": FEW
    | {
        "index_topk": 3,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe"] * 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "glm5_next": FEW | {"index_kpool": 3},
}
every_family = pytest.mark.parametrize("family", SPARSE_ATTENTION)


def sparse(family, **changes):
    return build(family, **SETTINGS[family] | changes)


@contextlib.contextmanager
def choosing_as_in(calls, model, monkeypatch):
    """Rounding could tip a choice between two keys. So transformers takes ours, if by its scores they are the best."""
    ours = []
    for kernel, args, _ in calls:
        if kernel._opname == "lightning_indexer_kernel":
            indices = kernel(*args)[0]
            ours.append(torch.where(indices >= 0, indices - args[3][:, None], -1).long())

    def select(scores, budget):
        best = scores.detach().topk(min(budget, scores.shape[-1])).values
        chosen = ours.pop(0).view(*scores.shape[:2], -1)[..., : best.shape[-1]]
        got = scores.gather(2, chosen.clamp(min=0)).masked_fill(chosen < 0, -torch.inf)
        torch.testing.assert_close(got, best, rtol=0, atol=0.01 * float(best.nan_to_num(neginf=0).abs().max()))
        return chosen

    with monkeypatch.context() as changes:
        changes.setattr(sys.modules[type(model).__module__], "select_topk_indices", select)
        yield
    assert not ours


@every_family
def test_logits_and_gradients_with_padding_before_within_and_after(family, monkeypatch):
    model, ids = sparse(family), tokens(3, 37)
    mask = torch.ones_like(ids)
    mask[1, :5] = mask[2, 30:] = 0
    # Linear attention has no rule for a gap.
    mask[2, 11:13] = int(family == "glm5_next")
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    # The gradients of the hyper-connections' few offsets can cancel to mere rounding. They have their own tests.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("base"))

    def results():
        output = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False)
        return with_scales_joined([output.logits[mask == 1], *gradients(model, output.loss)])

    with patch_transformers(model, **HALF), KernelCalls() as recorder:
        got = results()
    assert set(SPARSE_ATTENTION[family]) <= {kernel._opname for kernel, _, _ in recorder.calls}
    with choosing_as_in(recorder.calls, model, monkeypatch):
        assert_near(got, results())


@every_family
@pytest.mark.slow
def test_a_packed_batch_has_the_gradients_of_its_sequences(family):
    model, ids, lengths = sparse(family), tokens(1, 50), [21, 2, 27]

    def results(logits):
        return with_scales_joined([logits, *gradients(model, logits.sin().mean())])

    with patch_transformers(model, **HALF):
        expected = results(torch.cat([model(part, use_cache=False).logits for part in ids.split(lengths, 1)], 1))
        assert_near(results(model(ids, cu_seqlens=torch.tensor([0, 21, 23, 50]).to(DEVICE)).logits), expected)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next"])
@torch.no_grad()
@pytest.mark.slow
def test_latent_attention_also_serves_a_cache(family):
    model, ids, cache, logits = sparse(family).eval(), tokens(2, 30), None, []
    with patch_transformers(model, **HALF):
        expected = model(ids, use_cache=False).logits
        with counting() as kernels:
            for part in ids.split([17, 1, 12], dim=1):
                output = model(part, use_cache=True, **{CACHE: cache})
                cache, logits = output[CACHE], [*logits, output.logits]
    assert kernels["sparse_mla_forward"] == 3 * SPARSE_ATTENTION[family]["sparse_mla_forward"]
    assert_near([torch.cat(logits, dim=1)], [expected])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(
            [self.elements, *(x.numel() for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x))]
        )
        return result


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
@torch.no_grad()
@pytest.mark.slow
def test_no_tensor_has_the_size_of_the_queries_by_the_keys(family):
    model = sparse(family)
    with patch_transformers(model, **HALF), LargestTensor() as largest:
        model(tokens(1, 600), use_cache=False)
    assert 600 < largest.elements < 600 * 600


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
@pytest.mark.slow
def test_weights_and_dropout_stay_with_transformers(family):
    model, ids = build(family, attention_dropout=0.5).eval(), tokens(1, 20)
    model.set_attn_implementation("eager")
    expected = model(ids, use_cache=False, output_attentions=True).attentions
    with patch_transformers(model, **HALF), counting() as kernels:
        assert_near(model(ids, use_cache=False, output_attentions=True).attentions, expected)
        model.train()(ids, use_cache=False)
        if family == "deepseek_v4":
            with pytest.raises(ValueError, match="would mix packed sequences, since the kernels have no dropout"):
                model(ids, cu_seqlens=torch.tensor([0, 9, 20]).to(DEVICE))
    assert not kernels["sparse_mla_forward"]


@pytest.mark.slow
def test_a_window_ends_where_positions_skip_as_it_does_unpatched():
    model, ids = build("deepseek_v4").eval(), tokens(2, 20)
    positions = (torch.arange(20) + 5 * (torch.arange(20) > 11)).to(DEVICE)[None]
    expected = model(ids, position_ids=positions, use_cache=False).logits
    with patch_transformers(model, **HALF):
        assert_near([model(ids, position_ids=positions, use_cache=False).logits], [expected])


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.slow
def test_an_adapter_on_the_absorbed_projection_trains(dropout):
    peft, ids = pytest.importorskip("peft"), tokens(1, 20)
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_dropout=dropout)
    model = peft.get_peft_model(build("deepseek_v32"), config)
    torch.manual_seed(1)
    expected = step(model, ids)[0]
    with patch_transformers(model, **HALF):
        torch.manual_seed(1)
        got, kernels = step(model, ids)
    assert kernels["sparse_mla_backward"] == (0 if dropout else 2)
    assert_near(got, expected)


@pytest.mark.parametrize(
    ("family", "part", "function"),
    [
        ("deepseek_v32", "self_attn.indexer", "relu"),
        ("deepseek_v32", "self_attn", "softmax"),
        ("deepseek_v4", "self_attn.compressor.indexer", "relu"),
        ("deepseek_v4", "self_attn", "softmax"),
    ],
)
@pytest.mark.slow
def test_a_part_whose_maths_differs_stays(family, part, function, monkeypatch):
    model, ids = sparse(family), tokens(1, 20)
    monkeypatch.setattr(torch.nn.functional, function, lambda x, **_: x.cos())
    with patch_transformers(model, **HALF) as patch, counting() as kernels:
        model(ids, use_cache=False)
        assert "its maths differs from" in (patch.left | patch.patched)[f"model.layers.1.{part}"]
    assert not kernels["sparse_mla_forward" if function == "softmax" else "lightning_indexer_kernel"]


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.filterwarnings("ignore:.* runs its PyTorch reference")
@pytest.mark.slow
def test_unasked_it_serves_only_calls_that_have_a_kernel(family, autocast, monkeypatch):
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    model, ids = build(family), tokens(1, 20)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        expected = model(ids, use_cache=False).logits
        with mindspeed_ops.auto_patch(), counting() as kernels:
            got = model(ids, use_cache=False).logits
    assert (kernels["sparse_mla_forward"], kernels["lightning_indexer_kernel"]) == (2 * autocast, autocast)
    assert_near([got], [expected], 0.05)
