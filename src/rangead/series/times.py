"""The moment of each row: from stamps, from a date beside a time of day, from Unix time or from plain numbers."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from rangead.files import DAY, CellReader, is_dotted_clock, listed, looks_like_dates, name_key, select
from rangead.support.notes import note

# Numbers in this range, from 1989 to 2096, are Unix time in one of these parts of a second.
UNIX_RANGE, UNIX_UNITS = (6e8, 4e9), (1, 1e3, 1e6, 1e9)
GLANCE = 200  # rows that show what a column holds


def time_columns(table: pl.DataFrame, time: str | Sequence[str] | None, cells: CellReader) -> tuple[str, ...]:
    """One column, or a date and a time of day. Where only one of those is named, the other is found."""
    if isinstance(time, str):
        time = [time] if name_key(time) in map(name_key, table.columns) else list(map(str.strip, time.split(",")))
    found = list(select(table, time or ()).values())
    if len(found) > 2 or (len(found) == 2 and sum(_is_clock(column, cells) for column in found) != 1):
        raise ValueError(f"The time is one column, or a date and a time of day; got {listed(time or ())}.")
    if len(found) == 1 and is_stamped(found[0], cells):
        is_clock = _is_clock(found[0], cells)
        others = [column for column in table if is_stamped(column, cells) and _is_clock(column, cells) != is_clock]
        pair = sorted([*found, *others], key=lambda column: _is_clock(column, cells))
        if others and pair[0].is_duplicated().any() and not (cells.moments(pair[0])[1] % DAY).any():
            if others[1:]:
                names = listed([column.name for column in others])
                raise ValueError(f"{found[0].name!r} could go with any of {names}. Name both, as in --time DATE,TIME.")
            note(f"The time is read from {pair[0].name!r} and {pair[1].name!r} together.")
            found = pair
    return tuple(column.name for column in found)


def are_dates(table: pl.DataFrame, time: Sequence[str], cells: CellReader) -> bool:
    return any(is_stamped(column, cells) or unix_unit(cells.numbers(column)) for column in table[list(time)])


def read_moments(
    table: pl.DataFrame, time: Sequence[str], dated: bool, cells: CellReader
) -> tuple[np.ndarray, np.ndarray]:
    """In UTC and on the local clock; in seconds if they are `dated`."""
    parts = [_moments(column, dated, cells) for column in select(table, time).values()]
    moments, clock = np.sum(parts, axis=0)
    return moments, clock


def time_text(clock: float, dated: bool) -> str:
    if not dated:
        return f"{clock:.12g}"
    return (datetime(1970, 1, 1) + timedelta(seconds=clock)).isoformat(" ", "seconds").removesuffix(":00")


def unix_unit(numbers: np.ndarray | float) -> float | None:
    known = np.extract(np.isfinite(numbers), numbers)
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    return next((unit for unit in UNIX_UNITS if UNIX_RANGE[0] < low / unit <= high / unit < UNIX_RANGE[1]), None)


def is_stamped(column: pl.Series, cells: CellReader) -> bool:
    if column.dtype in (pl.Date, pl.Datetime, pl.Time):
        return True
    if not (column.dtype == pl.String or column.dtype.is_integer()):
        return False
    written = cells.text(column.head(GLANCE)).drop_nulls()
    return len(written) > 0 and looks_like_dates(written)


def _is_clock(column: pl.Series, cells: CellReader) -> bool:
    """Whether it has times of day without dates."""
    written = cells.text(column.head(GLANCE)).drop_nulls()
    return is_dotted_clock(written) or written.str.contains(r"^\d\d?:\d\d").all()


def _moments(column: pl.Series, dated: bool, cells: CellReader) -> tuple[np.ndarray, np.ndarray]:
    if is_stamped(column, cells):
        moments, clock = cells.moments(column, column.dtype == pl.String and is_dotted_clock(column))
    else:
        cells.learn_decimal([column])
        moments = clock = cells.numbers(column)
        if dated and np.isfinite(moments).all():
            if unit := unix_unit(moments):
                microseconds = np.round(moments * (1e6 / unit)).astype(np.int64)
                column = pl.Series(column.name, microseconds).cast(pl.Datetime("us", "UTC"))
            moments, clock = cells.moments(column)
    if not np.isfinite(moments).all():
        row, wanted = int(np.argmin(np.isfinite(moments))), "not a date" if dated else "neither a date nor a number"
        raise ValueError(f"Row {row + 1} has {column[row]!r} in {column.name!r}, which is {wanted}.")
    return moments, clock
