"""Learning a table's columns and network from a sample, before the fit loop reads all rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from rangead.files import CellReader, listed, select
from rangead.fitting import (
    MAX_HELD_OUT,
    Fitted,
    Held,
    Sample,
    Settings,
    Split,
    fit_source,
    known_rows,
    numbered,
    rows_needed,
    split_rows,
    take_turn,
    with_share_flagged,
)
from rangead.support import cluster
from rangead.support.notes import note, silenced
from rangead.tables.checks import Check
from rangead.tables.columns import NUMBER, Column, blanked, raw_values, stand_ins_of
from rangead.tables.inference import Schema, infer
from rangead.tables.missing import with_missing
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
    data: Any,
    y: pl.Series | str | None,
    settings: Settings,
    options: TableOptions,
    cells: CellReader,
    mlp: Any = None,
    anomalies: Any = None,
) -> Fitted:
    """`data` is an array, a frame or a Ray dataset. `mlp` is a network to guard, instead of a new one."""
    data, spare = cluster.settled(data), max(MAX_HELD_OUT, rows_needed(settings))
    sample = cluster.gather(
        data, lambda shard, first: sample_rows(tables_of(shard, cells, (), ""), first, spare, settings), Sample.merge
    )
    if not sample.seen:
        raise ValueError("The normal data has no rows.")
    table, numbers = sample.whole(concatenate)
    labels = select(table, [y])[y] if isinstance(y, str) else y if y is None else y[numbers]
    table = table.drop(labels.name) if isinstance(y, str) and labels is not None else table
    named = isinstance(table, pl.DataFrame)
    header = table.columns if named else [f"x{i}" for i in range(table.shape[1])]
    frame = table if named else pl.DataFrame(table, header, orient="row")
    plain = Schema([Column(name, NUMBER) for name in header])
    infers = named and not mlp
    if not infers:
        stated = select(frame, [name for name, *_ in options.missing])
        plain.stated_missing = {stated[name].name: list(map(float, values)) for name, *values in options.missing}
    # Rows that differ in an identifier only are copies, so a first look finds those columns.
    glance = infer(table, options, cells, settings.rate, checks=False) if infers else plain
    if not glance.columns:
        glance.announce()
    first = split_rows(*_identities(frame[[column.name for column in glance.columns]]), sample.seen, settings)

    def learn(split: Split) -> tuple[TableSource, Rows, Split]:
        """From the training rows: a source; the sample as it reads it; and the split, less unreadable rows."""
        training = np.sort(split.training)
        schema = infer(table[training], options, cells, settings.rate) if infers else plain
        schema.announce()
        raw, columns = raw_values(schema.columns, table, cells) if named else table, schema.columns
        columns = columns if mlp else with_missing(columns, raw[training], schema.stated_missing, settings.rate)
        raw = blanked(np, raw, stand_ins_of(columns))
        split = without_unreadable(raw, columns, split, takes_gaps=mlp is None)
        lesson = partial(lesson_of, labels, options.task, cells)
        scaling, network, target = learn_network(raw, columns, split, lesson, settings, options, mlp)
        source = TableSource(
            tuple(columns), tuple(schema.left_out), checks_of(schema, columns), cells.settled(), options, scaling,
            network, target, tuple(header), named,
        )  # fmt: skip
        return source, Rows(raw, failed=source.failures(frame, cells)), split

    def turn(split: Split) -> list[Held]:
        """The columns and the network are learnt anew, since they must not know the held-out rows either."""
        # So few rows may be left that nothing can be learnt from them.
        with silenced(), suppress(ValueError):
            other, rows, split = learn(split)
            taught, held = (other.features(rows[side]) for side in (split.training, split.held_out))
            return [
                take_turn(
                    other, [taught[taught.sound].values], known_of(other, anomalies, settings, cells), [held], settings
                )
            ]
        return []

    source, rows, split = learn(first)
    aside = np.delete(numbers, split.training)
    turns = (held for split in first.turns(settings) for held in turn(split))
    return fit_rows(
        source, data, rows, split, aside, settings, cells, known_of(source, anomalies, settings, cells), turns
    )


def checks_of(schema: Schema, columns: Sequence[Column]) -> tuple[Check, ...]:
    """Gaps that are scattered over the other columns will come to these too."""
    scattered = any(column.gaps == "rare" for column in columns)
    return tuple(replace(check, may_be_missing=check.may_be_missing or scattered) for check in schema.checks)


def _identities(table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    """A number that equal rows share; and how often each row would come if its columns were independent."""
    identities = table.hash_rows()
    if not identities.is_duplicated().any():
        return identities.to_numpy(), None
    shares = (
        np.log(np.bincount(ranks := column.hash().rank("dense").to_numpy())[ranks] / len(table)) for column in table
    )
    return identities.to_numpy(), len(table) * np.exp(sum(shares))


def without_unreadable(raw: np.ndarray, columns: Sequence[Column], split: Split, takes_gaps: bool = True) -> Split:
    """Held-out rows stay, since new rows like them will be false alarms."""
    unreadable = np.isinf(raw) if takes_gaps else ~np.isfinite(raw)
    if not unreadable.any():
        return split
    usable, names = ~unreadable.any(axis=1), [column.name for column in columns for _ in column.levels]
    culprits = listed(list(dict.fromkeys(np.array(names, object)[unreadable.any(axis=0)])))
    message = f"Left out {(~usable).sum():,} rows with an unreadable or infinite value in {culprits}."
    if not (usable[split.training].any() and usable[split.held_out].any()):
        raise ValueError(f"Too few rows are left to fit on. {message}")
    note(message)
    return Split(split.training[usable[split.training]], split.held_out)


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
    known: np.ndarray,
    turns: Iterable[Held],
) -> Fitted:
    """`split` is of the `sample`. The rows of `data` with the numbers `aside` teach nothing."""
    vary = bool(np.ptp(source.column_values(sample[split.training[:1000]]), axis=0).any())
    fitted = fit_source(
        source, data, settings, sample[split.held_out], known, aside=aside, turns=turns, inputs_vary=vary
    )
    detector = fitted.detector
    if settings.contamination:  # as in scikit-learn, a share of the rows that were given
        features = map(source.features, source.pieces(sample))
        detector = with_share_flagged(detector, source, features, settings.contamination)
    return replace(fitted, source=replace(source, spelling=cells.remembered()), detector=detector)


def known_of(source: NetworkSource, anomalies: Any, settings: Settings, cells: CellReader) -> np.ndarray:
    """They are read as new rows will be, which may be spelt otherwise than the normal ones."""
    return known_rows(replace(source, spelling=cells.remembered()), anomalies, settings)


def _take(table: Any, rows: np.ndarray) -> Any:
    if isinstance(table, np.ndarray):
        return table[rows]
    # Rebuilt from its values, a sampled text column lets go of the whole batch's memory.
    return table if rows.all() else table.filter(rows).with_columns(pl.col(pl.String) + "")
