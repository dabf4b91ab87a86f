"""Telling a table's header, titles and units from its rows. What could be a row is never passed over."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rangead.files.cells import MISSING
from rangead.files.headers import name_key

Record = Sequence[str]
HEAD_RECORDS = 200  # the header is among the first so many
MAX_COLUMNS = 20_000  # far above real tables
MOST_UNIT_ROWS = 3  # loggers write a row each for the unit, the statistic and the type
_VALUE = re.compile(r"[-+(<>$€£¥ ]*[.,]?\d[\d.,:/' %)$€£TZeE+-]*")
_UNIT = (
    r"[pnuµμmcdhkg]?(?:m|g|s|a|k|v|w|wh|j|n|pa|hz|l|t|f|c|b|ohm|ω|mol|bar|va|var|cd|lx|sv|eq)[23²³]?|[°º]|deg(?:rees?)?"
    r"|h|hr|hours?|d|days?|y|yr|years?|min|sec|seconds?|volts?|amps?|watts?|met(?:er|re)s?|celsius|percent|[%‰#$€£]"
    r"|pp[mbt]|psi|rpm|db|rad|in|ft|lbs?|mph|kph|kn|rh|ph|ntu|pcs|usd|eur|gbp|counts?|units?|unitless|utc|yyyy|dd|hh"
    r"|ts|rn|avg|mean|max|smp|tot|std|-?[123]"
)
_UNITS = re.compile(rf"[\[(].*[\])]|(?:{_UNIT})(?:(?:[ /*·^:._-]|(?<=[°º])|(?<=deg))(?:{_UNIT}))*", re.IGNORECASE)


class Unclear(ValueError):
    """What is wrong with the record of this number."""

    def __init__(self, record: int, problem: str) -> None:
        super().__init__(problem)
        self.record = record


@dataclass(frozen=True)
class Layout:
    header: list[str]  # as written, perhaps with blank names
    start: int  # the record with which the rows begin
    passed_over: Counter[str]


def is_value(cell: str) -> bool:
    """Whether it looks like a number or a date, as no name does."""
    return bool(_VALUE.fullmatch(cell.strip()))


def usual_width(records: Sequence[Record]) -> int:
    widths = Counter(len(record) for record in records if record)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_layout(records: Sequence[Record], expected: Sequence[str], headed: bool) -> Layout:
    """`expected` are names that the caller knows. Without a header, they name the columns if they are as many."""
    filled, width = [sum(bool(cell.strip()) for cell in record) for record in records], usual_width(records)
    if not any(filled):
        raise Unclear(0, "it is empty")
    if width > MAX_COLUMNS:
        raise Unclear(0, f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    if not headed:
        return Layout(list(expected) if len(expected) == width else [f"x{i}" for i in range(width)], 0, Counter())
    keys = set(map(name_key, expected))
    known = [len(keys & set(map(name_key, record))) for record in records]
    widths = [count * (len(record) == width) for record, count in zip(records, filled, strict=True)]
    full = [count > 0.7 * max(widths) for count in widths]
    best: Sequence[int] = next(counts for counts in (known, full, filled) if any(counts))
    at = best.index(max(best))
    if not any(known) and _is_row(records[at], records[at + 1 :]):
        # A header with many blank names is less full than its rows.
        above = [index for index in range(at) if filled[index]]
        headers = [index for index in above if len(records[index]) == width and not any(map(is_value, records[index]))]
        if not headers:
            raise Unclear(at, "it seems to have no header. Add a row of column names, or pass --no-header")
        at = max(headers, key=lambda index: (filled[index], index))
    for index in range(at):
        if (
            filled[index] > 1
            and len(records[index]) == len(records[at])
            and _fits_below(records[index], records[at + 1 :])
        ):
            raise Unclear(
                index, "this looks like a row, but lies above the header. Split the file, or pass --skip-lines"
            )
    start = at + 1
    while start - at <= MOST_UNIT_ROWS and start < len(records) and _are_units(records[start], records[start + 1 :]):
        start += 1
    titles = sum(map(bool, filled[:at]))
    return Layout(list(records[at]), start, Counter(title=titles, blank=at - titles, units=start - at - 1))


def column_names(header: Record) -> list[str]:
    names = [name.strip() or f"column {index + 1}" for index, name in enumerate(header)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise Unclear(0, f"it has {count} columns called {name!r}. Give each its own name")
    return names


def swallows_rows(record: Record, separator: str) -> bool:
    """Whether a record's quotes may be stray ones: without them, two of its lines would each be a row."""
    lines = [line.split(separator) for line in re.split(r"\r\n?|\n", separator.join(record))]
    numeric = [index for index, cell in enumerate(record) if is_value(cell)]

    def is_row(cells: Record) -> bool:
        # Quoted separators shift a row's cells, so a value anywhere in it counts.
        plausible = any(map(is_value, cells)) or any(cells[index].strip().lower() in MISSING for index in numeric)
        return plausible or not numeric

    return sum(len(cells) >= len(record) and any(cells) and is_row(cells) for cells in lines) > 1


def _value_columns(rows: Sequence[Record], width: int) -> list[int]:
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    filled = ([cell for cell in column if cell.strip().lower() not in MISSING] for column in columns)
    return [index for index, cells in enumerate(filled) if cells and 2 * sum(map(is_value, cells)) >= len(cells)]


def _is_row(record: Record, below: Sequence[Record]) -> bool:
    """Whether it has values where the rows below have them, or else texts that recur. Years may be names."""
    cells = {index: cell for index, cell in enumerate(record) if cell.strip()}
    whole = [int(cell) for cell in cells.values() if cell.strip().isdecimal()]
    if sum(map(is_value, cells.values())) == len(whole) > 1 and whole == sorted(set(whole)):
        return False
    if _value_columns(below, len(record)):
        return _fits_below(record, below)
    rows = [row for row in below if len(row) == len(record)]
    # A header recurs too, whole and rarely, where files were joined.
    rows = rows if 5 * rows.count(record) > len(rows) else [row for row in rows if row != record]
    recurring = sum(is_value(cell) or any(row[index] == cell for row in rows) for index, cell in cells.items())
    return recurring >= 0.3 * len(cells)


def _fits_below(record: Record, rows: Sequence[Record]) -> bool:
    """Whether it has values where the rows have them; with no such columns, whether it is as full."""
    columns = _value_columns(rows, len(record))
    return 2 * sum(is_value(record[index]) for index in columns) > len(columns) if columns else all(record)


def _are_units(record: Record, below: Sequence[Record]) -> bool:
    cells = [record[index].strip() for index in _value_columns(below, len(record))]
    words = [cell for cell in cells if cell.lower() not in MISSING]
    units = sum(bool(_UNITS.fullmatch(word)) for word in words)
    return bool(words) and 2 * units >= len(words) and not any(map(is_value, words))
