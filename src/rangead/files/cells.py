"""Reading numbers and dates as people write them. What is ambiguous is an error, not a guess."""

import re
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rangead.format.schema import stored

MISSING: tuple[str, ...] = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "-", "?")
# A workbook's errors are read as empty cells, so they are missing in every format.
MISSING += ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
SYNONYMS = (("yes", "true"), ("no", "false"), ("wahr", "true"), ("falsch", "false"))

_GROUPED = r"[+-]?([1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}}|\d*)({point}\d*)?([eE][+-]?\d+)?"
NUMBER = {
    ".": "^" + _GROUPED.format(group=",", point=r"\.") + "$",
    ",": "^" + _GROUPED.format(group=r"\.", point=",") + "$",
}

_DAYS = "%Y-%m-%d %Y%m%d %d-%b-%Y %b-%d-%Y %d-%b-%y %d-%m-%Y %m-%d-%Y %d-%m-%y %m-%d-%y"
_MONTHS = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_DATE = re.compile(
    rf"({_WEEKDAY})?"
    r"(\d\d?[-/.] ?\d\d?[-/.] ?\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?(st|nd|rd|th|\.)?[- /]{_MONTHS}[-., /]+\d{{2,4}}"
    rf"|{_MONTHS}\.? \d\d?(st|nd|rd|th)?,? \d{{4}})([t ,]|$)"
)
_TIME = (
    r"(?:t|\b[ ,]+)(\d{1,2})[:.](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))? ?(am|pm)?"
    r" ?(z|utc|gmt)? ?(?:([+-]\d\d):?(\d\d)?)?$"
)
_CLOCK = r"^([01]?\d|2[0-4]):[0-5]\d(:[0-5]\d([.,]\d+)?)? ?(am|pm)?$"
_DOTTED_CLOCK = _CLOCK.replace(":", "[:.]")
AS_WRITTEN = "as written"  # the clock of stamps that have offsets, but whose zone has no name
DAY = 86_400.0
# A spreadsheet's day numbers: that of 1970-01-01, and the range from 1995 to 2064.
SERIAL_EPOCH, SERIAL_DAYS = 25_569, (35_000, 60_000)


@stored("spelling")
@dataclass(frozen=True)
class Spelling:
    """How a guard's data is written: what the user stated, and what is usual if cells do not show it."""

    decimal: str | None = None
    day_first: bool | None = None
    timezone: str | None = None  # whose clock shows the time of day, for stamps with a zone or offset
    usual_decimal: str | None = None
    usual_day_first: bool | None = None
    usual_timezone: str | None = None
    missing: tuple[str, ...] = MISSING
    synonyms: tuple[tuple[str, str], ...] = SYNONYMS

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark is . or , and not {self.decimal!r}.")
        try:
            if self.timezone not in (None, "UTC", AS_WRITTEN):
                _on_clock(np.zeros(1), str(self.timezone))
        except pl.exceptions.PolarsError:
            raise ValueError(f"{self.timezone!r} is not the name of a time zone, such as Europe/Berlin.") from None


