"""A fitted detector: everything needed to turn features into a Report."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from rangead.detector.features import Features, Patches
from rangead.detector.fusion import Fusion
from rangead.detector.grids import NUMPY_GRIDS, Grids
from rangead.detector.lengths import Lengths
from rangead.detector.packed import Packed
from rangead.detector.report import PositionReport, Report, TokenReport, stacked
from rangead.detector.taps import Layout, Tap
from rangead.detector.threshold import Threshold
from rangead.detector.views import View
from rangead.format.schema import stored
from rangead.kernels.threads import default_threads

MAX_TERMS = 16  # so many penalties fill one vector of the kernel
UNCALIBRATED = Threshold(np.zeros(1, np.float32), 0.0)


@stored("localizer")
@dataclass(frozen=True)
class Localizer:
    """Judges each patch of an input. Its detector's threshold is for the highest score in an input's map."""

    detector: Detector
    blur: float = 0.6  # of the map, in patches
    power: float = 8.0  # the input's penalty is a mean of its patches' under this power, so the few highest decide

    def __post_init__(self) -> None:
        if not (0.1 <= self.blur <= 10 and self.power > 0):
            raise ValueError("the map's blur or power is out of range")

    def conclude(self, grids: Grids, patches: Patches, scores: Any) -> tuple[Any, Any]:
        """From the score of each patch: each input's map, and its penalty."""
        xp, scores = grids.xp, grids.xp.reshape(scores, [-1, math.prod(patches.grid)])
        real = scores * 0 + 1 if patches.real is None else xp.asarray(patches.real, dtype=xp.float32)
        scores = scores * real
        top = xp.amax(scores, 1)
        mean = xp.sum(real * xp.exp(self.power * (scores - top[:, None])), axis=1) / xp.sum(real, axis=1)
        maps = grids.resampled(scores, patches.grid, patches.size, 1, self.blur)
        return xp.reshape(maps, [-1, *patches.size]), xp.exp(top + xp.log(mean) / self.power)

    def judge(self, features: Features, threads: Callable[[], int]) -> tuple[list[np.ndarray], np.ndarray]:
        """Each input's map, as a batch of one, and the penalties."""
        maps, penalties = [], np.empty(len(features), np.float32)
        for at, single in enumerate(features.patches or ()):
            scores = self.detector.packed.judge(single.values[0], threads, np.asarray).score
            with np.errstate(all="ignore"):  # an input that is not finite gets a penalty that is not either
                found, penalties[at : at + 1] = self.conclude(NUMPY_GRIDS, single, scores)
            maps.append(found)
        if len(maps) != len(features):
            raise ValueError("This guard localizes, and these features have no patches.")
        return maps, penalties


@stored("detector")
@dataclass(frozen=True)
class Detector:
    """Without `fusion`, a row's score is its count of neurons outside the `borders`."""

    taps: tuple[Tap, ...]
    rows: int  # normal rows that set the ranges
    borders: np.ndarray  # [low or high, feature]
    scale: np.ndarray  # [below or above, feature]: 1 / the distance from the mean to that border
    views: tuple[View, ...]
    fusion: Fusion | None  # of the raw ranges, then each view, then any patches
    ceiling: float  # the top score, which a row with NaN or infinity gets
    threshold: Threshold = UNCALIBRATED
    position_threshold: Threshold | None = None  # for single rows, where an input has many
    lengths: Lengths | None = None  # for the score as a whole: of a text's tokens, or after a short history
    localizer: Localizer | None = None

    def __post_init__(self) -> None:
        # The kernels do not check bounds, and these arrays may come from a file.
        size = self.layout.size
        found = (self.borders.shape, self.scale.shape, len(self.fusion.weights) if self.fusion else 1)
        terms = 1 + len(self.views) + bool(self.localizer and self.fusion)
        expected = ((2, size), (2, size), terms)
        held = self.threshold.held
        in_range = held is None or (self.fusion is not None and held.shape[1] == 1 + terms)
        in_range &= all(view.runs.max() <= size for view in self.views)
        if not self.taps or terms > MAX_TERMS or found != expected or not in_range:
            raise ValueError(f"the detector's arrays do not fit its {size} features")

    def __getstate__(self) -> dict[str, Any]:
        # The packed arrays are made again after unpickling, aligned and writable.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def fused(self) -> bool:
        return self.fusion is not None

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.taps)

    @cached_property
    def packed(self) -> Packed:
        ranges, threshold = (self.borders, self.scale), self.position_threshold or self.threshold
        return Packed(self.layout, ranges, self.views, self.fusion, self.ceiling, threshold)

    def judge(self, features: Features, threads: Callable[[], int] = default_threads) -> Report[np.ndarray]:
        """An input's score is the mean over its rows, standardised for its length."""
        if self.localizer and len(features):
            maps, last = self.localizer.judge(features, threads)
            pooled = self.packed.judge(features.values, threads, np.asarray, features.lengths, last=last)
            scores = stacked(maps, np.nan)
            marks = scores > np.float32(self.localizer.detector.threshold.cut)
            return PositionReport(*vars(pooled.numpy()).values(), scores, marks)  # type: ignore[call-arg]
        rows = self.packed.judge(features.values, threads, np.asarray, features.lengths)
        if self.lengths is None or features.lengths is None:
            return rows
        ceiling, mean = self.lengths.ceiling, features.means(rows.score)
        checked = features.sound & (mean < ceiling)
        score = np.where(checked, self.lengths.standardise(mean, features.lengths), ceiling)
        verdict = score, self.threshold.p_values(score), (score > self.threshold.cut) | ~checked
        if features.kept is None:
            return Report(*verdict, rows.count, rows.fraction, rows.layer_fraction)
        return TokenReport(
            *verdict,
            np.bincount(features.owners, rows.count, len(features)).astype(np.int64),
            features.means(rows.fraction).astype(np.float32),
            features.means(rows.layer_fraction).astype(np.float32),
            features.placed(rows.score, np.nan),
            features.placed(rows.is_anomaly, False),
        )
