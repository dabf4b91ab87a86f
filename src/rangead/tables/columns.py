"""What each column of a table is, and how its cells become numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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


@stored("column")
@dataclass(frozen=True)
class Column:
    """A number gives one raw value; a category its code and its rarity; a date its `parts`."""

    name: str
    kind: Kind
    may_be_missing: bool = False
    categories: tuple[str, ...] = ()  # as first written, most common first; "" is missing
    counts: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()  # the categories as `CellReader.keys` gives them
    indicators: int = 0  # so many get an input each; the others differ by their rarity alone
    prior_count: float = 0.5  # added to each count, so that an unseen category is finitely rare
    parts: tuple[str, ...] = ()  # of "time", "weekday" and "gap"
    since: str | None = None  # the earlier date column that "gap" is measured from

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

    def codes(self, column: pl.Series, cells: CellReader) -> np.ndarray:
        column = column.cast(pl.String).fill_null("")
        written = column.unique()
        # Working out keys takes a millisecond, and most files spell their categories as at fit.
        keys = written if all(word in self.code_of for word in written) else cells.keys(written)
        if not (codes := [self.code_of.get(key, UNSEEN) for key in keys]):
            return np.empty(0, int)
        return column.replace_strict(written, codes, return_dtype=pl.Int64).to_numpy()


def raw_values(columns: Sequence[Column], table: pl.DataFrame, cells: CellReader) -> np.ndarray:
    """`[row, raw value]`, with NaN for a missing cell and infinity for an unreadable one."""
    found = select(table, [column.name for column in columns])
    cells.learn_decimal([found[column.name] for column in columns if column.kind == NUMBER])
    moments = {column.name: cells.seconds(found[column.name]) for column in columns if column.kind == DATE}
    values: list[Any] = []
    for column in columns:
        if column.kind == NUMBER:
            values.append(cells.numbers(found[column.name]))
        elif column.kind == CATEGORY:
            codes = column.codes(found[column.name], cells)
            values += [codes, column.rarity[codes]]
        else:
            values += date_parts(np, column, moments)
    return np.array(values, np.float64).T


def date_parts(xp: Any, column: Column, moments: dict[str, Any]) -> list[Any]:
    """Only what recurs, so that a later date is not odd for being later."""
    moment, parts = moments[column.name], []
    with np.errstate(invalid="ignore"):
        if "time" in column.parts:
            angle = moment % DAY * (2 * np.pi / DAY)
            parts += [xp.sin(angle), xp.cos(angle)]
        if "weekday" in column.parts:
            parts.append((moment // DAY + 3) % 7)
        if "gap" in column.parts:
            earlier = moments[str(column.since)]
            parts.append(moment - earlier)
    return [xp.where(abs(moment) > 1e300, np.inf, part) for part in parts]
