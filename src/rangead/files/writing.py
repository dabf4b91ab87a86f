"""Streaming frames into a CSV, TSV, Parquet, JSON Lines or Excel file, atomically."""

import codecs
import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import polars as pl

from rangead.files.opening import EXCEL, PARQUET
from rangead.files.reading import TableFile
from rangead.support.atomic import atomic_path

EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS = 1_048_575, 16_384, 32_767
# What a spreadsheet would run, and the signed numbers and lone signs that it would not.
_FORMULA = r"^\s*[=+@-]|^[\t\r]"
_HARMLESS = r"^ *([+-]+|[+-] ?[$€£]?([\d.,' ]*\d[.,]?([eE][+-]?\d+)?|inf|Inf|Infinity) ?[%$€£]?) *$"


def write_table(frames: Iterable[pl.DataFrame], path: Path | None, source: TableFile, extends: bool = True) -> None:
    """In the style of `source`, and under its header if the frames extend its own. With no path, CSV is printed."""
    if path is None:
        sys.stdout.flush()
        _write_csv(frames, sys.stdout.buffer, "", source, extends)
        return
    suffix = writable_suffix(path)
    with atomic_path(path) as draft, draft.open("wb") as file:
        if suffix in PARQUET:
            _write_parquet(frames, file)
        elif suffix in EXCEL:
            _write_excel(frames, file)
        elif suffix == ".jsonl":
            for frame in frames:
                file.write(frame.write_ndjson().encode())
        else:
            _write_csv(frames, file, suffix, source, extends)


def writable_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) in (*EXCEL[1:], ".gz", ".zst", ".zip", ".json"):
        raise ValueError(f"Cannot write {suffix} files. Use .csv, .tsv, .parquet, .xlsx or .jsonl.")
    return suffix


def as_text(cells: pl.Series) -> pl.Series:
    """Put an apostrophe before each cell that a spreadsheet would run as a formula."""
    # Few cells start with a sign, and the negative numbers among them parse quickly.
    suspects = cells.filter(cells.str.contains(_FORMULA))
    suspects = suspects.filter(suspects.cast(pl.Float64, strict=False).is_null())
    formulas = suspects.filter(~suspects.str.contains(_HARMLESS)).unique()
    return cells.replace(formulas, "'" + formulas) if len(formulas) else cells


def _write_csv(frames: Iterable[pl.DataFrame], file: IO[bytes], suffix: str, source: TableFile, extends: bool) -> None:
    for index, frame in enumerate(frames):
        if not index:  # only now has the source been opened
            given = source.separator or ","
            separator = "\t" if suffix == ".tsv" else "," if (suffix, given) == (".csv", "\t") else given
            decimal_comma = source.cells.decimal == ","
            file.write(codecs.BOM_UTF8 * (source.marked and bool(suffix)))
            header = source.header * extends
            names = _for_csv(pl.Series([*header, *frame.columns[len(header) :]]))
            _append(names.to_frame().transpose(), file, separator, False)
        if not extends:  # our own times are written as a spreadsheet reads them
            frame = frame.with_columns(pl.col(pl.Datetime).dt.strftime("%F %T%.f"))
        _append(pl.DataFrame([_for_csv(column) for column in frame]), file, separator, decimal_comma)


def _for_csv(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
        column = pl.Series(column.name, [cell if cell is None else str(cell) for cell in column.to_list()], pl.String)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    column = as_text(column.cast(pl.String))
    return column.set(column == "", None) if (column == "").any() else column


def _append(frame: pl.DataFrame, file: IO[bytes], separator: str, decimal_comma: bool) -> None:
    buffer = io.BytesIO()
    frame.write_csv(buffer, include_header=False, separator=separator, decimal_comma=decimal_comma)
    file.write(buffer.getbuffer())


def _write_parquet(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    from pyarrow import types
    from pyarrow.parquet import ParquetWriter

    tables = (frame.to_arrow() for frame in frames)
    first = next(tables)
    # Trying a dictionary on floats takes longer than scoring them.
    repetitive = [field.name for field in first.schema if not types.is_floating(field.type)]
    with ParquetWriter(file, first.schema, use_dictionary=repetitive) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


def _write_excel(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    from xlsxwriter import Workbook

    options = {"constant_memory": True, "remove_timezone": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    # In memory, so that a full disk shows as our own file's error and not as a half-closed zip file's.
    with Workbook(packed := io.BytesIO(), options) as book:
        sheet, written = book.add_worksheet("scores"), 0
        for frame in frames:
            rows = frame.rows() if written else [frame.columns, *frame.rows()]
            if written + len(rows) > EXCEL_ROWS + 1 or frame.width > EXCEL_COLUMNS:
                limits = f"{EXCEL_ROWS:,} rows and {EXCEL_COLUMNS:,} columns"
                raise ValueError(f"An Excel sheet holds {limits}. Write .csv or .parquet instead.")
            for number, row in enumerate(rows, written):
                for index, cell in enumerate(row):
                    _write_cell(sheet, number, index, cell)
            written += len(rows)
    file.write(packed.getbuffer())


def _write_cell(sheet: Any, row: int, column: int, cell: Any) -> None:
    if isinstance(cell, str | list | dict | bytes) or (isinstance(cell, int | float) and not abs(cell) < 1e15):
        cell = str(cell)
        if len(cell) > EXCEL_CHARACTERS:
            raise ValueError(f"Row {row} has a cell too long for Excel. Write .csv or .parquet instead.")
        # Text becomes a number only if nothing is lost, as the zeros of "007" would be.
        if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?", cell) and repr(float(cell)).removesuffix(".0") == cell:
            sheet.write_number(row, column, float(cell))
        elif cell:
            sheet.write_string(row, column, cell)
    elif cell is not None:
        sheet.write(row, column, cell)
