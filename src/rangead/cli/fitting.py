"""`rangead fit`."""

from pathlib import Path
from typing import Any

import numpy as np

from rangead.cli.guards import inspect_guard, show
from rangead.files import CellReader, Spelling, TableFile, name_key, without_totals
from rangead.fitting import Settings
from rangead.series.fitting import fit_series
from rangead.support.notes import note
from rangead.tables.fitting import concatenate, fit_table, sample_rows
from rangead.tables.guard import RowGuard
from rangead.tables.training import TableOptions


def fit_file(
    file: TableFile,
    output: Path,
    target: str | None,
    time: str | None,
    ignore_and_keep: tuple[list[str], list[str]],
    settings: Settings,
    as_json: bool,
) -> None:
    cells = CellReader(Spelling())
    tables = file.batches(cells, [name for name in (target, time) if name], "Reading")
    # One pass over a sample is many times quicker than a second pass over a large file.
    sample = None if time else sample_rows(tables, 0, 0, settings)
    parts = list(tables) if sample is None else [sample.whole(concatenate)[0]] if sample.seen else []
    table: Any = concatenate(parts) if parts else ()
    if not len(table):
        raise ValueError(f"{file.path} has a header and no rows.")
    if sample and len(table) < sample.seen:
        note(f"Fitted on a random {len(table):,} of the {sample.seen:,} rows.")
    table, known = without_totals(table), set(map(name_key, table.columns))
    # Commas separate names, unless a column has them in its own.
    ignore, keep = (
        tuple(part.strip() for name in names for part in ([name] if name_key(name) in known else name.split(",")))
        for names in ignore_and_keep
    )
    options = TableOptions(ignore=ignore, keep=keep)
    fitted = (
        fit_series(table, time, settings, options, cells)
        if time
        else fit_table(table, target, settings, options, cells)
    )
    RowGuard.of(fitted).save(output)
    inspect_guard(output, as_json)


def fit_onnx_file(model: Path, data: Path, output: Path, settings: Settings, as_json: bool) -> None:
    from rangead.onnx.monitor import OnnxMonitor

    if data.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"With --model, {data} must be a .npy file, or a .npz with an array for each input.")
    arrays = np.load(data, mmap_mode="r")
    monitor = OnnxMonitor.fit(model, arrays if isinstance(arrays, np.ndarray) else dict(arrays), **settings.options)
    monitor.export_onnx(output) if output.suffix.lower() == ".onnx" else monitor.save(output)
    show("onnx", monitor.source.plan, monitor.detector, settings, as_json=as_json)
