"""The convolution and the delta rules on one rank's part of a row. What the ranks send does not grow with its length.

Both delta rules are linear in the state. So for the piece of a sequence that a rank holds, and the state S that enters:

    o = o0 + Q S        the state that leaves = B + M S

One forward gives all four without knowing S: with K columns of zeros added to v, and from the state [0 | I], its output
is [o0 | Q] and its final state [B | M]. The ranks gather the maps [B | M], and each folds the earlier ones into its S.

The backward mirrors that. The gradient that do alone gives S is C = Q^T do. The ranks gather [C | M], and each folds
the later ones into the gradient of the state that leaves it. With both ends known, the usual backward does the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import collectives
from ..._core.context import CPContext
from ..._core.dispatch import with_reference
from ..._core.operators import OPERATORS
from ..._core.precision import no_autocast
from ..gemm.einsum import einsum


def _admit_row(op: str, name: str, x: Tensor, context: CPContext) -> None:
    if x.shape[0] != 1:
        raise ValueError(f"{op}: with cp_context, the batch must be 1, got {x.shape[0]}")
    context.admit(op, name, x, 1)


class _Halo(torch.autograd.Function):
    """Returns x and the `count` tokens before it. As x passes through, every rank's backward comes here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: int, count: int, context: CPContext) -> tuple[Tensor, Tensor]:
        end = context.group.rank() * sent
        ctx.group, ctx.sent, ctx.rows = context.group, sent, slice(end - count, end)
        return x.view_as(x), collectives.all_gather(x[0, -sent:], context.group).flatten(0, 1)[ctx.rows].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dx: Tensor, d_halo: Tensor) -> tuple[Tensor, None, None, None]:
        d_tails = dx.new_zeros(ctx.group.size(), ctx.sent, dx.shape[2])
        d_tails.flatten(0, 1)[ctx.rows] = d_halo
        # Only the convolution reads this x, so dx is its new tensor, and a few rows can be added without a copy.
        dx[0, -ctx.sent :] += collectives.reduce_scatter(d_tails, ctx.group)
        return dx, None, None, None


@collectives.never_compiled
def with_halo(op: str, x: Tensor, taps: int, context: CPContext) -> tuple[Tensor, Tensor | None, Tensor]:
    """The convolution's x, initial_state and cu_seqlens on this rank."""
    _admit_row(op, "x", x, context)
    cu_seqlens, count = context.cu_seqlens.to(x.device), min(taps - 1, context.pre_num_conv_tokens)
    if taps == 1 or not context.cuts_a_sequence:
        return x, None, cu_seqlens
    x, halo = _Halo.apply(x, min(taps - 1, x.shape[1]), count, context)
    state = F.pad(halo.t()[None], (taps - count, 0, 0, 0, 0, context.num_seqs - 1)) if count else None
    return x, state, cu_seqlens


@dataclass(frozen=True)
class ChunkedRule:
    """One call's choice of the kernel or the reference, with its options."""

    op: str
    forward: Callable[..., Any]
    scale: float
    normalise: bool
    keep: bool

    def run(
        self,
        inputs: Sequence[Tensor],
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        final: bool = False,
        keep: bool = False,
    ) -> Any:
        return self.forward(*inputs, state, cu_seqlens, self.scale, final, self.normalise, keep or self.keep)[:2]

    def multiply_heads(self, a: Tensor, b: Tensor, d: Tensor) -> None:
        """Writes `a[:, h] @ b[h]` into `d[:, h]`, on the cube if the rule runs there."""
        on_cube = isinstance(self.forward, torch._ops.OpOverload)
        (einsum if on_cube else with_reference(einsum))("bhd,hdr->bhr", a, b, d)

    def run_from_identity(self, inputs: Sequence[Tensor], identity: Tensor) -> tuple[Tensor, Tensor]:
        """`[o0 | Q]` and `[B | M]`, without the batch axis. The state's columns do not mix, so they may run apart."""
        q, k, v, *gates = inputs
        key_dim, value_dim = k.shape[3], v.shape[3]

        def run(values: Tensor, state: Tensor | None) -> Any:
            return self.forward(q, k, values, *gates, state, None, self.scale, True, self.normalise, False)[:2]

        if all(key_dim + value_dim <= most for size, _, most in OPERATORS[self.op].limits if size.text == "V"):
            outputs, maps = run(F.pad(v, (0, key_dim)), F.pad(identity[None], (value_dim, 0)))
        else:
            halves = run(v, None), run(v.new_zeros(*v.shape[:3], key_dim), identity[None])
            outputs, maps = (torch.cat(pair, 3) for pair in zip(*halves, strict=True))
        return outputs[0], maps[0]


