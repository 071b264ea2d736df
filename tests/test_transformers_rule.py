"""On real tokens a patched model gives what the eager one gives, and a packed batch what its sequences give alone."""

import copy
import functools
import itertools

import pytest
import torch
import transformers
from families import build
from harness import DEVICE
from hypothesis import example, given, settings
from hypothesis import strategies as st
from qwen import CACHE, HALF, HOLDS_FUNCTIONS, PREFILLS_IN_PARTS, as_users_load_it, assert_near, counting, tokens

import mindspeed_ops

MODELS = {
    "dense": ("llama", {}),
    "window": ("mistral", {"sliding_window": 4}),
    "window in the mask alone": (
        "qwen2_moe",
        {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "hybrid": ("qwen3_5", {}),
}
WAYS = ["their attention", "our attention", "the interface"]
each_model = pytest.mark.parametrize("kind", MODELS)
each_way = pytest.mark.parametrize("way", WAYS)
quick = settings(max_examples=25)


@functools.cache
def models(kind, way):
    """Ours, and the eager one."""
    torch.manual_seed(0)
    mindspeed_ops.register_transformers_attention()
    model = build(MODELS[kind][0], **MODELS[kind][1])
    eager = as_users_load_it(model, attn_implementation="eager").eval()
    if way == "the interface":
        return as_users_load_it(model, attn_implementation="mindspeed_ops").half().eval(), eager
    mindspeed_ops.patch_transformers(model, attention=way == "our attention", **HALF)
    return model.eval(), eager


def assert_each_token_near(got, expected):
    assert_near(got.float().unbind(), expected.unbind(), 2e-2)


@st.composite
def batches(draw):
    """Rows with padding and holes, and positions that never go back."""
    rows, length = draw(st.integers(1, 2)), draw(st.integers(2, 12))

    def of(elements):
        return torch.tensor([draw(st.lists(elements, min_size=length, max_size=length)) for _ in range(rows)])

    mask = draw(st.sampled_from([None, "ones", "left", "right", "holes"]))
    real = of(st.booleans()).long() if mask in ("left", "right", "holes") else torch.ones(rows, length).long()
    real[:, draw(st.integers(0, length - 1))] = 1
    real = real if mask == "holes" else real.sort(descending=mask == "right").values
    positions = {
        None: None,
        "counting real tokens": (real.cumsum(1) - 1).masked_fill(real == 0, draw(st.integers(0, 1))),
        "repeating and skipping": 1 + of(st.integers(0, 2)).cumsum(1),
    }[draw(st.sampled_from([None, "counting real tokens", "repeating and skipping"]))]
    return real, mask is not None, positions


def on_device(**arguments):
    return {name: value.to(DEVICE) for name, value in arguments.items() if value is not None}


@each_model
@each_way
@quick
@given(batches(), st.booleans())
@example((torch.ones(1, 7).long(), True, torch.tensor([[0, 1, 2, 2, 2, 3, 4]])), False)
@example((torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1, 1]]), True, None), False)
@torch.no_grad()
def test_a_batch_that_is_not_packed(kind, way, batch, use_cache):
    (ours, eager), (real, has_mask, positions) = models(kind, way), batch
    call = on_device(input_ids=tokens(*real.shape), attention_mask=real if has_mask else None, position_ids=positions)
    with counting() as kernels:
        got = ours(**call, use_cache=use_cache)
    assert any(name.startswith("flash_attn") for name in kernels) == (way != "their attention")
    assert (got.get(CACHE) is not None) == use_cache
    assert_each_token_near(got.logits[real.bool()], eager(**call, use_cache=use_cache).logits[real.bool()])


@each_model
@each_way
@quick
@given(batches(), st.data(), st.sampled_from(["dynamic", "static", "static, with a mask as long"]))
@torch.no_grad()
def test_a_cache(kind, way, batch, data, cache):
    (ours, eager), (real, has_mask, positions) = models(kind, way), batch
    ids, length = tokens(*real.shape), real.shape[1]
    ends = sorted(data.draw(st.sets(st.integers(1, length - 1), max_size=3)) | {length})
    if kind == "hybrid":
        ends = ends if PREFILLS_IN_PARTS else list(range(ends[0], length + 1))
        cache = "dynamic" if HOLDS_FUNCTIONS or "as long" in cache else cache

    def logits(model):
        kept, parts = None if cache == "dynamic" else transformers.StaticCache(model.config, max_cache_len=32), []
        for begin, end in itertools.pairwise([0, *ends]):
            mask = torch.nn.functional.pad(real[:, :end], (0, 32 - end if "as long" in cache else 0))
            call = on_device(
                input_ids=ids[:, begin:end],
                attention_mask=mask if has_mask else None,
                position_ids=None if positions is None else positions[:, begin:end],
            )
            output = model(**call, use_cache=True, **{CACHE: kept})
            kept = output[CACHE]
            parts.append(output.logits)
        return torch.cat(parts, 1)[real.bool()]

    assert_each_token_near(logits(ours), logits(eager))


