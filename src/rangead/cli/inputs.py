"""Opening a saved guard of any kind, and reading the files that a user names as that guard takes them."""

import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rangead.api import load
from rangead.detector import Report
from rangead.files import CellReader, Spelling, TableFile, listed, name_key, select
from rangead.files.opening import open_bytes, rereadable
from rangead.format import archive
from rangead.guard import Guard
from rangead.tables.guard import RowGuard, beside

ARRAYS, LINES, LINES_AT_ONCE = (".npy", ".npz"), {".txt", ".log"}, 4096
Scored = Iterator[tuple[pl.DataFrame, Report[np.ndarray]]]


def open_guard(path: Path, model: str | None) -> Any:
    kind = archive.kind_of(path)
    if kind not in ("table", "series", "images", "texts", "onnx"):
        raise ValueError(f"{path} is not a guard that the commands can run. Open it in Python, with rangead.load.")
    if kind == "onnx" and not model:
        raise ValueError(f"{path} guards an ONNX model. Pass that with --model.")
    if kind in ("table", "series") and model:
        raise ValueError(f"{path} has a network of its own, so it takes no --model.")
    return RowGuard.load(path) if kind == "table" else load(path, model)


def data_for(guard: Guard[Any], file: TableFile, peek: Callable[[pl.DataFrame], Any] = len) -> Any:
    """`peek` is shown each frame from which texts are taken."""
    source: Any = guard.source
    if source.kind == "texts":
        return texts_in(file, source.texts.column, peek)
    return model_inputs(file) if source.kind == "onnx" else file.paths if source.kind == "images" else file


def scored(guard: Any, file: Any, masks: Path | None) -> Scored:
    """The inputs as rows, with their verdicts beside them."""
    kind = guard.source.kind
    if kind == "images":
        return guard.scored(file.paths, masks)
    if masks:
        raise ValueError("--masks is for a guard of images.")
    if kind == "texts":
        frames = text_frames(file, guard.source.texts.column)
        return (_with_verdict(frame, guard.report(texts).numpy()) for frame, texts in frames)
    if kind == "onnx":
        report = guard.report(model_inputs(file))
        return iter([_with_verdict(pl.DataFrame({"input": np.arange(len(report))}), report)])
    return guard.scored(file)


def model_inputs(file: TableFile) -> Any:
    data, *others = file.paths
    if others or data.suffix.lower() not in ARRAYS:
        raise ValueError(
            f"For an ONNX model, {data} must be one .npy file, or one .npz with an array for each input. "
            "Only a guard that was fitted on images takes images."
        )
    arrays = np.load(data, mmap_mode="r")
    return arrays if isinstance(arrays, np.ndarray) else dict(arrays)


def texts_in(file: TableFile, column: str | None, peek: Callable[[pl.DataFrame], Any] = len) -> Iterator[str]:
    for frame, texts in text_frames(file, column):
        peek(frame)
        yield from texts


def text_frames(file: TableFile, column: str | None) -> Iterator[tuple[pl.DataFrame, list[str]]]:
    """A plain file has a text on each line. A table has them in this `column`, its only one, or one called "text"."""
    if all(
        LINES & {suffix.lower() for suffix in path.suffixes} or (not path.suffix and not column) for path in file.paths
    ):
        lines = _lines(file)
        yield pl.DataFrame(schema={"text": pl.String}), []
        yield from (
            (pl.DataFrame({"text": part}), part) for part in iter(lambda: list(islice(lines, LINES_AT_ONCE)), [])
        )
        return
    for frame in file.batches(CellReader(Spelling()), [column or "text"], "Reading"):
        if not (column or frame.width == 1 or "text" in map(name_key, frame.columns)):
            raise ValueError(f"Name the column that has the texts with --column: one of {listed(frame.columns)}.")
        name = column or (frame.columns[0] if frame.width == 1 else "text")
        yield frame, select(frame, [name])[name].cast(pl.String).fill_null("").str.strip_chars().to_list()


def _lines(file: TableFile) -> Iterator[str]:
    for path in file.paths:
        is_empty = True
        try:
            with rereadable(path) as readable, io.TextIOWrapper(open_bytes(readable), file.encoding) as lines:
                for line in islice(lines, file.skip_lines, None):
                    text = line.lstrip("\ufeff").strip()
                    file.passed_over["blank"] += not text
                    is_empty &= not text
                    yield from [text] * bool(text)
        except UnicodeError as error:
            raise ValueError(f"Cannot read {path}: {error}. Save it as UTF-8, or pass --encoding.") from error
        if is_empty:
            raise ValueError(f"Cannot read {path}: it is empty.")


def _with_verdict(frame: pl.DataFrame, report: Report[np.ndarray]) -> tuple[pl.DataFrame, Report[np.ndarray]]:
    verdict = dict(score=report.score, p_value=report.p_value, is_anomaly=report.is_anomaly)
    return beside(frame, pl.DataFrame(verdict)), report
