"""Learning views in which each group of normal rows has its own intervals."""

from typing import Any

import numpy as np

from rangead.detector import FAR, View, no_ramps
from rangead.kernels.penalties import bent
from rangead.methods.groups import bias_of, find_groups, group_means

# A group has enough rows to give a spread, and never stands for a single row of the user's.
MOST_GROUPS, FEWEST_GROUP_ROWS = 64, 10
FEWEST_PROTOTYPE_ROWS = 5
# Half an interval, in standard deviations of its group.
HALF_WIDTH = 0.5
# A group's spread is pulled toward the common one as if by this many rows.
PRIOR_ROWS = 30
# The fewer rows there are for each column, the less their correlations can be trusted.
LEAST_SHRINKAGE, SHRINKAGE = 1e-4, 0.1
# A column that is almost always one value has a tiny variance. Widening it to this kurtosis keeps
# its rare, normal spikes from outscoring everything else.
MOST_KURTOSIS = 50
# Keeps a vector of zeros finite when it is scaled to unit length.
LENGTH_FLOOR = 1e-20
ROUNDING = 1e-6  # of a view's largest values, which an interval of no width still allows
NO_ORIGIN = np.empty(0, np.float32)


def typical(sizes: np.ndarray) -> float:
    """The median size among the neurons that move at all, since in a sparse layer most do not."""
    live = sizes[sizes > 1e-9 * sizes.max()]
    return float(np.median(live)) if len(live) else 0.0


def gather(rows: np.ndarray, runs: np.ndarray, unit: bool, origin: np.ndarray = NO_ORIGIN) -> np.ndarray:
    values = np.hstack([rows[:, start:stop] for start, stop in runs])
    values -= origin if len(origin) else 0
    for part in np.hsplit(values, np.diff(runs).cumsum()[:-1]) if unit else ():
        part /= np.sqrt(np.einsum("ij,ij->i", part, part) + LENGTH_FLOOR)[:, None]
    return values


def decorrelated_view(
    rows: np.ndarray, runs: np.ndarray, unit: bool, classes: np.ndarray, random: np.random.Generator
) -> View:
    values = gather(rows, runs, unit)
    centre = values.mean(axis=0, dtype=np.float64).astype(np.float32)
    values -= centre
    whitening = _whitening(values - group_means(values, classes)[classes], centre, not unit)
    values = values @ whitening
    groups = find_groups(values, MOST_GROUPS if unit else MOST_GROUPS // 2, FEWEST_GROUP_ROWS, random)
    means = group_means(values, groups)
    values -= means[groups]
    sizes = np.bincount(groups)[:, None]
    variance = (group_means(values * values, groups) * sizes + PRIOR_ROWS) / (sizes + PRIOR_ROWS)
    reach = (HALF_WIDTH * np.sqrt(variance)).astype(np.float32)
    matrix = np.hstack([whitening, whitening @ means.T])
    intervals = _untied_bias(means, random), means - reach, means + reach
    return View(runs, LENGTH_FLOOR * unit, no_ramps(len(centre)), centre, matrix, *intervals, True)


def prototype_view(
    rows: np.ndarray,
    runs: np.ndarray,
    ramps: np.ndarray | None,
    most: int,
    random: np.random.Generator,
    origin: np.ndarray = NO_ORIGIN,
) -> View:
    """Many small groups with no map, which keeps the geometry in which near neighbours are alike.

    Values are bent by any `ramps`, and their distances add up plainly, so that no single one decides.
    With None they are scaled to unit length instead, so that only their direction from the `origin` counts.
    """
    unit = ramps is None
    values = gather(rows, runs, unit, origin)
    ramps = no_ramps(values.shape[1]) if ramps is None else ramps
    values = bent(values, ramps) if ramps.size else values
    centre = values.mean(axis=0, dtype=np.float64).astype(np.float32)
    values = values - centre
    groups = find_groups(values, most, FEWEST_PROTOTYPE_ROWS, random)
    means = group_means(values, groups)
    spread = np.sqrt(group_means(np.square(values - means[groups]), groups))
    reach = (HALF_WIDTH if unit else 2 * HALF_WIDTH) * spread + np.float32(ROUNDING * np.abs(centre).max() + 1e-9)
    intervals = _untied_bias(means, random), means - reach, means + reach
    return View(
        runs, LENGTH_FLOOR * unit, ramps, centre, np.ascontiguousarray(means.T), *intervals, unit, "groups", origin
    )


def group_intervals(
    values: np.ndarray, groups: np.ndarray, half_width: float, prior_rows: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each group's mean, bias, and lower and upper ends. Its spread is pulled toward the common one."""
    means, sizes = group_means(values, groups), np.bincount(groups)[:, None]
    squares = np.square(values - means[groups])
    variance = (group_means(squares, groups) * sizes + prior_rows * squares.mean(axis=0)) / (sizes + prior_rows)
    reach = (half_width * np.sqrt(variance)).astype(np.float32)
    return means, _untied_bias(means, random), means - reach, means + reach


def plain_view(runs: np.ndarray, ramps: np.ndarray, high: np.ndarray | float, kind: Any) -> View:
    """One group, whose values must not lie above `high`."""
    zeros = np.zeros((1, ramps.shape[2]), np.float32)
    intervals = zeros[0, :1], zeros - np.float32(FAR), (zeros + high).astype(np.float32)
    return View(runs, 0, ramps, zeros[0], zeros.T, *intervals, False, kind)


def misfit_view(runs: np.ndarray) -> View:
    """The mean square of values that are distances already, so that a few large ones decide."""
    zeros = np.zeros((1, int(np.diff(runs).sum())), np.float32)
    return View(runs, 0, no_ramps(zeros.size), zeros[0], zeros.T, zeros[0, :1], zeros, zeros, True, "fixed")


def _untied_bias(means: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers often lie just midway between two groups, where each runtime's rounding would choose."""
    bias = bias_of(means)
    return bias + 1e-3 * np.median(bias) * random.random(len(bias), np.float32)


def _whitening(residuals: np.ndarray, centre: np.ndarray, spiky: bool) -> np.ndarray:
    """A triangular map that decorrelates: half the multiplications of a full one."""
    from scipy.linalg import solve_triangular

    rows, size = residuals.shape
    precise = residuals.astype(np.float64)
    covariance = precise.T @ precise / rows
    variance = covariance.diagonal().copy()
    shrinkage = LEAST_SHRINKAGE + SHRINKAGE * min(size / rows, 4) ** 2
    if spiky:
        fourth = np.square(precise, out=precise).T
        fourth = np.einsum("ij,ij->i", fourth, fourth) / rows
        variance_of_spikes = fourth / (variance + 1e-30) / MOST_KURTOSIS
        covariance[np.diag_indices(size)] = np.maximum(variance, variance_of_spikes)
    # A constant neuron must not turn rounding into evidence.
    rounding = (1e-4 * (np.abs(centre) + np.median(np.abs(centre)))) ** 2 + 1e-16
    covariance[np.diag_indices(size)] += shrinkage * (variance + 0.05 * typical(variance)) + rounding
    inverse = solve_triangular(np.linalg.cholesky(covariance), np.eye(size), lower=True)
    return np.ascontiguousarray(inverse.T, np.float32)
