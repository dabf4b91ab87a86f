"""A command's input file, and the rule that no command overwrites one."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from rangead.core.progress import track
from rangead.tabular.cells import Spelling
from rangead.tabular.reading import TableFile


class Source:
    def __init__(
        self,
        path: Path,
        encoding: str,
        sheet: str | None,
        decimal: str | None,
        day_first: bool | None,
    ) -> None:
        self.file = TableFile(path, encoding, sheet)
        self.spelling = Spelling(decimal, day_first)

    def batches(self, action: str, expected: Sequence[str] = ()) -> Iterator[pl.DataFrame]:
        self.file.expected = expected
        for batch in track(self.file.batches(), action, len):
            if self.file.separator == ";":  # such files come from places that write 1.234,5
                self.spelling.usual_decimal = None
            yield batch
        if self.file.blank_rows:
            note(f"Passed over {self.file.blank_rows:,} rows with no cell filled.")

    def whole(self, action: str, expected: Sequence[str] = ()) -> pl.DataFrame:
        return pl.concat(self.batches(action, expected), how="vertical_relaxed")


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def check_output(output: Path | None, *inputs: Path | None) -> None:
    if output is None:
        return
    if not output.resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {output}: its folder does not exist.")
    for own in inputs:
        if own and own.exists() and output.exists() and output.samefile(own):
            raise ValueError(f"{output} is an input of this command. Write to another file.")
        if (
            own
            and own.is_dir()
            and output.resolve().is_relative_to(own.resolve())
            and output.suffix in ("", ".parquet", ".pq")
        ):
            raise ValueError(f"{output} is inside the input folder {own}. Write it elsewhere.")
