"""A frame of rows, with the verdict on each added as columns."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from rangead.core.explanation import Reason
from rangead.core.result import Report
from rangead.tabular.cells import Spelling
from rangead.tabular.model import TableModel
from rangead.tabular.reasons import reasons_for
from rangead.tabular.schema import raw_values


def score_frame(
    model: TableModel, table: pl.DataFrame, spelling: Spelling
) -> tuple[pl.DataFrame, Report]:
    """The columns to add: score, p_value, is_anomaly, reasons (for flagged rows), perhaps prediction."""
    raw = raw_values(model.columns, table, spelling)
    report, outputs = model.judge(raw)
    flagged = np.flatnonzero(report.is_anomaly)
    reasons = reasons_for(model, raw[flagged], table[flagged])
    verdict = verdict_columns(report, reasons)
    if model.target:
        verdict = verdict.with_columns(pl.Series("prediction", model.target.predict(outputs)))
    return verdict, report


def verdict_columns(report: Report, reasons: Iterable[list[Reason]]) -> pl.DataFrame:
    """`reasons` has an entry for each flagged row."""
    words = pl.Series([None, *("; ".join(map(str, own)) for own in reasons)], dtype=pl.String)
    words = words[report.is_anomaly.cumsum() * report.is_anomaly]
    return pl.DataFrame(
        {
            "score": report.score,
            "p_value": report.p_value,
            "is_anomaly": report.is_anomaly,
            "reasons": words,
        }
    )


def beside(table: pl.DataFrame, added: pl.DataFrame) -> pl.DataFrame:
    """The input's columns keep their names; an added one that clashes is prefixed."""
    taken = {name.casefold() for name in table.columns}

    def free(name: str) -> str:
        return free(f"rangead_{name}") if name in taken else name

    return table.hstack(added.rename(free))
