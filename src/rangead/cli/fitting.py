"""`rangead fit`."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from rangead.cli.guards import inspect_guard
from rangead.cli.source import Source, note
from rangead.core import archive
from rangead.core.extras import require
from rangead.core.settings import Settings
from rangead.core.threshold import rows_needed
from rangead.series.fitting import fit_series
from rangead.tabular.fitting import Recipe, fit_table, sample_size
from rangead.tabular.schema import find_column, select

_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt):?")


def fit_file(
    source: Source,
    output: Path,
    target: str | None,
    time: str | None,
    ignore: list[str],
    keep: list[str],
    settings: Settings,
    as_json: bool,
) -> None:
    notes: list[str] = []
    known = [name for name in (target, time) if name]
    table = (
        source.whole("Reading", known)
        if time
        else _sample(source.batches("Reading", known), settings, notes)
    )
    if not len(table):
        raise ValueError(f"{source.file.path} has a header and no rows.")
    last = [cell for cell in table.row(-1) if cell not in ("", None)]
    if last and _TOTAL.fullmatch(str(last[0]).strip()) and len(last) < table.width:
        table = table[:-1]
        notes.append(f"Left out the last row, {last[0]!r}: it sums up the others.")
    recipe = Recipe(settings, ignore=_names(ignore, table), keep=_names(keep, table))
    if time:
        archive.write(output, "series", fit_series(table, time, recipe, source.spelling, notes))
    else:
        labels = select(table, [target])[target] if target else None
        features = table if labels is None else table.drop(labels.name)
        model = fit_table(features, labels, recipe, source.spelling, notes)
        if target and not model.target:
            notes.append(f"{target!r} has one value only, so there is nothing to learn from it.")
        archive.write(output, "table", model)
    for message in notes:
        note(message)
    inspect_guard(output, as_json)


def fit_onnx_file(model: Path, data: Path, output: Path, settings: Settings, as_json: bool) -> None:
    require("onnx", "onnx", "onnxruntime")
    from rangead.cli.guards import show
    from rangead.onnx.monitor import fit_onnx

    if data.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(
            f"With --model, {data} must be a .npy file, or a .npz with an array for each input."
        )
    arrays = np.load(data, mmap_mode="r")
    monitor = fit_onnx(
        model, arrays if isinstance(arrays, np.ndarray) else dict(arrays), None, None, settings
    )
    monitor.export_onnx(output) if output.suffix.lower() == ".onnx" else monitor.save(output)
    show("onnx", monitor.detector, str(monitor), {}, as_json)


def _names(given: list[str], table: pl.DataFrame) -> list[str]:
    """Commas separate names, unless a column has them in its own."""
    return [
        part.strip()
        for own in given
        for part in ([own] if find_column(own, table.columns) else own.split(","))
    ]


def _sample(batches: Iterable[pl.DataFrame], settings: Settings, notes: list[str]) -> pl.DataFrame:
    """Every row or, past the budget, a uniform sample in the file's order."""
    random, rows, limit = np.random.default_rng([settings.seed, 2]), 0, 1.0
    kept, keys = pl.DataFrame(), np.empty(0)
    for batch in batches:
        budget = max(sample_size(batch.width), 2 * rows_needed(settings))
        drawn = random.random(len(batch))
        # Rebuilt from its values, a sampled text column lets go of the whole batch's memory.
        batch = batch.filter(drawn < limit).with_columns(pl.col(pl.String) + "")
        kept = pl.concat([kept, batch], how="vertical_relaxed") if kept.width else batch
        keys, rows = np.concatenate([keys, drawn[drawn < limit]]), rows + len(drawn)
        if len(keys) > budget:
            limit = np.partition(keys, budget)[budget]
            kept, keys = kept.filter(keys < limit).rechunk(), keys[keys < limit]
    if len(kept) < rows:
        notes.append(f"Fitted on a random {len(kept):,} of the {rows:,} rows.")
    return kept
