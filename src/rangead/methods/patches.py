"""The view in which each patch of an image or a signal is checked."""

import numpy as np

from rangead.detector import View, no_ramps
from rangead.methods.groups import find_groups
from rangead.methods.views import FEWEST_PROTOTYPE_ROWS, HALF_WIDTH, ROUNDING, group_intervals

GROUPS, COORDINATES = 512, 384
# Decorrelating in full would inflate directions in which nothing happens, so it is done halfway.
HALFWAY, FLOOR = -0.25, 0.01


def patch_view(rows: np.ndarray, random: np.random.Generator) -> View:
    centre = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    values = rows - centre
    variances, directions = np.linalg.eigh((values.T @ values).astype(np.float64) / len(values))
    floor = FLOOR * variances.mean() + (ROUNDING * np.abs(centre).max()) ** 2 + 1e-18
    mapping = (directions * (variances.clip(0) + floor) ** HALFWAY)[:, ::-1][:, :COORDINATES].astype(np.float32)
    values = values @ mapping
    groups = find_groups(values, GROUPS, FEWEST_PROTOTYPE_ROWS, random)
    means, bias, low, high = group_intervals(values, groups, HALF_WIDTH, FEWEST_PROTOTYPE_ROWS, random)
    runs, matrix = np.array([[0, len(centre)]], np.int64), np.hstack([mapping, mapping @ means.T])
    return View(runs, 0, no_ramps(len(centre)), centre, matrix, bias, low, high, True, "patches")
