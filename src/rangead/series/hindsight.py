"""Scores that look ahead: a window's evidence goes to the steps that it covers, not to its last step alone."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rangead.detector import Detector, Report
from rangead.fitting import fused_scores
from rangead.series.patterns import Kind
from rangead.series.source import SeriesSource
from rangead.series.steps import Steps

NETWORK = Kind("network", "hidden", 32)  # its filters have several spans, and this is the middle one


class Hindsight:
    """For the steps at some `places`. They ascend, and go on to the end of each machine's stretch."""

    def __init__(self, source: SeriesSource, detector: Detector, steps: Steps, places: np.ndarray) -> None:
        self.detector, self.history = detector, steps.lines.history[places]
        reports, penalties = [], [np.empty((0, max(detector.packed.terms, 1)), np.float32)]
        for start in range(0, len(places), source.piece_rows):
            features = source.features(source.rows_at(steps, places[start : start + source.piece_rows]))
            reports.append(detector.judge(features))
            penalties.append(detector.packed.penalties(features.values, source.threads))
        self.live = Report.join(reports, len(source.taps))
        self.checked = self.live.score < (detector.lengths or detector).ceiling
        self.penalties = np.where(self.checked[:, None], np.vstack(penalties), 0).T
        starts = np.flatnonzero((self.history == 0) | (np.diff(places, prepend=-1) != 1))
        rows = np.arange(len(places))
        # How many steps follow each without a fresh start, and how many come before it.
        self.ahead = np.append(starts, len(rows))[np.searchsorted(starts, rows, "right")] - 1 - rows
        self.behind = rows - starts[np.searchsorted(starts, rows, "right") - 1]
        # The kind of misfit that each term reads, if it reads just one.
        kinds = {kind.name: kind for kind in source.kinds}
        at = {span.start: kinds.get(tap.name) for tap, span in zip(detector.taps, detector.layout.peaks, strict=True)}
        self.kinds = [None, *(at.get(view.runs[0, 0]) if len(view.runs) == 1 else None for view in detector.views)]

    @cached_property
    def report(self) -> Report[np.ndarray]:
        """Each view's evidence about a step is its mean over the windows that cover the step."""
        rows, counts = np.arange(len(self.ahead)), np.append(0, self.checked.cumsum())

        def mean(levels: np.ndarray, kind: Kind) -> np.ndarray:
            sums, stops = np.append(0, levels.cumsum(dtype=float)), rows + 1 + np.minimum(kind.span - 1, self.ahead)
            return np.asarray((sums[stops] - sums[rows]) / np.maximum(counts[stops] - counts[rows], 1))

        score, threshold = self._scores(mean), self.detector.threshold
        p_value = np.where(self.checked, threshold.p_values(score), self.live.p_value)
        return replace(self.live, score=score, p_value=p_value, is_anomaly=self._flags(score))

    @cached_property
    def is_certain(self) -> np.ndarray:
        """Whether all the windows that cover a step are odd. Unlike their mean, this does not blur an event's ends."""
        rows = np.arange(len(self.ahead))

        def least(levels: np.ndarray, kind: Kind) -> np.ndarray:
            # Every step of a stuck window is stuck, so there one window is enough.
            sign = -1 if kind.role == "stuck" else 1
            levels, covered = np.where(self.checked, sign * levels, np.inf), 1
            while covered < kind.span:
                further = min(covered, kind.span - covered)
                levels, covered = np.minimum(levels, levels[rows + np.minimum(further, self.ahead)]), covered + further
            # Near the end, windows that have yet to come might clear a step, so earlier ones stand in for them.
            lacking = np.clip(kind.span - 1 - self.ahead, 0, self.behind) * (sign > 0)
            return np.where(self.checked, sign * levels[rows - lacking], 0)

        return self._flags(self._scores(least))

    def _scores(self, over_windows: Any) -> np.ndarray:
        fusion, lengths = self.detector.fusion, self.detector.lengths
        if fusion:
            terms = zip(self.penalties, fusion.units, self.kinds, strict=True)
            penalties = [
                unit * np.expm1(over_windows(np.log1p(line / unit), kind or NETWORK)) for line, unit, kind in terms
            ]
            score = fused_scores(fusion, np.array(penalties, np.float32).T, self.history + 1)
        else:
            score = over_windows(self.penalties[0], NETWORK)
        score = lengths.standardise(score, self.history + 1) if lengths else score
        return np.where(self.checked, score, self.live.score).astype(np.float32)

    def _flags(self, score: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(self.checked, score > self.detector.threshold.cut, self.live.is_anomaly))
