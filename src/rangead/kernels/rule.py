"""The rule and the fusion, written once.

Each function runs unchanged on NumPy arrays, on torch tensors, on ONNX symbols and on the
scalars of a Numba loop. `xp` is the namespace that supplies `log`, `minimum` and `maximum`.
"""

from typing import Any


def inside(value: Any, low: Any, high: Any) -> Any:
    """Eq. 1 counts where this is false. Asking "below or above?" would call NaN normal."""
    return (value >= low) & (value <= high)


def excess(xp: Any, value: Any, low: Any, high: Any) -> Any:
    """How far past its interval a value lies: negative below it, 0 inside it."""
    return value - xp.minimum(xp.maximum(value, low), high)


def distance(xp: Any, value: Any, low: Any, high: Any, down: Any, up: Any) -> Any:
    """`excess` as a size, in one unit below the interval and another above it."""
    beyond = excess(xp, value, low, high)
    return xp.maximum(beyond * up, beyond * -down)


def evidence(xp: Any, penalty: Any, weight: Any, unit: Any) -> Any:
    """A view's part of the fused score, which is the sum over all views. It is 0 with no penalty."""
    return weight * xp.log(1 + penalty / unit)


def p_value(references: Any, references_below: Any) -> Any:
    """The share of calibration scores at least as high, counting the input itself."""
    return (1 + references - references_below) / (1 + references)
