"""The notation for a tensor's shape, such as "B,T,D", "...,2*I" or "N,2*Hk*K+Hv*V".

A name takes its value from the first tensor that has it, and must have that value in all the others. "..." stands for
any number of dimensions, the same in all. A formula is a sum of products, in which at most one name is new.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

FREE = "..."
Sizes = dict[str, Any]


class Formula:
    def __init__(self, text: str) -> None:
        self.text = text
        self.terms = [[int(f) if f.isdecimal() else f for f in term.split("*")] for term in text.split("+")]

    def split(self, sizes: Sizes) -> tuple[int, int, str | None]:
        """The formula as `known + multiplier * name`. Without a new name, its value is `known`."""
        known, multiplier, name = 0, 0, None
        for term in self.terms:
            product, is_known = 1, True
            for factor in term:
                if isinstance(factor, int):
                    product *= factor
                elif factor in sizes:
                    product *= sizes[factor]
                else:
                    name, is_known = factor, False
            if is_known:
                known += product
            else:
                multiplier = product
        return known, multiplier, name

    def solve(self, size: int, sizes: Sizes) -> bool:
        known, multiplier, name = self.split(sizes)
        if name is None:
            return size == known
        if multiplier < 1 or size < known or (size - known) % multiplier != 0:
            return False
        sizes[name] = (size - known) // multiplier
        return True

    def describe(self, sizes: Sizes) -> str:
        known, _, name = self.split(sizes)
        return re.sub(r"\w+", lambda m: str(sizes.get(m[0], m[0])), self.text) if name else str(known)


class Layout:
    def __init__(self, text: str) -> None:
        self.text = text
        head, free, tail = text.partition(FREE)
        self.is_free = bool(free)
        self.head, self.tail = ([Formula(dim) for dim in part.split(",") if dim] for part in (head, tail))
        # Each dimension by its index from either end. Most are a bare name, which needs no arithmetic.
        places = [*enumerate(self.head), *enumerate(self.tail, -len(self.tail))]
        self._dims = [(index, dim.text, None if dim.text.isidentifier() else dim) for index, dim in places]

    def match(self, shape: Sequence[int], sizes: Sizes) -> bool:
        """Whether the shape fits what is known. It adds the new names to `sizes`."""
        spare = len(shape) - len(self._dims)
        if spare < 0 or (spare > 0 and not self.is_free):
            return False
        for index, name, formula in self._dims:
            if formula is not None:
                if not formula.solve(shape[index], sizes):
                    return False
            elif name not in sizes:
                sizes[name] = shape[index]
            elif sizes[name] != shape[index]:
                return False
        if self.is_free:
            free = tuple(shape)[len(self.head) : len(self.head) + spare]
            if FREE in sizes:
                return bool(sizes[FREE] == free)
            sizes[FREE] = free
        return True

    def describe(self, sizes: Sizes) -> str:
        """With the known sizes filled in."""
        free = [str(size) for size in sizes.get(FREE, [FREE])] if self.is_free else []
        dims = [*(dim.describe(sizes) for dim in self.head), *free, *(dim.describe(sizes) for dim in self.tail)]
        return f"[{self.text if ','.join(dims) == self.text else ', '.join(dims)}]"
