"""From normal rows to a TableModel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from rangead.core.blame import learn_columns
from rangead.core.fitting import fit_detector, new_state
from rangead.core.settings import Settings
from rangead.core.taps import Skipped
from rangead.core.threshold import rows_to_hold_out
from rangead.tabular import cells
from rangead.tabular.cells import Spelling
from rangead.tabular.inference import infer_columns, with_counts
from rangead.tabular.model import TableModel, Target
from rangead.tabular.scaling import learn_scaling, unchanged
from rangead.tabular.schema import NUMBER, Column, category_keys, raw_values, select
from rangead.tabular.training import Training, build_network, layers_of, watch_layers

MAX_CLASSES = 2000
# The scaling and the network learn from at most this many rows; the ranges see all.
SAMPLE_VALUES, SAMPLE_ROWS = 2**23, 50_000
# Text files cannot say that numbers are codes, so few distinct whole numbers count as classes.
FEW_CLASSES = 20

# What the network is to predict, and its values for some rows.
Lesson = tuple[Target | None, np.ndarray | None]


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    training: Training = field(default_factory=Training)
    task: str = "auto"
    network: Any = None  # a fitted scikit-learn MLP, to guard instead of training one
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()


def sample_size(columns: int) -> int:
    return min(SAMPLE_ROWS, max(2000, SAMPLE_VALUES // columns))


def split_rows(rows: int, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The training rows in random order, and the rows that set the threshold."""
    order, held = (
        np.random.default_rng([settings.seed, 1]).permutation(rows),
        rows_to_hold_out(rows, settings),
    )
    return order[held:], order[:held]


def fit_table(
    table: pl.DataFrame | np.ndarray,
    labels: pl.Series | None,
    recipe: Recipe,
    spelling: Spelling,
    notes: list[str],
) -> TableModel:
    """Fit on normal rows. What the user should know is appended to `notes`."""
    training, held_out = split_rows(len(table), recipe.settings)
    left_out: list[Skipped] = []
    if isinstance(table, np.ndarray):
        header, raw = [f"x{i}" for i in range(table.shape[1])], table
        columns = [
            Column(name, NUMBER, bool(gap))
            for name, gap in zip(header, np.isnan(raw).any(axis=0), strict=True)
        ]
    else:
        header = table.columns
        columns, left_out = columns_of(table, recipe, spelling)
        columns = [with_counts(column, table[column.name][training]) for column in columns]
        raw = raw_values(columns, table, spelling)
    notes += left_out_notes(left_out)

    def lesson(rows: np.ndarray) -> Lesson:
        return (
            (None, None) if labels is None else _encode_target(labels, recipe.task, spelling, rows)
        )

    model = fit_raw(raw, columns, training, held_out, lesson, recipe, notes)
    named = not isinstance(table, np.ndarray)
    return replace(
        model,
        left_out=tuple(left_out),
        header=tuple(header),
        named=named,
        day_first=spelling.day_first,
    )


