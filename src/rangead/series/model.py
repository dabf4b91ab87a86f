"""A fitted guard for a series, and how it is fitted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import polars as pl

from rangead.core.explanation import Reason
from rangead.core.result import Report
from rangead.core.taps import Skipped
from rangead.core.threshold import rows_needed, rows_to_hold_out
from rangead.series.filters import (
    SUFFIXES,
    WINDOW,
    Filters,
    add_wander,
    history_lengths,
    learn_filters,
)
from rangead.tabular import cells
from rangead.tabular.cells import DAY, Spelling
from rangead.tabular.fitting import Lesson, Recipe, columns_of, fit_raw, left_out_notes
from rangead.tabular.model import TableModel, Target
from rangead.tabular.reasons import reasons_for
from rangead.tabular.schema import DATE, NUMBER, Column, date_parts, raw_values, select

FEWEST_STEPS = 100
MAX_VALUES = 2**27
BLOCKS = 4
CHUNK = 2**15
# This share of training steps gets a shortened history, so that a fresh start is nothing unusual.
SHORTENED = 0.05


@dataclass(frozen=True)
class Steps:
    """A series in time order. Step i was row `order[i]` of the input."""

    moments: np.ndarray
    readings: np.ndarray
    order: np.ndarray


@dataclass(frozen=True)
class SeriesModel:
    time: str | None
    dated: bool  # the times are dates, not plain numbers
    sensors: tuple[Column, ...]
    interval: float  # the usual time between steps
    filters: Filters
    table: TableModel  # over the filters' outputs and, for dates, the clock

    def __post_init__(self) -> None:
        clock = self.table.columns[len(self.sensors) * len(SUFFIXES) :]
        if {self.filters.noise.shape, self.filters.trending.shape} != {(len(self.sensors),)} or any(
            column.kind != DATE for column in clock
        ):
            raise ValueError("the sensors and the network do not belong together")

    def raw(self, moments: np.ndarray, readings: np.ndarray, first: int = 0) -> np.ndarray:
        """The table guard's raw values for the steps from `first` on."""
        history = history_lengths(_restarts(moments, self.interval))
        return _raw(moments, readings, history, self.filters, self.table.columns[-1], first)

    def chunks(self, steps: Steps) -> Iterator[np.ndarray]:
        for start in range(0, len(steps.moments) or 1, CHUNK):
            span = slice(max(0, start - WINDOW), start + CHUNK)
            yield self.raw(steps.moments[span], steps.readings[span], start - span.start)

    def judge(self, raw: np.ndarray) -> Report:
        return self.table.judge(raw)[0]

    def __str__(self) -> str:
        clock = (
            f" in {self.time!r}, every {self.interval:g}{' s' * self.dated}" if self.time else ""
        )
        sensors = ", ".join(sensor.name for sensor in self.sensors)
        layers = str(self.table).split("\nPredicts")[0].replace("Table guard", "Series guard")
        left_out = (f"Left out {item.name!r}: {item.reason}" for item in self.table.left_out)
        return "\n".join([layers, f"Steps{clock}; sensors: {sensors}", *left_out])


def score_steps(
    model: SeriesModel, steps: Steps, explain: bool
) -> tuple[Report, dict[int, list[Reason]]]:
    """The report in the order of the input's rows and, with `explain`, reasons for the flagged ones."""
    reports, reasons = [], []
    for raw in model.chunks(steps):
        reports.append(model.judge(raw))
        reasons += reasons_for(model.table, raw[reports[-1].is_anomaly], None) if explain else []
    report = Report.join(reports, len(model.table.detector.taps))
    by_row = dict(sorted(zip(steps.order[report.is_anomaly].tolist(), reasons, strict=False)))
    return report[np.argsort(steps.order)], by_row


def read_steps(
    table: pl.DataFrame,
    time: str | None,
    sensors: tuple[Column, ...],
    spelling: Spelling,
    notes: list[str],
) -> Steps:
    if table.height * len(sensors) * len(SUFFIXES) > 8 * MAX_VALUES:
        raise ValueError(
            f"A series of {table.height:,} steps by {len(sensors)} sensors is past the limit. Split it."
        )
    readings = raw_values(sensors, table, spelling)
    moments = (
        np.arange(table.height, dtype=float)
        if time is None
        else read_moments(select(table, [time])[time], spelling)
    )
    order = np.argsort(moments, kind="stable")
    if (np.diff(moments) < 0).any():
        notes.append(f"The rows are not in the order of {time!r}; they are taken in time order.")
    if repeated := int((np.diff(moments[order]) == 0).sum()):
        notes.append(f"{repeated:,} rows repeat a timestamp; each counts as a step of its own.")
    return Steps(moments[order], readings[order], order)


def read_moments(column: pl.Series, spelling: Spelling) -> np.ndarray:
    dated = _is_dated(column)
    moments = cells.seconds(column, spelling) if dated else cells.numbers(column, spelling.decimal)
    if not np.isfinite(moments).all():
        row = int(np.argmin(np.isfinite(moments)))
        raise ValueError(
            f"Row {row + 1} has {column[row]!r} in {column.name!r}, which is neither a date nor a number."
        )
    if dated and (moments < DAY).all() and (moments >= 0).all() and (np.diff(moments) < 0).any():
        raise ValueError(
            f"{column.name!r} has times of day that start over, so the order of the rows is unknown. "
            "Use a column with the date too."
        )
    return moments


