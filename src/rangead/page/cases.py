"""Scoring data for a page, and explaining its highest inputs."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import numpy as np

from rangead.detector import Report
from rangead.drift import DriftAlarm
from rangead.guard import Guard
from rangead.page.charts import timeline
from rangead.page.findings import TOP, Case, Findings
from rangead.page.pictures import with_heat
from rangead.series.source import SeriesSource
from rangead.series.steps import Steps
from rangead.tables.source import NetworkSource

MOST_TIMELINES, MOST_CELLS = 16, 60  # more would not be read


def find(
    guard: Guard[Any],
    data: Any,
    drift: DriftAlarm | None,
    tokenizer: Any = None,
    peek: Callable[[Any], None] = lambda _: None,
) -> Findings:
    """`peek` is shown each batch."""
    source, findings, reports = guard.source, Findings(guard.detector, drift), []
    data = source.steps(data) if isinstance(source, SeriesSource) else data
    for batch in guard.batches(data, "Scoring"):
        peek(batch)
        for piece in source.pieces(batch):
            report = guard.detector.judge(source.features(piece), source.threads)
            findings.add(report, lambda row, piece=piece: piece[[row]])  # type: ignore[misc]
            reports += [report] * isinstance(data, Steps)
    if isinstance(source, SeriesSource):
        _add_spans(findings, guard, source, data, Report.join(reports, len(source.taps)))
        return findings
    for case, single in findings.top(*(("row", 1) if isinstance(source, NetworkSource) else ("input", 0))):
        (explanation,), given = guard.explain_batch(single), source.as_given(single)
        case.name = source.name_of(single) or case.name
        case.reasons = list(map(str, explanation.columns)) or [explanation.outside]
        if isinstance(given, dict):
            case.cells = dict(list(given.items())[:MOST_CELLS])
        elif given.ndim == 3:
            case.pictures = with_heat(given, explanation.heatmap, explanation.marked)
        elif explanation.tokens is not None and given.ndim == 1:
            heats, padding = (
                explanation.tokens / (explanation.tokens.max() or 1),
                getattr(tokenizer, "pad_token_id", None),
            )
            decode = tokenizer.decode if tokenizer else str
            pairs = zip(given.tolist(), heats.tolist(), strict=True)
            case.tokens = [(decode(token), heat) for token, heat in pairs if token != padding]
    return findings


def _add_spans(
    findings: Findings, guard: Guard[Any], source: SeriesSource, steps: Steps, report: Report[np.ndarray]
) -> None:
    """For a series the cases are the peaks of the flagged spans, since a span's steps are all alike."""
    if not len(report := report[steps.order]):
        return

    def label(moment: float) -> str:
        return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M}" if source.dated else f"{moment:.8g}"

    names = ["score", *(sensor.name for sensor in source.sensors)][: 1 + MOST_TIMELINES]
    lines = zip(names, [np.minimum(report.score, 5 * guard.threshold + 1), *steps.readings.T], strict=False)
    findings.timelines = [timeline(name, steps.moments, line, report.is_anomaly, label) for name, line in lines]
    spans = np.flatnonzero(np.diff(report.is_anomaly, prepend=False, append=False)).reshape(-1, 2).tolist()
    peaks = [(start + int(report.score[start:stop].argmax()), start, stop) for start, stop in spans]
    peaks = sorted(peaks, key=lambda span: -report.score[span[0]])[:TOP]
    (rows,) = source.picked(steps, [np.array([peak for peak, *_ in peaks], int)])
    for (peak, start, stop), reasons in zip(peaks, guard.reasons(rows), strict=True):
        name = f"{label(steps.moments[start])}, for {stop - start:,} step{'s' * (stop - start > 1)}"
        findings.cases.append(Case(name, report.score[peak], report.p_value[peak], True, list(map(str, reasons))))
