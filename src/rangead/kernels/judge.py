"""From features to a Report in one kernel call."""

from typing import Any

import numpy as np

from rangead.kernels import scalars
from rangead.kernels.check import count_outside
from rangead.kernels.intrinsics import LANES, bend_lanes
from rangead.kernels.linear import BLOCK_ROWS
from rangead.kernels.memory import floats, integers, report_fields
from rangead.kernels.penalties import range_penalty, view_penalties, view_scratch
from rangead.kernels.rule import level, p_value, root
from rangead.kernels.threads import inline_kernel, kernel, parallel_kernel, prange, share


@kernel
def conclude_counts(report: int, rows: int, layers: int, *packed: Any) -> None:
    """Finish the report at this address from the counts that `check` left in it."""
    edges, reference, references, cut, ceiling = packed
    outputs, scores = report_fields(report, rows, layers), floats(reference, references)
    _conclude((0, rows), integers(edges, layers + 1), False, scores, (cut, ceiling), outputs)


@kernel
def _conclude(rows: Any, edges: np.ndarray, fused: bool, reference: np.ndarray, limits: Any, outputs: Any) -> None:
    cut, ceiling = limits
    score, chance, broken, count, fraction, outside = outputs
    for row in range(rows[0], rows[1]):
        total = 0
        for layer in range(len(edges) - 1):
            total += int(outside[row, layer])
            outside[row, layer] /= edges[layer + 1] - edges[layer]
        count[row], fraction[row] = total, total / edges[-1]
        if not fused:
            score[row] = ceiling if broken[row] else total
        elif broken[row] or not score[row] < ceiling:
            score[row], broken[row] = ceiling, True
        below = len(reference) if broken[row] else _rank(reference, score[row])
        chance[row] = p_value(len(reference), below)
        broken[row] |= score[row] > cut


@kernel
def _rank(ordered: np.ndarray, value: float) -> int:
    """`searchsorted` without a branch to mispredict."""
    below, step = 0, len(ordered)
    while step > 1:
        half = step // 2
        below += half * (ordered[below + half - 1] < value)
        step -= half
    return int(below + (ordered[below] < value))


@inline_kernel
def _fuse(levels: np.ndarray, row: int, length: float, fusion: np.ndarray, ramps: np.ndarray, power: float) -> Any:
    """`levels[row]` holds the penalties, and is overwritten. `fusion` is laid out by `Packed`."""
    count, entry = fusion.shape[1] // 2 - 1, 2
    while fusion[entry, -1] < length:
        entry += 1
    for view in range(count):
        plain = level(scalars, levels[row, view], fusion[1, view])
        levels[row, view] = plain * fusion[entry, view] + fusion[entry, count + view]
    bend_lanes(levels, (row, 0), ramps, ramps.shape[1])
    total = np.float32(0)
    for view in range(count):
        total += fusion[0, view] * levels[row, view]
    return root(total, power) * fusion[entry, -2]


@kernel
def judge(part: int, parts: int, features: np.ndarray, arrays: Any, *addresses: int) -> None:
    """Of a `report_buffer`; and unless 0, of the rows' lengths, an array to keep penalties in, and their last ones."""
    report, lengths, kept, given = addresses
    edges, ranges, fusion, ramps, power, reference, cut, ceiling = arrays[:8]
    views, count = arrays[8:], fusion.shape[1] // 2 - 1
    outputs = report_fields(report, len(features), len(edges) - 1)
    score, _, broken, _, _, outside = outputs
    low, high = ranges[0], ranges[1]
    first, last = share(len(features), part, parts)
    block, mapped = view_scratch(last - first, views)
    terms, penalties = np.empty(len(low), np.float32), np.zeros((len(block), LANES), np.float32)
    fused = count > 0
    for start in range(first, last, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, last)
        for row in range(start, stop):
            values = features[row]
            for layer in range(len(edges) - 1):
                a, b = edges[layer], edges[layer + 1]
                outside[row, layer], finite = count_outside(values[a:b], low[a:b], high[a:b])
                broken[row] |= not finite
            if fused:
                penalties[row - start, 0] = range_penalty(values, ranges, terms)
        if fused:
            view_penalties(features[start:stop], views, block, mapped, penalties)
            for row in range(start, stop):
                if given:
                    penalties[row - start, count - 1] = floats(given, len(features))[row]
                for view in range(count if kept else 0):
                    floats(kept, (len(features), count))[row, view] = penalties[row - start, view]
                length = floats(lengths, len(features))[row] if lengths else 0
                score[row] = _fuse(penalties, row - start, length, fusion, ramps, power)
    _conclude((first, last), edges, fused, reference, (cut, ceiling), outputs)


@parallel_kernel
def judge_parallel(parts: int, features: Any, arrays: Any, *addresses: int) -> None:
    for part in prange(parts):
        judge(np.intp(part), parts, features, arrays, *addresses)
