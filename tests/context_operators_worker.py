"""The operators on a cut row, beside their oracles on the whole row. Started by test_context_parallel.py."""

import functools
import itertools
import os
import time

import attention_oracle
import pytest
import torch
import torch.nn.functional as F
from harness import KernelCalls, randn, rms
from ops.linear_attention.token_loop import LIMITS, draw, offsets_of, token_loop
from ranks import TIMEOUT, fork_ranks
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mindspeed_ops
from mindspeed_ops import causal_conv1d, chunk_gated_delta_rule, chunk_kda, reference, sim
from mindspeed_ops._core.dispatch import with_reference
from mindspeed_ops.distributed import build_cp_context, context_parallel_attention, reduce_loss

BF16, FP16, FP64 = torch.bfloat16, torch.float16, torch.float64
SHARED = ("weight", "bias", "s_aux", "A_log", "dt_bias")
# 210 tokens, which 2 ranks cut at 105 and 3 ranks at 70 and 140.
ROWS = {
    "one sequence": [210],
    "ends on the cuts": [70, 35, 0, 35, 70],
    "spans three ranks": [3, 30, 140, 2, 35],
    "shorter than the convolution": [1, 68, 2, 1, 32, 2, 33, 3, 68],
}


def world():
    return distributed.group.WORLD


def compare(function, oracle, arguments, sizes, limit=None, group=None, wrap=lambda f: f, build=build_cp_context):
    """The gathered output and gradients against the oracle's. Tokens lie along axis 1."""
    offsets = offsets_of(sizes)
    context = build(offsets, group or world())
    names = [name for name, value in arguments.items() if torch.is_tensor(value)]
    exact = [arguments[name].to(FP64, copy=True).requires_grad_() for name in names]
    wanted = oracle(**arguments | dict(zip(names, exact, strict=True)), cu_seqlens=offsets)[0]
    leaves = [(arguments[n] if n in SHARED else context.shard(arguments[n])).clone().requires_grad_() for n in names]
    own = wrap(lambda *x: function(**arguments | dict(zip(names, x, strict=True)), cp_context=context)[0])(*leaves)
    upstream = randn(*wanted.shape, dtype=own.dtype)
    own.backward(context.shard(upstream))
    results = {"out": context.gather(own.detach())}
    for name, leaf in zip(names, leaves, strict=True):
        if name in SHARED:
            distributed.all_reduce(leaf.grad, group=context.group)
        results[name] = leaf.grad if name in SHARED else context.gather(leaf.grad)
    expected = [wanted, *torch.autograd.grad(wanted, exact, upstream.double())]
    for (name, got), value in zip(results.items(), expected, strict=True):
        bound = (limit or LIMITS.get(name, 1e-2)) * rms(value) + 1e-12
        assert got.shape == value.shape and rms(got - value) <= bound, f"{name} of {sizes}: {rms(got - value) / bound}"
    assert expected[0].any() and expected[1].any() | expected[3].any()


def plain_convolution(x, weight, bias, residual, activation, cu_seqlens):
    parts = [F.pad(part.mT, (len(weight) - 1, 0)) for part in x.split(cu_seqlens.diff().tolist(), 1) if part.numel()]
    y = torch.cat([F.conv1d(part, weight.t()[:, None], bias, groups=x.shape[2]) for part in parts], 2)
    return (F.silu(y).mT + residual,)


def convolution_inputs(tokens, taps=4, dtype=torch.float32):
    shapes = {"x": (1, tokens, 24), "weight": (taps, 24), "bias": (24,), "residual": (1, tokens, 24)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()} | {"activation": "silu"}


def rule_inputs(tokens, kda=False, dims=(32, 16), dtype=BF16, decay=0.02):
    """The decay is weak and beta small, so that a state still matters two ranks later."""
    arguments = draw(tokens, (1, 2), dims, dtype, decay=decay) | {"use_qk_l2norm_in_kernel": True}
    arguments["beta"] = arguments["beta"] / 2
    return arguments | ({"g": -decay * torch.rand(1, tokens, 2, dims[0])} if kda else {})


def attention(q, k, v, cp_context, **options):
    return (context_parallel_attention(q[0], k[0], v[0], cp_context, **options)[None],)


def plain_attention(q, k, v, cu_seqlens, **options):
    return (attention_oracle.packed(q[0], k[0], v[0], cu_seqlens, cu_seqlens, **options)[0][None],)


