"""From features to a Report in one kernel call."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rangead.core.kernels import scalars
from rangead.core.kernels.check import count_outside
from rangead.core.kernels.intrinsics import TILE_ROWS
from rangead.core.kernels.linear import BLOCK_ROWS, multiply, pack, scratch, stack_padded
from rangead.core.kernels.memory import floats, integers, report_fields
from rangead.core.kernels.pool import reduce_line
from rangead.core.kernels.threads import inline_kernel, kernel, parallel_kernel, prange, run, share
from rangead.core.result import Report, report_buffer
from rangead.core.rule import CEILING, distance, evidence, excess, p_value
from rangead.core.views import TINY

if TYPE_CHECKING:
    from rangead.core.detector import Detector


class Packed:
    """A detector's arrays in the form that the kernels take."""

    def __init__(self, detector: "Detector") -> None:
        views, layout = detector.views, detector.layout
        sizes = [(len(view.centre), len(view.bias), len(view.runs), view.unit) for view in views]
        edges = np.array([0, *(span.stop for span in layout.peaks)], np.int64)
        self.size, self.layers = layout.size, len(layout.taps)
        ranges = np.vstack([detector.borders, detector.scale], dtype=np.float32)
        mapped = (
            np.array(sizes, np.intp).reshape(-1, 4),
            stack_padded([view.runs for view in views], np.intp, 2),
            stack_padded([view.centre for view in views], np.float32, 1),
            *pack([view.matrix for view in views]),
            stack_padded([view.bias for view in views], np.float32, 1),
            stack_padded([view.low for view in views], np.float32, 2),
            stack_padded([view.high for view in views], np.float32, 2),
        )
        fusion = np.array(detector.fusion, np.float32)
        reference = np.array(detector.threshold.reference, np.float32)
        cut = float(detector.threshold.cut)
        # One flat tuple: parallel loops take no nested ones.
        self.arrays = (edges, ranges, fusion, reference, cut, *mapped)
        self._for_counts = (
            edges.ctypes.data,
            self.layers,
            reference.ctypes.data,
            len(reference),
            cut,
        )
        self._borders = [np.array(own, np.float32, order="C") for own in detector.tap_borders]
        self.borders = [own.ctypes.data for own in self._borders]
        # A multiplication in registers costs about a quarter of reading a value.
        self.work = layout.size + sum(view.matrix.size for view in views) // 8

    def judge(
        self,
        features: np.ndarray,
        threads: Callable[[], int],
        convert: Callable[[np.ndarray], Any] = np.asarray,
    ) -> Report:
        rows, size = features.shape
        if size != self.size:
            raise ValueError(f"Expected {self.size} features, got {size}.")
        buffer, work = report_buffer(rows, self.layers), self.work * rows * (rows > TILE_ROWS)
        run(_judge, _judge_parallel, work, threads, features, self.arrays, buffer.buffer_info()[0])
        return Report.packed(buffer, rows, self.layers, convert)

    def conclude(self, report: int, rows: int) -> None:
        """Finish the paper's report, at this address, from the counts that `check` left in it."""
        _conclude_counts(report, rows, *self._for_counts)


@kernel
def _conclude_counts(
    report: int, rows: int, edges: int, layers: int, reference: int, references: int, cut: float
) -> None:
    outputs, scores = report_fields(report, rows, layers), floats(reference, references)
    _conclude(0, rows, integers(edges, layers + 1), False, scores, cut, outputs)


@kernel
def _conclude(
    start: int,
    stop: int,
    edges: np.ndarray,
    fused: bool,
    reference: np.ndarray,
    cut: float,
    outputs: Any,
) -> None:
    score, chance, broken, count, fraction, outside = outputs
    for row in range(start, stop):
        total = 0
        for layer in range(len(edges) - 1):
            total += int(outside[row, layer])
            outside[row, layer] /= edges[layer + 1] - edges[layer]
        count[row], fraction[row] = total, total / edges[-1]
        if not fused:
            score[row] = edges[-1] if broken[row] else total
        elif broken[row] or not score[row] < CEILING:
            score[row], broken[row] = CEILING, True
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
def _gather(
    features: np.ndarray, runs: np.ndarray, unit: bool, centre: np.ndarray, out: np.ndarray
) -> None:
    at = 0
    for index in range(len(runs)):
        values, own, middle = features[runs[index, 0] : runs[index, 1]], out[at:], centre[at:]
        gain = np.float32(1)
        if unit:
            for i in range(len(values)):
                own[i] = values[i] * values[i]
            gain /= np.sqrt(reduce_line(own[: len(values)])[1] + np.float32(TINY))
        for i in range(len(values)):
            own[i] = values[i] * gain - middle[i]
        at += len(values)


@kernel
def _add_views(
    features: np.ndarray,
    views: Any,
    fusion: np.ndarray,
    block: np.ndarray,
    mapped: np.ndarray,
    score: np.ndarray,
) -> None:
    sizes, runs, centres, panels, spans, biases, lows, highs = views
    for view in range(len(sizes)):
        size, groups, count, unit = sizes[view]
        own_runs, centre = runs[view, :count], centres[view]
        for row in range(len(features)):
            _gather(features[row], own_runs, unit > 0, centre, block[row])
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
            score[row] += evidence(
                scalars, _mean(line, size), fusion[1 + view, 0], fusion[1 + view, 1]
            )


@kernel
def _judge(part: int, parts: int, features: np.ndarray, arrays: Any, report: int) -> None:
    edges, ranges, fusion, reference, cut = arrays[:5]
    views = arrays[5:]
    outputs = report_fields(report, len(features), len(edges) - 1)
    score, _, broken, _, _, outside = outputs
    low, high = ranges[0], ranges[1]
    first, last = share(len(features), part, parts)
    block = scratch(last - first, views[2].shape[1])
    mapped = scratch(last - first, views[2].shape[1] + views[5].shape[1])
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
                score[row] = evidence(
                    scalars, _distance_outside(values, ranges, terms), fusion[0, 0], fusion[0, 1]
                )
        if fused:
            _add_views(features[start:stop], views, fusion, block, mapped, score[start:stop])
    _conclude(first, last, edges, fused, reference, cut, outputs)


@parallel_kernel
def _judge_parallel(parts: int, features: Any, arrays: Any, report: int) -> None:
    for part in prange(parts):
        _judge(np.intp(part), parts, features, arrays, report)
