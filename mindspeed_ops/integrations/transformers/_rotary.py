"""The forms of transformers' `apply_rotary_pos_emb`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import with_reference
from ...ops.rotary.rotary import apply_rotary
from ._adapter import LeftAlone, agree, numbers, trial


def _each_twice(table: Tensor) -> Tensor:
    return torch.stack([table, table], -1).flatten(-2)


class Rotary:
    """Turns the two halves of the first channels. q and k are `[B, H, S, D]`, and the tables `[B or 1, S, R]`."""

    def turn(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """x is `[B, S, H, D]`."""
        return operator(x, cos, sin)

    def _heads(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int) -> Any:
        if unsqueeze_dim == 2:
            return self.turn(operator, x, cos, sin)
        return self.turn(operator, x.transpose(1, 2), cos, sin).transpose(1, 2)

    def run(self, operator: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        return self._heads(operator, q, cos, sin, unsqueeze_dim), self._heads(operator, k, cos, sin, unsqueeze_dim)

    def example(self) -> tuple[Any, ...]:
        angles = numbers(1, 3, 4).repeat(1, 1, 2)
        return numbers(2, 2, 3, 8), numbers(2, 1, 3, 8), angles.cos(), angles.sin()

    def matching(self, theirs: Any) -> Rotary:
        """The form that gives what their function gives."""
        with trial():
            if not agree(theirs(*self.example()), self.run(with_reference(apply_rotary), *self.example())):
                raise LeftAlone("its rotary embedding differs from apply_rotary")
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(apply_rotary, *args, **kwargs)


class HalfTableRotary(Rotary):
    """gpt-oss's tables hold each angle once."""

    def run(self, operator: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        return super().run(operator, q, k, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1), unsqueeze_dim)

    def example(self) -> tuple[Tensor, ...]:
        q, k, cos, sin = super().example()
        return q, k, cos[..., :4], sin[..., :4]


class PairRotary(Rotary):
    """Cohere's turns adjacent pairs of the first channels, and its tables hold each angle twice in a row."""

    def turn(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return operator(x, cos, sin, True)

    def example(self) -> tuple[Tensor, ...]:
        q, k, cos, sin = super().example()
        return q, k, _each_twice(cos[..., :4]), _each_twice(sin[..., :4])


class SplitTablePairRotary(Rotary):
    """GLM's and ERNIE's turn adjacent pairs, by tables that are laid out for halves."""

    def turn(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return operator(x, cos, sin, True)

    def run(self, operator: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        half = cos.shape[-1] // 2
        return super().run(operator, q, k, _each_twice(cos[..., :half]), _each_twice(sin[..., :half]), unsqueeze_dim)


class DeinterleavingRotary(Rotary):
    """DeepSeek-V3's takes adjacent pairs, and gives halves."""

    def turn(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return operator(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)


class TrailingRotary(Rotary):
    """DeepSeek-V4's turns adjacent pairs of the last channels, of one tensor."""

    def turn(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        kept, turned = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], dim=-1)
        return torch.cat([kept, operator(turned, cos, sin, True)], dim=-1)

    def run(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:  # type: ignore[override]
        return self._heads(operator, x, cos, sin, unsqueeze_dim)

    def example(self) -> tuple[Tensor, ...]:
        angles = numbers(1, 3, 2).repeat_interleave(2, dim=-1)
        return numbers(2, 2, 3, 8), angles.cos(), angles.sin()

    def matching(self, theirs: Any) -> Rotary:
        with contextlib.suppress(LeftAlone):
            return super().matching(theirs)
        return Rotary.matching(_HalfTableTrailingRotary(), theirs)


class _HalfTableTrailingRotary(TrailingRotary):
    """In some versions its tables hold each angle once."""

    def turn(self, operator: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return super().turn(operator, x, _each_twice(cos), _each_twice(sin))
