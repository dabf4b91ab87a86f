"""How far each sensor's latest window lies from the nearest of its normal shapes, whatever its level."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rangead.format.schema import stored
from rangead.kernels.linear import BLOCK_ROWS, multiply, pack, scratch
from rangead.kernels.penalties import nearest
from rangead.kernels.threads import counting_kernel, inline_kernel, kernel
from rangead.methods.groups import find_groups, group_means
from rangead.series.filters import LONGEST_SPAN
from rangead.series.fleet import Lines

MOST_POINTS = 32  # a longer window is averaged down to so many
# All sensors together get about so many shapes of a length, within these limits for each.
SHAPES, FEWEST_SHAPES, MOST_SHAPES = 512, 32, 256
MOST_WINDOWS, FEWEST_WINDOWS = 4000, 3  # to learn from in all, and for one shape
FLEET_FACTOR = 4  # a fleet has up to so many times the shapes and the windows
# A cycle is a peak of the autocorrelation that stands out by so much. A short one is repeated up to SHORTEST steps.
PROMINENCE, SHORTEST, LONGEST, WITHOUT_CYCLE = 0.1, 24, 400, 96
FEWEST_REPEATS = 16  # of a window in the history, where no cycle sets its length
LARGEST = 1e6  # deviations, whose square single precision still holds


@stored("shapes")
@dataclass(frozen=True)
class Shapes:
    """A window is cut into points, the newest first, and each is the mean of `width` readings."""

    width: int
    judged: int  # the newest points, whose misfit counts; the older ones only choose the shape
    means: np.ndarray  # [sensor, shape, point]; a sensor with fewer shapes repeats them

    def __post_init__(self) -> None:
        if not (self.means.size and 0 < self.judged <= self.means.shape[2] <= self.length <= LONGEST_SPAN):
            raise ValueError("the shapes do not fit together")

    def __getstate__(self) -> dict[str, Any]:
        # The packed arrays are made again after unpickling, aligned and writable.
        return dict(width=self.width, judged=self.judged, means=self.means)

    @property
    def length(self) -> int:
        return self.width * self.means.shape[2]

    def match(self, lines: Lines, steps: np.ndarray, misfits: np.ndarray, expected: np.ndarray) -> None:
        """Fills two `[step, sensor]` arrays: the mean squared misfit, and the reading that the shape expects."""
        _match(lines.values, lines.history, steps, self.width, self.judged, *self._packed, misfits, expected)

    @cached_property
    def _packed(self) -> tuple[np.ndarray, ...]:
        """With a bias for each number of points that a short history has, under which only those are compared."""
        means = np.array(self.means, np.float32, order="C")
        sums, squares = (np.cumsum(part, axis=2, dtype=np.float64) for part in (means, means * means))
        bias = -0.5 * (squares - sums * sums / np.arange(1, 1 + means.shape[2]))
        return means, np.array(bias.swapaxes(1, 2), np.float32, order="C"), *pack([shapes.T for shapes in means])


def period_of(histories: list[np.ndarray], longest: float) -> int:
    """The steps of the sensors' main cycle, from the `[sensor, step]` values of some machines."""
    steps = int(np.median([values.shape[1] for values in histories]))
    lags = np.zeros(int(min(LONGEST, steps // 4, longest)) + 2)
    for values in histories:
        power = np.square(abs(np.fft.rfft(np.nan_to_num(values, posinf=0, neginf=0), values.shape[1] + len(lags))))
        lags += np.fft.irfft(power.sum(axis=0), values.shape[1] + len(lags))[: len(lags)]
    # A peak's rise from the lowest point before it, and its fall to the lowest point after it.
    rise, fall = lags - np.minimum.accumulate(lags), lags - np.minimum.accumulate(lags[::-1])[::-1]
    peaks = np.minimum(np.minimum(rise, fall), lags / 2) > PROMINENCE * lags[0]
    period = int(np.where(peaks, lags, -np.inf).argmax()) or int(min(WITHOUT_CYCLE, steps // FEWEST_REPEATS, longest))
    return max(period, 1) * -(-SHORTEST // max(period, 1))


def learn_shapes(
    lines: Lines, steps: np.ndarray, length: int, judged: float, machines: int, random: np.random.Generator
) -> Shapes:
    """From the windows of about this `length` that end on these `steps`."""
    width = -(-length // MOST_POINTS)
    points = max(2, round(length / width))
    steps = steps[lines.history[steps] >= min(width * points - 1, np.median(lines.history[steps]))]
    steps = np.sort(random.permutation(steps)[: MOST_WINDOWS * min(machines, FLEET_FACTOR)])
    most = int(np.clip(SHAPES * min(machines, FLEET_FACTOR) // len(lines.values), FEWEST_SHAPES, MOST_SHAPES))
    windows = (_windows(line, lines.history, steps, width, points) for line in lines.values)
    means = [group_means(values, find_groups(values, most, FEWEST_WINDOWS, random)) for values in windows]
    return Shapes(width, max(1, int(points * judged)), _stacked(means))


def with_shapes_of(shapes: Shapes, lines: Lines, unusual: np.ndarray, random: np.random.Generator) -> Shapes:
    """More shapes, for the windows that end on the `unusual[step, sensor]` steps. The oldest added ones make room."""
    means, points = [], shapes.means.shape[2]
    for line, odd, known in zip(lines.values, unusual.T, shapes.means, strict=True):
        steps = random.permutation(np.flatnonzero(odd & (lines.history >= shapes.length - 1)))[:MOST_WINDOWS]
        known = known[np.sort(np.unique(known, axis=0, return_index=True)[1])]
        if len(steps) >= FEWEST_WINDOWS:
            windows = _windows(line, lines.history, steps, shapes.width, points)
            added = group_means(windows, find_groups(windows, 2 * FEWEST_SHAPES, 2 * FEWEST_WINDOWS, random))
            known = np.vstack([known[:MOST_SHAPES], np.vstack([known[MOST_SHAPES:], added])[-MOST_SHAPES:]])
        means.append(known)
    return replace(shapes, means=_stacked(means))


def _stacked(means: list[np.ndarray]) -> np.ndarray:
    return np.stack([np.resize(part, (max(map(len, means)), part.shape[1])) for part in means])


@inline_kernel
def _points(line: Any, step: int, width: int, tags: Any, ring: Any, points: Any) -> None:
    """Fills the `points` of the window that ends on this step. One that lacks readings is NaN.

    The window one `width` earlier has all of them but the newest, and the `ring` keeps such windows.
    """
    slot, fresh = step % width, len(points)
    kept = ring[slot]
    if tags[slot, 0] == step - width and tags[slot, 1] >= len(points) - 1 > 0:
        fresh, older = 1, points[1:]
        for point in range(len(older)):
            older[point] = kept[point]
    for point in range(fresh):
        total, readings = 0.0, 0
        for value in line[step + 1 - (point + 1) * width : step + 1 - point * width]:
            if np.isfinite(value):
                total, readings = total + min(max(value, -LARGEST), LARGEST), readings + 1
        points[point] = total / readings
    for point in range(len(points)):
        kept[point] = points[point]
    tags[slot, 0], tags[slot, 1] = step, len(points)


@counting_kernel
def _centre(points: np.ndarray, out: np.ndarray) -> float:
    """Writes them less their mean, which it returns, and with 0 for those that are not known."""
    total, known = np.float32(0), np.int32(0)
    for point in range(len(points)):
        is_known = points[point] == points[point]
        total, known = total + (points[point] if is_known else np.float32(0)), np.int32(known + is_known)
    mean = total / np.float32(known)
    for point in range(len(points)):
        out[point] = points[point] - mean if points[point] == points[point] else np.float32(0)
    return float(mean)


@counting_kernel
def _squared_error(points: np.ndarray, shape: np.ndarray, level: Any) -> Any:
    total = np.float32(0)
    for point in range(len(points)):
        error = points[point] - shape[point] - level
        total += error * error if error == error else np.float32(0)
    return total


@kernel
def _windows(line: np.ndarray, history: np.ndarray, steps: np.ndarray, width: int, size: int) -> np.ndarray:
    out, points = np.zeros((len(steps), size), np.float32), np.empty(size, np.float32)
    tags, ring = np.zeros((width, 2), np.int64), np.empty((width, size), np.float32)
    for row, step in enumerate(steps):
        count = min(size, (history[step] + 1) // width)
        _points(line, step, width, tags, ring, points[:count])
        _centre(points[:count], out[row])
    return out


@kernel
def _match(values: Any, history: Any, steps: Any, width: int, judged: int, *arrays: Any) -> None:
    means, bias, panels, spans, misfits, expected = arrays
    _, shapes, size = means.shape
    points, block, leads = scratch(len(steps), size), scratch(len(steps), size), scratch(len(steps), shapes)
    tags, ring = np.empty((width, 2), np.int64), np.empty((width, size), np.float32)
    levels, counts = np.empty(len(block), np.float32), np.empty(len(steps), np.int64)
    for row, step in enumerate(steps):
        counts[row] = min(size, (history[step] + 1) // width)
    for sensor in range(len(values)):
        for slot in range(width):
            tags[slot, 1] = 0
        for start in range(0, len(steps), BLOCK_ROWS):
            rows = min(BLOCK_ROWS, len(steps) - start)
            for row in range(rows):
                window = points[row, : counts[start + row]]
                _points(values[sensor], steps[start + row], width, tags, ring, window)
                levels[row] = _centre(window, block[row])
                for point in range(len(window), size):
                    block[row, point] = 0
            multiply(block, rows, panels[sensor], spans[sensor], shapes, leads)
            for row in range(rows):
                count, level = counts[start + row], levels[row]
                shape = means[sensor, nearest(leads[row, :shapes], bias[sensor, max(count - 1, 0)])]
                for point in range(count if count < size else 0):  # a part of a shape has a level of its own
                    level -= shape[point] / np.float32(count)
                misfits[start + row, sensor] = _squared_error(points[row, : min(count, judged)], shape, level) / judged
                expected[start + row, sensor] = level + shape[0]