def _identities(heads: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # torch.eye would run on the chip's AI CPU.
    index = torch.arange(size, dtype=torch.int32, device=device)
    return (index[:, None] == index).to(dtype).expand(heads, size, size)


def _fold(maps: Sequence[Tensor], value_dim: int, transposed: bool) -> Tensor:
    """Applies each `[B | M]` in turn to a state of zeros. The first one's M is never read."""
    state = maps[0][..., :value_dim].clone(memory_format=torch.contiguous_format)
    with no_autocast(state):
        for each in maps[1:]:
            matrix = each[..., value_dim:]
            state = torch.baddbmm(each[..., :value_dim], matrix.mT if transposed else matrix, state)
    return state


class _Continued(torch.autograd.Function):
    """The output of the piece that continues an earlier rank's sequence, and the exchange of states.

    A rank without such a piece comes here with no tokens, so that it joins both collectives. `leaving` is the final
    state of a sequence that starts on this rank and goes on.
    """

    @staticmethod
    def forward(ctx: Any, rule: ChunkedRule, context: CPContext, leaving: Tensor | None, *piece: Tensor) -> Tensor:
        k, v = piece[1:3]
        (heads, value_dim), key_dim, rank = v.shape[2:], k.shape[3], context.group.rank()
        dtype = torch.promote_types(v.dtype, torch.float32)
        ctx.rule, ctx.context, ctx.has_leaving = rule, context, leaving is not None
        if context.pre_num_ranks:
            outputs, own = rule.run_from_identity(piece, _identities(heads, key_dim, dtype, v.device))
        else:
            own = v.new_zeros(heads, key_dim, value_dim + key_dim, dtype=dtype)
        matrix = own[..., value_dim:].contiguous()
        maps = collectives.all_gather(own if leaving is None else F.pad(leaving[0], (0, key_dim)), context.group)
        o, state, readout = v.new_empty(v.shape), None, None
        if context.pre_num_ranks:
            state = _fold(maps[rank - context.pre_num_ranks : rank].unbind(), value_dim, transposed=False)
            # [o0 | Q] [I; S] is the whole sum, rounded once.
            factors = torch.cat([_identities(heads, value_dim, v.dtype, v.device), state.to(v.dtype)], 1)
            rule.multiply_heads(outputs, factors, o[0])
            readout = outputs[..., value_dim:].contiguous() if any(ctx.needs_input_grad) else None
        ctx.save_for_backward(matrix, state, readout, *piece)
        return o

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        # Under checkpointing this runs the forward's collective again, so it comes first on every rank.
        matrix, state, readout, *piece = ctx.saved_tensors
        rule, context, value_dim = ctx.rule, ctx.context, d_o.shape[3]
        own, after = F.pad(matrix, (value_dim, 0)), context.group.rank() + 1
        is_middle = context.post_num_ranks > 0 and not ctx.has_leaving
        if context.pre_num_ranks:
            rule.multiply_heads(readout.permute(2, 1, 0), d_o[0].transpose(0, 1), own[..., :value_dim].transpose(0, 1))
        pending = collectives.start_all_gather(own, context.group)
        if context.pre_num_ranks:
            # A backward works the forward's intermediates out again in any case. Here that overlaps the collective.
            with torch.enable_grad():
                piece = [x.detach().requires_grad_() for x in piece]
                results = rule.run(piece, state[None], final=is_middle, keep=True)
        later = collectives.wait(pending)[after : after + context.post_num_ranks].unbind()[::-1]
        d_leaving = _fold(later, value_dim, transposed=True)[None] if later else None
        del pending, later
        gradients: Sequence[Tensor | None] = [None] * len(piece)
        if context.pre_num_ranks:
            gradients = torch.autograd.grad(results[: 1 + is_middle], piece, [d_o, d_leaving][: 1 + is_middle])
        return None, None, d_leaving if ctx.has_leaving else None, *gradients


@collectives.never_compiled
def across_ranks(rule: ChunkedRule, inputs: Sequence[Tensor], context: CPContext) -> Tensor:
    """This rank's o, for q, k, v, g and beta. Only the pieces at its two ends have a state, however many there are."""
    _admit_row(rule.op, "q", inputs[0], context)
    cu_seqlens, offsets = context.cu_seqlens.to(inputs[0].device), context.cu_seqlens_cpu.tolist()
    if not context.cuts_a_sequence:
        return rule.run(inputs, None, cu_seqlens if context.num_seqs > 1 else None)[0]  # type: ignore[no-any-return]
    # Sequences `first` up to `last` lie wholly on this rank.
    first = int(context.pre_num_ranks > 0)
    if first == context.num_seqs:
        return _Continued.apply(rule, context, None, *inputs)  # type: ignore[no-any-return]
    last = context.num_seqs - (context.post_num_ranks > 0)
    sizes = [offsets[first], offsets[last] - offsets[first], offsets[-1] - offsets[last]]
    continued, whole, begun = zip(*(x.split(sizes, 1) for x in inputs), strict=True)
    outputs, leaving = [], None
    if last > first:
        outputs.append(rule.run(whole, None, cu_seqlens[first : last + 1] - offsets[first])[0])
    if context.post_num_ranks:
        o, leaving = rule.run(begun, final=True)
        outputs.append(o)
    return torch.cat([_Continued.apply(rule, context, leaving, *continued), *outputs], 1)
