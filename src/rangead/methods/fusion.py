"""Learning how rare each penalty is among normal rows, so that no view owns the threshold."""

from dataclasses import replace

import numpy as np

from rangead.detector import FAR, Fusion, ramps_through

# A curve goes through the penalties that these shares of normal rows reach, if enough rows lie past them.
SHARES, ROWS_PAST = np.array([0.5, 0.25, 0.1, 0.03, 0.01]), 4
# It goes on to these rarities along a tail that starts as an exponential one, and has become twice as steep
# after `THINNING` more. Past the last it rises slowly, but never stops.
RARITIES, THINNING = np.array([6, 8, 11, 16, 25, 50]), 8
SURE = 11  # past this rarity a view must be able to raise the alarm alone, whatever the power
# However long the tail, it reaches them at most so many levels past the highest normal one, so a gross penalty counts.
FURTHEST = np.array([1, 2, 3, 4, 5.5, 8])
MOST_STEPS, ROWS_PER_TERM, LEAST_SPREAD, UPPER_END = 64, 30, 0.3, 0.97  # for the table of lengths
# Rounding must not become evidence, so a unit and a step between knots have a least size.
LEAST_UNIT, LEAST_STEP = 1e-5, 0.02


def learn_fusion(blank: Fusion, penalties: np.ndarray, lengths: np.ndarray, in_time_order: bool = False) -> Fusion:
    """From `[row, view]` penalties of normal rows that shaped no view.

    A penalty that a share p of them reach has the rarity -log p. The score is a mean of their
    powers, under the root that undoes that power.
    """
    power = round(1 / blank.power)
    units = _units(penalties)
    levels = np.log1p(penalties / units, dtype=np.float64)
    # One gross input would bend the curves over length, so a level counts only up to a little past the usual ones.
    middle, top = np.quantile(levels, [0.5, 1 - SHARES[-1]], axis=0, method="lower")
    edges, gains, offsets = _allow_for_length(np.minimum(levels, 2 * top - middle), lengths)
    at = edges.searchsorted(lengths)
    lines = (levels * gains[at] + offsets[at]).T
    knots, rarities = np.stack(
        [_curve(np.sort(line), clump_of(line) if in_time_order else 1) for line in lines], axis=2
    )
    knots = np.vstack([knots, knots[-1] + FAR])
    heights = np.maximum(rarities**power, rarities + np.maximum(rarities - SURE, 0) ** 2)
    heights = np.vstack([heights, np.full(len(units), FAR * RARITIES[-1] ** (power - 1))])
    units, edges, gains, offsets = (np.asarray(array, np.float32) for array in (units, edges, gains, offsets))
    factors = np.ones(len(gains), np.float32)
    return Fusion(blank.weights, units, edges, gains, offsets, ramps_through(knots, heights), blank.power, factors)


def straight_fusion(weights: np.ndarray, penalties: np.ndarray) -> Fusion:
    """For rows whose scores are averaged. Rarity is blind to ordinary rows, whose shift is what moves a mean."""
    line = np.array([[0], [FAR]]) * np.ones(len(weights))
    return replace(Fusion.blank(weights), units=_units(penalties).astype(np.float32), ramps=ramps_through(line, line))


def clump_of(values: np.ndarray) -> float:
    """So many neighbouring steps of a series tell as much as one independent value."""
    ranks = np.searchsorted(np.sort(values), values)
    lags = np.fft.irfft(np.square(abs(np.fft.rfft(ranks - ranks.mean(), 2 * len(ranks)))))[: len(ranks)]
    return float(max(1, 2 * lags[: np.argmax(lags <= 0)].sum() / (lags[0] or 1) - 1))


def _units(penalties: np.ndarray) -> np.ndarray:
    """A penalty far under its unit adds next to nothing to its level."""
    # Many penalties are mostly 0, and their scale is that of the others.
    middles = [np.median(line[line > LEAST_UNIT]) if line.max() > LEAST_UNIT else 0 for line in penalties.T]
    return np.maximum(0.3 * np.array(middles, float), LEAST_UNIT)


def _allow_for_length(levels: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pooled values vary more in a short text, and more so in some views than in others.

    Each level's middle and upper end follow parabolas in the length's logarithm, too stiff to learn any one row.
    """
    steps = np.unique(np.quantile(lengths, np.linspace(0, 1, MOST_STEPS), method="nearest")).astype(np.float64)
    if (terms := min(len(steps), 1 + len(levels) // ROWS_PER_TERM, 3)) < 2:
        return np.empty(0), np.ones((1, levels.shape[1])), np.zeros((1, levels.shape[1]))
    seen, table = (np.vander(np.log(each / np.median(steps)), terms) for each in (lengths, steps))
    middle, top = (np.column_stack([_expectile(seen, line, share) for line in levels.T]) for share in (0.5, UPPER_END))
    gains = 1 / np.maximum(table @ (top - middle) / ((seen @ (top - middle)).mean(axis=0) + 1e-9), LEAST_SPREAD)
    gains[:, np.ptp(levels, axis=0) == 0] = 1
    return np.sqrt(steps[:-1] * steps[1:]), gains, (seen @ top).mean(axis=0) - table @ top * gains


def _expectile(given: np.ndarray, values: np.ndarray, share: float) -> np.ndarray:
    """Least squares in which the values above the fit weigh this `share`, and the others the rest."""
    weights = np.ones(len(values))
    for _ in range(8):
        terms = np.linalg.lstsq(given.T * weights @ given, given.T @ (weights * values))[0]
        weights = np.where(values > given @ terms, share, 1 - share)
    return terms


def _curve(levels: np.ndarray, clump: float) -> np.ndarray:
    """Knots and their rarities, from ascending levels. Knots that are not needed repeat the first."""
    rows, knots = len(levels), [levels[0]]
    for past in (SHARES * rows).astype(int):
        if past >= max(ROWS_PAST, clump) and levels[-past] > knots[-1] + LEAST_STEP:
            knots.append(levels[-past])
    rarities = np.log((rows + 1) / (rows + 1 - levels.searchsorted(knots)))
    start = knots[max(0, len(knots) - 2)]
    tail = levels[levels > start] - start
    scale = max((tail.sum() + 0.5) / (len(tail) + 1), LEAST_STEP)
    further = np.maximum(RARITIES, rarities[-1])
    reached = knots[-1] + scale * THINNING * np.log1p((further - rarities[-1]) / THINNING)
    curve = np.array([[*knots, *np.minimum(reached, levels[-1] + FURTHEST)], [*rarities, *further]])
    return np.pad(curve, ((0, 0), (1 + len(SHARES) - len(knots), 0)), mode="edge")
