"""Views: ranges in a decorrelated basis, one set for each group of normal rows."""

from dataclasses import dataclass

import numpy as np

from rangead.core.taps import Layout, share_out

MAX_COLUMNS, FLAT_COLUMNS = 1024, 256
NARROWEST = 4
MAX_GROUPS = 64
ROWS_PER_GROUP, FEWEST_GROUP_ROWS = 15, 10
ROWS_PER_CLASS = 30
# Half an interval, in standard deviations of its group.
HALF_WIDTH = 0.5
# A group's spread is pulled toward the common one as if by this many rows.
PRIOR_ROWS = 30
LEAST_SHRINKAGE, SHRINKAGE = 1e-4, 0.1
FLAT_WEIGHT, FLAT_LAST_WEIGHT = 4.0, 1.6
EARLY_WEIGHT, MIDDLE_WEIGHT = 1.0, 2.0
LAST_WEIGHT_PER_BIT, USUAL_CLASSES = 0.22, 8
MOST_KURTOSIS = 50
PREDICTION_WEIGHT = 2.0
# One output that spreads wider than this on both sides of zero is taken for a two-class logit.
LOGIT_SPREAD = 1.5
# Keeps a vector of zeros finite when it is scaled to unit length.
TINY = 1e-20
FAR = 1e30  # the open end of an interval


@dataclass(frozen=True)
class View:
    """`(runs of features - centre) @ matrix` gives coordinates, then a lead per group.

    The group with the highest `lead + bias` is the nearest one and supplies the intervals.
    The penalty is the mean squared distance past them.
    """

    runs: np.ndarray  # [run, start or stop] in a row of features
    unit: bool  # whether each run is scaled to unit length
    centre: np.ndarray
    matrix: np.ndarray
    bias: np.ndarray
    low: np.ndarray  # [group, coordinate]
    high: np.ndarray

    def __post_init__(self) -> None:
        size, groups = len(self.centre), len(self.bias)
        shapes = [
            array.shape
            for array in (self.runs, self.centre, self.matrix, self.bias, self.low, self.high)
        ]
        expected = [
            (len(self.runs), 2),
            (size,),
            (size, size + groups),
            (groups,),
            (groups, size),
            (groups, size),
        ]
        if not (size and groups) or shapes != expected or self.runs.dtype != np.int64:
            raise ValueError(f"a view's arrays do not fit together: {shapes}")
        lengths = np.diff(self.runs)
        if self.runs.min() < 0 or lengths.min() < 1 or lengths.sum() != size:
            raise ValueError("a view's runs do not add up to its size")


