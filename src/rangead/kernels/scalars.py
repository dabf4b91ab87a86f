"""The namespace that the rule gets inside a kernel."""

from typing import Any

import numpy as np

from rangead.kernels.threads import inline_kernel


@inline_kernel
def log(value: Any) -> Any:
    """In single precision, which takes a third of the time."""
    return np.log(np.float32(value))


@inline_kernel
def maximum(first: Any, second: Any) -> Any:
    """One instruction, unlike NumPy's. It may drop a NaN, which the sums beside it keep."""
    return first if first > second else second


@inline_kernel
def minimum(first: Any, second: Any) -> Any:
    return first if first < second else second
