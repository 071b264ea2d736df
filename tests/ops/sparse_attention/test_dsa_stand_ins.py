"""The stand-ins of the group "dsa", held to float64 one sequence at a time."""

import importlib
import itertools
import sys
from types import SimpleNamespace

import dsa_oracle as oracle
import pytest
import torch
from harness import lay_out, randn, rms

import mindspeed_ops
from mindspeed_ops.compat.stand_ins import dsa, dsa_npu

pytestmark = pytest.mark.builtins
WINDOW, TOPK = 5, 3


def assert_near(got, expected):
    for index, (first, second) in enumerate(zip(got, expected, strict=True)):
        assert first.shape == second.shape
        assert rms(first.detach().cpu().double() - second) < 0.01 * rms(second), index


class Batch:
    """Flat tensors, whose queries are the last of each sequence's tokens. `ratio` tokens make an indexed key."""

    def __init__(self, queries, tokens, ratio):
        self.ratio, counts = ratio, [length // ratio for length in tokens]
        self.offsets = [torch.tensor([0, *itertools.accumulate(each)]) for each in (queries, tokens, counts)]
        total, entries = sum(queries), sum(counts)
        shapes = {"q": (total, 2, 24), "kv": (sum(tokens), 24), "entries": (entries, 24), "sinks": (2,)}
        shapes |= {"index_q": (total, 12, 16), "index_k": (entries, 16), "weights": (total, 12)}
        given = {name: (randn(*shape) / (8 if name == "weights" else 1)).bfloat16() for name, shape in shapes.items()}
        self.ours = SimpleNamespace(**{name: lay_out(x).requires_grad_() for name, x in given.items()})
        self.exact = SimpleNamespace(**{name: x.double().requires_grad_() for name, x in given.items()})
        # For each query: its sequence's first token and first indexed key, and its position.
        self.places = [
            (int(self.offsets[1][n]), int(self.offsets[2][n]), position)
            for n, length in enumerate(tokens)
            for position in range(length - queries[n], length)
        ]

    def best(self):
        lists, exact = torch.full((len(self.places), TOPK), -1), self.exact
        for t, (_, first, position) in enumerate(self.places):
            keys = exact.index_k[first : first + (position + 1) // self.ratio]
            order = oracle.scores_of(exact.index_q[t], keys, exact.weights[t]).argsort(descending=True)[:TOPK]
            lists[t, : len(order)] = order
        return lists

    def flat(self, lists):
        """Without the keys that a query cannot see."""
        firsts, seen = (torch.tensor([[first, (p + 1) // self.ratio] for _, first, p in self.places]).T)[..., None]
        return torch.where((lists >= 0) & (lists < seen), lists + firsts, -1)

    def loss(self, lists, probs):
        exact = self.exact
        return oracle.indexer_kl_loss(exact.index_q, exact.index_k, exact.weights, self.flat(lists), probs)

    def attend(self, lists):
        """DeepSeek-V4's output, and its indexer's loss."""
        exact, chosen = self.exact, self.flat(lists)
        window = [[first + p - i if i <= p else -1 for i in range(WINDOW)] for first, _, p in self.places]
        indices = torch.cat([torch.tensor(window), torch.where(chosen >= 0, chosen + len(exact.kv), -1)], 1)
        out, _, probs = oracle.sparse_mla(
            exact.q, torch.cat([exact.kv, exact.entries]), indices, 24**-0.5, 24, exact.sinks
        )
        return out, self.loss(lists, probs[:, WINDOW:])

    def assert_gradients(self, out, wanted, loss, names):
        upstream = (randn(*wanted.shape) + 4 * wanted.detach()).bfloat16()
        got = torch.autograd.grad(out, [getattr(self.ours, name) for name in names], lay_out(upstream))
        expected = torch.autograd.grad((wanted * upstream).sum() + loss, [getattr(self.exact, name) for name in names])
        assert_near([out, *got], [wanted, *expected])


ALL = ("q", "kv", "entries", "sinks", "index_q", "index_k", "weights")


def rows(x, count=2):
    return x.unflatten(0, (count, -1))


@pytest.mark.parametrize(("queries", "tokens"), [(22, 22), (8, 24)], ids=["whole", "a rank's part"])
def test_the_wrappers_for_fsdp2(queries, tokens):
    batch, tracked = Batch([queries] * 2, [tokens] * 2, 4), []
    q, kv, entries, _, index_q, index_k, weights = (rows(getattr(batch.ours, name)) for name in ALL)
    lists, scores = dsa.fsdp2_lightning_indexer(index_q, index_k, weights, TOPK, compress_rate=4)
    assert torch.equal(lists.cpu().long(), rows(batch.best())) and not scores.requires_grad
    assert dsa.fsdp2_lightning_indexer(index_q, index_k, weights, 512, compress_rate=4)[0].shape == (
        2,
        queries,
        tokens // 4,
    )
    tensors, options = (q, kv[:, :, None], entries[:, :, None], lists), {"sinks": batch.ours.sinks, "ori_win_left": 4}
    out = dsa.fsdp2_sparse_flash_mla_with_indexer_loss(
        *tensors, index_q, index_k[:, :, None], weights, indexer_loss_coeff=3.0, loss_tracker=tracked.append, **options
    )
    assert torch.equal(out, dsa.fsdp2_sparse_flash_mla(*tensors, **options)) and not tracked
    wanted, loss = batch.attend(batch.best())
    batch.assert_gradients(out.flatten(0, 1), wanted, 3 * loss, ALL)
    assert_near(tracked, [3 * loss])


@pytest.mark.parametrize("layout", ["BSND", "TND", "TND without the leading zero"])
def test_the_wrappers_for_megatron(layout):
    is_packed, tracked = layout != "BSND", []
    batch = Batch([7, 3, 18], [15, 3, 18], 4) if is_packed else Batch([14, 14], [14, 14], 4)
    count, skipped, layout = 1 if is_packed else 2, int("without" in layout), layout[:4].strip()
    q, kv, entries, _, index_q, index_k, weights = (
        rows(getattr(batch.ours, name), count).transpose(0, 1) for name in ALL
    )
    of_q, of_kv, of_entries = (lay_out(each.int()[skipped:]) if is_packed else None for each in batch.offsets)
    residuals = lay_out(batch.offsets[1].diff().int() % 4) if is_packed else None
    lists, _ = dsa.npu_lightning_indexer(
        index_q, index_k[:, :, None], weights, TOPK, layout, of_q, of_entries, residuals
    )
    assert lists.shape == ((28, 1, TOPK) if is_packed else (2, 14, 1, TOPK))
    assert torch.equal(lists.cpu().view(28, TOPK).long(), batch.best())
    tensors = q, kv, entries, lists.squeeze(2)
    options = {"sinks": batch.ours.sinks, "ori_win_left": 4, "layout_q": layout, "layout_kv": layout}
    options |= {"cu_seqlens_q": of_q, "cu_seqlens_kv": of_kv}
    out = dsa.npu_sparse_flash_mla_with_indexer_loss(
        *tensors, index_q, index_k[:, :, None], weights, loss_tracker=tracked.append, loss_coeff=3.0, **options
    )
    assert out.shape == q.shape and torch.equal(out, dsa.npu_sparse_flash_mla(*tensors, **options))
    wanted, loss = batch.attend(batch.best())
    batch.assert_gradients(out.transpose(0, 1).flatten(0, 1), wanted, loss, ALL)
    assert_near(tracked, [3 * loss])


def test_a_packed_loss_is_a_mean_over_the_tokens_of_all_ranks(monkeypatch):
    state = SimpleNamespace(get_context_parallel_world_size=lambda: 2, get_context_parallel_group=lambda: "ours")
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total, group: total.add_(30 * (group == "ours")))
    batch = Batch([10], [20], 4)
    q, kv, entries, _, index_q, index_k, weights = (getattr(batch.ours, name)[:, None] for name in ALL)
    options = {"layout_q": "TND", "layout_kv": "TND", "sinks": batch.ours.sinks, "ori_win_left": 4}
    options |= {"cu_seqlens_q": lay_out(batch.offsets[0]), "cu_seqlens_kv": lay_out(batch.offsets[1])}
    indexer = lay_out(batch.best()[:, None]), index_q, index_k[:, :, None], weights
    out = dsa.npu_sparse_flash_mla_with_indexer_loss(q, kv, entries, *indexer, **options)
    wanted, loss = batch.attend(batch.best())
    batch.assert_gradients(out[:, 0], wanted, loss / 4, ALL)


@pytest.mark.parametrize("ratio", [0, 8])
def test_other_ratios_attend_to_every_entry_that_they_see(ratio):
    batch = Batch([35] * 2, [35] * 2, 8)
    q, kv, entries = (rows(getattr(batch.ours, name)) for name in ALL[:3])
    entries = entries[:, :, None] if ratio else None
    out = dsa.fsdp2_sparse_flash_mla(
        q, kv[:, :, None], entries, None, cmp_ratio=ratio, sinks=batch.ours.sinks, ori_win_left=4
    )
    wanted, _ = batch.attend(torch.arange(4).expand(70, 4) if ratio else torch.full((70, 1), -1))
    batch.assert_gradients(out.flatten(0, 1), wanted, 0, ("q", "kv", "sinks"))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_the_operators_of_torch_npu(layout):
    batch = Batch([6, 6], [9, 9], 1) if layout == "BSND" else Batch([5, 7], [5, 12], 1)
    shaped = rows if layout == "BSND" else lambda x: x
    q, kv, _, _, index_q, index_k, weights = (shaped(getattr(batch.ours, name)) for name in ALL)
    # The scripts give one length for all the rows.
    ends = [lay_out(each[1 : 2 if layout == "BSND" else 3].int()) for each in batch.offsets[:2]]
    kv, index_k, options = (
        kv.unsqueeze(-2),
        index_k.unsqueeze(-2),
        {"layout_query": layout, "actual_seq_lengths_query": ends[0]},
    )
    lists, scores = dsa_npu.npu_lightning_indexer(
        index_q,
        index_k,
        weights,
        sparse_count=TOPK,
        return_value=True,
        layout_key=layout,
        actual_seq_lengths_key=ends[1],
        **options,
    )
    assert scores.dtype == torch.bfloat16 and torch.equal(lists.cpu().long(), shaped(batch.best()[:, None]))
    # Most queries cannot see this further key.
    lists = torch.cat([lists, torch.full_like(lists[..., :1], 7)], -1)
    latent, ropes = (q[..., :16], kv[..., :16]), {"query_rope": q[..., 16:], "key_rope": kv[..., 16:]}
    options |= {"layout_kv": layout, "actual_seq_lengths_kv": ends[1], "attention_mode": 2, "return_softmax_lse": True}
    out, *statistics = dsa_npu.npu_sparse_flash_attention(*latent, latent[1].clone(), lists, 0.2, **ropes, **options)
    own = lists.cpu().view(12, -1)
    wanted, lse, probs = oracle.sparse_mla(batch.exact.q, batch.exact.kv, batch.flat(own), 0.2, 16)
    batch.assert_gradients(out.view(12, 2, 16), wanted, 0, ("q", "kv"))
    assert_near([statistics[0] + statistics[1].log()], [shaped(lse).unsqueeze(-3)])

    options = {
        "layout": layout,
        "actual_seq_qlen": ends[0].tolist(),
        "actual_seq_klen": ends[1].tolist(),
        "next_tokens": 0,
    }
    with torch.no_grad():
        got = dsa_npu.npu_sparse_lightning_indexer_grad_kl_loss(
            *latent, index_q, index_k, weights, lists, *statistics, scale_value=0.2, **ropes, **options
        )
    loss = 12 * batch.loss(own, probs)
    dq, dk, dweights = torch.autograd.grad(loss, [getattr(batch.exact, name) for name in ALL[4:]])
    assert_near(got, [shaped(dq), shaped(dk[:, None]), shaped(dweights), loss[None]])


def test_what_we_do_not_obey_is_refused():
    q, k, lists = (
        lay_out(randn(1, 4, 2, 16).bfloat16()),
        lay_out(randn(1, 4, 1, 16).bfloat16()),
        lay_out(torch.zeros(1, 4, 1, 2).int()),
    )
    for options, message in [
        ({"block_table": lists}, "block_table is not supported"),
        ({"sparse_mode": 0}, "sparse_mode must be one of 3, got 0"),
        ({"sparse_block_size": 2}, "sparse_block_size must be one of 1"),
        ({"layout_kv": "PA_BSND"}, "the layout of the keys must be one of 'BSND'"),
        ({"query_rope": q}, "query_rope and key_rope must both be given"),
    ]:
        with pytest.raises(ValueError, match=message):
            dsa_npu.npu_sparse_flash_attention(q, k, k, lists, 1.0, **options)
    with pytest.raises(ValueError, match="value must equal key"):
        dsa_npu.npu_sparse_flash_attention(q, k, -k if k.is_cpu else q, lists, 1.0)
    with pytest.raises(ValueError, match="key must have one head"):
        dsa_npu.npu_lightning_indexer(q, q, q[..., 0])
    for options, message in [
        ({"cmp_block_table": lists}, "cmp_block_table is not supported"),
        ({"ori_mask_mode": 3}, "ori_mask_mode must be one of 4"),
        ({"cmp_mask_mode": 0}, "cmp_mask_mode must be one of 3"),
        ({"ori_win_right": 1}, "ori_win_right must be one of 0"),
        ({"layout_q": "TND", "layout_kv": "TND"}, "TND needs the offsets"),
    ]:
        with pytest.raises(ValueError, match=message):
            dsa.npu_sparse_flash_mla(q.transpose(0, 1), k[0], None, None, **options)


def test_the_group_reaches_the_scripts_imports(tmp_path, monkeypatch):
    for package in ("mindspeed_llm/ops", "mindspeed_llm/fsdp2/ops"):
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package / "npu_sparse_flash_mla.py").write_text("import cann_ops_transformer")
    monkeypatch.syspath_prepend(tmp_path)
    if "torch_npu" not in sys.modules:
        (tmp_path / "torch_npu.py").write_text("def npu_lightning_indexer(): ...")
    before = set(sys.modules)
    try:
        with mindspeed_ops.provide("dsa"):
            module = importlib.import_module
            assert module("mindspeed_llm.ops.npu_sparse_flash_mla").npu_sparse_flash_mla is dsa.npu_sparse_flash_mla
            assert (
                module("mindspeed_llm.fsdp2.ops.npu_sparse_flash_mla").npu_sparse_flash_mla
                is dsa.fsdp2_sparse_flash_mla
            )
            assert module("torch_npu").npu_lightning_indexer is dsa_npu.npu_lightning_indexer
        assert sys.modules["torch_npu"].npu_lightning_indexer is not dsa_npu.npu_lightning_indexer
    finally:
        for name in set(sys.modules) - before:
            if name.startswith(("mindspeed_llm", "torch_npu")):
                del sys.modules[name]
