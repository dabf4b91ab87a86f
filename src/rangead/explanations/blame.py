"""Which columns of a row drove its score: those whose repair lowers it most."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rangead.format.schema import stored

MOST_CORRELATED = 1024  # inputs; past that, their precision matrix would be most of a saved guard
MAX_REASONS = 3  # as many as a person reads
SUSPECTS = 6  # columns tried for each row, in three ways each
VALUES = 48  # kept of each column, so its "usual" ends are about the 1st and 99th percentile
USUAL_ROWS = 8192  # enough for those ends
GOLDEN = 0.618034
CHUNK = 512  # rows repaired at once, which bounds the memory of their trials


@stored("usual")
@dataclass(frozen=True)
class Usual:
    """What is usual for each input. A column is a run of inputs, such as a category's indicators."""

    edges: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    precision: np.ndarray  # of the standardised inputs; empty for a very wide table
    values: np.ndarray  # ascending values of each column on its own, so never a user's row

    def __post_init__(self) -> None:
        size = len(self.mean)
        ordered = self.edges[0] == 0 and self.edges[-1] == size and (np.diff(self.edges) > 0).all()
        shapes = (self.spread.shape, self.values.shape) == ((size,), (len(self.values), size))
        if not (ordered and shapes and len(self.values) and self.precision.shape in ((0, 0), (size, size))):
            raise ValueError("the column statistics do not fit together")

    @property
    def median(self) -> np.ndarray:
        return self.values[len(self.values) // 2]


def learn_usual(inputs: np.ndarray, edges: np.ndarray | None) -> Usual:
    """From finite normal rows. Without `edges`, each input is a column."""
    sample, size = inputs.astype(np.float64), inputs.shape[1]
    bounds = np.arange(size + 1) if edges is None else edges
    mean, spread = sample.mean(axis=0), sample.std(axis=0)
    spread[spread < 1e-9] = 1
    precision = np.empty((0, 0))
    if size <= MOST_CORRELATED:
        standard = (sample - mean) / spread
        shrinkage = 0.01 + (size / len(sample)) ** 2
        precision = np.linalg.inv(standard.T @ standard / len(sample) + shrinkage * np.eye(size))
    return Usual(bounds, *(array.astype(np.float32) for array in (mean, spread, precision, _ranked(sample, bounds))))


def with_more(usual: Usual, inputs: np.ndarray, share: float) -> Usual:
    """The `inputs` are this `share` of the normal rows from now on."""
    count, offsets = math.ceil(share * VALUES), (inputs.astype(np.float64) - usual.mean) / usual.spread
    parts = _ranked(usual.values, usual.edges, VALUES - count), _ranked(inputs, usual.edges, count)
    shift = share * offsets.mean(axis=0)
    spread, precision = np.sqrt(1 - share + share * np.square(offsets).mean(axis=0) - shift**2), usual.precision
    if len(precision):
        moments = (1 - share) * np.linalg.inv(precision.astype(np.float64)) + share * offsets.T @ offsets / len(inputs)
        precision = np.linalg.inv((moments - np.outer(shift, shift)) / np.outer(spread, spread))
    arrays = usual.mean + shift * usual.spread, spread * usual.spread, precision, _ranked(np.vstack(parts), usual.edges)
    return Usual(usual.edges, *(array.astype(np.float32) for array in arrays))


def _ranked(sample: np.ndarray, edges: np.ndarray, count: int = VALUES) -> np.ndarray:
    """So many evenly spaced values of each column, in ascending order."""
    ranks = ((np.arange(count) + 0.5) / max(count, 1) * len(sample)).astype(int)
    # Among equal first values, even spacing would keep meeting the same later ones, such as one weekday.
    uneven = ((np.arange(count) + (0.5 + np.arange(count) * GOLDEN) % 1) / max(count, 1) * len(sample)).astype(int)
    runs = (sample[:, start:stop] for start, stop in pairwise(edges))
    return np.hstack(
        [np.sort(run, 0)[ranks] if run.shape[1] == 1 else run[np.lexsort(run.T[::-1])[uneven]] for run in runs]
    )


def blame(inputs: np.ndarray, usual: Usual, score: Callable[[np.ndarray], np.ndarray], cut: float) -> np.ndarray:
    """`[row, MAX_REASONS]` column numbers, the strongest first, padded with -1.

    Columns with a non-finite input come first. Then the most helpful repair is made, again
    and again, until the row is no longer flagged.
    """
    chunks = [_blame(inputs[at : at + CHUNK], usual, score, cut) for at in range(0, len(inputs), CHUNK)]
    return np.vstack([np.empty((0, MAX_REASONS), int), *chunks])


def _blame(inputs: np.ndarray, usual: Usual, score: Callable[[np.ndarray], np.ndarray], cut: float) -> np.ndarray:
    rows = np.arange(len(inputs))
    owner = np.repeat(np.arange(len(usual.edges) - 1), np.diff(usual.edges))
    unreadable = np.logical_or.reduceat(~np.isfinite(inputs), usual.edges[:-1], axis=1)
    current = np.where(unreadable[:, owner], usual.median, inputs)
    suspicion, repairs = _repairs(current, usual)
    suspects = np.argsort(-np.where(unreadable, np.inf, suspicion), axis=1, kind="stable")[:, :SUSPECTS]
    touched = owner == suspects[:, :, None]  # [row, suspect, input]
    forced = np.take_along_axis(unreadable, suspects, axis=1)

    def scores_after(base: np.ndarray, masks: np.ndarray, values: np.ndarray) -> np.ndarray:
        return score(np.where(masks, values, base[:, None]).reshape(-1, base.shape[1])).reshape(masks.shape[:2])

    trials = np.stack([scores_after(current, touched, repair[:, None]) for repair in repairs])
    best = repairs[trials.argmin(axis=0), rows[:, None]]  # [row, suspect, input]
    after, level = trials.min(axis=0), score(current)
    reasons = np.full((len(inputs), MAX_REASONS), -1)
    used = np.zeros(suspects.shape, bool)
    for turn in range(min(MAX_REASONS, suspects.shape[1])):
        if turn:
            after[rows] = scores_after(current[rows], touched[rows], best[rows])
        choice = np.where(used, np.inf, np.where(forced, -np.inf, after))[rows].argmin(axis=1)
        helps = (level[rows] > cut) & (after[rows, choice] < level[rows])
        keep = forced[rows, choice] | helps | (turn == 0)
        rows, choice = rows[keep], choice[keep]
        reasons[rows, turn], used[rows, choice] = suspects[rows, choice], True
        level[rows] = after[rows, choice]
        current[rows] = np.where(touched[rows, choice], best[rows, choice], current[rows])
        rows = rows[(level[rows] > cut) | (forced & ~used)[rows].any(axis=1)]
        if not len(rows):
            break
    return reasons


def _repairs(inputs: np.ndarray, usual: Usual) -> tuple[np.ndarray, np.ndarray]:
    """How odd each column looks to a linear model, and three values to try in its place:
    what the other columns predict, the usual value nearest to that, and the median."""
    standard = (inputs.astype(np.float64) - usual.mean) / usual.spread
    correlated = len(usual.precision) > 0
    pull = _product(standard, usual.precision) if correlated else standard
    suspicion = np.empty((len(inputs), len(usual.edges) - 1))
    predicted, nearest = np.empty_like(inputs), np.empty_like(inputs)
    for column, (start, stop) in enumerate(pairwise(usual.edges)):
        run = slice(start, stop)
        block = usual.precision[run, run] if correlated else np.eye(stop - start)
        shift = _product(pull[:, run], np.linalg.inv(block))
        suspicion[:, column] = np.maximum((shift * pull[:, run]).sum(axis=1), (standard[:, run] ** 2).sum(axis=1))
        predicted[:, run] = inputs[:, run] - shift * usual.spread[run]
        known = (usual.values[:, run] - usual.mean[run]) / usual.spread[run]
        closeness = _product(standard[:, run] - shift, known.T) - 0.5 * (known * known).sum(axis=1)
        nearest[:, run] = usual.values[closeness.argmax(axis=1), run]
    return suspicion, np.stack([predicted, nearest, np.broadcast_to(usual.median, inputs.shape)])


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Without BLAS, whose threads would go on spinning while the trials are scored."""
    return np.asarray(np.einsum("ij,jk->ik", first, np.ascontiguousarray(second, first.dtype)))
