"""`rangead fit`."""

from pathlib import Path
from typing import Any

from rangead.cli.guards import inspect_guard, show
from rangead.cli.inputs import model_inputs, texts_in
from rangead.files import CellReader, Spelling, TableFile, name_key, without_totals
from rangead.fitting import Settings
from rangead.series.fitting import fit_series
from rangead.support.notes import note
from rangead.tables.fitting import concatenate, fit_table, sample_rows
from rangead.tables.guard import RowGuard
from rangead.tables.training import TableOptions


def fit_file(
    file: TableFile,
    known: TableFile | None,
    output: Path,
    target: str | None,
    series: tuple[str | None, str | None],
    about_columns: tuple[list[str], ...],
    settings: Settings,
    as_json: bool,
) -> None:
    cells, (time, by) = CellReader(Spelling()), series
    tables = file.batches(cells, [name for name in (target, *(time or "").split(","), by) if name], "Reading")
    # One pass over a sample is many times quicker than a second pass over a large file.
    sample = None if time else sample_rows(tables, 0, 0, settings)
    parts = list(tables) if sample is None else [sample.whole(concatenate)[0]] if sample.seen else []
    table: Any = concatenate(parts) if parts else ()
    if not len(table):
        raise ValueError(f"{file.paths[0]} has a header and no rows.")
    if sample and len(table) < sample.seen:
        note(f"Fitted on a random {len(table):,} of the {sample.seen:,} rows.")
    table, present = without_totals(table), set(map(name_key, table.columns))
    # Commas separate names, unless a column has them in its own.
    ignore, keep = (
        tuple(part.strip() for name in names for part in ([name] if name_key(name) in present else name.split(",")))
        for names in about_columns[:2]
    )
    kinds, missing = dict[str, Any](map(_pair, about_columns[2])), dict[str, list[str]]()
    for name, value in map(_pair, about_columns[3]):
        missing.setdefault(name, []).extend([value] if value else [])
    options = TableOptions.of(ignore, keep, kinds, missing)
    if passed_over := file.passed_over_text():
        note(passed_over)
    # It is read by a reader of its own, so that its spelling does not become the guard's.
    anomalies = known and concatenate(list(known.batches(CellReader(Spelling()), table.columns, "Reading anomalies")))
    if time:
        fitted = fit_series(table, time, by, settings, options, cells, anomalies)
    else:
        fitted = fit_table(table, target, settings, options, cells, anomalies=anomalies)
    RowGuard.of(fitted).save(output)
    inspect_guard(output, as_json)


def fit_onnx_file(
    model: str, file: TableFile, known: TableFile | None, output: Path, settings: Settings, as_json: bool
) -> None:
    from rangead.onnx.monitor import OnnxMonitor

    monitor = OnnxMonitor.fit(model, model_inputs(file), anomalies=known and model_inputs(known), **settings.options)
    monitor.export_onnx(output) if output.suffix.lower() == ".onnx" else monitor.save(output)
    show("onnx", monitor.source.plan, monitor.detector, settings, as_json=as_json)


def fit_image_files(
    file: TableFile, known: TableFile | None, output: Path, settings: Settings, as_json: bool, **about_model: Any
) -> None:
    from rangead.images.guard import ImageGuard

    ImageGuard.fit(file.paths, anomalies=known and known.paths, **about_model, **settings.options).save(output)
    inspect_guard(output, as_json)


def fit_text_file(
    model: str,
    column: str | None,
    file: TableFile,
    known: TableFile | None,
    output: Path,
    settings: Settings,
    as_json: bool,
) -> None:
    from rangead.apps.texts import TextMonitor

    anomalies = known and texts_in(known, column)
    TextMonitor.of_texts(model, texts_in(file, column), column, anomalies=anomalies, **settings.options).save(output)
    inspect_guard(output, as_json)


def _pair(option: str) -> tuple[str, str]:
    name, sign, value = option.rpartition("=")
    if not sign:
        raise ValueError(f"Expected COLUMN=VALUE, got {option!r}.")
    return name, value
