"""From a table to readings in time order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rangead.files import DAY, CellReader, is_dotted_clock, looks_like_dates, select
from rangead.support.notes import note
from rangead.tables.columns import Column, blanked, raw_values, stand_ins_of

MAX_READINGS = 150_000_000  # a series is read whole, and these take a few GB


@dataclass(frozen=True)
class Steps:
    """A series in time order. Step i was row `order[i]` of the `table`."""

    moments: np.ndarray
    clock: np.ndarray  # the moments as the local clock shows them
    readings: np.ndarray
    order: np.ndarray
    table: pl.DataFrame
    cells: CellReader


def read_steps(table: pl.DataFrame, time: str | None, sensors: Sequence[Column], cells: CellReader) -> Steps:
    """Without `sensors`, only the order."""
    if table.height * len(sensors) > MAX_READINGS:
        raise ValueError(f"A series of {table.height:,} steps by {len(sensors)} sensors is past the limit. Split it.")
    steps = np.arange(table.height, dtype=float)
    moments, clock = (steps, steps) if time is None else _moments(select(table, [time])[time], cells)
    order = np.argsort(moments, kind="stable")
    if (np.diff(moments) < 0).any():
        note(f"The rows are not in the order of {time!r}; they are taken in time order.")
    if repeated := int((np.diff(moments[order]) == 0).sum()):
        note(f"{repeated:,} rows repeat a timestamp; each counts as a step of its own.")
    return Steps(
        moments[order],
        clock[order],
        readings_of(table, sensors, cells)[order] if sensors else steps,
        order,
        table,
        cells,
    )


def readings_of(table: pl.DataFrame, sensors: Sequence[Column], cells: CellReader) -> np.ndarray:
    return blanked(np, raw_values(sensors, table, cells), stand_ins_of(sensors))


def _moments(column: pl.Series, cells: CellReader) -> tuple[np.ndarray, np.ndarray]:
    if dated := is_dated(column, cells):
        moments, clock = cells.moments(column, column.dtype == pl.String and is_dotted_clock(column))
    else:
        cells.learn_decimal([column])
        moments = clock = cells.numbers(column)
    if not np.isfinite(moments).all():
        row = int(np.argmin(np.isfinite(moments)))
        raise ValueError(f"Row {row + 1} has {column[row]!r} in {column.name!r}, which is neither a date nor a number.")
    if dated and (moments < DAY).all() and (moments >= 0).all() and (np.diff(moments) < 0).any():
        raise ValueError(
            f"{column.name!r} has times of day that start over, so the order of the rows is unknown. "
            "Use a column with the date too."
        )
    return moments, clock


def is_dated(column: pl.Series, cells: CellReader) -> bool:
    if column.dtype.is_float() or not column.count():
        return False
    return column.dtype in (pl.Date, pl.Datetime) or looks_like_dates(cells.text(column.head(200)).drop_nulls())
