"""From a table's rows to each machine's steps in time order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from rangead.files import DAY, CellReader, select
from rangead.series.fleet import Lines, key_of
from rangead.series.log import Log
from rangead.tables.columns import Column, blanked, raw_values, stand_ins_of

MAX_READINGS = 150_000_000  # that are held at once, which takes a few GB


class Stretch(NamedTuple):
    """One machine's steps in a log. Those before `first` came with earlier rows."""

    name: str
    start: int
    first: int
    stop: int


@dataclass(frozen=True)
class Steps:
    """Some rows of a table, each after its machine's history. Row i is step `places[i]` of the log."""

    log: Log
    lines: Lines
    stretches: list[Stretch]
    places: np.ndarray
    table: pl.DataFrame
    is_last: bool = True  # no more rows follow


class Arranged(NamedTuple):
    order: np.ndarray  # of the rows: machine by machine, and in time order
    names: list[str]
    edges: list[int]  # where each machine starts in that order, and where the last one ends
    is_sorted: bool  # each machine's rows were in time order
    repeats: int  # rows with the moment of the one before


def arrange(table: pl.DataFrame, by: str | None, moments: np.ndarray, dated: bool) -> Arranged:
    codes, names = np.zeros(len(table), np.int64), [""][: len(table)]
    if by is not None:
        codes, names = machines_of(select(table, [by])[by])
    order = np.argsort(codes, kind="stable")
    same = np.diff(codes[order]) == 0
    if not (is_sorted := bool((np.diff(moments[order])[same] >= 0).all())):
        if dated and 0 <= moments.min() <= moments.max() < DAY:
            raise ValueError(
                "The time column has times of day that start over, so the order of the rows is unknown. "
                "Use a column with the date too."
            )
        order = np.lexsort((moments, codes))
    repeats = int((np.diff(moments[order])[same] == 0).sum())
    return Arranged(order, names, [0, *np.bincount(codes).cumsum().tolist()], is_sorted, repeats)


def readings_of(table: pl.DataFrame, sensors: Sequence[Column], cells: CellReader) -> np.ndarray:
    if table.height * len(sensors) > MAX_READINGS:
        raise ValueError(
            f"{table.height:,} steps of {len(sensors)} sensors are past the limit for one piece. "
            "Split them, or score them from a file that is in time order."
        )
    return blanked(np, raw_values(sensors, table, cells), stand_ins_of(sensors))


def machines_of(column: pl.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's machine, and their names as first written."""
    cells = column.fill_nan(None) if column.dtype.is_float() else column
    cells = cells.cast(pl.String).fill_null("").str.strip_chars()
    if (empty := cells == "").any():
        raise ValueError(f"Row {empty.arg_true()[0] + 1} has nothing in {column.name!r}, so its machine is unknown.")
    written, found = cells.unique(maintain_order=True), dict[str, tuple[int, str]]()
    codes = [found.setdefault(key_of(name), (len(found), name))[0] for name in written]
    return cells.replace_strict(written, codes, return_dtype=pl.Int64).to_numpy().astype(np.int64), [
        name for _, name in found.values()
    ]
