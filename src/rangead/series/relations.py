"""How far each sensor's level lies from what the other sensors lead one to expect. Alone, from its usual one."""

from typing import Any

import numpy as np

from rangead.kernels.threads import kernel
from rangead.series.fleet import known_mean

LEAST_VARIANCE = 0.02  # no relation is trusted to hold more closely than this
PRIOR_STEPS = 10  # a machine's covariance is pulled toward the fleet's as if by so many steps


def learn_relations(levels: np.ndarray, entries: np.ndarray, machines: int) -> np.ndarray:
    """From `[step, span, sensor]` levels in the order of their `entries`.

    It gives `[machine, span, row, sensor]`: the rows of a precision matrix, and then the means.
    """
    sensors, parts = levels.shape[2], np.split(levels, np.searchsorted(entries, np.arange(1, machines)))
    means, moments = [], []
    for part in parts:
        means.append(known_mean(part))
        offsets = np.where(np.isfinite(part), part - means[-1], 0).swapaxes(0, 1)
        moments.append(offsets.mT @ offsets)
    steps = np.reshape(list(map(len, parts)), (-1, 1, 1, 1))
    covariance = (moments + PRIOR_STEPS * np.sum(moments, axis=0) / max(len(levels), 1)) / (steps + PRIOR_STEPS)
    precision = np.linalg.inv(covariance + LEAST_VARIANCE * np.eye(sensors))
    return np.concatenate([precision, np.array(means)[:, :, None]], axis=2, dtype=np.float32)


@kernel
def relate(outputs: Any, filters: Any, spans: Any, relations: Any, entries: Any, history: Any, *out: Any) -> None:
    """Fills `[span, step, sensor]` misfits, and for the first span each reading's error and its deviation."""
    misfits, errors, deviations = out
    sensors = outputs.shape[1]
    offsets, pulls = np.empty(sensors, np.float32), np.empty(sensors, np.float32)
    for row in range(len(outputs)):
        for index in range(len(spans)):
            matrix, levels = relations[entries[row], index], outputs[row, :, filters[index]]
            for sensor in range(sensors):
                offsets[sensor] = levels[sensor] - matrix[sensors, sensor] if np.isfinite(levels[sensor]) else 0
            for sensor in range(sensors):
                if not np.isfinite(levels[sensor]):  # a missing one has the level that the others expect
                    for other in range(sensors):
                        if other != sensor:
                            offsets[sensor] -= offsets[other] * matrix[sensor, other] / matrix[sensor, sensor]
            pulls[:] = 0
            for other in range(sensors):
                for sensor in range(sensors):
                    pulls[sensor] += offsets[other] * matrix[other, sensor]
            # A mean of fewer readings varies more.
            share = min(1.0, (history[row] + 1) / spans[index])
            for sensor in range(sensors):
                square = pulls[sensor] ** 2 * share / matrix[sensor, sensor]
                # One wrong reading must stand out among many sensors, while a change of state moves several levels.
                misfits[index, row, sensor] = square if spans[index] == 1 else np.sqrt(square)
                if not index:
                    errors[row, sensor] = pulls[sensor] / matrix[sensor, sensor]
                    deviations[row, sensor] = 1 / np.sqrt(matrix[sensor, sensor])