@st.composite
def packed_batches(draw):
    """Each token's sequence, numbered from 1 in each row, and 0 for padding."""
    runs = st.tuples(st.sampled_from([0, 0, 0, 2]), st.integers(1, 7))
    rows = [draw(st.lists(runs, min_size=2, max_size=3)) for _ in range(draw(st.integers(1, 2)))]
    rows = [[n for number, (pad, size) in enumerate(row, 1) for n in [0] * pad + [number] * size] for row in rows]
    length = max(map(len, rows)) + draw(st.integers(0, 1))
    return torch.tensor([row + [0] * (length - len(row)) for row in rows])


@each_model
@each_way
@quick
@given(
    packed_batches(),
    st.sampled_from(["position_ids", "falling position_ids", "attention_mask", "seq_idx", "cu_seq_lens_q"]),
    st.sampled_from([{}, {"use_cache": False}]),
)
@example(torch.tensor([[1, 1, 1, 2, 2, 2, 0]]), "attention_mask", {})
@example(torch.tensor([[1, 1, 1, 2, 2, 2]]), "position_ids", {})
@torch.no_grad()
def test_a_packed_batch(kind, way, numbers, said_by, options):
    (ours, eager), real, ids = models(kind, way), numbers != 0, tokens(*numbers.shape)
    starts = torch.nn.functional.pad(numbers.diff() != 0, (1, 0), value=True)
    index = torch.arange(numbers.shape[1]).expand_as(numbers)
    positions = index - torch.where(starts, index, 0).cummax(1).values
    said = {
        "position_ids": positions,
        "falling position_ids": positions + 30 - 8 * numbers,
        "attention_mask": numbers,
        "seq_idx": numbers.int(),
        "cu_seq_lens_q": torch.tensor([*starts.flatten().nonzero()[:, 0], numbers.numel()]).int(),
    }[said_by]
    call = on_device(**{"attention_mask": None if real.all() else real.long(), said_by.split()[-1]: said})
    if (kind, way) == ("hybrid", "the interface"):
        with pytest.raises(ValueError, match="has layers that would mix packed sequences: use patch_transformers"):
            ours(ids, **call, **options)
        return
    sequences = [row[own == n] for row, own in zip(ids, numbers, strict=True) for n in range(1, own.max() + 1)]
    expected = torch.cat([eager(sequence[None]).logits[0] for sequence in sequences])
    assert_each_token_near(ours(ids, **call, **options).logits[real], expected)
    with pytest.raises(ValueError, match=f"{said_by.split()[-1]} packs several: pass use_cache=False"):
        ours(ids, **call, use_cache=True)


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("mask", [None, [1] * 9 + [0] * 3, [1] * 4 + [0] * 2 + [1] * 6])
def test_a_window_on_both_sides_and_its_gradients(way, mask):
    results, ids = [], tokens(1, 12)
    for model in map(copy.deepcopy, models("window", way)):
        model.config.is_causal = False
        real = torch.tensor([mask or [1] * 12]).to(DEVICE)
        logits = model(ids, attention_mask=mask and real, use_cache=False).logits[real.bool()].float()
        weights = [model.model.layers[0].self_attn.get_submodule(f"{name}_proj").weight for name in "qkv"]
        results.append([logits, *(x.float() for x in torch.autograd.grad(logits.square().sum(), weights))])
    assert_near(*results)


@torch.no_grad()
def test_a_tree_of_guesses_sees_what_its_mask_says():
    ours, eager = models("dense", "their attention")
    sees = torch.ones(6, 6).tril()
    sees[4:, 2:4] = 0
    call = on_device(position_ids=torch.tensor([[0, 1, 2, 3, 2, 3]]), attention_mask=sees.log()[None, None])
    ids = tokens(1, 6)
    assert_near([ours(ids, **call).logits], [eager(ids, **call).logits])