def learn_views(
    rows: np.ndarray, layout: Layout, random: np.random.Generator
) -> tuple[tuple[View, ...], list[float]]:
    """The views for a model, chosen from the shapes of its taps alone, and their weights."""
    classes = _predicted_classes(rows, layout)
    hidden = [i for i, tap in enumerate(layout.taps) if tap.role == "hidden"] or [0]
    # Scaled to unit length, a very narrow layer is little more than a sign.
    wide = [i for i in hidden if layout.taps[i].width >= NARROWEST]
    pooled = [i for i in wide if layout.taps[i].pooled]
    depth = len(pooled)
    if residual := [i for i, tap in enumerate(layout.taps) if tap.role == "residual"]:
        recipes = [(_runs(layout, [i], FLAT_COLUMNS), True, FLAT_WEIGHT) for i in residual]
    elif pooled:
        # The more classes a model tells apart, the more of the input its last layer has to keep.
        outputs = next((tap.channels for tap in layout.taps if tap.role == "logits"), USUAL_CLASSES)
        bits = float(np.log2(np.clip(outputs, 2, 1024)))
        recipes = [
            (_runs(layout, pooled[: (depth + 1) // 2], MAX_COLUMNS), True, EARLY_WEIGHT),
            (
                _runs(layout, pooled[depth // 4 : depth - depth // 4], MAX_COLUMNS),
                True,
                MIDDLE_WEIGHT,
            ),
            (_runs(layout, wide[-1:], MAX_COLUMNS), True, LAST_WEIGHT_PER_BIT * bits),
        ]
    else:
        # A model without positions is cheap, so its views are small. A vector's length is itself
        # the evidence in the first, and its direction, where classes differ most, in the second.
        size = min(max(layout.taps[0].width, FLAT_COLUMNS // 2) + FLAT_COLUMNS, MAX_COLUMNS)
        recipes = [(_runs(layout, hidden, size), False, FLAT_WEIGHT)]
        if wide and len(hidden) > 1:
            recipes.append((_runs(layout, wide[-1:], FLAT_COLUMNS), True, FLAT_LAST_WEIGHT))
    views = [_decorrelate(rows, runs, unit, classes, random) for runs, unit, _ in recipes]
    weights = [weight for *_, weight in recipes]
    if not pooled and (prediction := _prediction_view(rows, layout)):
        return (*views, prediction), [*weights, PREDICTION_WEIGHT]
    return tuple(views), weights


def _prediction_view(rows: np.ndarray, layout: Layout) -> View | None:
    """For a regressor: how far its prediction lies from the middle half toward either end.

    A network holds back its predictions past the targets that it was trained on, so they gather
    at the ends, inside the range. Each side has its own unit, since targets are often skewed.
    """
    span = layout.peaks[-1]
    if len(layout.taps) < 2 or layout.taps[-1].channels != 1:
        return None
    values = rows[:, span.start].astype(np.float64)
    bottom, low, high, top = np.quantile(values, [0.01, 0.25, 0.75, 0.99])
    if (bottom < 0 < top and values.std() > LOGIT_SPREAD) or not low < high:
        return None
    # The mean over the two sides halves each one's square.
    gains = np.sqrt(2) / np.maximum([low - bottom, top - high], 0.05 * (high - low))
    arrays = ([low, high], np.hstack([np.diag(gains), [[0], [0]]]), [0], [[0, -FAR]], [[FAR, 0]])
    runs = np.array([(span.start, span.stop)] * 2, np.int64)
    return View(runs, False, *(np.array(own, np.float32) for own in arrays))


def _runs(layout: Layout, taps: list[int], size: int) -> np.ndarray:
    """A run of each tap's maxima and one of its means, in fair shares of `size` columns."""
    spans = [span for i in taps for span in (layout.peaks[i], layout.means[i]) if span]
    shares = share_out([span.stop - span.start for span in spans], size)
    return np.array(
        [
            (span.start, span.start + share)
            for span, share in zip(spans, shares, strict=True)
            if share
        ],
        np.int64,
    )


def _gather(rows: np.ndarray, runs: np.ndarray, unit: bool) -> np.ndarray:
    parts = [rows[:, start:stop] for start, stop in runs]
    if unit:
        parts = [
            part / np.sqrt(np.einsum("ij,ij->i", part, part) + TINY)[:, None] for part in parts
        ]
    return np.hstack(parts)


def _predicted_classes(rows: np.ndarray, layout: Layout) -> np.ndarray:
    """Each row's predicted class; the rare classes count as one."""
    for tap, span in zip(layout.taps, layout.peaks, strict=True):
        if tap.role == "logits":
            logits = rows[:, span]
            classes = logits.argmax(axis=1) if tap.width > 1 else (logits[:, 0] > 0).astype(int)
            classes[np.bincount(classes)[classes] < ROWS_PER_CLASS] = -1
            return np.unique(classes, return_inverse=True)[1]
    return np.zeros(len(rows), np.intp)


def _decorrelate(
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
    return View(runs, unit, centre, matrix, _bias(means), means - reach, means + reach)


def _whitening(residuals: np.ndarray, centre: np.ndarray, spiky: bool) -> np.ndarray:
    """A triangular map that decorrelates: half the multiplications of a full one."""
    from scipy.linalg import solve_triangular

    rows, size = residuals.shape
    precise = residuals.astype(np.float64)
    covariance = precise.T @ precise / rows
    variance = covariance.diagonal().copy()
    # The fewer rows there are for each column, the less their correlations can be trusted.
    shrinkage = LEAST_SHRINKAGE + SHRINKAGE * min(size / rows, 4) ** 2
    if spiky:
        # A column that is almost always one value has a tiny variance. Widening it keeps its
        # rare, normal spikes from outscoring everything else.
        fourth = np.square(precise, out=precise).T
        fourth = np.einsum("ij,ij->i", fourth, fourth) / rows
        variance_of_spikes = fourth / (variance + 1e-30) / MOST_KURTOSIS
        covariance[np.diag_indices(size)] = np.maximum(variance, variance_of_spikes)
    # A constant neuron must not turn rounding into evidence.
    rounding = (1e-4 * (np.abs(centre) + np.median(np.abs(centre)))) ** 2 + 1e-16
    covariance[np.diag_indices(size)] += (
        shrinkage * (variance + 0.05 * np.median(variance)) + rounding
    )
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
