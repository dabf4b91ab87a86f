"""Streaming the files that a user names as one table, with text cells as they were written."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from rangead.files.cells import CellReader, Spelling
from rangead.files.dataframes import from_arrow
from rangead.files.delimited import DelimitedFile
from rangead.files.headers import name_key, select
from rangead.files.layout import HEAD_RECORDS, Record, Unclear, column_names, find_layout
from rangead.files.opening import expand, kind_of, parquet_files, rereadable
from rangead.support.notes import note
from rangead.support.progress import track

BATCH_CELLS = 2**20  # of a Parquet file; about as many as in a batch of CSV
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt):?")


@dataclass
class TableFile:
    """One table in one or more files. The fields are what the user says of them."""

    paths: Sequence[Path]
    encoding: str = "utf-8"
    sheet: str | None = None
    stated: Spelling = field(default_factory=Spelling)
    headed: bool = True
    skip_lines: int = 0
    multiline: bool = False

    def __post_init__(self) -> None:
        self.paths, self.cells = expand(self.paths), CellReader(self.stated)
        # The first file's style, which an output follows.
        self.header: list[str] = []
        self.separator, self.marked = "", False
        self.passed_over: Counter[str] = Counter()  # lines that are no rows, by what they are

    def batches(self, cells: CellReader, expected: Sequence[str], action: str) -> Iterator[pl.DataFrame]:
        """At least one frame, to be read with `cells`. The `expected` names help to find the header."""
        self.cells, self.expected = cells.told(self.stated), expected
        return track(self._frames(), action)

    def passed_over_text(self) -> str:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.passed_over.items() if count)
        return f"Passed over {self.passed_over.total():,} lines that are not rows ({counts})." * bool(counts)

    def _frames(self) -> Iterator[pl.DataFrame]:
        names: list[str] = []
        for path in self.paths:
            try:
                with rereadable(path) as readable:
                    for frame in self._read(readable):
                        names, self.header = names or frame.columns, self.header or frame.columns
                        if frame.width != len(names):
                            raise ValueError("it has other columns than the files before it")
                        yield frame if frame.columns == names else pl.DataFrame(select(frame, names))
            except (ValueError, pa.ArrowException, pl.exceptions.PolarsError, csv.Error, OSError) as error:
                advice = " Save it as UTF-8, or pass --encoding (such as cp1252 or utf-16)."
                undecodable = isinstance(error, UnicodeError) or "UTF8" in str(error)
                raise ValueError(
                    f"Cannot read {path}: {str(error)[:300].rstrip('.')}.{advice * undecodable}"
                ) from error

    def _read(self, path: Path) -> Iterator[pl.DataFrame]:
        readers = {"text": self._text, "a workbook": self._workbook, "Parquet": _parquet, "JSON Lines": _json_lines}
        if (kind := kind_of(path)) not in readers:
            raise ValueError(f"it is {kind}. Save it as CSV, JSON Lines, Parquet or a workbook")
        return readers[kind](path)

    def _text(self, path: Path) -> Iterator[pl.DataFrame]:
        file = DelimitedFile(path, self.encoding, self.skip_lines, self.multiline)
        if self.separator not in ("", file.separator):
            raise ValueError("it has another separator than the files before it, so its numbers may differ too")
        self.separator, self.marked = file.separator, self.marked or file.marked
        self.cells.assumes_point = file.separator != ";"  # such files come from places that write 1.234,5
        names, start = self._lay_out(file.head, file.lines)
        yield from map(self._only_rows, file.frames(names, start))
        yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))

    def _workbook(self, path: Path) -> Iterator[pl.DataFrame]:
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            sheets = [book.get_sheet_by_name(name) for name in book.sheet_names if self.sheet in (None, name)]
        except CalamineError as error:
            raise ValueError(f"it is a zip file or a damaged workbook ({error})") from error
        # A sheet of notes has one column.
        filled = [sheet for sheet in sheets if sheet.width > 1] or [sheet for sheet in sheets if sheet.height]
        if len(filled) != 1:
            raise ValueError(f"it has the sheets {', '.join(book.sheet_names)}. Name one that has rows with --sheet")
        records = [[_cell_text(cell) for cell in row] for row in filled[0].iter_rows()][self.skip_lines :]
        names, start = self._lay_out(records[:HEAD_RECORDS], range(1 + self.skip_lines, 2**31))
        yield self._only_rows(pl.DataFrame(records[start:], dict.fromkeys(names, pl.String), orient="row"))

    def _lay_out(self, head: Sequence[Record], lines: Sequence[int]) -> tuple[list[str], int]:
        try:
            layout = find_layout(head, self.expected, self.headed)
            names = column_names(layout.header)
        except Unclear as error:
            raise ValueError(f"on line {lines[error.record]:,}, {error}" if error.record else error) from None
        self.header = self.header or layout.header
        self.passed_over += layout.passed_over + Counter(title=self.skip_lines)
        return names, layout.start

    def _only_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Without blank rows, and without the header where files were joined."""
        first, keys = frame.to_series(), [name_key(name) for name in frame.columns]
        spellings = [case(name) for name in frame.columns for case in (str, str.lower, str.upper)]
        suspects = first.str.strip_chars().is_in(["", *spellings, *(f"\ufeff{name}" for name in spellings)])
        if not suspects.any():
            return frame
        blank = frame.select(pl.all_horizontal(pl.all().str.strip_chars() == "")).to_series().to_numpy(writable=True)
        self.passed_over["blank"] += int(blank.sum())
        named = frame.select(pl.sum_horizontal(pl.all().str.strip_chars().is_in(spellings))).to_series()
        for row in (suspects & (named > 0)).arg_true() if self.headed else ():
            found = [
                name_key(cell.removeprefix("\ufeff")) or key for cell, key in zip(frame.row(row), keys, strict=True)
            ]
            if found != keys and sorted(found) == sorted(keys):
                raise ValueError(
                    f"a second header, {', '.join(frame.row(row))}, has another order. Split the file there"
                )
            blank[row] = found == keys
            self.passed_over["repeated header"] += found == keys
        return frame.filter(~blank)


def without_totals(table: pl.DataFrame) -> pl.DataFrame:
    last = [cell for cell in table.row(-1) if cell not in ("", None)]
    if last and _TOTAL.fullmatch(str(last[0]).strip()) and len(last) < table.width:
        note(f"Left out the last row, {last[0]!r}: it sums up the others.")
        return table[:-1]
    return table


def _parquet(path: Path) -> Iterator[pl.DataFrame]:
    from pyarrow.parquet import ParquetFile

    for part in parquet_files(path) if path.is_dir() else [path]:
        file = ParquetFile(part, buffer_size=2**16, pre_buffer=False)
        # Hive and Spark keep some columns in the names of folders, as key=value.
        pairs = (unquote(name).partition("=") for name in part.relative_to(path).parts[:-1])
        keys = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, sign, value in pairs if sign}
        added = [
            pl.lit(value, pl.String).alias(key) for key, value in keys.items() if key not in file.schema_arrow.names
        ]
        batches = file.iter_batches(max(1024, BATCH_CELLS // len(file.schema_arrow)))
        for batch in batches if file.metadata.num_rows else [file.schema_arrow.empty_table()]:
            yield from_arrow(batch).with_columns(added)


def _json_lines(path: Path) -> Iterator[pl.DataFrame]:
    # Every line has a say in the columns, since a key may first appear late.
    with path.open("rb") as file:
        yield from pl.scan_ndjson(file, infer_schema_length=None).collect_batches()


def _cell_text(cell: Any) -> str:
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
