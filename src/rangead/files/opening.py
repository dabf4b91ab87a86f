"""From what the user names to streams of bytes, and what kind of file each holds."""

import glob
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa

EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
STANDARD_INPUT = Path("-")
# By their first bytes, since standard input has no suffix and a suffix may be wrong.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_KINDS = {
    b"PAR1": "Parquet", b"PK\x03\x04": "a workbook", b"\xd0\xcf\x11\xe0": "a workbook", b'{"': "JSON Lines",
    b"[{": "JSON", b"[[": "JSON", b"<?xml": "XML", b"<!DOCTYPE": "HTML", b"<html": "HTML", b"%PDF": "a PDF",
    b"SQLiteformat": "an SQLite database", b"ARROW1": "Arrow IPC", b"\x93NUMPY": "a NumPy array",
}  # fmt: skip


def expand(names: Sequence[Path]) -> list[Path]:
    """With each pattern replaced by the files that match it, for shells that leave that to us."""
    paths = []
    for name in names:
        literal = name.exists() or name == STANDARD_INPUT
        if not (found := [name] if literal else sorted(map(Path, glob.glob(str(name), recursive=True)))):  # noqa: PTH207
            raise FileNotFoundError(f"{name} does not exist.")
        paths += found
    return paths


def parquet_files(folder: Path) -> list[Path]:
    """As in Arrow's datasets, a name that starts with a dot or an underscore is no part of the data."""
    files = (path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (*PARQUET, "") and path.is_file())
    if not (found := [path for path in files if not any(part[0] in "._" for part in path.relative_to(folder).parts)]):
        raise ValueError(f"The folder {folder} has no Parquet files.")
    return found


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """The path itself or, for standard input and pipes, a temporary copy."""
    if path != STANDARD_INPUT and (path.is_file() or path.is_dir()):
        yield path
        return
    opened = nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb")
    with opened as source, tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder) / "input").open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def open_bytes(path: Path) -> Any:
    """Decompressed as they are read."""
    with path.open("rb") as file:
        start = file.read(4)
    return pa.input_stream(path, next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None))


def kind_of(path: Path) -> str:
    if path.is_dir():
        return "Parquet"
    with open_bytes(path) as stream:
        start = b"".join(stream.read(256).removeprefix(b"\xef\xbb\xbf").split())
    return next((kind for magic, kind in _KINDS.items() if start.startswith(magic)), "text")
