"""Learning a series' filters and network from normal history, before the fit loop."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from rangead.detector import Lengths
from rangead.files import DAY, CellReader, select
from rangead.fitting import Fitted, Settings, split_blocks, stretch_for
from rangead.series.filters import WINDOW, add_wander, history_lengths, learn_filters
from rangead.series.source import SeriesSource, raw_steps
from rangead.series.steps import is_dated, read_steps, readings_of
from rangead.support.notes import note
from rangead.tables.checks import Check
from rangead.tables.columns import DATE, NUMBER, Column, blanked, stand_ins_of
from rangead.tables.fitting import checks_of, fit_rows, learn_network, without_unreadable
from rangead.tables.inference import infer
from rangead.tables.missing import too_common, with_missing
from rangead.tables.source import Rows
from rangead.tables.targets import Lesson
from rangead.tables.training import TableOptions

FEWEST_STEPS = 100  # about one window
MOST_READINGS = 19_000_000  # their filters' outputs take 1 GB
# This share of training steps gets a shortened history, so that a fresh start is nothing unusual.
SHORTENED = 0.05
# The lengths of history for which a fresh start is calibrated, on at most this many steps.
STARTS, START_STEPS = (0, 1, 3, 7, 15, 23, 31, 47, 63, 79), 20_000
# A trend may go on this many times as fast. With no clock, a sensor may move by so many times its range.
TREND_SLACK, TREND_REACH = 2, 20


def fit_series(
    table: pl.DataFrame,
    time: str | None,
    settings: Settings,
    options: TableOptions,
    cells: CellReader,
    anomalies: Any = None,
) -> Fitted:
    if table.height < FEWEST_STEPS:
        raise ValueError(f"A series needs at least {FEWEST_STEPS} steps of normal history; got {table.height}.")
    clock = None if time is None else select(table, [time])[time]
    steps, others = read_steps(table, time, (), cells), table.drop([] if clock is None else clock.name)
    if table.height > (most := MOST_READINGS // max(others.width, 1)):
        note(f"Only the latest {most:,} steps are used.")
    moments, order = steps.moments[-most:], steps.order[-most:]
    intervals = np.diff(moments)
    if not intervals.any():
        raise ValueError(f"Every row has the same {time!r}.")
    interval = float(np.median(intervals[intervals > 0]))
    if gaps := int((intervals > 3 * interval).sum()):
        note(f"The series has {gaps:,} gaps; history starts afresh after one of over {WINDOW} steps.")

    split = split_blocks(len(moments), WINDOW, settings)
    training = np.sort(split.training)
    schema = infer(others[order[training]], options, cells, settings.rate, sensors=True)
    schema.announce()
    readings = readings_of(others, schema.columns, cells)[order]
    sensors = with_missing(schema.columns, readings[training], schema.stated_missing, settings.rate)
    readings = blanked(np, readings, stand_ins_of(sensors))
    steps = replace(steps, moments=moments, clock=steps.clock[-most:], readings=readings, order=order)
    silent = too_common(int(np.isnan(readings[training]).all(axis=1).sum()), len(training), settings.rate)
    filters, names = learn_filters(readings, split.training), [sensor.name for sensor in sensors]
    for index in np.flatnonzero(filters.trending):
        note(f"{names[index]!r} keeps rising or falling, so its level only has to stay near that trend.")
        schema.checks.append(_trend_check(names[index], readings[training, index], moments[training], time is not None))
    missing = [sensor.gaps for sensor in sensors for _ in filters.suffixes]
    columns = [Column(name, NUMBER, gaps) for name, gaps in zip(filters.names(names), missing, strict=True)]
    dated = clock is not None and is_dated(clock, cells)
    span = float(np.ptp(moments)) * dated
    # Each point of a cycle must have been seen several times, with the hold-out set aside.
    parts = ("time",) * (span >= 7 * DAY and interval < DAY / 2)
    parts += ("weekday",) * (span >= 28 * DAY and interval < 2 * DAY)
    columns += [Column(str(time), DATE, parts=parts)] * bool(parts)

    history, lines = history_lengths(moments, WINDOW * interval), np.ascontiguousarray(readings.T)
    shortened = split.training[: int(SHORTENED * len(split.training))]
    history[shortened] = np.minimum(history[shortened], np.geomspace(1, WINDOW, len(shortened)).astype(int) - 1)
    raw = raw_steps(filters, columns[-1], steps.clock, lines, np.arange(len(moments)), history, silent)
    add_wander(raw, training, len(sensors), np.random.default_rng([settings.seed, 3]))

    def forecast(rows: np.ndarray) -> Lesson:
        following = np.ma.masked_invalid(readings[np.minimum(rows + 1, len(readings) - 1)])
        standard = ((following - following.mean(axis=0)) / (following.std(axis=0) + 1e-12)).filled(0)
        return None, standard[:, 0] if len(sensors) == 1 else standard

    split = without_unreadable(raw, columns, split)
    scaling, network, _ = learn_network(raw, columns, split, forecast, settings, options)
    source = SeriesSource(
        tuple(columns), tuple(schema.left_out), checks_of(schema, sensors), cells.settled(), options, scaling, network,
        time, dated, tuple(sensors), interval, filters, silent,
    )  # fmt: skip
    aside = np.delete(np.arange(len(raw)), split.training)
    fitted = fit_rows(
        source, Rows(raw), Rows(raw, failed=source.step_failures(steps)), split, aside, settings, cells, anomalies
    )

    # Every file starts afresh, and a mean over its first few readings is unlike any over many.
    # So a short history is allowed what its lack adds to the threshold of held-out steps.
    detector, held, cuts = fitted.detector, split.held_out[-START_STEPS:], []
    for length in (*STARTS, WINDOW - 1):
        rows = source.rows(steps.clock, lines, held, np.minimum(history[held], length))
        scores = [detector.judge(source.features(piece)).score for piece in source.pieces(rows)]
        checked = np.concatenate(scores)[np.isfinite(source.column_values(rows)).all(axis=1)]
        cuts.append(np.quantile(checked, 1 - detector.threshold.false_alarm_rate, method="higher"))
    excess = np.maximum(np.array(cuts) - cuts[-1], 0) * stretch_for(WINDOW, len(split.held_out))
    allowance = np.interp(np.arange(WINDOW), [*STARTS, WINDOW - 1], excess)
    lengths = Lengths(np.arange(1, WINDOW, dtype=np.float32), allowance, np.ones(WINDOW), 0, detector.ceiling)
    return replace(fitted, detector=replace(detector, lengths=lengths))


def _trend_check(name: str, values: np.ndarray, moments: np.ndarray, timed: bool) -> Check:
    low, high = (float(end(values[np.isfinite(values)])) for end in (np.min, np.max))
    reach, growth = (high - low) * (1 if timed else TREND_REACH), TREND_SLACK * (high - low) / np.ptp(moments) * timed
    return Check(name, "number", low - reach, high + reach, growth=float(growth), since=float(moments[-1]))
