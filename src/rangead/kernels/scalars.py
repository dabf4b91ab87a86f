"""The namespace that the rule gets inside a kernel."""

from typing import Any

from numpy import log

from rangead.kernels.threads import inline_kernel

__all__ = ["log", "maximum", "minimum"]


@inline_kernel
def maximum(first: Any, second: Any) -> Any:
    """One instruction, unlike NumPy's. It may drop a NaN, which the sums beside it keep."""
    return first if first > second else second


@inline_kernel
def minimum(first: Any, second: Any) -> Any:
    return first if first < second else second
