"""What a report shows, gathered batch by batch with a few bytes kept for each input."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rangead.detector import Detector, Report
from rangead.drift import DriftAlarm
from rangead.page.charts import Chart

TOP = 24  # inputs shown


@dataclass
class Case:
    """One of the highest-scoring inputs."""

    name: str
    score: float | None  # a silence has none
    p_value: float | None
    is_anomaly: bool
    reasons: list[str] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)
    tokens: list[tuple[str, float]] = field(default_factory=list)  # text, and heat from 0 to 1
    cells: dict[str, Any] = field(default_factory=dict)
    charts: list[Chart] = field(default_factory=list)


class Findings:
    def __init__(self, detector: Detector, drift: DriftAlarm | None = None) -> None:
        self.detector, self.drift = detector, drift
        self.inputs = self.flagged = 0
        self.scores: list[np.ndarray] = [np.empty(0, np.float32)]
        self.outside = np.zeros((2, len(detector.taps)))  # summed over normal and flagged inputs
        self.timelines: list[Chart] = []
        self.cases: list[Case] = []
        self.incidents: int | None = None  # of a series, whose cases are the strongest of them
        self._top: list[tuple[float, int, Any]] = []

    def add(self, report: Report[Any], keep: Callable[[int], Any]) -> None:
        """`keep(row)` gives what is needed to explain a row, should it end among the highest."""
        report = report.numpy()
        for row in np.argsort(-report.score, kind="stable")[:TOP].tolist():
            rank = (float(report.score[row]), -(self.inputs + row))
            if len(self._top) < TOP or rank > self._top[0][:2]:
                push = heapq.heappush if len(self._top) < TOP else heapq.heapreplace
                push(self._top, (*rank, (report[[row]], keep(row))))
        self.inputs += len(report)
        self.flagged += int(report.is_anomaly.sum())
        self.scores.append(report.score)
        self.outside += np.stack([~report.is_anomaly, report.is_anomaly]) @ report.layer_fraction
        if self.drift:
            self.drift.update(report)

    def top(self, noun: str, first: int) -> list[tuple[Case, Any]]:
        """The highest inputs, numbered from `first`, each with what was kept of it."""
        found = [
            (Case(f"{noun} {first - index:,}", score, float(single.p_value[0]), bool(single.is_anomaly[0])), kept)
            for score, index, (single, kept) in sorted(self._top, reverse=True)
        ]
        self.cases = [case for case, _ in found]
        return found
