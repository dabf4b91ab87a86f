"""Working out the kind of each column from normal rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from rangead.detector import Skipped
from rangead.files import DAY, SERIAL_DAYS, CellReader, is_dotted_clock, looks_like_dates, name_key, select
from rangead.support.notes import note
from rangead.tables.checks import CALENDAR, Check, date_check, number_check, text_check
from rangead.tables.columns import BOUND, CATEGORY, DATE, NUMBER, Column
from rangead.tables.missing import OUTRIGHT_SHARE, too_common
from rangead.tables.training import TableOptions

# The most common categories are kept, and of those a few get an input each. More add only noise.
MAX_CATEGORIES, MAX_INDICATORS = 10_000, 24
# A column in which this share of the cells are numbers is a number column with typos.
MOSTLY = 0.9
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|serial|index|idx|no|nr|number)\W*$|^unnamed|^column \d+$|^#$)|[a-z]I[dD]$"
)
FREE_TEXT, IDENTIFIER, TIMESTAMP = "it is free text", "it is an identifier", "it is a timestamp"


@dataclass
class Schema:
    columns: list[Column] = field(default_factory=list)
    left_out: list[Skipped] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    stated_missing: dict[str, list[float]] = field(default_factory=dict)

    def announce(self) -> None:
        if not self.columns:
            causes = "".join(f" {item.name!r}: {item.reason}." for item in self.left_out[:10])
            raise ValueError(f"No column is left to learn from.{causes}")
        checked = {check.name for check in self.checks}
        for item in self.left_out:
            if item.reason != "ignored":
                note(
                    f"Left out column {item.name!r}: {item.reason}."
                    + " It gets a plain check." * (item.name in checked)
                )


def infer(
    table: pl.DataFrame,
    options: TableOptions,
    cells: CellReader,
    rate: float,
    sensors: bool = False,
    checks: bool = True,
) -> Schema:
    """From training rows in their order. `sensors` are numbers only, however they are written."""

    def by_column(pairs: Sequence[Sequence[str]]) -> dict[str, Any]:
        found = select(table, [name for name, *_ in pairs])
        return {found[name].name: rest for name, *rest in pairs}

    ignore, keep = (by_column([[name] for name in names]) for names in (options.ignore, options.keep))
    stated, missing = {name: kind for name, (kind,) in by_column(options.kinds).items()}, by_column(options.missing)
    kinds = {s.name: stated.get(s.name) or _kind(s, cells, sensors) for s in table if s.name not in ignore}
    cells.learn_decimal([table[name] for name, kind in kinds.items() if kind == NUMBER])
    schema, dates = Schema(left_out=[Skipped(name, "ignored") for name in ignore]), dict[str, np.ndarray]()
    for name, kind in kinds.items():
        series, kept, column, check = table[name], name in keep or name in stated, None, None
        if kind == NUMBER and not kept and _are_day_numbers(name, cells.numbers(series)):
            kind = DATE
        if kind is None:
            reason: str | None = f"its type, {series.dtype}, is not supported"
        elif not kept and not _has_values(series, cells):
            reason = "it is empty"
        elif kind == NUMBER:
            column, numbers = _number_column(series, cells, missing.get(name))
            schema.stated_missing |= {name: numbers} if name in missing else {}
            values = column.numbers(series, cells)
            reason = None if kept else _is_counter(name, values)
            check = number_check(name, values) if reason else None
        elif kind in (DATE, "time"):
            dotted = kind == "time" or is_dotted_clock(cells.text(series.drop_nulls().head(1000)))
            dates[name], local = cells.moments(series, dotted)
            column, reason = _date_column(name, local, dates), None
        else:
            column, reason = _category_column(series, cells, rate)
            reason = {"text": FREE_TEXT, "identifier": IDENTIFIER}.get(kind, None if kept else reason)
        reason = reason or ("it is not a number" if sensors and kind != NUMBER else None)
        if column and not reason:
            schema.columns.append(column)
        else:
            schema.left_out.append(Skipped(name, str(reason)))
            if checks and kind and name not in dates:
                free = reason == FREE_TEXT
                schema.checks.append(check or text_check(series, cells, free, OUTRIGHT_SHARE * rate / len(kinds)))
    needed = {column.since for column in schema.columns}
    for column in [column for column in schema.columns if not column.levels and column.name not in needed]:
        schema.columns.remove(column)
        schema.left_out.append(Skipped(column.name, "its dates span too short a time to show a pattern"))
    used = {column.name: bool(column.levels) for column in schema.columns}
    for name, instants in dates.items():
        if np.isfinite(instants).any() and not _is_undated(instants):
            schema.checks.append(date_check(name, instants, used.get(name, False)))
    return schema


def _kind(series: pl.Series, cells: CellReader, sensors: bool) -> str | None:
    if series.dtype in (pl.Categorical, pl.Enum):
        return CATEGORY
    if series.dtype in (pl.Date, pl.Datetime):
        return DATE
    if series.dtype.is_float() or series.dtype in (pl.Duration, pl.Null):
        return NUMBER
    if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object):
        return None
    written = cells.text(series.drop_nulls().gather_every(max(1, len(series) // 20_000))).drop_nulls()
    if not len(written):
        return CATEGORY
    if looks_like_dates(written):
        return DATE
    distinct, counts = written.rename("cell").value_counts()
    bare = distinct.str.replace(BOUND, "")
    if not (numeric := np.isfinite(cells.numbers(bare, "."))).all():
        numeric = max(numeric, np.isfinite(cells.numbers(bare, ",")), key=np.sum)
    # However often a word such as "pending" comes, it is one value among many numbers.
    share, words = np.average(numeric, weights=counts), (~numeric).sum()
    if share < MOSTLY and numeric.sum() < max(20, words * MOSTLY / (1 - MOSTLY)):
        return CATEGORY
    if sensors or not distinct.filter(numeric).str.contains(r"^\d+$").all():
        return NUMBER
    # A quantity has no leading zeros, and none is so large that a float would drop its last digits.
    values = cells.numbers(written)
    huge = values[np.isfinite(values)].max() > 2**53 and _is_counter(series.name, values) != TIMESTAMP
    padded = distinct.str.contains(r"^0\d").any() and name_key(series.name) not in CALENDAR
    return CATEGORY if huge or padded else NUMBER


def _number_column(series: pl.Series, cells: CellReader, stated: Sequence[str] | None) -> tuple[Column, list[float]]:
    """With the words that it has repeatedly; and the numbers among the `stated` stand-ins."""
    words = cells.text(series.filter(np.isinf(cells.numbers(series)))).drop_nulls()
    bounded = words.str.contains(BOUND).to_numpy() & np.isfinite(cells.numbers(words.str.replace(BOUND, "")))
    repeated = words.filter(~bounded & words.is_duplicated().to_numpy()).unique().sort()
    given = cells.text(pl.Series(stated or [], dtype=pl.String)).drop_nulls()
    numbers = cells.numbers(given, ".")
    missing = repeated if stated is None else given.filter(np.isinf(numbers))
    column = Column(series.name, NUMBER, missing_words=tuple(missing), censored=bool(bounded.any()))
    return column, numbers[np.isfinite(numbers)].tolist()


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
    if whole and name_key(name) in ("year", *CALENDAR):
        return "it counts time, so new rows have new values"
    if distinct < 10:
        return None
    unique, steps = distinct >= 0.95 * len(values), np.diff(values)
    if whole and _IDENTIFIER.search(name) and distinct > min(20, 0.9 * len(values)):
        return IDENTIFIER
    # A table sorted by a real measurement is ordered too, but does not rise at an even pace.
    ordered = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.99
    even = ordered and abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.995
    if whole and unique and (even or np.ptp(values) < 1.5 * len(values)):
        return "it is a serial number"
    epoch = any(6e8 * unit < values.min() and values.max() < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    timed = re.search(r"time|date|epoch|stamp|_at$|^ts$|^t$", name.casefold())
    return TIMESTAMP if (epoch and (timed or even)) or (timed and even) else None


def _category_column(series: pl.Series, cells: CellReader, rate: float) -> tuple[Column, str | None]:
    written = series.cast(pl.String).fill_null("").str.strip_chars()
    frame = pl.DataFrame({"key": cells.keys(written), "written": written})
    groups = (
        frame.group_by("key").agg(pl.col("written").first(), pl.len()).sort(["len", "key"], descending=[True, False])
    )
    # New values come about as often as single ones did. If that is often, the single ones show what new ones are like.
    open_ended = too_common(int((groups["len"] == 1).sum()), len(series), rate)
    keys, spelt, counts = groups.filter(pl.col("len") > int(open_ended)).head(MAX_CATEGORIES)
    names = tuple(shown if key else "" for key, shown in zip(keys, spelt, strict=True))
    indicators = min(MAX_INDICATORS, int((counts > 1).sum()))
    column = Column(series.name, CATEGORY, "never", names, tuple(counts), tuple(keys), indicators)
    present = groups.filter(pl.col("key") != "")
    rows, distinct = int(present["len"].sum()), len(present)
    if distinct < 5:
        return column, None
    words = float(np.mean(present["key"].str.count_matches(r"\S+").to_numpy()))
    if words >= 4 and distinct > 0.15 * rows:
        return column, FREE_TEXT
    named = _IDENTIFIER.search(series.name) and distinct > max(20, 0.1 * rows)
    unique = distinct > max(0.5 * rows, min(20, 0.9 * rows))
    return column, IDENTIFIER if named or unique else None


def _is_undated(moments: np.ndarray) -> bool:
    known = moments[np.isfinite(moments)]
    return bool(len(known) and known.min() >= 0 and known.max() <= DAY)


def _date_column(name: str, local: np.ndarray, instants: dict[str, np.ndarray]) -> Column:
    """`instants` has this column, and the date columns before it."""
    known, undated = local[np.isfinite(local)], _is_undated(local)
    span = float(np.ptp(known)) if len(known) else 0
    # A cycle must have come round twice before any point of it can be called unusual.
    parts = ("time",) * ((undated or span >= 2 * DAY) and len(np.unique(known % DAY)) > 2)
    parts += ("weekday",) * (span >= 14 * DAY and len(np.unique(known // DAY)) >= 10)
    for other in reversed(list(instants)[:-1]):
        with np.errstate(invalid="ignore"):
            gaps = np.abs(instants[name] - instants[other])
        # A trip's length recurs; an account's age grows with the calendar.
        if np.isfinite(gaps).any() and np.quantile(gaps[np.isfinite(gaps)], 0.9) < span / 10:
            return Column(name, DATE, parts=(*parts, "gap"), since=other, time_of_day=undated)
    return Column(name, DATE, parts=parts, time_of_day=undated)
