"""Writing the page."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from rangead.drift import DriftAlarm
from rangead.guard import Guard
from rangead.page import charts
from rangead.page.cases import find
from rangead.page.findings import Findings
from rangead.support.atomic import PathLike, atomic_path


def write_report(
    path: PathLike,
    guard: Guard[Any],
    data: Any,
    labels: Any = None,
    *,
    title: str = "Anomaly report",
    tokenizer: Any = None,
    time_ordered: bool = False,
) -> None:
    """Score `data` and write one self-contained HTML page about it.

    Args:
        guard: Any fitted guard.
        labels: True or 1 for each known anomaly; adds ROC and precision-recall curves.
        tokenizer: Turns token ids into text, for a model that reads text.
        time_ordered: The inputs are in the order they arrived in, so drift is tested too.
    """
    if not isinstance(guard, Guard):
        raise TypeError(f"Expected a monitor, a fitted RangeAD or a SeriesDetector; got {type(guard).__name__}.")
    drift = DriftAlarm(guard) if time_ordered else None
    write_page(path, find(guard, data, drift, tokenizer), labels, title)


def write_page(path: PathLike, findings: Findings, labels: Any, title: str) -> None:
    detector, scores = findings.detector, np.concatenate(findings.scores)
    threshold = detector.threshold
    ceiling = (detector.lengths or detector).ceiling
    plots = [charts.histogram(scores, threshold.reference, threshold.cut, ceiling)]
    if labels is not None:
        labels = np.asarray(labels)
        if labels.shape != scores.shape or set(np.unique(labels).tolist()) != {0, 1}:
            raise ValueError(
                f"labels must have {len(scores):,} values: 1 for an anomaly and 0 otherwise, some of each."
            )
        plots += charts.curves(labels, scores)
    shares = findings.outside / np.maximum([[findings.inputs - findings.flagged], [findings.flagged]], 1)
    template = jinja2.Template(files(__package__).joinpath("page.html").read_text("utf-8"), autoescape=True)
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