class CellReader:
    """Reads one file or frame, and notes what its cells show of their spelling."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling, self.decimal, self.day_first = spelling, spelling.decimal, spelling.day_first
        self.timezone = spelling.timezone or spelling.usual_timezone
        self.assumes_point = True  # with nothing else to go by, 1.250 is a little over one

    @property
    def mark(self) -> str:
        return self.decimal or self.spelling.usual_decimal or "."

    def told(self, stated: Spelling) -> CellReader:
        """With what the user says of one file."""
        self.decimal, self.timezone = stated.decimal or self.decimal, stated.timezone or self.timezone
        self.day_first = self.day_first if stated.day_first is None else stated.day_first
        return self

    def settled(self) -> Spelling:
        """For reading the same data again."""
        return replace(self.spelling, decimal=self.mark, day_first=self.day_first, timezone=self.timezone)

    def remembered(self) -> Spelling:
        """For later data, which may show another spelling."""
        return replace(
            self.spelling, usual_decimal=self.decimal, usual_day_first=self.day_first, usual_timezone=self.timezone
        )

    def learn_decimal(self, columns: list[pl.Series]) -> None:
        """Settle the decimal mark from text columns that hold numbers."""
        if self.decimal:
            return
        votes, unclear = {".": 0, ",": 0}, None
        for column in columns:
            if column.dtype != pl.String:
                continue
            marked = _plain_number(column.filter(column.str.contains("[.,]")).head(2000))
            point, comma = (marked.str.contains(pattern) for pattern in NUMBER.values())
            votes["."] += int((point & ~comma).sum())
            votes[","] += int((comma & ~point).sum())
            for cell in marked.filter(point & comma).unique():
                if not (self.spelling.usual_decimal or (self.assumes_point and "." in cell)):
                    unclear = (column.name, cell)
        if any(votes.values()):
            self.decimal = max(votes, key=lambda mark: votes[mark])
        elif unclear:
            raise ValueError(
                "Column {!r} has {!r}, which could have a decimal mark or a thousands separator. "
                "Say which is the decimal mark: --decimal , or --decimal . (decimal= in Python).".format(*unclear)
            )

    def text(self, column: pl.Series) -> pl.Series:
        """Normalised, trimmed and lower-cased, with null for every way of writing "missing"."""
        cells = column.cast(pl.String)
        if cells.str.len_bytes().sum() != cells.str.len_chars().sum():  # it is slow, and changes no ASCII
            cells = cells.str.normalize("NFKC")
        known = pl.when(pl.first().is_in(self.spelling.missing).not_()).then(pl.first())
        return cells.str.strip_chars().str.to_lowercase().to_frame().select(known).to_series()

    def keys(self, column: pl.Series) -> pl.Series:
        """One key for the spellings of a category: " Yes", "TRUE" and true; 7, "7" and "7.0"."""
        whole = self.text(column).str.replace(r"^(-?\d+)[.,]0+$", "$1")
        return whole.replace(dict(self.spelling.synonyms)).fill_null("")

    def numbers(self, column: pl.Series, mark: str | None = None) -> np.ndarray:
        """NaN for a missing cell, and infinity for one that is no number."""
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            return column.cast(pl.Float64).to_numpy()
        if column.dtype == pl.Duration:
            return column.dt.total_microseconds().to_numpy() / 1e6
        column, mark = column.cast(pl.String), mark or self.mark
        quick = column.str.replace_many([",", "."], [".", "!"]) if mark == "," else column
        parsed = quick.cast(pl.Float64, strict=False)
        if parsed.null_count() == column.null_count():
            return parsed.to_numpy()
        values, failed = parsed.to_numpy(writable=True), parsed.is_null()
        cells = self.text(column.filter(failed))
        plain = _plain_number(cells)
        digits = plain.str.replace_many([",", "."], [".", ""] if mark == "," else ["", "."]).cast(
            pl.Float64, strict=False
        )
        careful = np.where(plain.str.contains(NUMBER[mark]).fill_null(False), digits.fill_null(np.inf), np.inf)
        careful /= np.where(cells.str.ends_with("%").fill_null(False), 100, 1)
        values[failed.to_numpy()] = np.where(cells.is_null(), np.nan, careful)
        return values

    def moments(self, column: pl.Series, time_of_day: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Seconds since 1970, in UTC and on the local clock; NaN if missing, infinity if no date.

        A time with no date counts from midnight. In a column of such, 10.11.12 is a time too.
        """
        if column.dtype == pl.String:
            quick = column.str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False, cache=False)
            column = quick if quick.null_count() == column.null_count() and quick.dt.year().ge(1000).all() else column
        if column.dtype in (pl.Date, pl.Datetime):
            instants = column.dt.epoch("us").to_numpy() / 1e6
            if not (zone := getattr(column.dtype, "time_zone", None)):
                return instants, instants
            self.timezone = self.timezone or zone
            return instants, _on_clock(instants, self._zone(column, zone == "UTC") or zone)
        cells = self.text(column).str.replace(_DOTTED_CLOCK if time_of_day else _CLOCK, "1970-01-01 $0")
        hour, minute, second, half, utc, zone_hour, zone_minute = cells.str.extract_groups(_TIME).struct.unnest()

        def number(part: pl.Series) -> np.ndarray:
            return part.str.replace(",", ".").cast(pl.Float64).fill_null(0).to_numpy()

        hours = np.where(half.is_null(), number(hour), number(hour) % 12 + 12 * half.eq_missing("pm").to_numpy())
        offset = number(zone_hour) * 3600 + np.copysign(number(zone_minute), number(zone_hour)) * 60
        clock = hours * 3600 + number(minute) * 60 + number(second)
        clock[(hours > 24) | (number(minute) > 59)] = np.nan
        local = self._days(cells.str.replace(_TIME, ""), column.name) * DAY + clock
        serial = cells.str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()
        in_range = (SERIAL_DAYS[0] <= serial) & (serial <= SERIAL_DAYS[1])
        local = np.where(in_range, np.round((serial - SERIAL_EPOCH) * DAY), local)
        local = np.where(cells.is_null(), np.nan, np.nan_to_num(local, nan=np.inf))
        instants, zoned = local - offset, (utc.is_not_null() | zone_hour.is_not_null()).to_numpy()
        in_utc = bool(zoned.any() and not zone_hour.count())
        if zoned.any() and not self.timezone and (in_utc or offset[zoned].all()):
            self.timezone = "UTC" if in_utc else AS_WRITTEN
        zone = self._zone(column, in_utc) if zoned.any() else None
        return instants, np.where(zoned, _on_clock(instants, zone), local) if zone else local

    def _zone(self, column: pl.Series, in_utc: bool) -> str | None:
        """The named zone to move this column's stamps to, if there is one."""
        if self.timezone == AS_WRITTEN and in_utc:
            raise ValueError(
                f"Column {column.name!r} is in UTC, and the stamps before it had local offsets, so its local time is "
                "not known. Name the zone: --timezone Europe/Berlin (timezone= in Python)."
            )
        return None if self.timezone == AS_WRITTEN else self.timezone

    def _days(self, cells: pl.Series, name: str) -> np.ndarray:
        written = cells.unique()
        plain = written.str.replace(_WEEKDAY, "").str.replace(_MONTHS, "$1")
        plain = plain.str.replace(r"(\d)(st|nd|rd|th)", "$1").str.replace_all(r"[-/., ]+", "-")

        def read(day_first: bool) -> pl.Series:
            formats = [form for form in _DAYS.split() if not form.startswith("%m-%d" if day_first else "%d-%m")]
            dates = [pl.first().str.to_date(form, strict=False) for form in formats]
            # "%Y" also takes a day or a two-digit year, as a year of antiquity.
            return plain.to_frame().select(pl.coalesce(pl.when(d.dt.year() >= 1000).then(d) for d in dates)).to_series()

        readings = {order: read(order) for order in (True, False)}
        gaps = {order: dates.null_count() for order, dates in readings.items()}
        if self.day_first is None and gaps[True] != gaps[False]:
            self.day_first = gaps[True] < gaps[False]
        order = self.spelling.usual_day_first if self.day_first is None else self.day_first
        if order is None and (differing := written.filter(readings[True].ne_missing(readings[False]))).len():
            raise ValueError(
                f"Column {name!r} has {differing[0]!r}, which could have the day or the month first. "
                "Say which: --day-first or --month-first (day_first= in Python)."
            )
        days = readings[bool(order)].cast(pl.Float64)
        return cells.replace_strict(written, days, default=None, return_dtype=pl.Float64).to_numpy()


