"""Writing the page."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import polars as pl

from rangead.core.drift import DriftAlarm
from rangead.core.files import PathLike, atomic_path
from rangead.core.rule import CEILING
from rangead.report import charts, sources
from rangead.report.findings import Findings
from rangead.series.detector import SeriesDetector
from rangead.tabular.frames import is_frame, to_frame


def write_report(
    path: PathLike,
    guard: Any,
    data: Any,
    labels: Any = None,
    *,
    title: str = "Anomaly report",
    tokenizer: Any = None,
    time_ordered: bool = False,
) -> None:
    """Score `data` and write one self-contained HTML page about it.

    Args:
        guard: A monitor, a fitted `RangeAD` or a fitted `SeriesDetector`.
        labels: True or 1 for each known anomaly; adds ROC and precision-recall curves.
        tokenizer: Turns token ids into text, for a model that reads text.
        time_ordered: The inputs are in the order they arrived in, so drift is tested too.
    """
    drift = DriftAlarm(guard) if time_ordered else None
    if isinstance(guard, SeriesDetector):
        findings = sources.series_findings(guard.model, guard.steps(data, []))
    elif hasattr(guard, "model_"):
        model = guard.model_
        table = (
            to_frame(data)
            if is_frame(data) and model.named
            else pl.DataFrame(np.asarray(data), model.header, orient="row")
        )
        findings = sources.table_findings(
            model, [table], model.spelling(guard.decimal, guard.day_first), drift
        )
    elif hasattr(guard, "wiring"):
        findings = sources.model_findings(guard, data, tokenizer, drift)
    elif hasattr(guard, "batches"):
        findings = sources.graph_findings(guard, data, drift)
    else:
        raise TypeError(
            f"Expected a monitor, a fitted RangeAD or a SeriesDetector; got {type(guard).__name__}."
        )
    write_page(path, findings, labels, title)


def write_page(path: PathLike, findings: Findings, labels: Any, title: str) -> None:
    detector, scores = findings.detector, np.concatenate(findings.scores)
    threshold = detector.threshold
    plots = [
        charts.histogram(
            scores, threshold.reference, threshold.cut, CEILING if detector.fused else np.inf
        )
    ]
    if labels is not None:
        labels = np.asarray(labels)
        if labels.shape != scores.shape or set(np.unique(labels).tolist()) != {0, 1}:
            raise ValueError(
                f"labels must have {len(scores):,} values: 1 for an anomaly and 0 otherwise, some of each."
            )
        plots += charts.curves(labels, scores)
    shares = findings.outside / np.maximum(
        [[findings.inputs - findings.flagged], [findings.flagged]], 1
    )
    template = jinja2.Template(
        files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        title=title,
        findings=findings,
        threshold=threshold,
        histogram=plots[0],
        curves=plots[1:],
        layers=list(zip(detector.taps, *shares, strict=True)),
        widest=shares.max() or 1,
    )
    with atomic_path(path) as draft:
        draft.write_text(page, "utf-8")
