"""The range check: Eq. 1 for one layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rangead.kernels.intrinsics import number
from rangead.kernels.memory import activations, floats, report_fields
from rangead.kernels.rule import inside
from rangead.kernels.threads import counting_kernel, parallel_kernel, prange, run, share


def check(
    kind: np.generic,
    values: int,
    rows: int,
    channels: int,
    borders: int,
    width: int,
    report: int,
    layer: int,
    layers: int,
    threads: Callable[[], int],
) -> None:
    """Count the first `width` of `values[rows, channels]` outside `borders[low or high, width]`.

    The three arrays are addresses. The counts go to the report's `layer_fraction[:, layer]`, and
    rows with NaN or infinity are flagged.
    """
    run(
        _check, _check_parallel, rows * width, threads,
        kind, values, rows, channels, borders, width, report, layer, layers,
    )  # fmt: skip


@counting_kernel
def _outside(value: float, low: float, high: float) -> Any:
    # A float32 count keeps eight lanes to a vector, and is exact up to 16 million.
    return np.float32(0) if inside(value, low, high) else np.float32(1)


@counting_kernel
def count_outside(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[Any, Any]:
    """The count, and whether all values were finite."""
    count = total = np.float32(0)
    for i in range(len(low)):
        count, total = count + _outside(values[i], low[i], high[i]), total + values[i]
    return count, abs(total) < np.inf


@counting_kernel
def _check(part: int, parts: int, kind: Any, *arguments: int) -> None:
    """Two distant rows at a time: memory serves two streams faster than one."""
    source, rows, channels, borders, width, report, layer, layers = arguments
    values, ends = activations(source, (rows, channels), kind), floats(borders, (2, width))
    _, _, broken, _, _, outside = report_fields(report, rows, layers)
    start, stop = share(rows, part, parts)
    low, high, half = ends[0], ends[1], (stop - start) // 2
    for row in range(start, stop - half):
        first, second = values[row], values[row + half]
        count = other_count = total = other_total = np.float32(0)
        for i in range(width):
            value, other = number(first[i]), number(second[i])
            count += _outside(value, low[i], high[i])
            other_count += _outside(other, low[i], high[i])
            total, other_total = total + value, other_total + other
        outside[row, layer], outside[row + half, layer] = count, other_count
        broken[row] |= not abs(total) < np.inf
        broken[row + half] |= not abs(other_total) < np.inf


@parallel_kernel
def _check_parallel(parts: int, kind: Any, *arguments: int) -> None:
    for part in prange(parts):
        _check(np.intp(part), parts, kind, *arguments)
