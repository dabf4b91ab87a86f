"""A view along the direction in which known anomalies lie."""

import numpy as np

from rangead.detector import FAR, View, ramps_through
from rangead.kernels.penalties import bent
from rangead.methods.views import gather, typical

# Values count up to this many deviations, so that one extreme example does not set the direction.
CLIP = 3.0
# So few examples need a strong ridge. The normal rows weigh more, since only 1% of them may pass.
RIDGE, NORMAL_WEIGHT = 0.3, 100.0
NORMAL_ROWS, STEPS, INSIDE_SHARE = 4096, 60, 0.3


def known_view(rows: np.ndarray, known: np.ndarray, runs: np.ndarray) -> View:
    """A logistic regression's score is its one coordinate, whose interval is open toward the normal side."""
    from scipy.optimize import minimize
    from scipy.special import expit

    normal = gather(rows[:NORMAL_ROWS], runs, False)
    mean, spread = normal.mean(axis=0, dtype=np.float64), normal.std(axis=0, dtype=np.float64)
    spread += 0.05 * typical(spread) + 1e-4 * np.abs(mean) + 1e-8
    ends = CLIP * np.array([[-1], [1]])
    ramps = ramps_through(mean + ends * spread, ends * np.ones_like(mean))
    values = bent(np.vstack([normal, gather(known, runs, False)]), ramps) - np.float32(CLIP)
    counts = [len(normal), len(known)]
    labels, shares = np.repeat([0, 1], counts), np.repeat(np.divide([NORMAL_WEIGHT, 1], counts), counts)

    def loss(terms: np.ndarray) -> tuple[float, np.ndarray]:
        weights = terms[:-1]
        logits = values @ weights.astype(np.float32) + terms[-1]
        errors = shares * (expit(logits) - labels)
        slope = np.append(errors.astype(np.float32) @ values + RIDGE * weights, errors.sum())
        return shares @ (np.logaddexp(0, logits) - labels * logits) + RIDGE / 2 * weights @ weights, slope

    start = np.append(np.zeros_like(mean), -np.log(NORMAL_WEIGHT))
    direction = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": STEPS}).x[:-1]
    high = np.quantile(values[: len(normal)] @ direction, INSIDE_SHARE)
    arrays = np.full_like(mean, CLIP), np.column_stack([direction, 0 * direction]), [0], [[-FAR]], [[high]]
    centre, matrix, bias, low, top = (np.array(array, np.float32) for array in arrays)
    return View(runs, 0, ramps, centre, matrix, bias, low, top, squared=False, kind="fixed")
