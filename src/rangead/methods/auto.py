"""The default method: how far values lie outside their ranges, and views of groups of layers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rangead.detector import Detector, Fusion, Layout, View, no_ramps
from rangead.kernels.threads import default_threads
from rangead.methods.budget import share_out
from rangead.methods.columns import by_range, by_rank, count_view, favourite_view, tail_view
from rangead.methods.fusion import straight_fusion
from rangead.methods.known import known_view
from rangead.methods.method import CEILING, Method, typical_of_tap
from rangead.methods.outputs import confidence_view, prediction_view
from rangead.methods.patches import patch_view
from rangead.methods.views import decorrelated_view, gather, misfit_view, prototype_view

# Sizes past which a view costs time and gains nothing. A model without positions is cheap, so
# its views are smaller.
MAX_VIEW_ROWS, MAX_COLUMNS, FLAT_COLUMNS, FLAT_NEURONS = 16_384, 1024, 256, 192
PROTOTYPES = 256
COUNT_ROWS = 4096  # enough for a quantile of 1%
NARROWEST = 4  # scaled to unit length, a narrower layer is little more than a sign
ROWS_PER_CLASS = 30  # fewer give no trustworthy class mean
LEAST_REACH = 0.01  # of a layer's typical one, so that a neuron that hardly moves drowns no other
# Every other weight is 1. They were chosen on benchmarks, as docs/method.md says.
FLAT_RANGE_WEIGHT, STAGE_WEIGHT, NEIGHBOURS_WEIGHT, PREDICTION_WEIGHT, EMBEDDING_WEIGHT = 0.5, 1.5, 2.0, 6.0, 12.0
# Views of one row's columns overlap, so rows that are a little odd in all of them would set the threshold.
# Under this power, one view that is sure outweighs them.
FLAT_POWER = 3
# The more classes a model tells apart, the more of the input its last layers have to keep.
WEIGHT_PER_BIT, USUAL_CLASSES = 0.2, 8

# Where patches are checked too, they count this many times as much as all the rest, whose views are smaller.
PATCH_WEIGHT, BESIDE_PATCHES = 2.0, 256

# The weights of a series' views, each with the power of the number of sensors that it grows with. One reading must
# be able to stand out among many sensors, and their levels hold their relations.
MISFIT_WEIGHTS = dict(forecast=(1, 1), reading=(0.1, 1), shape=(1.5, 0), level=(0.4, 2), calendar=(4, 1), stuck=(1, 1))
STEP_PROTOTYPES_WEIGHT, STEP_RANGE_WEIGHT = (0.2, 2), 0.1
MOST_SENSORS, SERIES_POWER = 8, 2

Weighted = Iterator[tuple[View, float]]


class Auto(Method):
    tail, watches_inputs, averages, most_taps, widest_tap = 0.001, True, True, 8, 4096
    takes_anomalies = True

    def weigh(self, counting: Detector, rows: np.ndarray, known: np.ndarray, random: np.random.Generator) -> Detector:
        layout = counting.layout
        # One unit for each side, since an activation often has a short side and a long one.
        reach = np.abs(counting.borders - rows.mean(axis=0, dtype=np.float64))
        reach += LEAST_REACH * typical_of_tap(reach.sum(axis=0), layout) + 1e-8
        recipe = _Recipe(rows[:MAX_VIEW_ROWS], layout, BESIDE_PATCHES if counting.localizer else MAX_COLUMNS, random)
        views, weights = zip(*recipe.views(known), strict=True)
        of_ranges, power = (FLAT_RANGE_WEIGHT, FLAT_POWER) if recipe.is_flat else (1, 1)
        of_ranges, power = (STEP_RANGE_WEIGHT, SERIES_POWER) if recipe.misfits else (of_ranges, power)
        shares = np.array([of_ranges, *weights], np.float32)
        shares = np.append(shares, PATCH_WEIGHT * shares.sum()) if counting.localizer else shares
        scale, fusion = np.asarray(1 / reach, np.float32), Fusion.blank(shares / shares.sum(), 1 / power)
        return replace(counting, scale=scale, views=views, fusion=fusion, ceiling=CEILING)

    def weigh_patches(self, counting: Detector, rows: np.ndarray, random: np.random.Generator) -> Detector:
        weights = np.array([0, 1], np.float32)
        trial = replace(counting, views=(patch_view(rows, random),), fusion=Fusion.blank(weights), ceiling=CEILING)
        penalties = trial.packed.penalties(rows[:COUNT_ROWS], default_threads)
        return replace(trial, fusion=straight_fusion(weights, penalties))


class _Recipe:
    """The views for a model, with their weights. Which there are depends on its taps alone."""

    def __init__(self, rows: np.ndarray, layout: Layout, columns: int, random: np.random.Generator) -> None:
        self.rows, self.layout, self.columns, self.random = rows, layout, columns, random
        self.classes = _predicted_classes(rows, layout)
        self.hidden = self.with_role("hidden") or [0]
        self.wide = [i for i in self.hidden if layout.taps[i].width >= NARROWEST]
        self.pooled = [i for i in self.wide if layout.taps[i].pooled]
        self.is_flat = not (self.pooled or self.with_role("message"))
        self.misfits = [i for i, tap in enumerate(layout.taps) if tap.role in MISFIT_WEIGHTS]
        last = layout.taps[-1]
        self.classifies = last.role == "logits" and last.width == last.channels > 2

    def with_role(self, role: str) -> list[int]:
        return [i for i, tap in enumerate(self.layout.taps) if tap.role == role]

    def views(self, known: np.ndarray) -> list[tuple[View, float]]:
        if residual := self.with_role("residual"):
            found = [(self.decorrelated([i], FLAT_COLUMNS), STAGE_WEIGHT) for i in residual]
        elif states := self.with_role("message"):
            found = [*self.of_messages(states)]
        elif self.misfits:
            found = [*self.of_steps()]
        else:
            found = [*(self.with_positions() if self.pooled else self.without_positions())]
        for i in self.with_role("embedding"):
            runs = _runs(self.layout, [i], 2 * MAX_COLUMNS)[-1:]  # the means, if it has positions
            found.append((self.prototypes(runs, None, 2 * PROTOTYPES), EMBEDDING_WEIGHT))
        if len(known):
            taps = self.with_role("embedding") or self.misfits or list(range(len(self.layout.taps)))
            view = known_view(self.rows, known, _runs(self.layout, taps, MAX_COLUMNS))
            found.append((view, sum(weight for _, weight in found)))
        return found

    def of_messages(self, states: list[int]) -> Weighted:
        """A language model's states share most of their length, so a topic is a direction from their mean."""
        yield from ((self.decorrelated([i], MAX_COLUMNS), 1) for i in states)
        runs = _runs(self.layout, states, 2 * MAX_COLUMNS)
        origin = gather(self.rows, runs, False).mean(axis=0)
        yield prototype_view(self.rows, runs, None, PROTOTYPES, self.random, origin), len(states)

    def of_steps(self) -> Weighted:
        """A series: the first tap holds its filters' outputs, and the last ones its misfits."""
        taps, runs = self.layout.taps, _runs(self.layout, [0], MAX_COLUMNS)
        ordered = np.sort(gather(self.rows, runs, False), axis=0)
        found = [(self.prototypes(runs, by_range(ordered)), STEP_PROTOTYPES_WEIGHT)]
        for i in self.misfits:
            found.append((misfit_view(_runs(self.layout, [i], taps[i].width)), MISFIT_WEIGHTS[taps[i].role]))
        yield from ((view, weight * min(taps[-1].width, MOST_SENSORS) ** power) for view, (weight, power) in found)

    def with_positions(self) -> Weighted:
        depth, taps = len(self.pooled), self.layout.taps
        yield self.decorrelated(self.pooled[: (depth + 1) // 2], self.columns), STAGE_WEIGHT
        yield self.decorrelated(self.pooled[depth // 4 : depth - depth // 4], self.columns), STAGE_WEIGHT
        if self.with_role("embedding"):  # its own view stands in for those of the last layers
            return
        first = _runs(self.layout, self.pooled[:2], 2 * FLAT_COLUMNS)
        yield count_view(gather(self.rows[:COUNT_ROWS], first, False), first), 1
        outputs = next((tap.channels for tap in taps if tap.role == "logits"), USUAL_CLASSES)
        weight = WEIGHT_PER_BIT * float(np.log2(np.clip(outputs, 2, 1024)))
        yield self.decorrelated(self.wide[-1:], self.columns), weight
        yield self.prototypes(_runs(self.layout, self.wide[-1:], MAX_COLUMNS), None), weight
        if self.classifies:
            yield confidence_view(self.rows, self.layout.peaks[-1]), weight

    def without_positions(self) -> Weighted:
        """The first layer's input is a row of columns."""
        taps, runs = self.layout.taps, _runs(self.layout, [0], MAX_COLUMNS)
        ordered = np.sort(gather(self.rows, runs, False), axis=0)
        yield tail_view(ordered, runs), 1
        yield favourite_view(ordered, runs), 1
        yield self.prototypes(runs, by_range(ordered)), NEIGHBOURS_WEIGHT
        yield self.prototypes(runs, by_rank(ordered), PROTOTYPES // 2), NEIGHBOURS_WEIGHT
        # Here a vector's length is itself the evidence.
        size = min(taps[0].width + FLAT_NEURONS, MAX_COLUMNS)
        yield self.decorrelated(self.hidden, size, unit=False), 1
        if self.hidden[1:]:  # among all those neurons, one broken relation between columns would hardly show
            yield self.decorrelated([0], FLAT_COLUMNS, unit=False), 1
        if self.wide[1:] and taps[-1].role == "logits":
            last = _runs(self.layout, self.wide[-1:], FLAT_COLUMNS)
            yield self.prototypes(last, None, PROTOTYPES // 2), 1
            yield self.prototypes(last, no_ramps(int(np.diff(last).sum())), PROTOTYPES // 2), 1
        if self.classifies:
            yield confidence_view(self.rows, self.layout.peaks[-1]), 1
        if len(taps) > 1 and taps[-1].channels == 1:
            yield prediction_view(self.rows, self.layout.peaks[-1]), PREDICTION_WEIGHT

    def prototypes(self, runs: np.ndarray, ramps: np.ndarray | None, most: int = PROTOTYPES) -> View:
        return prototype_view(self.rows, runs, ramps, most, self.random)

    def decorrelated(self, taps: list[int], size: int, unit: bool = True) -> View:
        return decorrelated_view(self.rows, _runs(self.layout, taps, size), unit, self.classes, self.random)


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
