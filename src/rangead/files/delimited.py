"""Streaming a CSV or TSV file. Arrow parses it; this finds its separator and refuses doubtful quotes."""

import csv
import io
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from rangead.files.layout import HEAD_RECORDS, Record, swallows_rows, usual_width
from rangead.files.opening import open_bytes

SEPARATORS = ",;\t|"
# Arrow reads 32 blocks ahead, so they are small, and several make a batch. A row must fit in one.
BLOCK_BYTES, BATCH_BLOCKS = 2**20, 4


class DelimitedFile:
    """`multiline` says that quoted cells do span lines, however much these look like rows."""

    def __init__(self, path: Path, encoding: str, skip_lines: int, multiline: bool) -> None:
        self.path, self.encoding, self.skip_lines, self.multiline = path, encoding, skip_lines, multiline
        with self._text() as text:
            start = text.read(BLOCK_BYTES)
        if "\0" in start:
            raise UnicodeError("it has NUL bytes, so it is not UTF-8 text")
        # Excel needs a byte-order mark to read UTF-8.
        self.marked = start.startswith("\ufeff") or not encoding.lower().startswith("utf")
        lines = io.StringIO(start.removeprefix("\ufeff"), newline="").readlines()[skip_lines:]
        csv.field_size_limit(2**31 - 1)  # rows have a limit of ours, with a clearer message
        self.separator = max(SEPARATORS, key=lambda separator: _regularity(lines, separator))
        with closing(self._records()) as records:
            head = list(islice(records, HEAD_RECORDS + 1))
        self.head = [record for record, _ in head[:HEAD_RECORDS]]
        self.lines = [line for _, line in head]  # on which each of those records starts

    def frames(self, names: list[str], start: int) -> Iterator[pl.DataFrame]:
        """The records from number `start` on. A blank line is a row of empty cells."""
        from pyarrow import csv as arrow

        if any(self._is_doubtful(record) for record in self.head[:start]):
            raise ValueError(self._first_fault(len(names), start))
        if start >= len(self.lines):
            return
        blank, skipped = [], self.lines[start] - 1

        def ragged(row: Any) -> str:
            blank.append(row)
            return "error" if row.text.strip(f" \t{self.separator}") else "skip"

        reading = arrow.ReadOptions(
            use_threads=False, block_size=BLOCK_BYTES, skip_rows=skipped, column_names=names, encoding=self.encoding
        )
        parsing = arrow.ParseOptions(
            delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=ragged
        )
        as_text = arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            with open_bytes(self.path) as stream, arrow.open_csv(stream, reading, parsing, as_text) as reader:
                while blocks := list(islice(reader, BATCH_BLOCKS)):
                    frame = pl.DataFrame(pa.Table.from_batches(blocks)).rechunk()
                    if any(map(self._is_doubtful, _with_line_breaks(frame, blocks))):
                        raise ValueError(self._first_fault(len(names), start))
                    yield frame
        except pa.ArrowInvalid as error:
            raise ValueError(self._first_fault(len(names), start) or error) from error
        yield pl.DataFrame({name: [""] * len(blank) for name in names}, dict.fromkeys(names, pl.String))

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, newline="")

    def _records(self) -> Any:
        """Each record, and the line on which it starts."""
        with self._text() as text:
            lines = (line.removeprefix("\ufeff") for line in islice(text, self.skip_lines, None))
            reader, line = csv.reader(lines, delimiter=self.separator), self.skip_lines + 1
            for record in reader:
                yield record, line
                line = self.skip_lines + reader.line_num + 1

    def _is_doubtful(self, record: Record) -> bool:
        return not self.multiline and swallows_rows(record, self.separator)

    def _first_fault(self, width: int, start: int) -> str | None:
        """Arrow does not count lines, so after a failure the file is read again to find the place."""
        for number, (record, line) in enumerate(self._records()):
            if self._is_doubtful(record):
                return (
                    f"a quote in the row on line {line:,} is never closed, or takes in lines that look like rows. "
                    "Remove the stray quote or, if those lines are one cell, pass --multiline"
                )
            if sum(len(cell.encode()) + 1 for cell in record) > BLOCK_BYTES:
                return f"the row on line {line:,} is over {BLOCK_BYTES // 2**20} MB long. Shorten it, or use Parquet"
            if number >= start and len(record) != width and "".join(record).strip():
                return f"line {line:,} has {len(record)} cells, and the table has {width} columns"
        return None


def _with_line_breaks(frame: pl.DataFrame, blocks: list[Any]) -> list[Any]:
    """The rows that have any. Searching the bytes first is many times quicker than asking each cell."""
    texts = (column.buffers()[2].to_pybytes() for block in blocks for column in block.columns)
    if not any(b"\n" in text or b"\r" in text for text in texts):
        return []
    return frame.filter(pl.any_horizontal(pl.all().str.contains("[\r\n]"))).rows()


def _regularity(lines: list[str], separator: str) -> tuple[bool, int, int]:
    """The right separator splits the header too, so it gives the most rows of one width."""
    records = list(islice(csv.reader(lines, delimiter=separator), HEAD_RECORDS))
    width = usual_width(records)
    alike = [record for record in records if len(record) == width]
    # In a single column, commas are decimal marks: the header has none.
    headed = len(alike) == len(records) or not all(cell.strip(" -").isdigit() for cell in next(iter(alike), ()))
    return width > 1 and headed, len(alike), width
