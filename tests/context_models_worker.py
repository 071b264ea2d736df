"""Whole models on a cut batch, beside the same models on one rank. It can run the operators' checks too."""

import copy
import itertools
import sys

import context_operators_worker
import families
import pytest
import torch
import transformers
from qwen import HALF, SPARSE, assert_near, counting, gradients, snapshot, tokens
from ranks import fork_ranks
from torch import distributed

from mindspeed_ops import patch_transformers
from mindspeed_ops.distributed import shard_batch

# 59 tokens get one of padding, and are cut at 30 by two ranks, and at 20 and 40 by three.
ROWS = {
    "spans three ranks": [2, 1, 54, 2],
    "ends on the cuts, or just past them": [20, 1, 9, 9, 2, 18],
}
QUICK = [name for name in ("qwen3", "gpt_oss", "qwen3_5", "kimi_linear") if name in transformers.CONFIG_MAPPING]
MODELS = {}


def prepare(checks):
    """Builds the models before the fork, since transformers saves one on the first rank only."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for family in families.FAMILIES if "every_family_matches_one_rank" in checks else QUICK:
        if family in transformers.CONFIG_MAPPING:
            MODELS[family] = families.build(family)
    MODELS["routing"] = families.build("qwen3_moe", **SPARSE)


def build(family):
    return copy.deepcopy(MODELS[family])


def cut(model, **options):
    return patch_transformers(model, context_parallel=distributed.group.WORLD, **HALF | options)


def packed(sizes):
    positions = torch.cat([torch.arange(size) for size in sizes])[None]
    ids = tokens(1, sum(sizes))
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def averaged(values):
    flat = torch.cat([value.flatten() for value in values])
    distributed.all_reduce(flat)
    parts = (flat / distributed.get_world_size()).split([value.numel() for value in values])
    return [part.view_as(value) for part, value in zip(parts, values, strict=True)]


def on_one_rank(model, batch):
    with patch_transformers(model, attention=True, **HALF):
        loss = model(**batch, use_cache=False).loss
        return [loss.detach(), *gradients(model, loss)]


def assert_matches(model, loss, expected):
    torch.testing.assert_close(loss.detach(), expected[0], rtol=3e-4, atol=0)
    assert_near(averaged(gradients(model, loss)), expected[1:])


def compare(model, batch, **options):
    expected = on_one_rank(model, batch)
    with cut(model, **options), counting() as kernels:
        output = model(**batch)
        assert_matches(model, output.loss, expected)
    assert kernels["flash_attn_varlen_backward"] > 0
    return output


def each_kind_matches_one_rank():
    """A dense model, one with a window and sinks, and the two kinds of hybrid."""
    for family, (sizes, is_checkpointed) in itertools.product(QUICK, zip(ROWS.values(), (True, False), strict=True)):
        model = build(family)
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        compare(model, packed(sizes), linear_cross_entropy=is_checkpointed)


def every_family_matches_one_rank():
    for family in filter(MODELS.get, families.FAMILIES):
        model = build(family)
        if family in families.SPARSE_ATTENTION or family == "gemma3":
            reason = "it makes its own masks" if family == "gemma3" else "its attention is sparse"
            with pytest.raises(ValueError, match=rf"context_parallel cannot serve this .*: {reason}"):
                cut(model)
            continue
        compare(model, packed(ROWS["spans three ranks"]))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        compare(model, packed(ROWS["ends on the cuts, or just past them"]), linear_cross_entropy=True)


def every_form_of_batch_serves():
    model, ids = build("qwen3_5"), tokens(2, 17)
    rows, offsets = {"input_ids": ids, "labels": ids}, torch.tensor([0, 5, 17, 34])
    late = ids.masked_fill(torch.arange(17) < 15, -100).index_fill(0, torch.tensor(0), -100)
    # It keeps the scaled gradient of a few labels within float16.
    many = {"num_items_in_batch": 30}
    for batch, fuses in [
        (rows | {"attention_mask": torch.ones_like(ids), "position_ids": 2 * torch.arange(17)[None]}, False),
        (rows | {"cu_seq_lens_q": offsets}, True),
        (rows | {"labels": late, "position_ids": torch.arange(17).expand(2, -1) + 5} | many, True),
        (dict.fromkeys(["input_ids", "labels", "shift_labels"], ids[:1, :2]) | many, True),
    ]:
        compare(model, batch, linear_cross_entropy=fuses)
    model = build("qwen3")
    for fuses in (False, True):
        compare(model, rows | {"num_items_in_batch": torch.tensor(100)}, linear_cross_entropy=fuses)
        compare(model, rows | {"shift_labels": ids.flip(1), "ignore_index": 7}, linear_cross_entropy=fuses)


def the_logits_are_local():
    model, batch = build("qwen3_5").eval(), packed([3, 20])
    with torch.no_grad():
        with patch_transformers(model, attention=True, **HALF):
            expected = model(**batch).logits
        with cut(model):
            context = shard_batch(batch, distributed.group.WORLD)[1]
            inner = model.model(batch["input_ids"], position_ids=batch["position_ids"]).last_hidden_state
            results = [model(**batch).logits, copy.deepcopy(model)(**batch).logits, model.lm_head(inner)]
    assert_near([context.gather(logits)[:, :23] for logits in results], [expected] * 3, 2e-3)


def the_auxiliary_loss_is_the_whole_batchs():
    model, batch = build("routing"), packed([2, 9]) | {"output_router_logits": True}
    with patch_transformers(model, attention=True, **HALF):
        expected = model(**batch).aux_loss
    torch.testing.assert_close(compare(model, batch).aux_loss, expected, rtol=1e-4, atol=0)


def a_backward_may_follow_another_forward():
    model, batches = build("qwen3_5"), [packed([2, 21]), packed([7, 3, 26])]
    expected = [on_one_rank(model, batch) for batch in batches]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with cut(model):
        for loss, wanted in zip([model(**batch).loss for batch in batches], expected, strict=True):
            assert_matches(model, loss, wanted)


def a_compiled_model_matches():
    model, batch = build("qwen3_5"), packed([2, 21])
    expected = on_one_rank(model, batch)
    with cut(model):
        assert_matches(model, torch.compile(model, backend="eager")(**batch).loss, expected)


def a_batch_is_shifted_padded_and_cut():
    ids, count = torch.arange(1, 8)[None], distributed.get_world_size()
    batch = {"input_ids": ids, "labels": ids, "cu_seqlens": torch.tensor([0, 3, 7]), "weights": 2 * ids, "flag": 1}
    own, context = shard_batch(batch, distributed.group.WORLD)
    assert own.pop("flag") == 1
    padding = -7 % count
    assert {name: context.gather(value)[0].tolist() for name, value in own.items()} == {
        "input_ids": [1, 2, 3, 4, 5, 6, 7, *[0] * padding],
        "weights": [2, 4, 6, 8, 10, 12, 14, *[0] * padding],
        "shift_labels": [2, 3, 4, 5, 6, 7, -100, *[-100] * padding],
        "position_ids": [0, 1, 2, 0, 1, 2, 3, *range(padding)],
    }
    assert context.global_cu_seqlens.tolist() == [0, 3, 7, 7 + padding]


def what_cannot_be_cut_is_refused():
    model, batch, is_odd = build("qwen3_5"), packed([12]), distributed.get_rank() == 1
    ids, before = batch["input_ids"], snapshot(model)
    with cut(model):
        for change, message in [
            ({"input_ids": (ids + is_odd) % 64}, "ranks must agree, but on rank 0 input_ids is int64 .* digest"),
            ({"labels": None} if is_odd else {}, "ranks must agree, but on rank 0 labels is"),
            ({"attention_mask": (torch.arange(12) > 0)[None]}, "attention_mask has zeros"),
            ({"attention_mask": torch.ones(1, 1, 12, 12)}, r"attention_mask must have shape \[B,T\]"),
            ({"labels": ids[:, 1:]}, r"labels must have the shape \[1, 12\] of input_ids"),
            ({"position_ids": 2 * batch["position_ids"]}, "position_ids skip or repeat"),
            ({"use_cache": True}, "use_cache is not supported"),
            ({"pixel_values": torch.ones(4, 12)}, "pixel_values is not supported"),
            ({"logits_to_keep": 1}, "logits_to_keep is not supported"),
        ]:
            with pytest.raises(ValueError, match=message):
                model(**batch | change)
        with pytest.raises(ValueError, match=r"for context parallelism: .* is not supported"):
            model.generate(ids, max_new_tokens=1)
        assert model(**batch).loss > 0
    assert snapshot(model) == before
    config = build("qwen3").config
    dropping, dynamic = copy.deepcopy(config), copy.deepcopy(config)
    dropping.attention_dropout = 0.1
    dynamic.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}

    class Subclass(transformers.Qwen3ForCausalLM):
        def forward(self, **keywords):
            return super().forward(**keywords)

    for model, message in [
        (transformers.Qwen3ForSequenceClassification(config), "only a causal LM head"),
        (transformers.Qwen3ForCausalLM(dynamic), "depends on the last position"),
        (transformers.Qwen3ForCausalLM(dropping), "attention_dropout is not supported"),
        (transformers.Qwen3ForCausalLM(config).model.layers[0], "not a whole model"),
        (Subclass(config), "overrides the forward"),
    ]:
        with pytest.raises(ValueError, match=message), cut(model):
            model(**batch)


if __name__ == "__main__":
    prepare(sys.argv)
    fork_ranks(vars(context_operators_worker) | globals())
