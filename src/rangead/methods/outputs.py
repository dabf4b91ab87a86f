"""Views of what a model predicts."""

import numpy as np
from numpy.typing import ArrayLike

from rangead.detector import FAR, View, no_ramps
from rangead.methods.views import plain_view

# One output that spreads wider than this on both sides of zero is taken for a two-class logit.
LOGIT_SPREAD = 1.5
MOST_CLASSES = 256  # a group for each, so the view grows with their square
RARE_CLASS = 0.1  # of the size of a typical row's class


def confidence_view(rows: np.ndarray, span: slice) -> View:
    """For a classifier: how far the winning logit lies under its usual level, and any other over the runner-up's.

    Only the classes that normal rows are given take part, so a model's other classes cannot win.
    """
    counts = np.bincount(rows[:, span].argmax(axis=1), minlength=span.stop - span.start)
    used = np.flatnonzero(counts >= RARE_CLASS * np.average(counts, weights=counts))
    if len(used) > MOST_CLASSES:
        return plain_view(np.array([[span.start, span.start + 1]]), no_ramps(1), FAR, "fixed")
    logits, winner = np.sort(rows[:, span.start + used], axis=1), np.eye(len(used))
    low = np.where(winner, logits[:, -1].mean(), -FAR)
    high = np.where(winner, FAR, logits[:, -2:].mean(axis=0)[0])
    return _view(span.start + used, np.zeros(len(used)), winner, np.zeros(len(used)), low, high)


def prediction_view(rows: np.ndarray, span: slice) -> View:
    """For a regressor: how far its prediction lies from the middle half toward either end.

    A network holds back its predictions past the targets that it was trained on, so they gather
    at the ends, inside the range. Each side has its own unit, since targets are often skewed.
    """
    values = rows[:, span.start].astype(np.float64)
    bottom, low, high, top = np.quantile(values, [0.01, 0.25, 0.75, 0.99])
    gains = np.zeros(2)
    if low < high and not (bottom < 0 < top and values.std() > LOGIT_SPREAD):
        gains = 1 / np.maximum([low - bottom, top - high], 0.05 * (high - low))
    matrix = np.hstack([np.diag(gains), [[0], [0]]])
    return _view(np.full(2, span.start), [low, high], matrix, [0], [[0, -FAR]], [[FAR, 0]])


def _view(features: np.ndarray, *arrays: ArrayLike) -> View:
    centre, matrix, bias, low, high = (np.array(array, np.float32) for array in arrays)
    runs = np.column_stack([features, features + 1]).astype(np.int64)
    return View(runs, 0, no_ramps(len(runs)), centre, matrix, bias, low, high, True, "fixed")
