"""How far each reading lies from a weighted mean of its sensor's latest ones."""

from typing import Any

import numpy as np

from rangead.kernels.threads import counting_kernel, kernel
from rangead.series.fleet import Lines

LAGS, MOST_STEPS = 32, 4000
RIDGE = 16  # as if so many more steps had shown that the readings count equally


def learn_forecast(lines: Lines, steps: np.ndarray) -> np.ndarray:
    """`[sensor, lag]` weights, the oldest first. They add up to 1, so that they suit any level."""
    steps, weights = steps[lines.history[steps] >= LAGS], []
    steps = steps[:: 1 + len(steps) // MOST_STEPS]
    for line in lines.values:
        windows = line[steps[:, None] + np.arange(-LAGS, 1)]
        windows = windows[np.isfinite(windows).all(axis=1)]
        windows -= windows[:, :-1].mean(axis=1, keepdims=True)
        moments, noise = windows.T @ windows, np.square(np.diff(windows)).sum() / max(2 * windows.size, 1)
        weights.append(np.linalg.solve(moments[:-1, :-1] + (RIDGE * noise + 1e-9) * np.eye(LAGS), moments[-1, :-1]))
    found = np.array(weights)
    return np.asarray(found - found.mean(axis=1, keepdims=True) + 1 / LAGS)


@counting_kernel
def _weighted_sum(values: np.ndarray, weights: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index] * weights[index]
    return total


@kernel
def forecast_errors(values: Any, history: Any, steps: Any, weights: Any, squares: Any) -> None:
    """Fills `[step, sensor]`. A forecast that lacks readings is not held against its step."""
    lags = weights.shape[1]
    for sensor in range(len(values)):
        line = values[sensor]
        for row, step in enumerate(steps):
            error = (
                line[step] - _weighted_sum(line[step - lags : step], weights[sensor]) if history[step] >= lags else 0
            )
            squares[row, sensor] = error * error if np.isfinite(error) else 0
