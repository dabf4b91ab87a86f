"""Plain checks for what the network cannot use: identifiers, counters, free text and the reach of dates."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from rangead.files import DAY, CellReader, name_key
from rangead.format.schema import stored

CALENDAR = {"quarter": (1, 4), "month": (1, 12), "week": (0, 53)}
# New rows go on counting, so the reach is wide: a few decades, or a few more digits.
YEARS, GROWTH = 30, 1000
YEAR = 365.25 * DAY
# Ways to reduce a text to its form, the finest first: itself; its runs of letters and digits; its punctuation.
FORMS = ((), ((r"\p{L}+", "a"), (r"\d+", "9")), ((r"[\p{L}\d]+", "x"),))
MOST_FORMS = 200  # with more, new ones are too likely
LONGER_TEXT = 20  # free text may be this many times as long as the longest


@stored("check")
@dataclass(frozen=True)
class Check:
    """A row that fails is flagged. `low` and `high` bound a value or, for text, its length."""

    name: str
    kind: Literal["number", "date", "text"]
    low: float
    high: float
    may_be_missing: bool = True
    may_be_junk: bool = True
    whole: bool = False
    reductions: tuple[tuple[str, ...], ...] = ()  # patterns and their replacements, which give a text's form
    forms: tuple[str, ...] = ()  # if there are any, it must be one of them
    growth: float = 0.0  # both bounds move out by this for each unit of time from `since`
    since: float = 0.0

    def failures(self, column: pl.Series, cells: CellReader) -> np.ndarray:
        failed = self.outside(self._values(column, cells))
        if self.forms:
            failed |= ~_form(cells.text(column), self.reductions).is_in(self.forms).fill_null(True).to_numpy()
        return failed

    def outside(self, values: Any, moments: np.ndarray | float = 0.0) -> np.ndarray:
        """`values` are NaN where a cell is missing, and infinite where it is unreadable."""
        slack = self.growth * abs(moments - self.since)
        fits = (values >= self.low - slack) & (values <= self.high + slack)
        fits &= values == np.floor(values) if self.whole else True
        return ~(fits | (np.isnan(values) & self.may_be_missing) | (np.isinf(values) & self.may_be_junk))

    def admitting(self, column: pl.Series, cells: CellReader) -> Check:
        """Widened so that these cells pass, unless they are unreadable."""
        values, forms = self._values(column, cells), self.forms
        known = values[np.isfinite(values)]
        if self.kind == "number" and len(known):  # new rows go on counting
            reach = number_check(self.name, known)
            known = np.append(known, [reach.low, reach.high])
        if forms:
            forms = tuple(sorted({*forms, *_form(cells.text(column).drop_nulls(), self.reductions)}))
        return replace(
            self,
            low=float(known.min(initial=self.low)),
            high=float(known.max(initial=self.high)),
            may_be_missing=self.may_be_missing or bool(np.isnan(values).any()),
            whole=self.whole and bool((known == np.floor(known)).all()),
            forms=forms if len(forms) <= 2 * MOST_FORMS else (),
        )

    def usual(self, missing: bool) -> str:
        if missing:
            return "never missing in the normal rows"
        if self.kind == "text":
            return (
                "always empty in the normal rows" if self.low > self.high else "not of a form that the normal rows have"
            )
        if self.kind == "date":
            first, last = (1970 + round(end / YEAR) for end in (self.low, self.high))
            return f"not a date from about {first} to {last}"
        if self.growth:
            return "far from where its trend leads"
        low, high = (f"{end:,.0f}" if abs(end) >= 1e4 else f"{end:.4g}" for end in (self.low, self.high))
        return f"not a {'whole ' * self.whole}number from {low} to {high}"

    def _values(self, column: pl.Series, cells: CellReader) -> np.ndarray:
        if self.kind == "text":
            return cells.text(column).str.len_chars().cast(pl.Float64).to_numpy()
        return cells.numbers(column) if self.kind == "number" else cells.moments(column)[0]


def number_check(name: str, values: np.ndarray) -> Check:
    known = values[np.isfinite(values)]
    low, high, key = float(known.min()), float(known.max()), name_key(name)
    first, last = CALENDAR.get(key, (np.inf, 0))
    if first <= low and high <= last:
        low, high = first, last
    elif key == "year" and low > 1000:
        low, high = low - YEARS, high + YEARS
    else:
        reach = GROWTH * max(-low, high, 1000)
        falling = low < 0 or known[-1] == low < known[0]
        low, high = -reach if falling else 0, reach
    return Check(name, "number", low, high, *_tolerances(values), bool((known == np.floor(known)).all()))


def date_check(name: str, moments: np.ndarray, used: bool) -> Check:
    """The network sees to the gaps of a column that it has `used`."""
    known = moments[np.isfinite(moments)]
    reach = float(np.ptp(known)) + YEARS * YEAR
    low, high = float(known.min()) - reach, float(known.max()) + reach
    return Check(name, "date", low, high, *((True, True) if used else _tolerances(moments)))


def text_check(column: pl.Series, cells: CellReader, free: bool, chance: float) -> Check:
    """The finest form of which a new one has under this `chance`, judged by those seen only once."""
    texts = cells.text(column)
    sizes, gaps = texts.drop_nulls().str.len_chars().to_numpy().astype(int), texts.has_nulls()
    if not len(sizes):
        return Check(column.name, "text", 1, 0)
    if free:
        return Check(column.name, "text", 0, LONGER_TEXT * int(sizes.max()), gaps)
    # A code of one length may gain a digit.
    low, high = (sizes.min(), sizes.max() + 1) if not np.ptp(sizes) else (sizes.min() // 2, 2 * sizes.max())
    for reductions in FORMS:
        forms, counts = _form(texts.drop_nulls(), reductions).rename("form").value_counts().sort("form")
        if len(forms) <= MOST_FORMS and (counts == 1).sum() <= chance * len(texts):
            return Check(column.name, "text", int(low), int(high), gaps, False, False, reductions, tuple(forms))
    return Check(column.name, "text", int(low), int(high), gaps)


def _tolerances(values: np.ndarray) -> tuple[bool, bool]:
    return bool(np.isnan(values).any()), bool(np.isinf(values).sum() > 1)


def _form(texts: pl.Series, reductions: tuple[tuple[str, ...], ...]) -> pl.Series:
    for pattern, replacement in reductions:
        texts = texts.str.replace_all(pattern, replacement)
    return texts
