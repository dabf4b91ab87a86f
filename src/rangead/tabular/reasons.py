"""Putting into words why a row was flagged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from rangead.core.blame import blame
from rangead.core.explanation import Reason, usual_range
from rangead.tabular.cells import DAY
from rangead.tabular.model import TableModel
from rangead.tabular.schema import CATEGORY, DATE, UNSEEN, select

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def reasons_for(
    model: TableModel, raw: np.ndarray, table: pl.DataFrame | None
) -> list[list[Reason]]:
    """For each row, the columns that drove its score. `table` has the same rows as written."""

    def score(inputs: np.ndarray) -> np.ndarray:
        return model.detector.judge(model.network.run(inputs)[0]).score

    blamed = blame(model.scaling.apply(raw), model.usual, score, model.detector.threshold.cut)
    written = {} if table is None else select(table, [column.name for column in model.explained])
    reasons: list[list[Any]] = [[None] * count for count in (blamed >= 0).sum(axis=1)]
    for index in np.unique(blamed[blamed >= 0]):
        wording = _Wording(model, index)
        rows, ranks = np.nonzero(blamed == index)
        values = raw[rows, wording.first : wording.first + len(wording.column.levels)].tolist()
        cells = (
            written[wording.column.name][rows].to_list() if written else [own[0] for own in values]
        )
        for row, rank, own, cell in zip(rows.tolist(), ranks.tolist(), values, cells, strict=True):
            reasons[row][rank] = wording.reason(own, cell)
    return reasons


class _Wording:
    def __init__(self, model: TableModel, index: int) -> None:
        self.column, self.scaling = model.explained[index], model.scaling
        start, stop = model.usual.edges[index : index + 2]
        self.first = sum(len(column.levels) for column in model.explained[:index])
        # The lowest and highest usual value of each raw number of the column.
        self.usual: dict[int, tuple[float, float]] = {}
        for j in range(stop - 1, start - 1, -1):
            values = model.usual.values[:, j]
            ends = (self.scaling.restore(j, float(end)) for end in (values.min(), values.max()))
            self.usual[self.scaling.source[j] - self.first] = (next(ends), next(ends))
        self.common = ", ".join(
            repr(name) if name else "missing" for name in self.column.categories[:3]
        )

    def reason(self, values: Sequence[float], cell: Any) -> Reason:
        column, value = self.column, values[0]
        if column.kind == CATEGORY:
            return Reason(
                column.name, None if cell in ("", None) else cell, self._category(int(value))
            )
        if np.isnan(value):
            always = (
                "rarely missing in rows like this"
                if column.may_be_missing
                else "never missing in the normal rows"
            )
            return Reason(column.name, None, always)
        if np.isinf(value):
            return Reason(
                column.name, cell, f"not a {'date' if column.kind == DATE else 'finite number'}"
            )
        if column.kind == DATE:
            return Reason(column.name, cell, self._date(values))
        return Reason(column.name, cell, usual_range(value, *self.usual[0]))

    def _category(self, code: int) -> str:
        if code == UNSEEN:
            return f"never seen in the normal rows; usually {self.common}"
        share = self.column.counts[code] / sum(self.column.counts)
        if share < 0.02:
            return f"rare, in {share:.1%} of normal rows; usually {self.common}"
        return f"in {share:.0%} of normal rows, but odd beside the other columns"

    def _date(self, values: Sequence[float]) -> str:
        parts = self.column.parts
        if "gap" in parts:
            low, high = self.usual[len(values) - 1]
            if not low <= values[-1] <= high:
                usual = f"usually {_duration(low)} to {_duration(high)}"
                return f"{_duration(values[-1])} after {self.column.since}; {usual}"
        if "weekday" in parts:
            position = 2 * ("time" in parts)
            low, high = (round(end) % 7 for end in self.usual[position])
            if not low <= values[position] <= high:
                return f"a {WEEKDAYS[int(values[position])]}; usually {WEEKDAYS[low]} to {WEEKDAYS[high]}"
        return "an unusual time for a row like this"


def _duration(seconds: float) -> str:
    size, unit = next(
        pair
        for pair in ((DAY, "days"), (3600, "h"), (60, "min"), (0, "s"))
        if not abs(seconds) < 2 * pair[0]
    )
    return f"{seconds / (size or 1):.3g} {unit}"
