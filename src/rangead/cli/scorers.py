"""A table guard and a series guard behind one interface, for `score` and `report`."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from rangead.cli.guards import open_for_rows
from rangead.cli.source import Source, note
from rangead.core.drift import DriftAlarm
from rangead.core.result import Report
from rangead.report import sources
from rangead.report.findings import Findings
from rangead.series.model import SeriesModel, score_steps
from rangead.series.steps import Steps, read_steps
from rangead.tabular.model import TableModel
from rangead.tabular.scoring import score_frame, verdict_columns


class TableScorer:
    def __init__(self, model: TableModel, source: Source) -> None:
        self.table, self.source = model, source

    def frames(self) -> Iterable[pl.DataFrame]:
        return self.source.batches("Scoring", [column.name for column in self.table.columns])

    def score(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Report]:
        return score_frame(self.table, frame, self.source.spelling)

    def findings(self, frames: Iterable[pl.DataFrame], drift: DriftAlarm | None) -> Findings:
        return sources.table_findings(self.table, frames, self.source.spelling, drift)


class SeriesScorer:
    """Reads the file whole, to sort it."""

    def __init__(self, model: SeriesModel, source: Source) -> None:
        self.model, self.table, self.source = model, model.table, source

    def frames(self) -> Iterable[pl.DataFrame]:
        return [self.source.whole("Reading", [sensor.name for sensor in self.model.sensors])]

    def score(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, Report]:
        report, reasons = score_steps(self.model, self._steps(frame), True)
        return verdict_columns(report, reasons.values()), report

    def findings(self, frames: Iterable[pl.DataFrame], _: DriftAlarm | None) -> Findings:
        (frame,) = frames
        return sources.series_findings(self.model, self._steps(frame))

    def _steps(self, frame: pl.DataFrame) -> Steps:
        notes: list[str] = []
        steps = read_steps(frame, self.model.time, self.model.sensors, self.source.spelling, notes)
        for message in notes:
            note(message)
        return steps


Scorer = TableScorer | SeriesScorer


def open_scorer(guard: Path, source: Source, time_ordered: bool, ray: bool = False) -> Scorer:
    model = open_for_rows(guard)
    scorer: Scorer
    if isinstance(model, TableModel):
        scorer = TableScorer(model, source)
    elif time_ordered or ray:
        option = "--ray" if ray else "--time-ordered"
        raise ValueError(
            f"{option} is for independent rows; the steps of a series are not independent."
        )
    else:
        scorer = SeriesScorer(model, source)
    source.spelling.usual_day_first = scorer.table.day_first
    return scorer