def attention_inputs(tokens, heads=(4, 2), dtype=BF16, **options):
    shapes = {"q": (heads[0], 32), "k": (heads[1], 32), "v": (heads[1], 16)}
    tensors = {name: randn(1, tokens, *shape, dtype=dtype) for name, shape in shapes.items()}
    return tensors | {"s_aux": randn(heads[0]), "causal": True} | options


def each_operator(tokens):
    return [
        (causal_conv1d, plain_convolution, convolution_inputs(tokens)),
        (chunk_gated_delta_rule, token_loop, rule_inputs(tokens)),
        (chunk_kda, token_loop, rule_inputs(tokens, kda=True)),
        (attention, plain_attention, attention_inputs(tokens)),
    ]


def in_float64(arguments):
    return {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}


def the_kernels_match_the_whole_row(rows=("spans three ranks",)):
    for sizes in map(ROWS.get, rows):
        for function, oracle, arguments in each_operator(210):
            with KernelCalls() as kernels:
                compare(function, oracle, arguments, sizes, 1e-5 if function is causal_conv1d else None)
            assert any(kernel._opname.endswith("_backward") for kernel, _, _ in kernels.calls)


def the_kernels_match_on_every_row():
    the_kernels_match_the_whole_row(ROWS)


def every_way_to_cut_six_tokens_is_exact():
    for ends in itertools.product((False, True), repeat=5):
        sizes = torch.tensor([0, *itertools.compress(range(1, 6), ends), 6]).diff().tolist()
        arguments = convolution_inputs(6, taps=6, dtype=FP64)
        compare(reference.causal_conv1d, plain_convolution, arguments, sizes, 1e-10)
        arguments = in_float64(rule_inputs(6, dims=(3, 2)))
        compare(reference.chunk_gated_delta_rule, token_loop, arguments, sizes, 1e-10)
    compare(reference.chunk_kda, token_loop, in_float64(rule_inputs(12, True, (3, 5))), [1, 10, 1], 1e-10)


def any_head_counts_serve():
    for heads in [(1, 1), (2, 1), (5, 1), (2, 2), (6, 3), (4, 4), (10, 5)]:
        arguments = attention_inputs(12, heads, FP64, window_size=(3, 2), causal=heads[0] != 2, softcap=3.0)
        compare(with_reference(attention), plain_attention, in_float64(arguments), [1, 9, 2], 1e-10)
    compare(attention, plain_attention, attention_inputs(210, (3, 1), window_size=(50, 0)), [3, 207])


def the_rarer_options_work():
    wide, odd = rule_inputs(18, dims=(144, 128), dtype=FP16), rule_inputs(18, dims=(20, 7))
    for arguments in (wide, odd, rule_inputs(18) | {"skip_recompute": True, "scale": 0.5}):
        compare(chunk_gated_delta_rule, token_loop, arguments, [1, 16, 1])
    for taps, dtype in [(1, FP16), (8, BF16)]:
        compare(causal_conv1d, plain_convolution, convolution_inputs(6, taps, dtype), [6])

    def gated(g, A_log, use_gate_in_kernel, **others):
        return token_loop(g=-A_log.exp()[:, None] * F.softplus(g), **others)

    gate = {"A_log": randn(2) - 3, "use_gate_in_kernel": True}
    compare(chunk_kda, gated, rule_inputs(18, kda=True) | gate, [1, 16, 1])

    def head_first(q, k, v, g, beta, **others):
        with torch.autocast("cpu", BF16):
            o, _ = chunk_gated_delta_rule(*(x.transpose(1, 2) for x in (q, k, v, g, beta)), head_first=True, **others)
        return (o.transpose(1, 2),)

    compare(head_first, token_loop, rule_inputs(18), [18])


def checkpointing_repeats_the_collectives():
    def policy(_, op, *args, **kwargs):
        is_costly = op._opname.endswith("_forward") or op._opname.startswith("all_")
        return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE

    selective = {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}
    ways = [{"use_reentrant": False}, {"use_reentrant": True}, selective]
    for way, sizes in itertools.product(ways, ([2, 15, 1], [6, 3, 9])):
        for case in each_operator(18):
            compare(*case, sizes, wrap=lambda f, way=way: functools.partial(checkpoint, f, **way))


def a_group_may_be_any_subset():
    count, rank = distributed.get_world_size(), distributed.get_rank()
    groups = [distributed.new_group(ranks, TIMEOUT) for ranks in ([0, count - 1], *([r] for r in range(count)))]
    for group in [groups[1 + rank], *groups[:1] * (rank in (0, count - 1))]:
        torch.manual_seed(1)
        for case in each_operator(18):
            compare(*case, [2, 15, 1], group=group)
    if rank == 1 and count > 2:
        with pytest.raises(TypeError, match="group must be a ProcessGroup that this rank is in, got int"):
            build_cp_context(offsets_of([18]), groups[0])


