"""A guard whose inputs are rows, which it can hand back with their verdicts."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from rangead.detector import Report
from rangead.fitting import Fitted, fit_more
from rangead.format import archive
from rangead.guard import Guard
from rangead.support.atomic import PathLike
from rangead.support.notes import silenced
from rangead.tables.admission import admitting
from rangead.tables.source import NetworkSource


class RowGuard(Guard[np.ndarray]):
    """On its own it guards a table, without the time that importing scikit-learn takes."""

    _kind: ClassVar[str] = "table"
    source: NetworkSource

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """As `rangead.load`, for a file of this kind of guard."""
        return cls.of(Fitted(*archive.read(path, cls._kind)))

    @classmethod
    def of(cls, fitted: Fitted) -> Self:
        guard = cls(**cls._parameters(fitted))
        guard._adopt(fitted)
        return guard

    @property
    def left_out_(self) -> dict[str, str]:
        """The columns that are not used, each with the reason."""
        return {item.name: item.reason for item in self.source.left_out}

    def partial_fit(self, data: Any) -> Self:
        """As for any guard. The new categories, gaps and forms of identifiers in `data` become normal too."""
        with silenced():  # the second reading tells the user
            source = admitting(self.source, self.batches(data, "Reading"))
        trial = copy.copy(self)
        trial._adopt(replace(self.fitted, source=source))
        self._adopt(fit_more(trial.fitted, trial.batches(data, "Adding")))
        return self

    def scored(self, data: Any) -> Iterator[tuple[pl.DataFrame, Report[np.ndarray]]]:
        """Frames of the rows with score, p_value, is_anomaly, reasons and perhaps prediction added."""
        source = self.source
        for batch in source.batches(data, "Scoring"):
            pieces = map(source.features, source.pieces(batch))
            reports, outputs = zip(*((self.detector.judge(part), part.output) for part in pieces), strict=True)
            report = Report.join(reports, len(source.taps))
            flagged = report.is_anomaly
            words = ("; ".join(map(str, reasons)) for reasons in self.reasons(batch[flagged]))
            reasons = pl.Series([None, *words], dtype=pl.String)[flagged.cumsum() * flagged]
            verdict = dict(score=report.score, p_value=report.p_value, is_anomaly=flagged, reasons=reasons)
            yield (beside(batch.cells, pl.DataFrame(verdict | source.verdict_extras(np.vstack(outputs)))), report)

    @staticmethod
    def _parameters(fitted: Fitted) -> dict[str, Any]:
        """Those with which this class would fit such a guard again."""
        return {}


def beside(table: pl.DataFrame, added: pl.DataFrame) -> pl.DataFrame:
    """The input's columns keep their names; an added one that clashes is prefixed."""
    taken = {name.casefold() for name in table.columns}

    def free(name: str) -> str:
        return free(f"rangead_{name}") if name in taken else name

    return table.hstack(added.rename(free))
