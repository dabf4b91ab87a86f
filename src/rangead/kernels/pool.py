"""Maximum and mean over positions, in one read of an activation in its own memory layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rangead.kernels.intrinsics import LANES, number, peak_and_total
from rangead.kernels.memory import activations, flags, floats
from rangead.kernels.scalars import maximum
from rangead.kernels.threads import inline_kernel, kernel, parallel_kernel, prange, run, share


def pool(
    kind: np.generic,
    values: int,
    shape: tuple[int, int, int, int],
    mask: int,
    features: int,
    columns: tuple[int, int, int, int],
    threads: Callable[[], int],
) -> None:
    """Pool `values[row, position, channel, position]` into `features`; the arrays are addresses.

    `columns` are the features in a row, the channels to pool, and where their maxima and their
    means (or -1) start. `mask[row, position]`, unless 0, selects among the positions;
    one of their two axes must then have the size 1.
    A channel with NaN or infinity at any kept position, or with no kept position, pools to a
    value that is not finite.
    """
    work = shape[0] * shape[1] * columns[1] * shape[3]
    run(_pool, _pool_parallel, work, threads, kind, values, mask, features, *shape, *columns)


@inline_kernel
def reduce_line(line: np.ndarray) -> tuple[Any, Any]:
    """Maximum and sum."""
    if len(line) >= LANES:
        return peak_and_total(line)
    peak, total = np.float32(-np.inf), np.float32(0)
    for value in line:
        peak, total = maximum(peak, number(value)), total + number(value)
    return peak, total


@kernel
def _pool_adjacent(values: np.ndarray, first: int, peak: np.ndarray, total: np.ndarray) -> int:
    """For layouts whose positions are adjacent in memory."""
    for outer in range(values.shape[0]):
        for channel in range(len(peak)):
            highest, summed = reduce_line(values[outer, first + channel])
            peak[channel] = maximum(peak[channel], highest)
            total[channel] += summed
    return int(values.shape[0] * values.shape[2])


@kernel
def _pool_runs(values: np.ndarray, kept: np.ndarray, first: int, peak: np.ndarray, total: np.ndarray) -> int:
    """For adjacent positions of which some are padding: each run of real ones is a line."""
    starts, stops, runs = np.empty(len(kept), np.intp), np.empty(len(kept), np.intp), 0
    for at in range(len(kept)):
        if kept[at]:
            if not runs or stops[runs - 1] != at:
                starts[runs], runs = at, runs + 1
            stops[runs - 1] = at + 1
    for channel in range(len(peak)):
        for index in range(runs):
            highest, summed = reduce_line(values[first + channel, starts[index] : stops[index]])
            peak[channel] = maximum(peak[channel], highest)
            total[channel] += summed
    return int(kept.sum())


@kernel
def _pool_strided(values: np.ndarray, kept: np.ndarray, first: int, peak: np.ndarray, total: np.ndarray) -> int:
    """For layouts whose channels are adjacent. Four positions a step spares most of the stores."""
    whole = len(kept) // 4 * 4
    for step in range(0, whole, 4):
        a, b = values[kept[step], first:], values[kept[step + 1], first:]
        c, d = values[kept[step + 2], first:], values[kept[step + 3], first:]
        for i in range(len(peak)):
            w, x, y, z = number(a[i]), number(b[i]), number(c[i]), number(d[i])
            peak[i] = maximum(peak[i], maximum(maximum(w, x), maximum(y, z)))
            total[i] += (w + x) + (y + z)
    for step in range(whole, len(kept)):
        a = values[kept[step], first:]
        for i in range(len(peak)):
            peak[i] = maximum(peak[i], number(a[i]))
            total[i] += number(a[i])
    return len(kept)


@kernel
def _pool(part: int, parts: int, kind: Any, *arguments: int) -> None:
    source, mask, target, rows, outer, channels, inner, size, width, peaks_at, means_at = arguments
    values = activations(source, (rows, outer, channels, inner), kind)
    features = floats(target, (rows, size))
    by_rows = rows % parts == 0 or rows > 4 * parts
    start, stop = share(rows, part, parts) if by_rows else (0, rows)
    first, last = (0, width) if by_rows else share(width, part, parts)
    peak, total = np.empty(last - first, np.float32), np.empty(last - first, np.float32)
    everywhere = np.arange(outer)
    for row in range(start, stop):
        if outer * inner == 1 and means_at < 0 and not mask:  # nothing to pool
            line, out = values[row].reshape(channels)[first:last], features[row, peaks_at + first :]
            for i in range(len(line)):
                out[i] = number(line[i])
            continue
        peak[:], total[:] = -np.inf, 0
        if inner > 1 and mask:
            positions = _pool_runs(values[row, 0], flags(mask + row * inner, inner), first, peak, total)
        elif inner > 1:
            positions = _pool_adjacent(values[row], first, peak, total)
        else:
            kept = np.flatnonzero(flags(mask + row * outer, outer)) if mask else everywhere
            lines = values[row].reshape(outer, channels * inner)
            positions = _pool_strided(lines, kept if inner else kept[:0], first, peak, total)
        out = features[row, peaks_at + first :]
        for i in range(len(peak)):
            total[i] /= np.float32(positions)
            out[i] = peak[i] if abs(total[i]) < np.inf else np.float32(np.nan)
        if means_at >= 0:
            out = features[row, means_at + first :]
            for i in range(len(total)):
                out[i] = total[i]


@parallel_kernel
def _pool_parallel(parts: int, kind: Any, *arguments: int) -> None:
    for part in prange(parts):
        _pool(np.intp(part), parts, kind, *arguments)
