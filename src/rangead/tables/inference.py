"""Working out the kind of each column from normal rows."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from rangead.detector import Skipped
from rangead.files import DAY, SERIAL_DAYS, CellReader, looks_like_dates, name_key, select
from rangead.support.notes import note
from rangead.tables.columns import CATEGORY, DATE, NUMBER, Column, Kind
from rangead.tables.training import TableOptions

# The most common categories are kept, and of those a few get an input each. More add only noise.
MAX_CATEGORIES, MAX_INDICATORS = 10_000, 24
# A column in which this share of the cells are numbers is a number column with typos.
MOSTLY = 0.9
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|serial|index|idx|no|nr|number)\W*$|^unnamed|^column \d+$|^#$)|[a-z]I[dD]$"
)
_CALENDAR = ("year", "quarter", "month", "week")


def columns_of(
    table: pl.DataFrame, options: TableOptions, cells: CellReader, wanted: Kind | None = None
) -> tuple[list[Column], list[Skipped]]:
    """The columns to use, all of one kind if that is `wanted`, and those left out."""
    ignore, keep = ([found.name for found in select(table, names).values()] for names in (options.ignore, options.keep))
    columns, left_out = _infer(table.drop(ignore), cells, keep)
    left_out += [
        Skipped(column.name, f"it is not a {wanted}") for column in columns if wanted not in (None, column.kind)
    ]
    if not (columns := [column for column in columns if wanted in (None, column.kind)]):
        causes = "".join(f" {item.name!r}: {item.reason}." for item in left_out[:10])
        raise ValueError(f"No column is left to learn from.{causes}")
    for item in left_out:
        note(f"Left out column {item.name!r}: {item.reason}.")
    return columns, [*(Skipped(name, "ignored") for name in ignore), *left_out]


def _infer(table: pl.DataFrame, cells: CellReader, keep: Sequence[str]) -> tuple[list[Column], list[Skipped]]:
    kinds = {series.name: _kind(series, cells) for series in table}
    cells.learn_decimal([table[name] for name, kind in kinds.items() if kind == NUMBER])
    columns, left_out = [], []
    dates: dict[str, np.ndarray] = {}
    for series in table:
        name, kind, reason = series.name, kinds[series.name], None
        if kind and name not in keep and not _has_values(series, cells):
            left_out.append(Skipped(name, "it is empty"))
            continue
        if kind == NUMBER and name not in keep and _are_day_numbers(name, cells.numbers(series)):
            kind = DATE
        if kind == NUMBER:
            values = cells.numbers(series)
            column, reason = (Column(name, NUMBER, bool(np.isnan(values).any())), _is_counter(name, values))
        elif kind == DATE:
            moments = cells.seconds(series)
            column = _date_column(name, moments, dates)
            dates[name] = moments
        elif kind == CATEGORY:
            column, reason = _category_column(series, cells)
        else:
            left_out.append(Skipped(name, f"its type, {series.dtype}, is not supported"))
            continue
        if reason and name not in keep:
            left_out.append(Skipped(name, reason))
        else:
            columns.append(column)
    needed = {column.since for column in columns}
    idle = [column for column in columns if not column.levels and column.name not in needed]
    left_out += [Skipped(column.name, "its dates span too short a time to show a pattern") for column in idle]
    return [column for column in columns if column not in idle], left_out


def with_counts(column: Column, training: pl.Series, cells: CellReader) -> Column:
    """Categories counted on the training rows alone, so that held-out rows stay as new ones are."""
    if column.kind != CATEGORY:
        return column
    counts = np.bincount(column.codes(training, cells) + 1, minlength=len(column.categories) + 1)[1:]
    order = np.argsort(-counts, kind="stable")
    return replace(
        column,
        categories=tuple(column.categories[i] for i in order),
        counts=tuple(counts[order].tolist()),
        keys=tuple(column.keys[i] for i in order),
        indicators=min(MAX_INDICATORS, int((counts > 1).sum())),
    )


def _kind(series: pl.Series, cells: CellReader) -> Kind | None:
    if series.dtype in (pl.Categorical, pl.Enum):
        return CATEGORY
    if series.dtype in (pl.Date, pl.Datetime):
        return DATE
    if series.dtype.is_float() or series.dtype.is_decimal() or series.dtype in (pl.Duration, pl.Null):
        return NUMBER
    if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object):
        return None
    written = cells.text(series.drop_nulls().gather_every(max(1, len(series) // 20_000))).drop_nulls()
    if not len(written):
        return CATEGORY
    if looks_like_dates(written):
        return DATE
    shares = (np.isfinite(cells.numbers(written, mark)).mean() for mark in ".,")
    return NUMBER if any(share >= MOSTLY for share in shares) else CATEGORY


def _has_values(series: pl.Series, cells: CellReader) -> bool:
    if series.dtype.is_numeric() or series.dtype.is_temporal():
        return series.drop_nans().count() > 0 if series.dtype.is_float() else series.count() > 0
    return cells.text(series.unique().head(1000)).count() > 0


def _are_day_numbers(name: str, values: np.ndarray) -> bool:
    """Dates that a spreadsheet saved without their format."""
    values = values[np.isfinite(values)]
    if not (len(values) and SERIAL_DAYS[0] <= values.min() < values.max() <= SERIAL_DAYS[1]):
        return False
    in_order = np.ptp(values) < 1500 and (np.diff(values // 1) >= 0).all()
    return bool(in_order or re.search(r"dat(e|um)", name.casefold()))


def _is_counter(name: str, values: np.ndarray) -> str | None:
    """Why new rows will have values of this column that the normal rows had not reached."""
    values = values[np.isfinite(values)]
    distinct = len(np.unique(values))
    whole = bool(distinct) and bool((values == np.floor(values)).all())
    if whole and name_key(name) in _CALENDAR:
        return "it counts time, so new rows have new values"
    if distinct < 10:
        return None
    unique, steps = distinct >= 0.95 * len(values), np.diff(values)
    if whole and _IDENTIFIER.search(name) and distinct > min(20, 0.9 * len(values)):
        return "it is an identifier"
    # A table sorted by a real measurement is ordered too, but does not rise at an even pace.
    ordered = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.99
    even = ordered and abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.995
    if whole and unique and (even or np.ptp(values) < 1.5 * len(values)):
        return "it is a serial number"
    epoch = any(6e8 * unit < values.min() and values.max() < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    timed = re.search(r"time|date|epoch|stamp|_at$|^ts$|^t$", name.casefold())
    return "it is a timestamp" if (epoch and (timed or even)) or (timed and even) else None


def _category_column(series: pl.Series, cells: CellReader) -> tuple[Column, str | None]:
    written = series.cast(pl.String).fill_null("").str.strip_chars()
    frame = pl.DataFrame({"key": cells.keys(written), "written": written})
    groups = (
        frame.group_by("key").agg(pl.col("written").first(), pl.len()).sort(["len", "key"], descending=[True, False])
    )
    kept = groups.head(MAX_CATEGORIES).sort("key")
    names = tuple(shown if key else "" for key, shown in kept.select("key", "written").rows())
    column = Column(series.name, CATEGORY, False, names, tuple(kept["len"]), tuple(kept["key"]))
    present = groups.filter(pl.col("key") != "")
    rows, distinct = int(present["len"].sum()), len(present)
    if distinct < 5:
        return column, None
    words = float(np.mean(present["key"].str.count_matches(r"\S+").to_numpy()))
    if words >= 4 and distinct > 0.15 * rows:
        return column, "it is free text"
    named = _IDENTIFIER.search(series.name) and distinct > max(20, 0.1 * rows)
    unique = distinct > max(0.5 * rows, min(20, 0.9 * rows))
    return column, "it is an identifier" if named or unique else None


def _date_column(name: str, moments: np.ndarray, earlier: dict[str, np.ndarray]) -> Column:
    known = moments[np.isfinite(moments)]
    span = float(np.ptp(known)) if len(known) else 0
    # A cycle must have come round twice before any point of it can be called unusual.
    undated = bool(len(known)) and known.min() >= 0 and known.max() < DAY
    parts = ["time"] * ((undated or span >= 2 * DAY) and len(np.unique(known % DAY)) > 2)
    parts += ["weekday"] * (span >= 14 * DAY and len(np.unique(known // DAY)) >= 10)
    missing = bool(np.isnan(moments).any())
    for other, start in reversed(earlier.items()):
        with np.errstate(invalid="ignore"):
            gaps = np.abs(moments - start)
        # A trip's length recurs; an account's age grows with the calendar.
        if np.isfinite(gaps).any() and np.quantile(gaps[np.isfinite(gaps)], 0.9) < span / 10:
            return Column(name, DATE, bool(np.isnan(gaps).any()), parts=(*parts, "gap"), since=other)
    return Column(name, DATE, missing, parts=tuple(parts))
