"""Learning a series' filters and network from normal history, before the fit loop."""

from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl

from rangead.detector import Lengths
from rangead.files import DAY, CellReader, select
from rangead.fitting import Fitted, Settings, split_blocks, stretch_for
from rangead.series.filters import WINDOW, add_wander, history_lengths, learn_filters
from rangead.series.source import SeriesSource, raw_steps
from rangead.series.steps import is_dated, read_steps
from rangead.support.notes import note
from rangead.tables.columns import DATE, NUMBER, Column
from rangead.tables.fitting import fit_rows, learn_network, without_unreadable
from rangead.tables.inference import columns_of
from rangead.tables.source import Rows
from rangead.tables.targets import Lesson
from rangead.tables.training import TableOptions

FEWEST_STEPS = 100  # about one window
MOST_READINGS = 19_000_000  # their filters' outputs take 1 GB
# This share of training steps gets a shortened history, so that a fresh start is nothing unusual.
SHORTENED = 0.05
# The lengths of history for which a fresh start is calibrated, on at most this many steps.
STARTS, START_STEPS = (0, 1, 3, 7, 15, 23, 31, 47, 63, 79), 20_000


def fit_series(
    table: pl.DataFrame, time: str | None, settings: Settings, options: TableOptions, cells: CellReader
) -> Fitted:
    if table.height < FEWEST_STEPS:
        raise ValueError(f"A series needs at least {FEWEST_STEPS} steps of normal history; got {table.height}.")
    clock = None if time is None else select(table, [time])[time]
    sensors, left_out = columns_of(table.drop([] if clock is None else clock.name), options, cells, NUMBER)
    steps, most = read_steps(table, time, sensors, cells), MOST_READINGS // len(sensors)
    moments, readings = steps.moments[-most:], steps.readings[-most:]
    if len(moments) < table.height:
        note(f"Only the latest {most:,} steps are used.")
    intervals = np.diff(moments)
    if not intervals.any():
        raise ValueError(f"Every row has the same {time!r}.")
    interval = float(np.median(intervals[intervals > 0]))
    if gaps := int((intervals > 3 * interval).sum()):
        note(f"The series has {gaps:,} gaps; history starts afresh after one of over {WINDOW} steps.")

    split = split_blocks(len(moments), WINDOW, settings)
    filters, names = learn_filters(readings, split.training), [sensor.name for sensor in sensors]
    for name in compress(names, filters.trending):
        note(f"{name!r} keeps rising or falling, so only its quicker changes are checked.")
    missing = [sensor.may_be_missing for sensor in sensors for _ in filters.suffixes]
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
    raw = raw_steps(filters, columns[-1], moments, lines, np.arange(len(moments)), history)
    add_wander(raw, np.sort(split.training), len(sensors), np.random.default_rng([settings.seed, 3]))

    def forecast(rows: np.ndarray) -> Lesson:
        following = np.ma.masked_invalid(readings[np.minimum(rows + 1, len(readings) - 1)])
        standard = ((following - following.mean(axis=0)) / (following.std(axis=0) + 1e-12)).filled(0)
        return None, standard[:, 0] if len(sensors) == 1 else standard

    split = without_unreadable(raw, columns, split)
    scaling, network, _ = learn_network(raw, columns, split, forecast, settings, options)
    source = SeriesSource(
        tuple(columns), tuple(left_out), cells.settled(), options, scaling, network,
        time, dated, tuple(sensors), interval, filters,
    )  # fmt: skip
    aside = np.delete(np.arange(len(raw)), split.training)
    fitted = fit_rows(source, Rows(raw), Rows(raw), split, aside, settings, cells)

    # Every file starts afresh, and a mean over its first few readings is unlike any over many.
    # So a short history is allowed what its lack adds to the threshold of held-out steps.
    detector, held, cuts = fitted.detector, split.held_out[-START_STEPS:], []
    for length in (*STARTS, WINDOW - 1):
        rows = source.rows(moments, lines, held, np.minimum(history[held], length))
        scores = [detector.judge(source.features(piece)).score for piece in source.pieces(rows)]
        cuts.append(np.quantile(np.concatenate(scores), 1 - detector.threshold.false_alarm_rate, method="higher"))
    excess = np.maximum(np.array(cuts) - cuts[-1], 0) * stretch_for(WINDOW, len(split.held_out))
    allowance = np.interp(np.arange(WINDOW), [*STARTS, WINDOW - 1], excess)
    lengths = Lengths(allowance, np.ones(WINDOW), 0, detector.ceiling)
    return replace(fitted, detector=replace(detector, lengths=lengths))
