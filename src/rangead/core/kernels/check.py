"""The range check: Eq. 1 for one layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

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
    values: np.ndarray,
    borders: np.ndarray,
    outside: np.ndarray,
    layer: int,
    broken: np.ndarray,
    threads: Callable[[], int],
) -> None:
    """Count each row's neurons outside `borders` (low, high) into `outside[:, layer]`.

    Sets `broken` for rows with NaN or infinity.
    """
    run(_check, _check_parallel, values.size, threads, values, borders, outside, layer, broken)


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
def _check(
    part: int,
    parts: int,
    values: np.ndarray,
    borders: np.ndarray,
    outside: np.ndarray,
    layer: int,
    broken: np.ndarray,
) -> None:
    start, stop = share(len(values), part, parts)
    low, high = borders[0], borders[1]
    for row in range(start, stop):
        outside[row, layer], finite = count_outside(values[row], low, high)
        if not finite:
            broken[row] = True


@parallel_kernel
def _check_parallel(
    parts: int, values: Any, borders: Any, outside: Any, layer: int, broken: Any
) -> None:
    for part in prange(parts):
        _check(np.intp(part), parts, values, borders, outside, layer, broken)