def fit_series(
    table: pl.DataFrame, time: str | None, recipe: Recipe, spelling: Spelling, notes: list[str]
) -> SeriesModel:
    if table.height < FEWEST_STEPS:
        raise ValueError(
            f"A series needs at least {FEWEST_STEPS} steps of normal history; got {table.height}."
        )
    clock = None if time is None else select(table, [time])[time]
    columns, left_out = columns_of(
        table.drop([] if clock is None else clock.name), recipe, spelling
    )
    sensors = tuple(column for column in columns if column.kind == NUMBER)
    left_out += [
        Skipped(column.name, "it is not a number") for column in columns if column.kind != NUMBER
    ]
    notes += left_out_notes(left_out)
    if not sensors:
        raise ValueError("The table has no number column to use as a sensor.")
    steps = read_steps(table, time, sensors, spelling, notes)
    most = MAX_VALUES // (len(sensors) * len(SUFFIXES))
    moments, readings = steps.moments[-most:], steps.readings[-most:]
    if len(moments) < table.height:
        notes.append(f"Only the latest {most:,} steps are used.")
    intervals = np.diff(moments)
    if not intervals.any():
        raise ValueError(f"Every row has the same {time!r}.")
    interval = float(np.median(intervals[intervals > 0]))
    if gaps := int((intervals > 3 * interval).sum()):
        notes.append(
            f"The series has {gaps:,} gaps; history starts afresh after one of over {WINDOW} steps."
        )

    training, held_out = _blocks(len(moments), recipe)
    filters, names = learn_filters(readings, training), [sensor.name for sensor in sensors]
    notes += [
        f"{name!r} keeps rising or falling, so only its quicker changes are checked."
        for name in compress(names, filters.trending)
    ]
    missing = np.repeat([sensor.may_be_missing for sensor in sensors], len(SUFFIXES)).tolist()
    derived = [
        Column(name, NUMBER, own) for name, own in zip(filters.names(names), missing, strict=True)
    ]
    dated = clock is not None and _is_dated(clock)
    span = np.ptp(moments) if dated else 0
    # Each point of a cycle must have been seen several times, with the hold-out set aside.
    parts = ("time",) * bool(span >= 7 * DAY and interval < DAY / 2) + ("weekday",) * bool(
        span >= 28 * DAY and interval < 2 * DAY
    )
    derived += [Column(str(time), DATE, parts=parts)] * bool(parts)
    history, shortened = (
        history_lengths(_restarts(moments, interval)),
        training[: int(SHORTENED * len(training))],
    )
    history[shortened] = np.minimum(
        history[shortened], np.geomspace(1, WINDOW, len(shortened)).astype(int) - 1
    )
    raw = _raw(moments, readings, history, filters, derived[-1], 0)
    shifted = np.sort(training), slice(len(sensors) * len(SUFFIXES))
    raw[shifted] = add_wander(raw[shifted], np.random.default_rng([recipe.settings.seed, 3]))

    def forecast(rows: np.ndarray) -> Lesson:
        following = np.ma.masked_invalid(readings[np.minimum(rows + 1, len(readings) - 1)])
        standard = (following - following.mean(axis=0)) / (following.std(axis=0) + 1e-12)
        return Target("the next readings"), standard.filled(0)[
            :, 0 if len(sensors) == 1 else slice(None)
        ]

    model = fit_raw(raw, derived, training, held_out, forecast, recipe, notes)
    model = replace(model, left_out=tuple(left_out), day_first=spelling.day_first)
    return SeriesModel(time, dated, sensors, interval, filters, model)


def _blocks(steps: int, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring steps share most of their window, so whole blocks are held out.

    They end each stretch of the history, the last one included, since later data is what
    the threshold has to hold on. A step's forecast target lies outside them too.
    """
    rows_to_hold_out(steps, recipe.settings)  # raises if the rate asked for needs more
    held = max(steps // 4, rows_needed(recipe.settings))
    count = int(np.clip(held // (4 * WINDOW), 1, BLOCKS))
    stretches = np.array_split(np.arange(steps), count)
    held_out = np.concatenate([stretch[held // -count :] for stretch in stretches])
    # A training step must not have held-out readings in its window.
    training = np.concatenate(
        [own[WINDOW * bool(i) : held // -count - 1] for i, own in enumerate(stretches)]
    )
    return np.random.default_rng(recipe.settings.seed).permutation(training), held_out


def _is_dated(column: pl.Series) -> bool:
    if column.dtype.is_float() or not column.count():
        return False
    return column.dtype in (pl.Date, pl.Datetime) or cells.looks_like_dates(
        cells.text(column.head(200)).drop_nulls()
    )


def _restarts(moments: np.ndarray, interval: float) -> np.ndarray:
    return np.diff(moments, prepend=-np.inf) > WINDOW * interval


def _raw(
    moments: np.ndarray,
    readings: np.ndarray,
    history: np.ndarray,
    filters: Filters,
    last: Column,
    first: int,
) -> np.ndarray:
    raw = filters.apply(readings, history, first)
    # With no reading at all there is nothing to look at, and that is not called normal.
    raw[np.isnan(readings[first:]).all(axis=1), 0] = np.inf
    return (
        np.column_stack([raw, *date_parts(np, last, {last.name: moments[first:]})])
        if last.kind == DATE
        else raw
    )
