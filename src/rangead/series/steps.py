"""From a table to readings in time order."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from rangead.series.filters import (
    SUFFIXES,
)
from rangead.tabular import cells
from rangead.tabular.cells import DAY, Spelling
from rangead.tabular.schema import Column, raw_values, select

MAX_VALUES = 2**27


@dataclass(frozen=True)
class Steps:
    """A series in time order. Step i was row `order[i]` of the input."""

    moments: np.ndarray
    readings: np.ndarray
    order: np.ndarray


def read_steps(
    table: pl.DataFrame,
    time: str | None,
    sensors: tuple[Column, ...],
    spelling: Spelling,
    notes: list[str],
) -> Steps:
    if table.height * len(sensors) * len(SUFFIXES) > 8 * MAX_VALUES:
        raise ValueError(
            f"A series of {table.height:,} steps by {len(sensors)} sensors is past the limit. Split it."
        )
    readings = raw_values(sensors, table, spelling)
    moments = (
        np.arange(table.height, dtype=float)
        if time is None
        else read_moments(select(table, [time])[time], spelling)
    )
    order = np.argsort(moments, kind="stable")
    if (np.diff(moments) < 0).any():
        notes.append(f"The rows are not in the order of {time!r}; they are taken in time order.")
    if repeated := int((np.diff(moments[order]) == 0).sum()):
        notes.append(f"{repeated:,} rows repeat a timestamp; each counts as a step of its own.")
    return Steps(moments[order], readings[order], order)


def read_moments(column: pl.Series, spelling: Spelling) -> np.ndarray:
    dated = is_dated(column)
    moments = cells.seconds(column, spelling) if dated else cells.numbers(column, spelling.decimal)
    if not np.isfinite(moments).all():
        row = int(np.argmin(np.isfinite(moments)))
        raise ValueError(
            f"Row {row + 1} has {column[row]!r} in {column.name!r}, which is neither a date nor a number."
        )
    if dated and (moments < DAY).all() and (moments >= 0).all() and (np.diff(moments) < 0).any():
        raise ValueError(
            f"{column.name!r} has times of day that start over, so the order of the rows is unknown. "
            "Use a column with the date too."
        )
    return moments


def is_dated(column: pl.Series) -> bool:
    if column.dtype.is_float() or not column.count():
        return False
    return column.dtype in (pl.Date, pl.Datetime) or cells.looks_like_dates(
        cells.text(column.head(200)).drop_nulls()
    )
