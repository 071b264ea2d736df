"""What this process has run: the kernels, and the calls that went without one."""

from __future__ import annotations

import os
from collections import Counter

from .._bootstrap import runtime

# The operators that have chosen a kernel.
served: set[str] = set()
# By a sentence that gives the reason. A compiled call counts only while it is traced.
fallbacks: Counter[str] = Counter()
_inherited: Counter[str] = Counter()


def kernel_calls() -> Counter[str]:
    return Counter(runtime.extension.call_counts() if runtime.extension else {}) - _inherited


def _forget_the_parent() -> None:
    _inherited.update(kernel_calls())
    fallbacks.clear()


os.register_at_fork(after_in_child=_forget_the_parent)
