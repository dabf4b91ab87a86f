"""A fitted detector: everything needed to turn features into a Report."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from rangead.detector.features import Features
from rangead.detector.fusion import Fusion
from rangead.detector.lengths import Lengths
from rangead.detector.packed import Packed
from rangead.detector.report import Report, TokenReport
from rangead.detector.taps import Layout, Tap
from rangead.detector.threshold import Threshold
from rangead.detector.views import View
from rangead.format.schema import stored
from rangead.kernels.threads import default_threads

MAX_VIEWS = 15  # with the raw ranges, their penalties fill one vector of the kernel
UNCALIBRATED = Threshold(np.zeros(1, np.float32), 0.0)


@stored("detector")
@dataclass(frozen=True)
class Detector:
    """Without `fusion`, a row's score is its count of neurons outside the `borders`."""

    taps: tuple[Tap, ...]
    rows: int  # normal rows that set the ranges
    borders: np.ndarray  # [low or high, feature]
    scale: np.ndarray  # [below or above, feature]: 1 / the distance from the mean to that border
    views: tuple[View, ...]
    fusion: Fusion | None  # of the raw ranges, then each view
    ceiling: float  # the top score, which a row with NaN or infinity gets
    threshold: Threshold = UNCALIBRATED
    position_threshold: Threshold | None = None  # for single rows, where an input has many
    lengths: Lengths | None = None  # for the score as a whole: of a text's tokens, or after a short history

    def __post_init__(self) -> None:
        # The kernels do not check bounds, and these arrays may come from a file.
        size = self.layout.size
        found = (self.borders.shape, self.scale.shape, len(self.fusion.weights) if self.fusion else 1)
        expected = ((2, size), (2, size), 1 + len(self.views))
        held = self.threshold.held
        in_range = held is None or (self.fusion is not None and held.shape[1] == 2 + len(self.views))
        in_range &= all(view.runs.max() <= size for view in self.views)
        if not self.taps or len(self.views) > MAX_VIEWS or found != expected or not in_range:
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
