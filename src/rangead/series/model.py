"""A fitted guard for a series."""

from dataclasses import dataclass

import numpy as np

from rangead.core.explanation import Reason
from rangead.core.result import Report
from rangead.core.rule import CEILING
from rangead.series.filters import (
    SUFFIXES,
    WINDOW,
    Filters,
    history_lengths,
)
from rangead.series.steps import Steps
from rangead.tabular.model import TableModel
from rangead.tabular.reasons import reasons_for
from rangead.tabular.schema import DATE, Column, date_parts

CHUNK = 2**15


@dataclass(frozen=True)
class SeriesModel:
    time: str | None
    dated: bool  # the times are dates, not plain numbers
    sensors: tuple[Column, ...]
    interval: float  # the usual time between steps
    filters: Filters
    table: TableModel  # over the filters' outputs and, for dates, the clock
    allowance: np.ndarray  # by the length of a step's history: what its lack adds to a normal score

    def __post_init__(self) -> None:
        clock = self.table.columns[len(self.sensors) * len(SUFFIXES) :]
        sized = {self.filters.noise.shape, self.filters.trending.shape} == {(len(self.sensors),)}
        if not sized or self.allowance.shape != (WINDOW,) or any(own.kind != DATE for own in clock):
            raise ValueError("the sensors and the network do not belong together")

    def judge(
        self, moments: np.ndarray, readings: np.ndarray, first: int
    ) -> tuple[Report, np.ndarray]:
        """The report on the steps from `first` on, and the table guard's raw values for them."""
        history = history_lengths(restarts(moments, self.interval))
        raw = raw_steps(moments, readings, history, self.filters, self.table.columns[-1], first)
        report, threshold = self.table.judge(raw)[0], self.table.detector.threshold
        early = np.flatnonzero(history[first:] < WINDOW)
        if len(early):
            top = CEILING if self.table.detector.fused else self.table.detector.layout.neurons
            early = early[report.score[early] < top]
            score = np.maximum(report.score[early] - self.allowance[history[first + early]], 0)
            report.score[early], report.is_anomaly[early] = score, score > threshold.cut
            report.p_value[early] = threshold.p_values(score)
        return report, raw

    def __str__(self) -> str:
        clock = (
            f" in {self.time!r}, every {self.interval:g}{' s' * self.dated}" if self.time else ""
        )
        sensors = ", ".join(sensor.name for sensor in self.sensors)
        layers = str(self.table).split("\nPredicts")[0].replace("Table guard", "Series guard")
        left_out = (f"Left out {item.name!r}: {item.reason}" for item in self.table.left_out)
        return "\n".join([layers, f"Steps{clock}; sensors: {sensors}", *left_out])


def score_steps(
    model: SeriesModel, steps: Steps, explain: bool
) -> tuple[Report, dict[int, list[Reason]]]:
    """The report in the order of the input's rows and, with `explain`, reasons for the flagged ones."""
    reports, reasons = [], []
    for start in range(0, len(steps.moments) or 1, CHUNK):
        span = slice(max(0, start - WINDOW), start + CHUNK)
        report, raw = model.judge(steps.moments[span], steps.readings[span], start - span.start)
        reports.append(report)
        reasons += reasons_for(model.table, raw[report.is_anomaly], None) if explain else []
    report = Report.join(reports, len(model.table.detector.taps))
    by_row = dict(sorted(zip(steps.order[report.is_anomaly].tolist(), reasons, strict=False)))
    return report[np.argsort(steps.order)], by_row


def restarts(moments: np.ndarray, interval: float) -> np.ndarray:
    return np.diff(moments, prepend=-np.inf) > WINDOW * interval


def raw_steps(
    moments: np.ndarray,
    readings: np.ndarray,
    history: np.ndarray,
    filters: Filters,
    last: Column,
    first: int,
) -> np.ndarray:
    raw = filters.apply(readings, history, first)
    # With no reading at all there is nothing to look at, and that is not called normal.
    raw[np.isnan(readings[first:]).all(axis=1), 0] = np.inf
    return (
        np.column_stack([raw, *date_parts(np, last, {last.name: moments[first:]})])
        if last.kind == DATE
        else raw
    )