def _on_clock(instants: np.ndarray, zone: str) -> np.ndarray:
    stamps = pl.from_epoch(pl.Series(np.nan_to_num(instants, posinf=0).astype(np.int64)), "s").dt.replace_time_zone(
        "UTC"
    )
    local = stamps.dt.convert_time_zone(zone)
    return instants + (local.dt.base_utc_offset() + local.dt.dst_offset()).dt.total_seconds().to_numpy()


def is_dotted_clock(cells: pl.Series) -> bool:
    """For cells from `text`: whether they are times such as 18.00.00, many of which could be no date."""
    sample = cells.drop_nulls().head(200).to_list()
    if not sample or not all(re.fullmatch(r"([01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d", cell) for cell in sample):
        return False
    pairs = [sorted(map(int, cell.split(".")[:2])) for cell in sample]
    return sum(not (0 < month <= 12 and day <= 31) for month, day in pairs) > 0.1 * len(sample)


def _plain_number(cells: pl.Series) -> pl.Series:
    """Without currency and percent signs, spaces between thousands, and accountants' minus signs."""
    cells = cells.str.replace_all(r"[\p{Sc}%]|\b(?i:usd|eur|gbp|chf)\b", "").str.strip_chars()
    cells = cells.str.replace_all(r"[\s'\u2019](\d{3})", "$1").str.replace(r"^[\u2212\u2013-]\s*", "-")
    return cells.str.replace(r"^\((.*)\)$", "-$1").str.replace(r"^([\d.,]+)-$", "-$1")


def looks_like_dates(cells: pl.Series) -> bool:
    """For cells from `text`, without nulls."""
    sample = cells.head(200).to_list()
    compact = sum(bool(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d", cell)) for cell in sample)
    dated = sum(bool(_DATE.match(cell) or re.match(_CLOCK, cell)) for cell in sample)
    return compact == len(sample) or dated >= 0.9 * len(sample)
