"""Scoring data for a page, and explaining its highest inputs."""

from collections.abc import Callable
from typing import Any

from rangead.drift import DriftAlarm
from rangead.guard import Guard
from rangead.page.findings import Findings
from rangead.page.incidents import add_series
from rangead.page.pictures import with_heat
from rangead.series.source import SeriesSource
from rangead.series.stream import Stream
from rangead.tables.source import NetworkSource

MOST_CELLS = 60  # more would not be read


def find(
    guard: Guard[Any],
    data: Any,
    drift: DriftAlarm | None,
    tokenizer: Any = None,
    peek: Callable[[Any], None] = lambda _: None,
    stream: Stream | None = None,
) -> Findings:
    """`peek` is shown each batch. A series is read with this `stream`, or a new one."""
    source, findings = guard.source, Findings(guard.detector, drift)
    if isinstance(source, SeriesSource):
        peek(add_series(findings, guard, stream or source.stream(), data))
        return findings
    for batch in guard.batches(data, "Scoring"):
        peek(batch)
        for piece in source.pieces(batch):
            report = guard.detector.judge(source.features(piece), source.threads)
            findings.add(report, lambda row, piece=piece: piece[[row]])  # type: ignore[misc]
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
