"""`rangead score` and `rangead report`."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from rangead.cli.guards import open_for_rows
from rangead.cli.source import Source, note
from rangead.core.drift import DriftAlarm
from rangead.series.model import SeriesModel, Steps, read_steps, score_steps
from rangead.tabular.model import TableModel
from rangead.tabular.schema import category_keys, select
from rangead.tabular.scoring import beside, score_frame, verdict_columns
from rangead.tabular.writing import write_table

NORMAL_LABELS = ("0", "false", "normal")


@dataclass
class Tally:
    expected_rate: float
    drift: DriftAlarm | None
    rows: int = 0
    anomalies: int = 0

    def show(self, as_json: bool) -> None:
        drift = self.drift and self.drift.drift
        if as_json:
            facts = {
                "rows": self.rows,
                "anomalies": self.anomalies,
                "false_alarm_rate": self.expected_rate,
            }
            print(json.dumps(facts | ({"drift": drift and vars(drift)} if self.drift else {})))
            return
        share = self.anomalies / max(self.rows, 1)
        summary = (
            f"Flagged {self.anomalies:,} of {self.rows:,} rows "
            f"({share:.1%}; {self.expected_rate:.1%} of normal rows would be)."
        )
        print(summary, *[self.drift] * bool(self.drift), sep="\n", file=sys.stderr)


def score_file(
    guard: Path, source: Source, output: Path | None, time_ordered: bool, ray: bool, as_json: bool
) -> bool:
    """Whether anything was found."""
    model, tally = _start(guard, source, time_ordered)
    if ray and output:
        from rangead.integrations.ray import score_parquet

        if isinstance(model, SeriesModel):
            raise ValueError("A series is scored in time order, which --ray does not keep.")
        tally.rows, tally.anomalies = score_parquet(
            model, source.file.path, output, source.spelling
        )
    else:
        write_table(_scored(model, source, tally), output, source.file, source.spelling)
    tally.show(as_json)
    return bool(tally.anomalies or (tally.drift and tally.drift.drifted))


def report_file(
    guard: Path,
    source: Source,
    output: Path,
    labels: str | None,
    normal: str | None,
    time_ordered: bool,
    as_json: bool,
) -> None:
    from rangead.report import page, sources

    model, tally = _start(guard, source, time_ordered)
    known: list[np.ndarray] = []

    def noting_labels(tables: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for table in tables:
            if labels:
                known.append(_is_anomaly(select(table, [labels])[labels], normal))
            yield table

    if isinstance(model, SeriesModel):
        (table,) = noting_labels([source.whole("Reading", _expected(model))])
        findings = sources.series_findings(model, _steps(model, table, source))
    else:
        findings = sources.table_findings(
            model,
            noting_labels(source.batches("Scoring", _expected(model))),
            source.spelling,
            tally.drift,
        )
    odd = np.concatenate(known) if labels else None
    if odd is not None and len(np.unique(odd)) < 2:
        raise ValueError(
            f"Column {labels!r} needs both normal rows and anomalies. Name its normal value with --normal-label."
        )
    page.write_page(output, findings, odd, source.file.path.name)
    tally.rows, tally.anomalies = findings.inputs, findings.flagged
    tally.show(as_json)


def _start(
    guard: Path, source: Source, time_ordered: bool
) -> tuple[TableModel | SeriesModel, Tally]:
    model = open_for_rows(guard)
    table = model.table if isinstance(model, SeriesModel) else model
    if time_ordered and table is not model:
        raise ValueError(
            "--time-ordered tests independent rows for drift; the steps of a series are not independent."
        )
    source.spelling.usual_day_first = table.day_first
    return model, Tally(
        table.detector.threshold.false_alarm_rate, DriftAlarm(table) if time_ordered else None
    )


def _expected(model: TableModel | SeriesModel) -> list[str]:
    return [
        column.name
        for column in (model.sensors if isinstance(model, SeriesModel) else model.columns)
    ]


def _scored(
    model: TableModel | SeriesModel, source: Source, tally: Tally
) -> Iterator[pl.DataFrame]:
    series = isinstance(model, SeriesModel)
    for table in (
        [source.whole("Reading", _expected(model))]
        if series
        else source.batches("Scoring", _expected(model))
    ):
        if isinstance(model, SeriesModel):
            report, reasons = score_steps(model, _steps(model, table, source), True)
            verdict = verdict_columns(report, reasons.values())
        else:
            verdict, report = score_frame(model, table, source.spelling)
        tally.rows += len(report)
        tally.anomalies += int(report.is_anomaly.sum())
        if tally.drift:
            tally.drift.update(report)
        yield beside(table, verdict)


def _steps(model: SeriesModel, table: pl.DataFrame, source: Source) -> Steps:
    notes: list[str] = []
    steps = read_steps(table, model.time, model.sensors, source.spelling, notes)
    for message in notes:
        note(message)
    return steps


def _is_anomaly(labels: pl.Series, normal: str | None) -> np.ndarray:
    keys = category_keys(labels)
    normal_keys = NORMAL_LABELS if normal is None else category_keys(pl.Series([normal])).to_list()
    if "" not in normal_keys and (keys == "").any():
        raise ValueError(
            f'Column {labels.name!r} has empty cells. If they mark normal rows, pass --normal-label "".'
        )
    return (~keys.is_in(normal_keys)).to_numpy()