def nothing_crosses_a_cut_where_a_sequence_ends():
    count, rank = distributed.get_world_size(), distributed.get_rank()
    context = build_cp_context(offsets_of([6, 6 * (count - 1)]), world())
    for function, _, arguments in each_operator(6):
        poisoned = arguments["x" if function is causal_conv1d else "v"].requires_grad_()
        poisoned.data *= torch.nan if rank == 0 else 1
        out = function(**arguments, cp_context=context)[0]
        gradient = torch.autograd.grad(out, poisoned, out.detach())[0]
        assert out.isfinite().all() == gradient.isfinite().all() == (rank > 0)


class Sent(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and func._opname != "wait_tensor":
            self.calls.append((func._opname, args[0].nbytes))
        return func(*args, **(kwargs or {}))


def what_is_sent_does_not_grow():
    count = distributed.get_world_size()
    for tokens in (8, 100):
        context, sent = build_cp_context(offsets_of([tokens * count]), world()), Sent()
        for function, _, arguments in each_operator(tokens)[:3]:
            leaf = next(iter(arguments.values())).requires_grad_()
            with sent:
                torch.autograd.grad(function(**arguments, cp_context=context)[0].sum(), leaf)
        halo, maps = 4 * 3 * 24, ("all_gather_into_tensor", 4 * 2 * 32 * (32 + 16))
        assert sent.calls == [("all_gather_into_tensor", halo), ("reduce_scatter_tensor", count * halo), *[maps] * 4]


def the_context_has_its_fields():
    count, rank = distributed.get_world_size(), distributed.get_rank()
    context = build_cp_context(torch.tensor([0, 1, 1, 9, 12, 12]), world(), 4)
    expected = {
        2: [([0, 1, 6], 0, 0, 1), ([0, 3, 6], 5, 1, 0)],
        3: [([0, 1, 4], 0, 0, 2), ([0, 4], 3, 1, 1), ([0, 1, 4], 7, 2, 0)],
    }[count][rank]
    fields = context.pre_num_conv_tokens, context.pre_num_ranks, context.post_num_ranks
    assert (context.cu_seqlens.tolist(), *fields) == expected
    assert (context.is_first_rank, context.is_last_rank) == (rank == 0, rank == count - 1)
    assert context.conv1d_kernel_size == 4 and torch.equal(context.cu_seqlens, context.cu_seqlens_cpu)

    whole = randn(2, 3, 12).requires_grad_()
    gathered = context.gather(context.shard(whole, -1), -1)
    assert torch.equal(gathered, whole)
    (gathered * (rank + 1)).sum().backward()
    assert whole.grad.sum() == context.shard(whole.grad, 2).sum() == 72 / count * sum(range(count + 1))

    total = torch.tensor(rank + 1.0, requires_grad=True)
    for counted, share in [(rank, 1 / sum(range(count))), (torch.tensor(0), 0)]:
        loss = reduce_loss(total, counted, context)
        assert loss.item() == pytest.approx(share * sum(range(count + 1)))
        assert torch.autograd.grad(loss, total)[0].item() == pytest.approx(count * share)


def differences_raise_on_every_rank():
    count = distributed.get_world_size()
    is_odd, offsets = distributed.get_rank() == count - 1, offsets_of([6 * count])
    for theirs in (torch.tensor([0, 1, 6 * count]), offsets + 1, None):
        with pytest.raises(ValueError, match=rf"on rank 0 the row of offsets is \[0, {6 * count}\], and on rank"):
            build_cp_context(theirs if is_odd else offsets, world())
    with pytest.raises(ValueError, match=r"offsets is int64 \[20\] with the digest"):
        build_cp_context(torch.tensor([0] * 18 + [1 + is_odd, 6 * count]), world())

    context = build_cp_context(offsets, world())
    for function, _, arguments in each_operator(6):
        name, first = next(iter(arguments.items()))
        option = {causal_conv1d: {"activation": None}, attention: {"softcap": 2}}.get(function, {"scale": 0.1})
        changes = [option, *({name: x} for x in (first[:, :5], first.half(), first.clone().requires_grad_()))]
        for change in changes + [{"output_final_state": True}, {name: None}] * (function is not attention):
            with pytest.raises(ValueError, match=f"ranks must agree, but on rank 0 {next(iter(change))} is"):
                function(**arguments | (change if is_odd else {}), cp_context=context)
    function, _, arguments = each_operator(6)[is_odd]
    with pytest.raises(ValueError, match=r"on rank 0 the call is causal_conv1d, and on rank \d the call is chunk_g"):
        function(**arguments, cp_context=context)
    with pytest.raises(ValueError, match=r"gather: the ranks must agree, but on rank 0 x is float32 \[1, 6, 1\]"):
        context.gather(randn(1, 6, 1 + is_odd))
    torch.manual_seed(0)
    compare(*each_operator(6 * count)[1], [6 * count], build=lambda *_: context)


def bad_calls_are_refused():
    count = distributed.get_world_size()
    for offsets, options, message in [
        ([0, 7], {}, f"a multiple of the {count} ranks"),
        ([0, 0], {}, "above zero"),
        ([0, 9, 6], {}, "must rise from 0"),
        ([6, 12], {}, "must rise from 0"),
        ([0, 6], {"layout": "zigzag"}, "layout must be one of 'contiguous'"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_cp_context(torch.tensor(offsets), world(), **options)
    context = build_cp_context(offsets_of([6 * count]), world())
    for function, _, arguments in each_operator(5):
        with pytest.raises(ValueError, match="must have this rank's 6 tokens along axis"):
            function(**arguments, cp_context=context)
    with pytest.raises(ValueError, match=f"shard: x must have the whole row's {6 * count} tokens along axis 1"):
        context.shard(randn(1, 6))
    states = ["initial_state", "output_final_state"]
    refused = [[*states, "seq_idx"], states, [*states, "use_graph", "return_intermediate_states"]]
    for (function, _, arguments), names in zip(each_operator(6), refused, strict=False):
        for name in names:
            with pytest.raises(ValueError, match=f"with cp_context: {name} is not supported"):
                function(
                    **arguments,
                    **{name: randn(1) if name in ("initial_state", "seq_idx") else True},
                    cp_context=context,
                )
    with pytest.raises(ValueError, match="with cp_context, the batch must be 1, got 2"):
        causal_conv1d(randn(2, 6, 8), randn(4, 8), cp_context=context)


def flas_paths_lead_here():
    count, rank = distributed.get_world_size(), distributed.get_rank()
    with mindspeed_ops.provide("fla"):
        from fla.modules.convolution import causal_conv1d as convolve
        from fla.ops.cp import FLACPContext, build_cp_context
        from fla.ops.cp.comm import conv_cp_send_recv_bwd, conv_cp_send_recv_fwd
        from fla.ops.cp.context import build_cp_context as also_built
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.kda import chunk_kda
    offsets = offsets_of([2, 15, 1])
    assert isinstance(also_built(offsets, group=world(), conv1d_kernel_size=4, cu_seqlens_cpu=offsets), FLACPContext)
    theirs = [lambda weight, **others: convolve(weight=weight.t(), **others), chunk_gated_delta_rule, chunk_kda]
    for function, (_, *case) in zip(theirs, each_operator(18), strict=False):
        # megatron-core passes the whole row's offsets beside the context.
        compare(functools.partial(function, cu_seqlens=offsets), *case, [2, 15, 1], build=build_cp_context)
    own = torch.full((2, 3), rank + 1.0)
    assert torch.equal(conv_cp_send_recv_fwd(own, world()), own - 1)
    assert torch.equal(conv_cp_send_recv_bwd(own, world()), (own + 1) % (count + 1))


def they_pass_in_checked_mode():
    for cores in (48, 40):
        with sim.checked(), sim.chip(vector_cores=cores):
            for case in each_operator(210):
                compare(*case, ROWS["spans three ranks"])


def they_work_in_a_compiled_function():
    for case in each_operator(18):
        torch.compiler.reset()
        compare(*case, [2, 15, 1], wrap=functools.partial(torch.compile, backend="aot_eager"))


def a_rank_that_dies_ends_the_others():
    context = build_cp_context(offsets_of([18]), world())
    arguments = rule_inputs(context.num_tokens)
    arguments["v"].requires_grad_()
    o, _ = chunk_gated_delta_rule(**arguments, cp_context=context)
    distributed.barrier()
    if distributed.get_rank() == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer|timed out"):
        o.sum().backward()
    assert time.monotonic() - start < TIMEOUT.total_seconds() + 10


if __name__ == "__main__":
    fork_ranks(globals())
