"""Packed batches that only their positions describe, and packed batches with images."""

import inspect

import pytest
import torch
import transformers
from families import IMAGE_START, IMAGE_TOKEN, build, mixes_sequences
from harness import DEVICE
from qwen import CACHE, HALF, assert_near, counting, gradients, tokens, with_traceable_models

from mindspeed_ops import patch_transformers

LENGTHS = [5, 1, 11, 3]

with_packed_indexer = pytest.mark.skipif(mixes_sequences("glm5_next"), reason="this version's indexer cannot pack")


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)


def one_at_a_time(model, ids, lengths=LENGTHS):
    return torch.cat([model(part).logits for part in ids.split(lengths, dim=1)], dim=1)


@pytest.mark.parametrize(
    "family",
    ["qwen3_next", "qwen3_5", "olmo_hybrid", "kimi_linear", pytest.param("glm5_next", marks=with_packed_indexer)],
)
def test_the_flattening_collator_with_its_defaults(family):
    model, ids = build(family), tokens(1, 20)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": part.tolist()} for part in ids[0].split(LENGTHS)])
    assert set(batch) == {"input_ids", "labels", "position_ids"}

    def results(logits):
        return [logits, *gradients(model, logits.square().mean())]

    expected = results(one_at_a_time(model, ids))
    with patch_transformers(model, **HALF):
        assert_near(results(model(**transformers.BatchEncoding(batch).to(DEVICE)).logits), expected)


def block_mask(lengths):
    return torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()[None, None].to(DEVICE)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"position_ids": positions_of(LENGTHS), "attention_mask": torch.ones(1, 20).long().to(DEVICE)},
        lambda: {"position_ids": positions_of(LENGTHS).expand(3, 1, 20)},
        lambda: {"position_ids": positions_of(LENGTHS).expand(4, 1, 20)},
        lambda: {"position_ids": positions_of([20]), "cu_seqlens": torch.tensor([0, 5, 6, 17, 20]).to(DEVICE)},
        lambda: {"position_ids": positions_of(LENGTHS), "attention_mask": block_mask(LENGTHS)},
        lambda: {"attention_mask": block_mask(LENGTHS)},
        lambda: {"attention_mask": torch.where(block_mask(LENGTHS), 0, torch.finfo(torch.float32).min)},
    ],
    ids=[
        "a mask of ones",
        "three rows",
        "four rows",
        "positions that do not restart",
        "blocks",
        "blocks alone",
        "added blocks",
    ],
)
@torch.no_grad()
def test_other_ways_to_say_it(arguments):
    model, ids = build("qwen3_5"), tokens(1, 20)
    expected = one_at_a_time(model, ids)
    with patch_transformers(model, **HALF):
        assert_near([model(ids, **arguments()).logits], [expected])


@torch.no_grad()
def test_positions_that_do_not_pack_change_nothing():
    model, ids = build("qwen3_next"), tokens(2, 8)
    mask = (torch.arange(8) >= torch.tensor([[0], [3]])).long().to(DEVICE)
    calls = [
        {"position_ids": positions_of([8]) * 2},
        {"position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1), "attention_mask": mask},
    ]
    expected = [model(ids, **call).logits[:, 3:] for call in calls]
    with patch_transformers(model, **HALF):
        outputs = [model(ids, **call) for call in calls]
    assert all(output[CACHE] is not None for output in outputs)
    assert_near([output.logits[:, 3:] for output in outputs], expected)


def test_positions_that_cannot_be_kept_apart_are_refused():
    model, ids, positions = build("qwen3_next"), tokens(1, 20), positions_of(LENGTHS)
    with patch_transformers(model, **HALF):
        with pytest.raises(ValueError, match="position_ids packs several: pass use_cache=False"):
            model(ids, position_ids=positions, use_cache=True)
        with pytest.raises(ValueError, match="attention_mask has zeros within one of them"):
            model(ids, position_ids=positions, attention_mask=(positions_of([20]) != 9).long())
        with pytest.raises(ValueError, match="the 4-D attention_mask mixes them"):
            model(ids, position_ids=positions, attention_mask=block_mask([20]))
        with pytest.raises(ValueError, match="position_ids must rise by one within each packed sequence"):
            model(ids, position_ids=2 * positions)


@with_packed_indexer
@torch.no_grad()
def test_sparse_attention_that_goes_by_offsets_takes_one_row():
    model, ids = build("glm5_next", index_kpool=2, index_topk=12), tokens(2, 20)
    expected = one_at_a_time(model, ids[:1])
    sequences = (positions_of(LENGTHS) == 0).cumsum(1)
    with patch_transformers(model, **HALF):
        assert_near([model(ids[:1], seq_idx=sequences).logits], [expected])
        with pytest.raises(ValueError, match="takes packed sequences in one row, got 2 rows"):
            model(ids, seq_idx=sequences.expand(2, -1))


def test_a_layer_that_was_left_alone_refuses_a_packed_batch():
    model, ids = build("qwen3_next"), tokens(1, 20)
    layer = model.model.layers[0].linear_attn
    layer.forward = lambda *args, theirs=layer.forward, **kwargs: theirs(*args, **kwargs)
    expected = model(ids).logits
    with patch_transformers(model, **HALF):
        assert_near([model(ids).logits], [expected])
        with pytest.raises(ValueError, match=r"is not patched, and would mix packed sequences: .* has replaced"):
            model(ids, position_ids=positions_of(LENGTHS))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("way", ["cu_seqlens", "cu_seq_lens_q", "seq_idx", "position_ids", "attention_mask"])
@torch.no_grad()
def test_an_image_in_the_first_of_two_packed_sequences(family, way):
    model, ids = build(family).eval(), tokens(1, 22).clamp(max=60)
    ids[0, 2], ids[0, 3:9] = IMAGE_START, IMAGE_TOKEN
    grid = torch.tensor([[1, 4, 6]]).to(DEVICE)
    image = {"pixel_values": torch.randn(24, 12).to(DEVICE), "image_grid_thw": grid}

    def types(ids):
        takes_them = "mm_token_type_ids" in inspect.signature(model.forward).parameters
        return {"mm_token_type_ids": (ids == IMAGE_TOKEN).int()} if takes_them else {}

    first, second = ids.split([12, 10], dim=1)
    expected = torch.cat([model(second).logits, model(first, **image, **types(first)).logits][::-1], dim=1)
    own = model.model.get_rope_index(first, image_grid_thw=grid, **types(first))[0]
    packing = {
        "seq_idx": (positions_of([22]) >= 12).int(),
        "attention_mask": 1 + (positions_of([22]) >= 12).long(),
        "position_ids": torch.cat([own, positions_of([10]).expand(3, 1, 10)], dim=2),
    }.get(way, torch.tensor([0, 12, 22]).int().to(DEVICE))
    with patch_transformers(model, **HALF), counting() as kernels:
        logits = model(ids, **image, **types(ids), **{way: packing}).logits
    assert kernels["delta_rule_chunks_forward"] == 1
    assert_near(logits.split([12, 10], dim=1), expected.split([12, 10], dim=1))


@pytest.mark.compiler
@with_traceable_models
@torch.no_grad()
def test_a_graph_separates_sequences_by_their_positions_or_raises():
    model, ids = build("olmo_hybrid").eval(), tokens(1, 20)
    expected = one_at_a_time(model, ids)
    with patch_transformers(model, **HALF):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_near([compiled(ids, position_ids=positions_of(LENGTHS), use_cache=False).logits], [expected])
        with pytest.raises(RuntimeError, match="position_ids restart: pass use_cache=False"):
            compiled(ids, position_ids=positions_of(LENGTHS))
