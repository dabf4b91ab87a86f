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


def ramp(xp: Any, value: Any, start: Any, low: Any, high: Any, slope: Any) -> Any:
    """One straight piece of a curve, which is the sum of its ramps. In this order a kernel keeps NaN."""
    return slope * xp.minimum(high, xp.maximum(low, value - start))


def level(xp: Any, penalty: Any, unit: Any) -> Any:
    """What the fusion's curves read. It is 0 with no penalty."""
    return xp.log(1 + penalty / unit)


def root(total: Any, power: Any) -> Any:
    """The score, from the fusion's sum. It is 0 for 0, and does not magnify the rounding of a small sum."""
    return (1 + total) ** power - 1


def p_value(references: Any, references_below: Any) -> Any:
    """The share of calibration scores at least as high, counting the input itself."""
    return (1 + references - references_below) / (1 + references)
