"""What each column of a table is, and how its cells become numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from rangead.tabular import cells
from rangead.tabular.cells import DAY, Spelling

NUMBER, CATEGORY, DATE = "number", "category", "date"
# The most common categories get an input each; the others differ by their rarity alone.
MAX_INDICATORS = 24
UNSEEN = -1
SYNONYMS = {"yes": "true", "no": "false", "wahr": "true", "falsch": "false"}


@dataclass(frozen=True)
class Column:
    """A number gives one raw value; a category its code and its rarity; a date its `parts`."""

    name: str
    kind: str
    may_be_missing: bool = False
    categories: tuple[str, ...] = ()  # as first written, most common first; "" is missing
    counts: tuple[int, ...] = ()
    parts: tuple[str, ...] = ()  # of "time", "weekday" and "gap"
    since: str | None = None  # the earlier date column that "gap" is measured from

    def __post_init__(self) -> None:
        dated = set(self.parts) <= {"time", "weekday", "gap"} and ("gap" in self.parts) == (
            self.since is not None
        )
        if (
            self.kind not in (NUMBER, CATEGORY, DATE)
            or len(self.counts) != len(self.categories)
            or not dated
        ):
            raise ValueError(f"column {self.name!r} is not described in full")

    @property
    def levels(self) -> list[int]:
        """For each raw value: -1 for a number, else how many codes get an input."""
        if self.kind == CATEGORY:
            return [min(MAX_INDICATORS, sum(count > 1 for count in self.counts)), -1]
        return [-1] * (sum(1 + (part == "time") for part in self.parts) if self.kind == DATE else 1)

    @cached_property
    def keys(self) -> dict[str, int]:
        keys = category_keys(pl.Series(self.categories, dtype=pl.String))
        return {key: code for code, key in enumerate(keys)}

    @cached_property
    def rarity(self) -> np.ndarray:
        """Of each code; the last entry is that of an unseen category."""
        return -np.log(np.array([*self.counts, 0]) + 0.5)

    def codes(self, column: pl.Series) -> np.ndarray:
        column = column.cast(pl.String).fill_null("")
        written = column.unique()
        codes = [self.keys.get(key, UNSEEN) for key in category_keys(written)]
        return (
            column.replace_strict(written, codes, return_dtype=pl.Int64).to_numpy()
            if codes
            else np.empty(0, int)
        )


def category_keys(column: pl.Series) -> pl.Series:
    """One key for the spellings of a category: " Yes", "TRUE" and true; 7, "7" and "7.0"."""
    return cells.text(column).str.replace(r"^(-?\d+)[.,]0+$", "$1").replace(SYNONYMS).fill_null("")


def name_key(name: str) -> str:
    """Headers match whatever their case and spacing."""
    return re.sub(r"[\s_]+", "", name).casefold()


def find_column(name: str, header: Sequence[str]) -> str | None:
    if name in header:
        return name
    matches = [found for found in header if name_key(found) == name_key(name)]
    if len(matches) > 1:
        raise ValueError(f"Column {name!r} could be any of {', '.join(map(repr, matches))}.")
    return matches[0] if matches else None


def select(table: pl.DataFrame, names: Sequence[str]) -> dict[str, pl.Series]:
    """The named columns, or an error that names the missing ones."""
    header = table.columns
    found = {name: find_column(name, header) for name in names}
    missing = [name for name, match in found.items() if match is None]
    if missing:
        raise ValueError(
            f"Missing column{'s' * (len(missing) > 1)}: {_listed(missing)}. The table has {_listed(header)}."
        )
    return {name: table[str(match)] for name, match in found.items()}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + f" and {len(names) - 20} more" * (len(names) > 20)


def raw_values(columns: Sequence[Column], table: pl.DataFrame, spelling: Spelling) -> np.ndarray:
    """`[row, raw value]`, with NaN for a missing cell and infinity for an unreadable one."""
    found = select(table, [column.name for column in columns])
    spelling.learn_decimal([found[column.name] for column in columns if column.kind == NUMBER])
    moments = {
        own.name: cells.seconds(found[own.name], spelling) for own in columns if own.kind == DATE
    }
    values: list[Any] = []
    for column in columns:
        if column.kind == NUMBER:
            values.append(cells.numbers(found[column.name], spelling.decimal))
        elif column.kind == CATEGORY:
            codes = column.codes(found[column.name])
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
