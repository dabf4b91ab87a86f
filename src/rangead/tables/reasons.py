"""Putting into words why a row was flagged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rangead.explanations import Reason, Usual, usual_range
from rangead.files import DAY
from rangead.tables.columns import CATEGORY, DATE, UNSEEN, Column
from rangead.tables.scaling import Scaling

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class Wording:
    """For the column `index`, whose values are `raw` of a row."""

    def __init__(self, columns: Sequence[Column], index: int, scaling: Scaling, usual: Usual) -> None:
        self.column, first = columns[index], sum(len(column.levels) for column in columns[:index])
        self.raw = slice(first, first + len(self.column.levels))
        # The lowest and highest usual value of each raw number of the column.
        self.usual: dict[int, tuple[float, float]] = {}
        for j in reversed(range(*usual.edges[index : index + 2])):
            low, high = (scaling.restore(j, float(end(usual.values[:, j]))) for end in (np.min, np.max))
            self.usual[scaling.source[j] - first] = low, high
        self.common = ", ".join(repr(name) if name else "missing" for name in self.column.categories[:3])

    def reason(self, values: Sequence[float], cell: Any) -> Reason:
        column, value = self.column, values[0]
        if column.kind == CATEGORY:
            return Reason(column.name, None if cell in ("", None) else cell, self._category(int(value)))
        if np.isnan(value):
            usual = "rarely missing in rows like this" if column.gaps != "never" else "never missing in the normal rows"
            return Reason(column.name, None, usual)
        if np.isinf(value):
            return Reason(column.name, cell, f"not a {'date' if column.kind == DATE else 'finite number'}")
        if column.kind == DATE:
            return Reason(column.name, cell, self._date(values))
        return Reason(column.name, cell, usual_range(value, *self.usual[0], cell))

    def _category(self, code: int) -> str:
        if code == UNSEEN:
            return f"never seen in the normal rows, or just once; usually {self.common}"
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
        pair for pair in ((DAY, "days"), (3600, "h"), (60, "min"), (0, "s")) if not abs(seconds) < 2 * pair[0]
    )
    return f"{seconds / (size or 1):.3g} {unit}"
