"""Findings for each kind of guard."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from rangead.core.drift import DriftAlarm
from rangead.core.explanation import Explanation
from rangead.report.charts import timeline
from rangead.report.findings import TOP, Case, Findings
from rangead.report.pictures import with_heat
from rangead.series.model import SeriesModel, score_steps
from rangead.series.steps import Steps
from rangead.tabular.cells import Spelling
from rangead.tabular.model import TableModel
from rangead.tabular.reasons import reasons_for
from rangead.tabular.schema import raw_values

MOST_TIMELINES, MOST_CELLS = 16, 60


def table_findings(
    model: TableModel, tables: Iterable[pl.DataFrame], spelling: Spelling, drift: DriftAlarm | None
) -> Findings:
    findings = Findings(model.detector, drift)
    for table in tables:
        raw = raw_values(model.columns, table, spelling)
        findings.add(model.judge(raw)[0], partial(_keep_row, raw, table))
    for case, (values, cells) in findings.top("row", 1):
        case.reasons = list(map(str, reasons_for(model, values, pl.DataFrame([cells]))[0]))
        case.cells = dict(list(cells.items())[:MOST_CELLS])
    return findings


def _keep_row(raw: np.ndarray, table: pl.DataFrame, row: int) -> tuple[np.ndarray, dict[str, Any]]:
    return raw[[row]], table.row(row, named=True)


def series_findings(model: SeriesModel, steps: Steps) -> Findings:
    """The cases are the peaks of the flagged spans, since a span's steps are all alike."""
    findings = Findings(model.table.detector)
    report, reasons = score_steps(model, steps, True)
    findings.add(report, lambda _: None)
    if not len(report):
        return findings
    report = report[steps.order]

    def label(moment: float) -> str:
        return (
            f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M}"
            if model.dated
            else f"{moment:.8g}"
        )

    names = ["score", *(sensor.name for sensor in model.sensors)][: 1 + MOST_TIMELINES]
    lines = [
        np.minimum(report.score, 5 * model.table.detector.threshold.cut + 1),
        *steps.readings.T,
    ]
    findings.timelines = [
        timeline(name, steps.moments, line, report.is_anomaly, label)
        for name, line in zip(names, lines, strict=False)
    ]
    spans = (
        np.flatnonzero(np.diff(report.is_anomaly, prepend=False, append=False))
        .reshape(-1, 2)
        .tolist()
    )
    peaks = [(start + int(report.score[start:stop].argmax()), start, stop) for start, stop in spans]
    for peak, start, stop in sorted(peaks, key=lambda own: -report.score[own[0]])[:TOP]:
        name, why = (
            f"{label(steps.moments[start])}, for {stop - start:,} step{'s' * (stop - start > 1)}",
            reasons[steps.order[peak]],
        )
        findings.cases.append(
            Case(name, report.score[peak], report.p_value[peak], True, list(map(str, why)))
        )
    return findings


def model_findings(monitor: Any, data: Any, tokenizer: Any, drift: DriftAlarm | None) -> Findings:
    """For a monitor of a PyTorch model, whether it scores whole inputs or tokens."""
    import torch

    from rangead.torch.batches import first_tensor, read_batches

    findings = Findings(monitor.detector, drift)
    with torch.no_grad():
        for batch in read_batches(monitor.model, data, "Scoring"):
            report = monitor(*batch.args, **batch.kwargs)[1]
            findings.add(report, lambda row, batch=batch: batch[[row]])  # type: ignore[misc]
    for case, single in findings.top("input", 0):
        (explanation,) = monitor.explain(*single.args, **single.kwargs)
        values = first_tensor(single.args, single.kwargs)[0].cpu()
        case.reasons = _reasons(explanation)
        if values.ndim == 3:
            case.pictures = with_heat(values.float().numpy(), explanation.heatmap)
        elif explanation.tokens is not None and values.ndim == 1:
            ids, heat = values.tolist(), explanation.tokens / (explanation.tokens.max() or 1)
            words = [tokenizer.decode(own) if tokenizer else str(own) for own in ids]
            padding = getattr(tokenizer, "pad_token_id", None)
            case.tokens = [
                (word, float(own))
                for word, own, token in zip(words, heat, ids, strict=True)
                if token != padding
            ]
    return findings


def graph_findings(monitor: Any, data: Any, drift: DriftAlarm | None) -> Findings:
    """For a monitor of an ONNX model."""
    findings = Findings(monitor.detector, drift)
    for feed in monitor.batches(data, "Scoring"):
        findings.add(monitor(**feed)[1], partial(_keep_input, feed))
    for case, single in findings.top("input", 0):
        case.reasons = _reasons(monitor.explain(**single)[0])
        if (values := next(iter(single.values()))[0]).ndim == 3:
            case.pictures = with_heat(values.astype(np.float32), None)
    return findings


def _keep_input(feed: dict[str, np.ndarray], row: int) -> dict[str, np.ndarray]:
    return {name: values[[row]] for name, values in feed.items()}


def _reasons(explanation: Explanation) -> list[str]:
    return list(map(str, explanation.columns)) or [explanation.outside]
