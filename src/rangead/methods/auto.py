"""The default method: how far values lie outside their ranges, and views of groups of layers."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from rangead.detector import Detector, Layout, View
from rangead.methods.budget import share_out
from rangead.methods.method import CEILING, Method, typical_of_tap
from rangead.methods.views import decorrelated_view

# Sizes past which a view costs time and gains nothing. A model without positions is cheap, so
# its views are smaller.
MAX_VIEW_ROWS, MAX_COLUMNS, FLAT_COLUMNS = 16_384, 1024, 256
NARROWEST = 4  # scaled to unit length, a narrower layer is little more than a sign
ROWS_PER_CLASS = 30  # fewer give no trustworthy class mean
LEAST_REACH = 0.01  # of a layer's typical one, so that a neuron that hardly moves drowns no other
# A penalty under its unit adds next to nothing to the score.
RANGE_UNIT, VIEW_UNIT = 1e-3, 0.3
# The weights in the score were chosen on benchmarks, as docs/method.md says.
RANGE_WEIGHT, FLAT_WEIGHT, FLAT_LAST_WEIGHT, EARLY_WEIGHT, MIDDLE_WEIGHT = 1.25, 4.0, 1.6, 1.0, 2.0
PREDICTION_WEIGHT, CONFIDENCE_WEIGHT = 2.0, 1.0
# The more classes a model tells apart, the more of the input its last layer has to keep.
LAST_WEIGHT_PER_BIT, USUAL_CLASSES = 0.22, 8
# One output that spreads wider than this on both sides of zero is taken for a two-class logit.
LOGIT_SPREAD = 1.5
FAR = 1e30  # the open end of an interval


class Auto(Method):
    tail, watches_inputs, averages, most_taps, widest_tap = 0.001, True, True, 8, 4096

    def weigh(self, counting: Detector, rows: np.ndarray, random: np.random.Generator) -> Detector:
        layout = counting.layout
        # One unit for each side, since an activation often has a short side and a long one.
        reach = np.abs(counting.borders - rows.mean(axis=0, dtype=np.float64))
        reach += LEAST_REACH * typical_of_tap(reach.sum(axis=0), layout) + 1e-8
        views, weights = _learn_views(rows[:MAX_VIEW_ROWS], layout, random)
        terms = [(RANGE_WEIGHT, RANGE_UNIT), *((weight, VIEW_UNIT) for weight in weights)]
        scale, fusion = np.asarray(1 / reach, np.float32), np.array(terms, np.float32)
        return replace(counting, scale=scale, views=views, fusion=fusion, ceiling=CEILING)


def _learn_views(rows: np.ndarray, layout: Layout, random: np.random.Generator) -> tuple[tuple[View, ...], list[float]]:
    """The views for a model, and their weights."""
    classes = _predicted_classes(rows, layout)
    hidden = [i for i, tap in enumerate(layout.taps) if tap.role == "hidden"] or [0]
    wide = [i for i in hidden if layout.taps[i].width >= NARROWEST]
    pooled = [i for i in wide if layout.taps[i].pooled]
    depth = len(pooled)
    if residual := [i for i, tap in enumerate(layout.taps) if tap.role == "residual"]:
        wanted = [(_runs(layout, [i], FLAT_COLUMNS), True, FLAT_WEIGHT) for i in residual]
    elif pooled:
        outputs = next((tap.channels for tap in layout.taps if tap.role == "logits"), USUAL_CLASSES)
        bits = float(np.log2(np.clip(outputs, 2, 1024)))
        early, middle = pooled[: (depth + 1) // 2], pooled[depth // 4 : depth - depth // 4]
        stages = ((early, EARLY_WEIGHT), (middle, MIDDLE_WEIGHT), (wide[-1:], LAST_WEIGHT_PER_BIT * bits))
        wanted = [(_runs(layout, taps, MAX_COLUMNS), True, weight) for taps, weight in stages]
    else:
        # A vector's length is itself the evidence in the first view, and its direction, where
        # classes differ most, in the second.
        size = min(max(layout.taps[0].width, FLAT_COLUMNS // 2) + FLAT_COLUMNS, MAX_COLUMNS)
        wanted = [(_runs(layout, hidden, size), False, FLAT_WEIGHT)]
        if wide and len(hidden) > 1:
            wanted.append((_runs(layout, wide[-1:], FLAT_COLUMNS), True, FLAT_LAST_WEIGHT))
    views = [decorrelated_view(rows, runs, unit, classes, random) for runs, unit, _ in wanted]
    weights = [weight for *_, weight in wanted]
    output = _confidence_view(rows, layout) if pooled else _prediction_view(rows, layout)
    if output:
        return (*views, output), [*weights, CONFIDENCE_WEIGHT if pooled else PREDICTION_WEIGHT]
    return tuple(views), weights


def _confidence_view(rows: np.ndarray, layout: Layout) -> View | None:
    """For a classifier: how much less than usual the winning logit stands out from the others.

    With few rows for each class, a new class between known ones shows little else. Two classes
    leave it no room, and with very many the last hidden layer tells more.
    """
    head, span = layout.taps[-1], layout.peaks[-1]
    if head.role != "logits" or head.width != head.channels or not 2 < head.width <= FLAT_COLUMNS:
        return None
    identity, logits = np.eye(head.width), rows[:, span].astype(np.float64)
    leads = logits.max(axis=1) - logits.mean(axis=1)
    # The penalty is a mean over all classes, of which only the winner's has an interval.
    gain = np.sqrt(head.width) / (leads.std() + 0.05 * leads.mean() + 1e-6)
    matrix = np.hstack([gain * (identity - 1 / head.width), identity])
    low, zeros = np.where(identity, gain * np.median(leads), -FAR), np.zeros(head.width)
    return _fixed_view([span], zeros, matrix, zeros, low, np.full_like(low, FAR))


def _fixed_view(spans: list[slice], *arrays: ArrayLike) -> View:
    runs = np.array([(span.start, span.stop) for span in spans], np.int64)
    return View(runs, 0, *(np.array(array, np.float32) for array in arrays))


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
    matrix = np.hstack([np.diag(gains), [[0], [0]]])
    return _fixed_view([span, span], [low, high], matrix, [0], [[0, -FAR]], [[FAR, 0]])


def _runs(layout: Layout, taps: list[int], size: int) -> np.ndarray:
    """A run of each tap's maxima and one of its means, in fair shares of `size` columns."""
    spans = [span for i in taps for span in (layout.peaks[i], layout.means[i]) if span]
    shares = share_out([span.stop - span.start for span in spans], size)
    runs = [(span.start, span.start + share) for span, share in zip(spans, shares, strict=True)]
    return np.array([(start, stop) for start, stop in runs if start < stop], np.int64)


def _predicted_classes(rows: np.ndarray, layout: Layout) -> np.ndarray:
    """Each row's predicted class; the rare classes count as one."""
    for tap, span in zip(layout.taps, layout.peaks, strict=True):
        if tap.role == "logits":
            logits = rows[:, span]
            classes = logits.argmax(axis=1) if tap.width > 1 else (logits[:, 0] > 0).astype(int)
            classes[np.bincount(classes)[classes] < ROWS_PER_CLASS] = -1
            return np.unique(classes, return_inverse=True)[1]
    return np.zeros(len(rows), np.intp)
