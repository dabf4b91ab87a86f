"""Streaming CSV, TSV, Parquet and Excel files as frames, with text cells as they were written."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from rangead.files.cells import CellReader, Spelling, looks_like_dates
from rangead.files.headers import name_key
from rangead.support.notes import note
from rangead.support.progress import track

SEPARATORS = ",;\t|"
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
HEAD_CHARACTERS, HEAD_ROWS = 2**20, 200
# Arrow reads 32 blocks ahead, so they are small, and several make a batch.
BLOCK_BYTES, BATCH_BLOCKS = 2**20, 4
BATCH_CELLS = 2**20
MAX_COLUMNS = 20_000
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt):?")


class TableFile:
    """`decimal` and `day_first` are what the user says of this file's cells."""

    def __init__(
        self,
        path: Path,
        encoding: str = "utf-8",
        sheet: str | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
    ) -> None:
        self.path, self.encoding, self.sheet = path, encoding, sheet
        self.stated = Spelling(decimal, day_first)
        self.cells = CellReader(self.stated)
        self.separator: str | None = None
        self.header: list[str] = []  # as written, perhaps with blank names
        self.marked = False  # Excel needs a byte-order mark to read UTF-8
        self.blank_rows = 0

    def describe_to(self, cells: CellReader) -> CellReader:
        cells.decimal = self.stated.decimal or cells.decimal
        cells.day_first = cells.day_first if self.stated.day_first is None else self.stated.day_first
        return cells

    def batches(self, cells: CellReader, expected: Sequence[str], action: str) -> Iterator[pl.DataFrame]:
        """At least one frame, to be read with `cells`. The `expected` names help to find the header."""
        self.cells, self.expected = self.describe_to(cells), expected
        yield from track(self._frames(), action)
        if self.blank_rows:
            note(f"Passed over {self.blank_rows:,} rows with no cell filled.")

    def _frames(self) -> Iterator[pl.DataFrame]:
        suffix = self.path.suffix.lower()
        if not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist.")
        typed = suffix in PARQUET or self.path.is_dir()
        try:
            for frame in self._parquet() if typed else self._excel() if suffix in EXCEL else self._csv():
                yield frame if typed else self._without_blank_rows(frame)
        except (UnicodeError, pa.ArrowException, csv.Error) as error:
            advice = " Save it as UTF-8, or pass --encoding (such as cp1252 or utf-16)."
            undecodable = isinstance(error, UnicodeError) or "UTF8" in str(error)
            raise ValueError(f"Cannot read {self.path}: {str(error)[:300]}.{advice * undecodable}") from error

    def _without_blank_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        def blank(names: list[str]) -> pl.Expr:
            return pl.all_horizontal(pl.nth(range(len(names))).str.strip_chars().fill_null("") == "")

        if not frame.select(blank(frame.columns[:1]).any()).item():
            return frame
        kept = frame.filter(~blank(frame.columns))
        self.blank_rows += len(frame) - len(kept)
        return kept

    def _parquet(self) -> Iterator[pl.DataFrame]:
        from pyarrow.parquet import ParquetFile

        for path in parquet_files(self.path):
            file = ParquetFile(path, buffer_size=2**16, pre_buffer=False)
            self.header = self.header or file.schema_arrow.names
            if set(file.schema_arrow.names) != set(self.header):
                raise ValueError(f"{path} has other columns than the files before it.")
            batches = file.iter_batches(max(1024, BATCH_CELLS // len(self.header)))
            for batch in batches if file.metadata.num_rows else [file.schema_arrow.empty_table()]:
                yield pl.DataFrame(batch)[self.header]

    def _excel(self) -> Iterator[pl.DataFrame]:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            book = CalamineWorkbook.from_path(self.path)
            sheets = [book.get_sheet_by_name(name) for name in book.sheet_names if self.sheet in (None, name)]
        except CalamineError as error:
            raise ValueError(f"Cannot read {self.path} as a workbook: {error}.") from error
        # A sheet of notes has one column.
        filled = [sheet for sheet in sheets if sheet.width > 1] or [sheet for sheet in sheets if sheet.height]
        if len(filled) != 1:
            raise ValueError(
                f"{self.path} has the sheets {', '.join(book.sheet_names)}. Name one that has rows with --sheet."
            )
        rows = [[_cell_text(cell) for cell in row] for row in filled[0].iter_rows()]
        start = self._find_header(rows[:HEAD_ROWS])
        yield pl.DataFrame(rows[start + 1 :], dict.fromkeys(self._names(), pl.String), orient="row")

    def _csv(self) -> Iterator[pl.DataFrame]:
        from pyarrow import csv as arrow

        with self.path.open(encoding=self.encoding, newline="") as file:
            head = file.read(HEAD_CHARACTERS)
        if "\0" in head:
            raise UnicodeError("it has NUL bytes, so it is not UTF-8 text")
        self.marked = head.startswith("\ufeff") or not self.encoding.lower().startswith("utf")
        lines = io.StringIO(head.removeprefix("\ufeff"), newline="").readlines()
        lines = lines[:-1] if len(head) == HEAD_CHARACTERS else lines
        csv.field_size_limit(max(csv.field_size_limit(), HEAD_CHARACTERS))
        self.separator = max(SEPARATORS, key=lambda separator: _regularity(_records(lines, separator)[0]))
        self.cells.assumes_point = self.separator != ";"  # such files come from places that write 1.234,5
        rows, line_ends = _records(lines, self.separator)
        start = self._find_header(rows)
        skipped, names = line_ends[start], self._names()

        def ragged(row: Any) -> str:
            return "error" if row.text.strip(f" \t{self.separator}") else "skip"

        schema = dict.fromkeys(names, pa.string())
        if skipped < len(lines):
            options = arrow.ReadOptions(
                block_size=BLOCK_BYTES, skip_rows=skipped, column_names=names, encoding=self.encoding, use_threads=False
            )
            parsing = arrow.ParseOptions(delimiter=self.separator, newlines_in_values=True, invalid_row_handler=ragged)
            with arrow.open_csv(self.path, options, parsing, arrow.ConvertOptions(column_types=schema)) as reader:
                while blocks := list(islice(reader, BATCH_BLOCKS)):
                    yield self._checked(pl.DataFrame(pa.Table.from_batches(blocks)).rechunk())
        yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))

    def _checked(self, frame: pl.DataFrame) -> pl.DataFrame:
        """A quote left open in a row's last cell takes in the rows below it, with no parsing error."""
        last = frame.to_series(frame.width - 1)
        for cell in last.filter(last.str.contains("\n", literal=True)):
            if any(
                line.count(str(self.separator)) == frame.width - 1 >= 2 for line in cell.splitlines()[1:3]
            ) and cell.endswith("\n"):
                raise ValueError(f"Cannot read {self.path}: the quote before {cell[:40]!r} is never closed.")
        return frame

    def _find_header(self, rows: list[list[str]]) -> int:
        """The first row that has the expected names or, failing that, is about as full as the data."""
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        if not any(filled):
            raise ValueError(f"{self.path} is empty.")
        width = _usual_width(rows)
        expected = set(map(name_key, self.expected))
        known = [len(expected & set(map(name_key, row))) for row in rows]
        full = [len(row) == width and count > 0.7 * max(filled) for row, count in zip(rows, filled, strict=True)]
        start = int(np.argmax(next(counts for counts in (known, full, filled) if any(counts))))
        self.header = rows[start]
        names = self.cells.text(pl.Series(self.header, dtype=pl.String)).drop_nulls()
        numbers = names.str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
        counting = len(numbers) > 1 and (numbers.diff().drop_nulls() > 0).all() and (numbers % 1 == 0).all()
        if (
            not max(known)
            and len(names)
            and (looks_like_dates(names) or (len(numbers) >= 0.3 * len(names) and not counting))
        ):
            raise ValueError(
                f"{self.path} seems to have no header: it starts with {', '.join(self.header[:5])}. "
                "Add a row of column names."
            )
        return start

    def _names(self) -> list[str]:
        if len(self.header) > MAX_COLUMNS:
            raise ValueError(f"{self.path} has {len(self.header):,} columns; the limit is {MAX_COLUMNS:,}.")
        names = [name.strip() or f"column {index + 1}" for index, name in enumerate(self.header)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{self.path} has {count} columns called {name!r}. Give each its own name.")
        return names


def without_totals(table: pl.DataFrame) -> pl.DataFrame:
    last = [cell for cell in table.row(-1) if cell not in ("", None)]
    if last and _TOTAL.fullmatch(str(last[0]).strip()) and len(last) < table.width:
        note(f"Left out the last row, {last[0]!r}: it sums up the others.")
        return table[:-1]
    return table


def parquet_files(path: Path) -> list[Path]:
    found = sorted(file for file in path.rglob("*") if file.suffix.lower() in PARQUET) if path.is_dir() else [path]
    if not found:
        raise ValueError(f"The folder {path} has no Parquet files.")
    return found


def _records(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The first records, and the number of the line on which each ends."""
    reader = csv.reader(lines, delimiter=separator)
    records = [(row, reader.line_num) for _, row in zip(range(HEAD_ROWS), reader, strict=False)]
    return [row for row, _ in records], [line for _, line in records]


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if row)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(rows: list[list[str]]) -> tuple[bool, int, int]:
    """The right separator splits the header too, so it gives the most rows of one width."""
    width = _usual_width(rows)
    alike = [row for row in rows if len(row) == width]
    # In a single column, commas are decimal marks: the header has none.
    headed = (width > 1 and not all(cell.strip(" -").isdigit() for cell in alike[0])) or len(alike) == len(rows)
    return width > 1 and headed, len(alike), width


def _cell_text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(cell)
