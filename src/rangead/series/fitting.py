"""From normal history to a SeriesModel."""

from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl

from rangead.core.taps import Skipped
from rangead.core.threshold import Threshold, rows_needed, rows_to_hold_out
from rangead.series.filters import (
    SUFFIXES,
    WINDOW,
    Filters,
    add_wander,
    history_lengths,
    learn_filters,
)
from rangead.series.model import SeriesModel, raw_steps, restarts
from rangead.series.steps import MAX_VALUES, is_dated, read_steps
from rangead.tabular.cells import DAY, Spelling
from rangead.tabular.fitting import Lesson, Recipe, columns_of, fit_raw, left_out_notes
from rangead.tabular.model import TableModel, Target
from rangead.tabular.schema import DATE, NUMBER, Column, select

FEWEST_STEPS = 100
BLOCKS = 4
# This share of training steps gets a shortened history, so that a fresh start is nothing unusual.
SHORTENED = 0.05
# A hold-out of a few windows shows too little of how scores vary, so its threshold is moved out.
# Moving it further would hide plain spikes.
FEW_WINDOWS, MOST_STRETCH = 4, 0.3
# The lengths of history for which a fresh start is calibrated, on at most this many steps.
STARTS, START_STEPS = (0, 1, 3, 7, 15, 23, 31, 47, 63, 79), 20_000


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
    dated = clock is not None and is_dated(clock)
    span = np.ptp(moments) if dated else 0
    # Each point of a cycle must have been seen several times, with the hold-out set aside.
    parts = ("time",) * bool(span >= 7 * DAY and interval < DAY / 2) + ("weekday",) * bool(
        span >= 28 * DAY and interval < 2 * DAY
    )
    derived += [Column(str(time), DATE, parts=parts)] * bool(parts)
    history, shortened = (
        history_lengths(restarts(moments, interval)),
        training[: int(SHORTENED * len(training))],
    )
    history[shortened] = np.minimum(
        history[shortened], np.geomspace(1, WINDOW, len(shortened)).astype(int) - 1
    )
    raw = raw_steps(moments, readings, history, filters, derived[-1], 0)
    add_wander(
        raw, np.sort(training), len(sensors), np.random.default_rng([recipe.settings.seed, 3])
    )

    def forecast(rows: np.ndarray) -> Lesson:
        following = np.ma.masked_invalid(readings[np.minimum(rows + 1, len(readings) - 1)])
        standard = (following - following.mean(axis=0)) / (following.std(axis=0) + 1e-12)
        return Target("the next readings"), standard.filled(0)[
            :, 0 if len(sensors) == 1 else slice(None)
        ]

    model = fit_raw(raw, derived, training, held_out, forecast, recipe, notes)
    model = replace(model, left_out=tuple(left_out), day_first=spelling.day_first)
    allowance = _allowance(model, filters, moments, readings, held_out[-START_STEPS:])
    if recipe.settings.contamination is None and recipe.settings.neuron_fraction is None:
        stretch = 1 + min(MOST_STRETCH, (FEW_WINDOWS * WINDOW / len(held_out)) ** 2)
        detector = replace(model.detector, threshold=_stretched(model.detector.threshold, stretch))
        model, allowance = replace(model, detector=detector), allowance * np.float32(stretch)
    return SeriesModel(time, dated, sensors, interval, filters, model, allowance)


def _stretched(threshold: Threshold, stretch: float) -> Threshold:
    """With the scores above the median further from it."""
    scores = np.append(threshold.reference, np.float32(threshold.cut))
    scores += np.float32(stretch - 1) * np.maximum(scores - np.median(threshold.reference), 0)
    return Threshold(scores[:-1], float(scores[-1]))


def _allowance(
    model: TableModel,
    filters: Filters,
    moments: np.ndarray,
    readings: np.ndarray,
    held_out: np.ndarray,
) -> np.ndarray:
    """How much higher the threshold lies for held-out steps whose history is cut short.

    Every file starts afresh, and a mean over its first few readings is unlike any over many.
    """
    detector, cuts = model.detector, []
    history = history_lengths(np.diff(held_out, prepend=-2) > 1)
    for length in STARTS:
        raw = raw_steps(
            moments[held_out],
            readings[held_out],
            np.minimum(history, length),
            filters,
            model.columns[-1],
            0,
        )
        scores = model.judge(raw[~np.isinf(raw).any(axis=1)])[0].score
        cuts.append(np.quantile(scores, 1 - detector.threshold.false_alarm_rate, method="higher"))
    excess = np.maximum(np.array(cuts) - detector.threshold.cut, 0)
    return np.interp(np.arange(WINDOW), [*STARTS, WINDOW - 1], [*excess, 0]).astype(np.float32)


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
