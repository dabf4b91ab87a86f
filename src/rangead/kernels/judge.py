"""From features to a Report in one kernel call."""

from typing import Any

import numpy as np

from rangead.kernels import scalars
from rangead.kernels.check import count_outside
from rangead.kernels.linear import BLOCK_ROWS, multiply, scratch
from rangead.kernels.memory import floats, integers, report_fields
from rangead.kernels.pool import reduce_line
from rangead.kernels.rule import distance, evidence, excess, p_value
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
def _mean(terms: np.ndarray, size: int) -> Any:
    return reduce_line(terms[:size])[1] / np.float32(size)


@inline_kernel
def _distance_outside(values: np.ndarray, ranges: np.ndarray, terms: np.ndarray) -> Any:
    low, high, down, up = ranges[0], ranges[1], ranges[2], ranges[3]
    for i in range(len(values)):
        terms[i] = distance(scalars, values[i], low[i], high[i], down[i], up[i])
    return _mean(terms, len(values))


@inline_kernel
def _gather(features: np.ndarray, runs: np.ndarray, floor: Any, centre: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for index in range(len(runs)):
        values, part, middle = features[runs[index, 0] : runs[index, 1]], out[at:], centre[at:]
        gain = np.float32(1)
        if floor:
            for i in range(len(values)):
                part[i] = values[i] * values[i]
            gain /= np.sqrt(reduce_line(part[: len(values)])[1] + floor)
        for i in range(len(values)):
            part[i] = values[i] * gain - middle[i]
        at += len(values)


@kernel
def _add_views(
    features: np.ndarray, views: Any, fusion: np.ndarray, block: np.ndarray, mapped: np.ndarray, score: np.ndarray
) -> None:
    sizes, runs, floors, centres, panels, spans, biases, lows, highs = views
    for view in range(len(sizes)):
        size, groups, count = sizes[view]
        used, floor, centre = runs[view, :count], floors[view], centres[view]
        for row in range(len(features)):
            _gather(features[row], used, floor, centre, block[row])
        multiply(block, len(features), panels[view], spans[view], size + groups, mapped)
        for row in range(len(features)):
            nearest, best = 0, np.float32(-np.inf)
            for group in range(groups):
                lead = mapped[row, size + group] + biases[view, group]
                nearest = group if lead > best else nearest
                best = scalars.maximum(lead, best)
            line, low, high = mapped[row], lows[view, nearest], highs[view, nearest]
            for i in range(size):
                line[i] = excess(scalars, line[i], low[i], high[i]) ** 2
            score[row] += evidence(scalars, _mean(line, size), fusion[1 + view, 0], fusion[1 + view, 1])


@kernel
def judge(part: int, parts: int, features: np.ndarray, arrays: Any, report: int) -> None:
    edges, ranges, fusion, reference, cut, ceiling = arrays[:6]
    views = arrays[6:]
    outputs = report_fields(report, len(features), len(edges) - 1)
    score, _, broken, _, _, outside = outputs
    low, high = ranges[0], ranges[1]
    first, last = share(len(features), part, parts)
    block = scratch(last - first, views[3].shape[1])
    mapped = scratch(last - first, views[3].shape[1] + views[6].shape[1])
    terms = np.empty(len(low), np.float32)
    fused = len(fusion) > 0
    for start in range(first, last, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, last)
        for row in range(start, stop):
            values = features[row]
            for layer in range(len(edges) - 1):
                a, b = edges[layer], edges[layer + 1]
                outside[row, layer], finite = count_outside(values[a:b], low[a:b], high[a:b])
                broken[row] |= not finite
            if fused:
                score[row] = evidence(scalars, _distance_outside(values, ranges, terms), fusion[0, 0], fusion[0, 1])
        if fused:
            _add_views(features[start:stop], views, fusion, block, mapped, score[start:stop])
    _conclude((first, last), edges, fused, reference, (cut, ceiling), outputs)


@parallel_kernel
def judge_parallel(parts: int, features: Any, arrays: Any, report: int) -> None:
    for part in prange(parts):
        judge(np.intp(part), parts, features, arrays, report)
