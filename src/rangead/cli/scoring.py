"""`rangead score` and `rangead report`."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from rangead.cli.scorers import Scorer, open_scorer
from rangead.cli.source import Source
from rangead.core.drift import DriftAlarm
from rangead.tabular.model import TableModel
from rangead.tabular.schema import category_keys, select
from rangead.tabular.scoring import beside
from rangead.tabular.writing import write_table

NORMAL_LABELS = ("0", "false", "normal")


class Tally:
    def __init__(self, model: TableModel, time_ordered: bool) -> None:
        self.expected_rate = model.detector.threshold.false_alarm_rate
        self.drift = DriftAlarm(model) if time_ordered else None
        self.rows = self.anomalies = 0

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
    scorer = open_scorer(guard, source, time_ordered, ray)
    tally = Tally(scorer.table, time_ordered)
    if ray and output:
        from rangead.integrations.ray import score_parquet

        tally.rows, tally.anomalies = score_parquet(
            scorer.table, source.file.path, output, source.spelling
        )
    else:
        write_table(_scored(scorer, tally), output, source.file, source.spelling)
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
    from rangead.report import page

    scorer = open_scorer(guard, source, time_ordered)
    tally = Tally(scorer.table, time_ordered)
    known: list[np.ndarray] = []

    def noting_labels(tables: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for table in tables:
            if labels:
                known.append(_is_anomaly(select(table, [labels])[labels], normal))
            yield table

    findings = scorer.findings(noting_labels(scorer.frames()), tally.drift)
    odd = np.concatenate(known) if labels else None
    if odd is not None and len(np.unique(odd)) < 2:
        raise ValueError(
            f"Column {labels!r} needs both normal rows and anomalies. Name its normal value with --normal-label."
        )
    page.write_page(output, findings, odd, source.file.path.name)
    tally.rows, tally.anomalies = findings.inputs, findings.flagged
    tally.show(as_json)


def _scored(scorer: Scorer, tally: Tally) -> Iterator[pl.DataFrame]:
    for frame in scorer.frames():
        verdict, report = scorer.score(frame)
        tally.rows += len(report)
        tally.anomalies += int(report.is_anomaly.sum())
        if tally.drift:
            tally.drift.update(report)
        yield beside(frame, verdict)


def _is_anomaly(labels: pl.Series, normal: str | None) -> np.ndarray:
    keys = category_keys(labels)
    normal_keys = NORMAL_LABELS if normal is None else category_keys(pl.Series([normal])).to_list()
    if "" not in normal_keys and (keys == "").any():
        raise ValueError(
            f'Column {labels.name!r} has empty cells. If they mark normal rows, pass --normal-label "".'
        )
    return (~keys.is_in(normal_keys)).to_numpy()
