"""`rangead score` and `rangead report`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rangead.cli.inputs import data_for, open_guard, scored
from rangead.cli.state import State
from rangead.drift import DriftAlarm
from rangead.files import CellReader, TableFile, select
from rangead.files.writing import writable_suffix, write_table
from rangead.series.incidents import Incidents
from rangead.series.steps import Steps
from rangead.series.stream import Silence

NORMAL_LABELS = ("0", "false", "normal", "good", "ok")
MOST_SILENCES = 5  # that the summary names


class Run:
    """A saved guard at work on a file, and its tally."""

    def __init__(
        self, path: Path, model: str | None, file: TableFile, rate: float | None, time_ordered: bool, ray: bool = False
    ) -> None:
        self.guard, self.file = open_guard(path, model), file
        self.noun = dict(images="images", texts="texts", onnx="inputs").get(self.guard.source.kind, "rows")
        if ray and self.noun != "rows":
            raise ValueError("--ray is for a guard of a table or of a fleet.")
        if rate is not None:
            self.guard.calibrate(false_alarm_rate=rate)
        if self.guard.source.window and time_ordered:
            raise ValueError("--time-ordered is for independent rows; the steps of a series are not independent.")
        self.drift = DriftAlarm(self.guard) if time_ordered else None
        self.stream = self.guard.source.stream() if self.guard.source.window and not ray else None
        self.incidents: Incidents | None = None
        self.rows = self.anomalies = 0
        self.ray = ray

    @property
    def silences(self) -> list[Silence]:
        return self.stream.silences if self.stream else []

    @property
    def found(self) -> bool:
        incidents = self.incidents and self.incidents.found
        return bool(self.anomalies or self.silences or incidents or (self.drift and self.drift.drifted))

    def score(self, output: Path | None, masks: Path | None, incidents: Path | None, state_path: Path | None) -> None:
        if self.ray and output:
            from rangead.integrations.ray import score_parquet

            self.rows, self.anomalies = score_parquet(self.guard, self.file, output)
            return
        if incidents and not self.stream:
            raise ValueError("--incidents is for a guard of a series, which is fitted with --time.")
        if incidents:
            writable_suffix(incidents)
            self.incidents = Incidents(self.guard)
        state = State(state_path, self.guard, self.stream, self.incidents) if state_path else None
        self.drift = state.drift if state else self.drift
        write_table(self._scored(masks, state), output, self.file)
        if self.incidents:
            write_table([self.incidents.table(self.silences)], incidents, self.file, extends=False)
        if state:  # last, so that a run which fails can be repeated
            self.drift = state.save()

    def report(self, output: Path, labels: str | None, normal: str | None) -> None:
        from rangead.page import cases, page

        known: list[np.ndarray] = []

        def note_labels(batch: Any) -> None:
            if labels and isinstance(cells := getattr(batch, "cells", batch), pl.DataFrame):
                known.append(_is_anomaly(select(cells, [labels])[labels], normal, self.file.cells))

        tokenizer = getattr(getattr(self.guard, "model", None), "tokenizer", None)
        findings = cases.find(
            self.guard, data_for(self.guard, self.file, note_labels), self.drift, tokenizer, note_labels, self.stream
        )
        odd = np.concatenate([np.empty(0, bool), *known]) if labels else None
        if odd is not None and len(np.unique(odd)) < 2:
            raise ValueError(
                f"Column {labels!r} needs both normal rows and anomalies. Name its normal value with --normal-label."
            )
        page.write_page(output, findings, odd, ", ".join(path.name for path in self.file.paths[:3]))
        self.rows, self.anomalies = findings.inputs, findings.flagged

    def show(self, as_json: bool) -> None:
        drift, rate = self.drift and self.drift.drift, self.guard.false_alarm_rate
        counts = {"silences": len(self.silences)} if self.stream else {}
        counts |= {"incidents": len(self.incidents.found) + len(self.silences)} if self.incidents else {}
        if as_json:
            facts = dict(
                rows=self.rows, anomalies=self.anomalies, passed_over=+self.file.passed_over, false_alarm_rate=rate
            )
            print(json.dumps(facts | counts | ({"drift": drift and vars(drift)} if self.drift else {})))
            return
        share = self.anomalies / max(self.rows, 1)
        flagged = f"{self.anomalies:,} of {self.rows:,} {self.noun}"
        lines = [f"Flagged {flagged} ({share:.1%}; {rate:.1%} of normal {self.noun} would be)."]
        lines += [silence.text(self.guard.source.dated) for silence in self.silences[:MOST_SILENCES]]
        lines += [f"There are {len(self.silences):,} silences in all."] * (len(self.silences) > MOST_SILENCES)
        lines += [f"Incidents: {counts['incidents']:,}."] if self.incidents else []
        print(*filter(None, [*lines, self.file.passed_over_text(), self.drift]), sep="\n", file=sys.stderr)

    def _scored(self, masks: Path | None, state: State | None) -> Iterator[pl.DataFrame]:
        for piece in self.stream.read(self.file, "Scoring") if self.stream else [self.file]:
            if self.incidents and isinstance(piece, Steps):
                self.incidents.add(piece)
            for frame, report in scored(self.guard, piece, masks):
                self.rows += len(report)
                self.anomalies += int(report.is_anomaly.sum())
                if self.drift:
                    self.drift.update(report)
                if state:
                    state.add(report)
                yield frame


def _is_anomaly(labels: pl.Series, normal: str | None, cells: CellReader) -> np.ndarray:
    keys = cells.keys(labels)
    normal_keys = NORMAL_LABELS if normal is None else cells.keys(pl.Series([normal])).to_list()
    if "" not in normal_keys and (keys == "").any():
        raise ValueError(f'Column {labels.name!r} has empty cells. If they mark normal rows, pass --normal-label "".')
    return (~keys.is_in(normal_keys)).to_numpy()
