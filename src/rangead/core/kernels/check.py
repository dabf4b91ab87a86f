"""The range check: Eq. 1 for one layer."""

from collections.abc import Callable

import numpy as np

from rangead.core.kernels.memory import floats, report_fields
from rangead.core.kernels.threads import (
    counting_kernel,
    kernel,
    parallel_kernel,
    prange,
    run,
    share,
)
from rangead.core.rule import inside


def check(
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
        values, rows, channels, borders, width, report, layer, layers,
    )  # fmt: skip


@counting_kernel
def count_outside(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[float, bool]:
    """The count, and whether all values were finite."""
    # A float32 count keeps eight lanes to a vector, and is exact up to 16 million.
    count, total = np.float32(0), np.float32(0)
    for i in range(len(low)):
        count += np.float32(0) if inside(values[i], low[i], high[i]) else np.float32(1)
        total += values[i]
    return count, abs(total) < np.inf  # type: ignore[return-value]


@kernel
def _check(part: int, parts: int, *arguments: int) -> None:
    source, rows, channels, borders, width, report, layer, layers = arguments
    values, ends = floats(source, (rows, channels)), floats(borders, (2, width))
    _, _, broken, _, _, outside = report_fields(report, rows, layers)
    start, stop = share(rows, part, parts)
    low, high = ends[0], ends[1]
    for row in range(start, stop):
        outside[row, layer], finite = count_outside(values[row], low, high)
        if not finite:
            broken[row] = True


@parallel_kernel
def _check_parallel(parts: int, *arguments: int) -> None:
    for part in prange(parts):
        _check(np.intp(part), parts, *arguments)
