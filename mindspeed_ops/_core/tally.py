"""What this process has run: the kernels, and the calls that went without one."""

from __future__ import annotations

from collections import Counter

from .._bootstrap import runtime

# A compiled call counts in these two only while it is traced. The first has the operators that have chosen a kernel,
# and the second a sentence for each reason why one has not.
served: Counter[str] = Counter()
fallbacks: Counter[str] = Counter()


def counts() -> list[Counter[str]]:
    """The kernels' calls, and copies of those two."""
    return [Counter(runtime.extension.call_counts() if runtime.extension else {}), served.copy(), fallbacks.copy()]