def fit_raw(
    raw: np.ndarray,
    columns: list[Column],
    training: np.ndarray,
    held_out: np.ndarray,
    lesson: Callable[[np.ndarray], Lesson],
    recipe: Recipe,
    notes: list[str],
) -> TableModel:
    """Learn from the `training` rows, in random order; the `held_out` rows set only the threshold."""
    settings = recipe.settings
    widths = [len(column.levels) for column in columns]
    owner = np.repeat(np.arange(len(columns)), widths)
    unreadable = ~np.isfinite(raw) if recipe.network else np.isinf(raw)
    if unreadable.any():
        usable = ~unreadable.any(axis=1)
        names = ", ".join(repr(columns[i].name) for i in np.unique(owner[unreadable.any(axis=0)]))
        training, held_out = training[usable[training]], held_out[usable[held_out]]
        notes.append(
            f"Left out {(~usable).sum():,} rows with an unreadable or infinite value in {names}."
        )
        if not (len(training) and len(held_out)):
            raise ValueError(f"Too few rows are left to fit on. {notes[-1]}")

    sample = training[: sample_size(raw.shape[1])]
    levels = [level for column in columns for level in column.levels]
    missing = np.repeat([column.may_be_missing for column in columns], widths)
    scaling = (
        unchanged(raw.shape[1]) if recipe.network else learn_scaling(raw[sample], levels, missing)
    )
    inputs = scaling.apply(raw[sample])
    if recipe.network:
        target: Target | None = Target(
            "y", tuple(getattr(recipe.network, "classes_", np.empty(0)).tolist())
        )
        classifies = hasattr(recipe.network, "classes_")
        network = watch_layers(
            layers_of(recipe.network),
            inputs,
            settings.method,
            classifies,
            np.random.default_rng(settings.seed),
        )
    else:
        target, wanted = lesson(sample)
        classes = len(target.classes) if target else 0
        network = build_network(
            inputs, wanted, classes, settings.method, recipe.training, settings.seed
        )
    network = replace(network, max_neurons=settings.max_neurons)

    state = new_state(network.taps, settings)
    for rows in np.array_split(training, -(-len(training) // 4096)):
        state.add(network.run(scaling.apply(raw[rows]))[0])
    detector = fit_detector(
        state, network.taps, settings, False, bool(np.ptp(inputs, axis=0).any())
    )
    edges = np.flatnonzero(np.diff(owner[scaling.source], prepend=-1, append=len(columns)))
    usual, header = learn_columns(inputs, edges.tolist()), tuple(column.name for column in columns)
    model = TableModel(
        tuple(columns), (), header, True, None, target, scaling, network, detector, usual
    )
    detector = detector.calibrated(model.judge(raw[held_out])[0].score, settings)
    if settings.contamination:  # as in scikit-learn, a share of the rows that were given
        detector = detector.with_share_flagged(model.judge(raw)[0].score, settings)
    return replace(model, detector=detector)


def columns_of(
    table: pl.DataFrame, recipe: Recipe, spelling: Spelling
) -> tuple[list[Column], list[Skipped]]:
    if recipe.network:
        return [Column(name, NUMBER) for name in table.columns], []
    ignore, keep = (
        [own.name for own in select(table, names).values()]
        for names in (recipe.ignore, recipe.keep)
    )
    declared = [name for name, dtype in table.schema.items() if dtype in (pl.Categorical, pl.Enum)]
    columns, left_out = infer_columns(table.drop(ignore), spelling, keep, declared)
    if not columns:
        causes = "".join(f" {item.name!r}: {item.reason}." for item in left_out[:10])
        raise ValueError(f"No column is left to learn from.{causes}")
    return columns, [*(Skipped(name, "ignored") for name in ignore), *left_out]


def left_out_notes(left_out: Sequence[Skipped]) -> list[str]:
    """For the columns that the user did not leave out themselves."""
    return [
        f"Left out column {item.name!r}: {item.reason}."
        for item in left_out
        if item.reason != "ignored"
    ]


def _encode_target(labels: pl.Series, task: str, spelling: Spelling, rows: np.ndarray) -> Lesson:
    """What the network is to predict for `rows`: class numbers or standardised values, NaN if unknown."""
    if task not in ("auto", "classification", "regression"):
        raise ValueError(f'task must be "auto", "classification" or "regression", got {task!r}.')
    name = labels.name or "y"
    spelling.learn_decimal(
        [labels] if task == "regression" or labels.n_unique() > FEW_CLASSES else []
    )
    values = cells.numbers(labels, spelling.decimal)
    distinct = np.unique(values[np.isfinite(values)])
    numeric = np.isinf(values).mean() < 0.1 and labels.dtype not in (pl.Categorical, pl.Enum)
    codes = len(distinct) and np.ptp(distinct) < 1.1 * len(distinct) and distinct[0] in (0, 1)
    discrete = (distinct % 1 == 0).all() and (len(distinct) <= FEW_CLASSES or codes)
    if task == "regression" or (task == "auto" and numeric and not discrete):
        values = np.where(np.isfinite(values), values, np.nan)[rows]
        if not numeric or np.isnan(values).all():
            raise ValueError(f"The target {name!r} has no numbers to regress.")
        mean, spread = float(np.nanmean(values)), float(np.nanstd(values)) or 1.0
        return Target(name, (), mean, spread), (values - mean) / spread

    keys = category_keys(labels)
    shown = (
        labels
        if labels.dtype.is_integer() or labels.dtype.is_float() or labels.dtype == pl.Boolean
        else labels.cast(pl.String)
    )
    classes = (
        pl.DataFrame({"key": keys, "shown": shown})
        .filter(keys != "")
        .unique("key", keep="first")
        .sort("shown")
    )
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"The target {name!r} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}."
        )
    wanted = keys[rows].replace_strict(
        classes["key"], range(len(classes)), default=None, return_dtype=pl.Float64
    )
    if wanted.drop_nulls().n_unique() < 2:  # nothing to learn from it
        return None, None
    return Target(name, tuple(classes["shown"])), wanted.to_numpy()
