"""A fitted detector: everything needed to turn features into a Report."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rangead.core.kernels import judge
from rangead.core.kernels.threads import default_threads
from rangead.core.result import Report
from rangead.core.settings import Settings
from rangead.core.taps import Layout, Tap
from rangead.core.threshold import Threshold, choose_threshold, cut_for_share
from rangead.core.views import View

MAX_VIEWS = 8
UNCALIBRATED = Threshold(np.zeros(1, np.float32), 0.0)


@dataclass(frozen=True)
class Detector:
    """The paper's method is `borders` alone. The default adds `scale`, `views` and `fusion`."""

    taps: tuple[Tap, ...]
    settings: Settings
    rows: int  # normal rows that set the ranges
    borders: np.ndarray  # [low or high, feature]
    scale: np.ndarray  # [below or above, feature]: 1 / the distance from the mean to that border
    views: tuple[View, ...]
    fusion: np.ndarray  # [the raw ranges, then each view; weight or unit]
    threshold: Threshold = UNCALIBRATED

    def __post_init__(self) -> None:
        # The kernels do not check bounds, and these arrays may come from a file.
        size = self.layout.size
        found = (self.borders.shape, self.scale.shape, self.fusion.shape)
        expected = ((2, size), (2, size), (1 + len(self.views) if self.fused else 0, 2))
        in_range = all(view.runs.max() <= size for view in self.views)
        if not self.taps or len(self.views) > MAX_VIEWS or found != expected or not in_range:
            raise ValueError(f"the detector's arrays do not fit its {size} features")

    def __getstate__(self) -> dict[str, Any]:
        # The packed arrays are made again after unpickling, aligned and writable.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def fused(self) -> bool:
        return self.settings.method == "auto"

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.taps, means=self.fused)

    @cached_property
    def tap_borders(self) -> list[np.ndarray]:
        return [np.ascontiguousarray(self.borders[:, span]) for span in self.layout.peaks]

    @cached_property
    def packed(self) -> judge.Packed:
        return judge.Packed(self)

    def judge(self, features: np.ndarray, threads: Callable[[], int] = default_threads) -> Report:
        return self.packed.judge(features, threads)

    def calibrated(self, scores: np.ndarray, settings: Settings) -> "Detector":
        """The same ranges, with a threshold from these scores of normal rows."""
        threshold = choose_threshold(scores, settings, self.layout.neurons)
        return replace(self, settings=settings, threshold=threshold)

    def with_share_flagged(self, scores: np.ndarray, settings: Settings) -> "Detector":
        """Move the cut so that it flags the expected share of these mixed rows.

        They are not all normal, so p-values keep their reference.
        """
        cut = cut_for_share(scores, settings.contamination or 0)
        return replace(self, settings=settings, threshold=replace(self.threshold, cut=cut))
