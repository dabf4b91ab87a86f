"""What each column of a table is, and how its cells become numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, Final, Literal

import numpy as np
import polars as pl

from rangead.files import DAY, CellReader, select
from rangead.format.schema import stored

Kind = Literal["number", "category", "date"]
NUMBER: Final = "number"
CATEGORY: Final = "category"
DATE: Final = "date"
UNSEEN = -1
BOUND = r"^[<>≤≥]=?\s*"


@stored("column")
@dataclass(frozen=True)
class Column:
    """A number gives one raw value; a category its code and its rarity; a date its `parts`."""

    name: str
    kind: Kind
    # Where they are "usual", gaps get an input of their own; a "rare" one is a slightly unusual value.
    gaps: Literal["never", "rare", "usual"] = "never"
    categories: tuple[str, ...] = ()  # as first written, most common first; "" is missing
    counts: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()  # the categories as `CellReader.keys` gives them
    indicators: int = 0  # so many get an input each; the others differ by their rarity alone
    prior_count: float = 0.5  # added to each count, so that an unseen category is finitely rare
    parts: tuple[str, ...] = ()  # of "time", "weekday" and "gap"
    since: str | None = None  # the earlier date column that "gap" is measured from
    time_of_day: bool = False  # its cells have no date
    stand_ins: tuple[float, ...] = ()  # numbers that mean "missing"; infinity stands for any unreadable cell
    missing_words: tuple[str, ...] = ()
    censored: bool = False  # a cell such as <0.1 is read as its bound

    def __post_init__(self) -> None:
        counted = 0 <= self.indicators <= len(self.counts) == len(self.categories) == len(self.keys)
        if not counted or ("gap" in self.parts) != (self.since is not None):
            raise ValueError(f"column {self.name!r} is not described in full")

    @property
    def levels(self) -> list[int]:
        """For each raw value: -1 for a number, else how many codes get an input."""
        if self.kind == CATEGORY:
            return [self.indicators, -1]
        return [-1] * (sum(1 + (part == "time") for part in self.parts) if self.kind == DATE else 1)

    @cached_property
    def code_of(self) -> dict[str, int]:
        return {word: code for words in (self.categories, self.keys) for code, word in enumerate(words)}

    @cached_property
    def rarity(self) -> np.ndarray:
        """Of each code; the last entry is that of an unseen category."""
        return -np.log(np.array([*self.counts, 0]) + self.prior_count)

    def numbers(self, column: pl.Series, cells: CellReader) -> np.ndarray:
        values = cells.numbers(column)
        if (self.missing_words or self.censored) and (unread := np.isinf(values)).any():
            words, values = cells.text(column.filter(unread)), values.copy()
            bounds = cells.numbers(words.str.replace(BOUND, "")) if self.censored else np.inf
            values[unread] = np.where(words.is_in(self.missing_words), np.nan, bounds)
        return values

    def codes(self, column: pl.Series, cells: CellReader) -> np.ndarray:
        column = column.cast(pl.String).fill_null("")
        written = column.unique()
        # Working out keys takes a millisecond, and most files spell their categories as at fit.
        keys = written if all(word in self.code_of for word in written) else cells.keys(written)
        if not (codes := [self.code_of.get(key, UNSEEN) for key in keys]):
            return np.empty(0, int)
        return column.replace_strict(written, codes, return_dtype=pl.Int64).to_numpy()


def raw_values(columns: Sequence[Column], table: pl.DataFrame, cells: CellReader) -> np.ndarray:
    """`[row, raw value]`, with NaN for an empty cell and infinity for an unreadable one."""
    found = select(table, [column.name for column in columns])
    cells.learn_decimal([found[column.name] for column in columns if column.kind == NUMBER])
    dates = [column for column in columns if column.kind == DATE]
    moments = {column.name: cells.moments(found[column.name], column.time_of_day) for column in dates}
    values: list[Any] = []
    for column in columns:
        if column.kind == NUMBER:
            values.append(column.numbers(found[column.name], cells))
        elif column.kind == CATEGORY:
            codes = column.codes(found[column.name], cells)
            values += [codes, column.rarity[codes]]
        else:
            values += date_parts(np, column, moments)
    return np.array(values, np.float64).T


def stand_ins_of(columns: Sequence[Column]) -> list[np.ndarray]:
    """Rows of raw values that mean "missing", filled up with NaN, which equals nothing."""
    by_value = [column.stand_ins for column in columns for _ in column.levels]
    return [np.array(row) for row in zip_longest(*by_value, fillvalue=np.nan)]


def blanked(xp: Any, raw: Any, stand_ins: Sequence[np.ndarray]) -> Any:
    for row in stand_ins:
        raw = xp.where(raw == row, np.nan, raw)
    return raw


def date_parts(xp: Any, column: Column, moments: Mapping[str, tuple[Any, Any]]) -> list[Any]:
    """Only what recurs, so that a later date is not odd for being later. `moments` are in UTC and local."""
    (instant, local), parts = moments[column.name], []
    with np.errstate(invalid="ignore"):
        if "time" in column.parts:
            angle = local % DAY * (2 * np.pi / DAY)
            parts += [xp.sin(angle), xp.cos(angle)]
        if "weekday" in column.parts:
            parts.append((local // DAY + 3) % 7)
        if "gap" in column.parts:
            parts.append(instant - moments[str(column.since)][0])
    return [xp.where(abs(instant) > 1e300, np.inf, part) for part in parts]
