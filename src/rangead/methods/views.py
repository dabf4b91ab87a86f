"""Learning a view: a decorrelated basis, and intervals in it for each group of normal rows."""

import numpy as np

from rangead.detector import View

# A group has enough rows to give a spread, and never stands for a single row of the user's.
MAX_GROUPS, ROWS_PER_GROUP, FEWEST_GROUP_ROWS = 64, 15, 10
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


def typical(sizes: np.ndarray) -> float:
    """The median size among the neurons that move at all, since in a sparse layer most do not."""
    live = sizes[sizes > 1e-9 * sizes.max()]
    return float(np.median(live)) if len(live) else 0.0


def _gather(rows: np.ndarray, runs: np.ndarray, unit: bool) -> np.ndarray:
    parts = [rows[:, start:stop] for start, stop in runs]
    if unit:
        parts = [part / np.sqrt(np.einsum("ij,ij->i", part, part) + LENGTH_FLOOR)[:, None] for part in parts]
    return np.hstack(parts)


def decorrelated_view(
    rows: np.ndarray, runs: np.ndarray, unit: bool, classes: np.ndarray, random: np.random.Generator
) -> View:
    values = _gather(rows, runs, unit)
    centre = values.mean(axis=0, dtype=np.float64).astype(np.float32)
    values -= centre
    whitening = _whitening(values - _group_means(values, classes)[classes], centre, not unit)
    values = values @ whitening
    groups = _cluster(values, random)
    means = _group_means(values, groups)
    values -= means[groups]
    sizes = np.bincount(groups)[:, None]
    variance = (_group_means(values * values, groups) * sizes + PRIOR_ROWS) / (sizes + PRIOR_ROWS)
    reach = (HALF_WIDTH * np.sqrt(variance)).astype(np.float32)
    matrix = np.hstack([whitening, whitening @ means.T])
    return View(runs, LENGTH_FLOOR * unit, centre, matrix, _bias(means), means - reach, means + reach)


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


def _cluster(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A few steps of k-means. A tiny group would be a stored row, or a nest of anomalies, so it goes."""
    count = int(np.clip(len(values) // ROWS_PER_GROUP, 1, MAX_GROUPS))
    means = values[random.choice(len(values), count, replace=False)]
    for _ in range(6):
        closeness = values @ means.T + _bias(means)
        sizes = np.bincount(closeness.argmax(axis=1), minlength=len(means))
        groups = closeness[:, sizes >= min(FEWEST_GROUP_ROWS, sizes.max())].argmax(axis=1)
        means = _group_means(values, groups)
    return groups


def _bias(means: np.ndarray) -> np.ndarray:
    return np.asarray(-0.5 * (means * means).sum(axis=1), np.float32)


def _group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array

    weights = (1 / np.bincount(groups)[groups]).astype(np.float32)
    return np.asarray(csr_array((weights, (groups, np.arange(len(groups))))) @ values)
