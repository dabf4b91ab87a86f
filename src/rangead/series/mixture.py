"""Noticing that a log which is read as one series holds several machines."""

import re

import numpy as np
import polars as pl
from polars.selectors import by_dtype, numeric

from rangead.files import CellReader
from rangead.series.times import is_stamped

GLANCE = 100_000  # rows that show it
FEWEST_STEPS = 5  # of a machine, on average
REPEATED = 0.2  # where this share of the rows repeat a moment, something else must tell them apart
REGULAR = 0.8  # a machine reports regularly if this share of its gaps lie within a tenth of its usual one
# These values recur as regularly as machines that take turns.
_RECURRING = re.compile(r"(?i)day|week|month|hour|shift|season|quarter|phase|^(dow|tag|schicht)$")


def refuse_mixture(table: pl.DataFrame, moments: np.ndarray, cells: CellReader) -> None:
    """`table` has the columns that could name a machine. They do if they split the rows into series side by side."""
    rows = np.sort(np.argsort(moments, kind="stable")[:GLANCE])
    log = pl.DataFrame({"moment": moments[rows]})
    distinct, found = log.n_unique(), []
    is_repeated = distinct < (1 - REPEATED) * len(log)
    for column in table.select(by_dtype(pl.String, pl.Categorical, pl.Enum, pl.Boolean) | numeric()):
        if (is_repeated or not column.dtype.is_numeric()) and (count := column[rows].n_unique()) > 1:
            if count > len(log) / FEWEST_STEPS:
                continue
            split = log.with_columns(machine=column[rows]).sort("moment")
            if is_repeated:
                splits = split.n_unique() > (1 - REPEATED / 10) * len(log) and count < 4 * len(log) / distinct + 8
            else:
                splits = _take_turns(split) and not _is_measure(column[rows], cells)
            found += [(count, not column.dtype.is_numeric(), column.name)] * splits
    if found:
        count, _, name = min(found, key=lambda each: (not each[1], each[0]))
        raise ValueError(
            f"This log holds several series side by side: column {name!r} names {count:,} of them. "
            f"Fit with --by {name!r} (by={name!r} in Python), or else ignore that column."
        )


def _take_turns(split: pl.DataFrame) -> bool:
    gap = pl.col("moment").diff().over("machine")
    gaps = split.with_columns(gap=gap).with_columns(usual=pl.col("gap").median().over("machine")).drop_nulls()
    regular = ((gaps["gap"] - gaps["usual"]).abs() < 0.1 * gaps["usual"]).to_numpy().mean()
    changes = (split["machine"] != split["machine"].shift()).to_numpy()[1:].astype(bool).mean()
    return bool(regular > REGULAR and changes > REGULAR)


def _is_measure(column: pl.Series, cells: CellReader) -> bool:
    return bool(_RECURRING.search(column.name) or is_stamped(column, cells) or np.isfinite(cells.numbers(column)).all())
