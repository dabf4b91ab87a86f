"""Learning a table's columns and network from a sample, before the fit loop reads all rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from rangead.files import CellReader, listed, select
from rangead.fitting import (
    MAX_HELD_OUT,
    Fitted,
    Sample,
    Settings,
    Split,
    fit_source,
    held_out_count,
    numbered,
    rows_needed,
    split_rows,
    with_share_flagged,
)
from rangead.support import cluster
from rangead.support.notes import note
from rangead.tables.columns import NUMBER, Column, raw_values
from rangead.tables.inference import columns_of, with_counts
from rangead.tables.network import Network
from rangead.tables.scaling import Scaling, learn_scaling, unchanged
from rangead.tables.source import NetworkSource, Rows, TableSource, tables_of
from rangead.tables.targets import Lesson, lesson_of
from rangead.tables.training import TableOptions, Target, build_network, watch_mlp

# More rows than these, or than hold these values, do not improve the scaling or the network.
SAMPLE_ROWS, SAMPLE_VALUES, FEWEST_SAMPLE_ROWS = 50_000, 2**23, 2000


def sample_size(columns: int) -> int:
    return min(SAMPLE_ROWS, max(FEWEST_SAMPLE_ROWS, SAMPLE_VALUES // max(columns, 1)))


def sample_rows(tables: Iterable[Any], first: int, spare: int, settings: Settings) -> Sample:
    """Of frames or arrays: enough to learn from, and `spare` more."""
    sample = Sample(0, settings.seed, _take)
    for table, numbers in numbered(tables, first):
        sample.size = max(sample_size(table.shape[1]) + spare, 2 * rows_needed(settings))
        sample.add(table, numbers)
    return sample


def concatenate(tables: list[Any]) -> Any:
    return (
        np.vstack(tables)
        if isinstance(tables[0], np.ndarray)
        else pl.concat(tables, how="vertical_relaxed", rechunk=True)
    )


def fit_table(
    data: Any, y: pl.Series | str | None, settings: Settings, options: TableOptions, cells: CellReader, mlp: Any = None
) -> Fitted:
    """`data` is an array, a frame or a Ray dataset. `mlp` is a network to guard, instead of a new one."""
    data, spare = cluster.settled(data), max(MAX_HELD_OUT, rows_needed(settings))
    sample = cluster.gather(
        data, lambda shard, first: sample_rows(tables_of(shard, cells, (), ""), first, spare, settings), Sample.merge
    )
    held = held_out_count(sample.seen, settings)
    table, numbers = sample.whole(concatenate)
    split = split_rows(len(numbers), held, settings.seed)
    labels = select(table, [y])[y] if isinstance(y, str) else y if y is None else y[numbers]
    table = table.drop(labels.name) if isinstance(y, str) and labels is not None else table
    if named := isinstance(table, pl.DataFrame):
        header = table.columns
        columns, left_out = (
            ([Column(name, NUMBER) for name in header], []) if mlp else columns_of(table, options, cells)
        )
        columns = [with_counts(column, table[column.name][split.training], cells) for column in columns]
        raw = raw_values(columns, table, cells)
    else:
        raw, header, left_out = table, [f"x{i}" for i in range(table.shape[1])], []
        gaps = np.isnan(raw).any(axis=0).tolist()
        columns = [Column(name, NUMBER, gap) for name, gap in zip(header, gaps, strict=True)]
    split = without_unreadable(raw, columns, split, takes_gaps=mlp is None)
    scaling, network, target = learn_network(
        raw, columns, split, lambda rows: lesson_of(labels, options.task, cells, rows), settings, options, mlp
    )
    source = TableSource(
        tuple(columns), tuple(left_out), cells.settled(), options, scaling, network, target, tuple(header), named
    )
    aside = np.delete(numbers, split.training)
    return fit_rows(source, data, Rows(raw), split, aside, settings, cells)


def without_unreadable(raw: np.ndarray, columns: Sequence[Column], split: Split, takes_gaps: bool = True) -> Split:
    unreadable = np.isinf(raw) if takes_gaps else ~np.isfinite(raw)
    if not unreadable.any():
        return split
    usable, names = (~unreadable.any(axis=1), [column.name for column in columns for _ in column.levels])
    culprits = listed(list(dict.fromkeys(np.array(names, object)[unreadable.any(axis=0)])))
    message = f"Left out {(~usable).sum():,} rows with an unreadable or infinite value in {culprits}."
    training, held_out = (rows[usable[rows]] for rows in (split.training, split.held_out))
    if not (len(training) and len(held_out)):
        raise ValueError(f"Too few rows are left to fit on. {message}")
    note(message)
    return Split(training, held_out)


def learn_network(
    raw: np.ndarray,
    columns: Sequence[Column],
    split: Split,
    lesson: Callable[[np.ndarray], Lesson],
    settings: Settings,
    options: TableOptions,
    mlp: Any = None,
) -> tuple[Scaling, Network, Target | None]:
    sample = split.training[: sample_size(raw.shape[1])]
    scaling = unchanged(raw.shape[1]) if mlp else learn_scaling(raw[sample], columns)
    inputs = scaling.apply(raw[sample])
    if mlp:
        return scaling, *watch_mlp(mlp, inputs, settings)
    target, wanted = lesson(sample)
    classes = len(target.classes) if target else 0
    return scaling, build_network(inputs, wanted, classes, settings, options), target


def fit_rows(
    source: NetworkSource,
    data: Any,
    sample: Rows,
    split: Split,
    aside: np.ndarray,
    settings: Settings,
    cells: CellReader,
) -> Fitted:
    """`split` is of the `sample`. The rows of `data` with the numbers `aside` teach nothing."""
    vary = bool(np.ptp(source.column_values(sample[split.training[:1000]]), axis=0).any())
    fitted = fit_source(source, data, settings, sample[split.held_out], aside=aside, inputs_vary=vary)
    detector = fitted.detector
    if settings.contamination:  # as in scikit-learn, a share of the rows that were given
        features = map(source.features, source.pieces(sample))
        detector = with_share_flagged(detector, source, features, settings.contamination)
    return replace(fitted, source=replace(source, spelling=cells.remembered()), detector=detector)


def _take(table: Any, rows: np.ndarray) -> Any:
    if isinstance(table, np.ndarray):
        return table[rows]
    # Rebuilt from its values, a sampled text column lets go of the whole batch's memory.
    return table if rows.all() else table.filter(rows).with_columns(pl.col(pl.String) + "")
