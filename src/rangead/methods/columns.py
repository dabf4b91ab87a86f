"""Views that judge each column or neuron on its own, and the curves that rescale columns."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from rangead.detector import FAR, View, ramps_through
from rangead.kernels.penalties import bent
from rangead.methods.views import plain_view, typical

RANK_KNOTS, TAIL_KNOTS = 9, 6
# Further out, in the spread of its ten most extreme values, a value is this many times rarer still.
FURTHER, RARER = np.array([[0], [0.5], [2], [FAR]]), np.array([[1], [1.5], [7.5], [24 * FAR]])
# Past a column's extreme by this share of its spread, a value is as rare as one can be known to be.
JUST_PAST = 0.02
MOST_FAVOURITES, FEWEST_REPEATS = 16, 5
# A value within this share of the spread counts as equal, since runtimes round differently.
EQUAL = 1e-3
DIP_END = 0.98  # a curve dips at each favourite, to a little under the interval's end
SOFT_BORDER = np.array([0.03, 0.01])  # a value starts to count at the first quantile, and counts fully at the second


def by_range(ordered: np.ndarray) -> np.ndarray:
    """Ramps that divide each column by its range, for columns in ascending order."""
    extent = ordered[-1].astype(np.float64) - ordered[0]
    # A constant column has the scale of the others.
    extent[extent < 1e-3 * typical(extent) + 1e-5 * np.abs(ordered[0]) + 1e-12] = typical(extent) or 1
    extent = np.maximum(extent, 0.01 * np.abs(ordered[0]) * (ordered[0] == ordered[-1]))
    return np.array([[ordered[0]], [0 * extent - FAR], [0 * extent + FAR], [1 / extent]], np.float32)


def by_rank(ordered: np.ndarray) -> np.ndarray:
    """Ramps that give a value's rank, so that a long tail does not squeeze the other values together."""
    knots = ordered[np.linspace(0, len(ordered) - 1, RANK_KNOTS).astype(int)]
    return ramps_through(
        knots, (_counts(ordered, knots, "left") + _counts(ordered, knots, "right")) / (2 * len(ordered))
    )


def tail_view(ordered: np.ndarray, runs: np.ndarray) -> View:
    """The mean over the columns of 1 / the share of normal values that lie as far out.

    The rarest value decides, and a column with a long tail counts for no more than any other.
    """
    rows, sides = len(ordered), []
    places = np.geomspace(rows // 2 + 1, 1, TAIL_KNOTS).round().astype(int) - 1
    for sign in (1, -1):
        values = sign * ordered[::sign]
        knots = values[places].astype(np.float64)
        heights = np.maximum(rows / (2 * _counts(values, knots, "right") + 1), 1)
        step, last_few = JUST_PAST * _spread(ordered), values[min(9, rows // 3)] - values[0]
        knots = np.vstack([knots, knots[-1] - step - FURTHER * (last_few + step)])
        heights = np.vstack([heights, rows * RARER * np.ones_like(step)])
        sides.append(ramps_through(sign * knots, heights * _varies(ordered)))
    return plain_view(runs, np.hstack(sides), 0, "tails")


def favourite_view(ordered: np.ndarray, runs: np.ndarray) -> View:
    """Where a column keeps to a few values, any other is odd, even between them. More so, the rarer others are."""
    favourites, counts = _favourites(ordered)
    depth = _depth((len(ordered) - counts.sum(axis=0) + 0.5) / (len(ordered) + 0.5)) * _varies(ordered)
    depths = depth * (counts > 0)
    return plain_view(runs, _dips(favourites, depths, EQUAL * _spread(ordered)), -DIP_END * depths[0], "favourites")


def count_view(values: np.ndarray, runs: np.ndarray) -> View:
    """The paper's count, with soft borders. It notices many neurons that are all a little too quiet, or too loud."""
    low, high = np.quantile(values, [SOFT_BORDER, 1 - SOFT_BORDER], axis=0)
    least, steps = EQUAL * _spread(np.sort(values, axis=0)), np.array([[0], [1]]) * np.ones(values.shape[1])
    # A ramp of no width would turn rounding into evidence.
    sides = [low[0], np.minimum(low[1], low[0] - least)], [high[0], np.maximum(high[1], high[0] + least)]
    return plain_view(runs, np.hstack([ramps_through(np.array(knots), steps) for knots in sides]), 0, "counts")


def with_tails_of(view: View, ordered: np.ndarray, share: float) -> View:
    """The curves give back columns like the earlier ones, to which the new values are added."""
    sides = np.split(view.ramps.astype(np.float64), 2, axis=1)
    heights = [1 + np.cumsum(np.pad((ramps[1] + ramps[2]) * ramps[3], ((1, 0), (0, 0))), axis=0) for ramps in sides]
    half = round(max(heights[0][TAIL_KNOTS].max(), 2) / 2)
    rarities = 2 * half / (2 * np.arange(half) + 3)
    earlier = [
        np.column_stack(
            [np.interp(rarities, *pair) for pair in zip(x[:TAIL_KNOTS].T, y[0, :TAIL_KNOTS].T, strict=True)]
        )
        for x, y in zip(heights, sides, strict=True)
    ]
    count = math.ceil(2 * half * min(share / (1 - share), 1))
    new = ordered[np.linspace(0, len(ordered) - 1, max(count, 2)).round().astype(int)]
    found = tail_view(np.sort(np.vstack([*earlier, new], dtype=np.float32), axis=0), view.runs)
    found.ramps[3] *= 2 * half / (2 * half + count)  # so that no value becomes rarer than it was
    return found


def with_favourites_of(view: View, ordered: np.ndarray, share: float) -> View:
    """Much repeated new values become favourites. The others make all values that are none less odd."""
    depth, near = view.high[0] / -DIP_END, view.ramps[2, 0]
    strange = np.where(bent(ordered, view.ramps) > view.high, ordered, np.nan)
    favourites, counts = (part[: 2 * MOST_FAVOURITES - view.ramps.shape[1] // 2] for part in _favourites(strange))
    others = share * (np.isfinite(strange).sum(axis=0) - counts.sum(axis=0)) / len(ordered)
    factor = np.minimum(_depth(others + (1 - share) / (depth + 1) ** 2) / np.maximum(depth, 1e-9), 1)
    ramps = (
        np.hstack([view.ramps, _dips(favourites, depth * (counts > 0), near)]) if counts.any() else view.ramps.copy()
    )
    ramps[3] *= factor
    return replace(view, ramps=ramps, high=(view.high * factor).astype(np.float32))


def with_counts_of(view: View, ordered: np.ndarray, share: float) -> View:
    """A soft border moves out until the new values past it are no more than its share of all values."""
    if (level := SOFT_BORDER[0] / share) >= 1:
        return view
    low, high = np.quantile(ordered, [level, 1 - level], axis=0)
    starts = np.array([np.minimum(view.ramps[0, 0], low), np.maximum(view.ramps[0, 1], high)], np.float32)
    return replace(view, ramps=np.concatenate([starts[None], view.ramps[1:]]))


def _favourites(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[favourite, column]`: the most repeated values and their counts, filled up with zeros."""
    found = [np.unique(column[np.isfinite(column)], return_counts=True) for column in values.T]
    picks = [np.argsort(-counts, kind="stable")[:MOST_FAVOURITES] for _, counts in found]
    picks = [top[counts[top] >= FEWEST_REPEATS] for top, (_, counts) in zip(picks, found, strict=True)]
    table = np.zeros((2, max(1, *map(len, picks)), len(found)))
    for column, (top, (distinct, counts)) in enumerate(zip(picks, found, strict=True)):
        table[:, : len(top), column] = distinct[top], counts[top]
    return table[0], table[1]


def _depth(share_of_others: np.ndarray) -> np.ndarray:
    return np.asarray(share_of_others**-0.5 - 1)


def _dips(favourites: np.ndarray, depths: np.ndarray, near: np.ndarray) -> np.ndarray:
    return np.hstack([
        ramps_through(np.array([value + side * near, value + (side + 1) * near]), np.array([0 * depth, sign * depth]))
        for value, depth in zip(favourites, depths, strict=True)
        for side, sign in ((-2, -1), (1, 1))
    ])  # fmt: skip


def _varies(ordered: np.ndarray) -> np.ndarray:
    """A constant has no scale to say what is just past it, so it is left to the raw ranges."""
    return np.asarray(ordered[0] < ordered[-1])


def _spread(ordered: np.ndarray) -> np.ndarray:
    """With a floor, so that a constant column does not turn rounding into evidence."""
    spread = ordered.std(axis=0, dtype=np.float64)
    return np.asarray(spread + 1e-3 * np.median(spread) + 0.01 * np.abs(ordered[len(ordered) // 2]) + 1e-6)


def _counts(ordered: np.ndarray, knots: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
    pairs = zip(ordered.T, knots.T.astype(ordered.dtype), strict=True)
    return np.column_stack([column.searchsorted(values, side) for column, values in pairs])
