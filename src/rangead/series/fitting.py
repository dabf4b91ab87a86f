"""Learning a series' fleet, patterns and network from normal history, before the fit loop."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from rangead.files import DAY, CellReader
from rangead.fitting import Fitted, Held, Settings, Split, rows_needed, take_turn
from rangead.methods.budget import prune
from rangead.methods.groups import find_groups
from rangead.series.calendar import blank_calendar
from rangead.series.events import find_events
from rangead.series.filters import WINDOW, learn_filters
from rangead.series.fleet import ANY, Lines, known_mean, learn_fleet, with_any_machine
from rangead.series.forecast import learn_forecast
from rangead.series.history import History, read_history
from rangead.series.rehearsal import MOST_JUDGED, PARTS, Rehearsal, SharedLearner
from rangead.series.shapes import SHORTEST, Shapes, learn_shapes, period_of
from rangead.series.source import SeriesSource, StepRows, by_step, raw_steps
from rangead.series.times import time_text
from rangead.support.notes import note, silenced
from rangead.tables.checks import Check
from rangead.tables.columns import DATE, NUMBER, Column
from rangead.tables.fitting import checks_of, fit_rows, known_of, learn_network, without_unreadable
from rangead.tables.missing import too_common
from rangead.tables.training import TableOptions

MOST_ROWS = MOST_JUDGED // 2  # for the network and the threshold
# Each window is this many periods long, and this newest share of it is judged. An anomaly thus flags one period more.
WINDOWS = ((1, 1), (0.25, 1), (2, 0.5))
# The period, and what any machine is like, are learnt from so many steps of so many machines.
SAMPLED_STEPS, SAMPLED_MACHINES = 20_000, 16
# A trend may go on this many times as fast. With no clock, a sensor may move by so many times its range.
TREND_SLACK, TREND_REACH = 2, 20
ORDINARY_GROUPS, KINKS = 8, 64


def fit_series(
    table: pl.DataFrame,
    time: str | Sequence[str] | None,
    by: str | None,
    settings: Settings,
    options: TableOptions,
    cells: CellReader,
    anomalies: Any = None,
) -> Fitted:
    history = read_history(table, time, by, options, cells, settings.rate)
    fitted, penalties, steps = _fit(history, settings, options, cells, anomalies)
    fusion, usable = fitted.detector.fusion, np.ones(len(history.log), bool)
    for event in find_events(fusion, penalties[steps.argsort()], settings.rate) if fusion and settings.by_rate else ():
        during = np.sort(steps)[event]
        machine = history.machines[during[len(during) // 2]]
        first, last = during[history.machines[during] == machine][[0, -1]]
        usable[first : last + 1] = (history.machines == machine).sum() < 2 * (last - first)
        start, end = (time_text(history.log.clock[step], history.dated) for step in (first, last))
        if not usable[first]:
            who = f" of {history.names[machine]!r}" * bool(history.by)
            note(f"Set aside the steps{who} from {start} to {end}, since they are far unlike the rest of the history.")
    if usable.all():
        return fitted
    with silenced():
        return _fit(history.only(usable), settings, options, cells, anomalies)[0]


def _fit(
    history: History, settings: Settings, options: TableOptions, cells: CellReader, anomalies: Any
) -> tuple[Fitted, np.ndarray, np.ndarray]:
    """With the held-out penalties, and the step of the history that each belongs to.

    The ranges come from every step, and the threshold from each part as the ranges of the others judge it.
    """
    rehearsal, shared, origins = _rehearsal(history, settings)
    source, sample, split = _source(history, rehearsal, shared, settings, options, cells)
    if source.checks:
        sample.failed = source.read(history.table[history.rows[origins[sample.places]]], cells).failed
    features, known = source.features(sample), known_of(source, anomalies, settings, cells)
    parts, sound = rehearsal.parts[sample.places], features.sound

    def turn(part: int) -> Held:
        taught = sound & rehearsal.taught(part)[sample.places]
        rows = features.values[taught if taught.any() else sound]
        return take_turn(source, [rows], known, [features[parts == part]], settings)

    turns, only_turns = list(map(turn, range(PARTS))), Split(split.training, split.held_out[:0])
    fitted = fit_rows(source, sample, sample, only_turns, np.flatnonzero(~sound), settings, cells, known, turns)
    penalties, steps = Held.join(turns).penalties, origins[sample.places[sound][parts[sound].argsort(kind="stable")]]
    return fitted, penalties, steps[: len(penalties)]


def _rehearsal(history: History, settings: Settings) -> tuple[Rehearsal, SharedLearner, np.ndarray]:
    """With what learns the shared patterns, and each step's origin. Some machines also stand in for a new one."""
    random, edges = np.random.default_rng([settings.seed, 3]), history.edges
    readings = {name: history.log.readings[slice(*each)] for name, each in zip(history.names, edges, strict=True)}
    fleet, stretches = learn_fleet(history.by, readings, history.longest_gaps), list(enumerate(edges))
    sampled = [(max(start, stop - SAMPLED_STEPS), stop) for start, stop in random.permutation(edges)[:SAMPLED_MACHINES]]
    if fleet.by:
        fleet, stretches = with_any_machine(fleet), [*((ANY, each) for each in sampled), *enumerate(edges, 1)]
    origins = np.concatenate([np.arange(*each) for _, each in stretches])
    ends = pairwise(np.cumsum([0, *(stop - start for _, (start, stop) in stretches)]).tolist())
    spans = [(entry, *each) for (entry, _), each in zip(stretches, ends, strict=True)]
    lines, first = fleet.lines(history.log[origins], spans), spans[-len(edges)][1]
    known = Lines(*(np.ascontiguousarray(array[..., first:]) for array in lines))
    # Weeks are the calendar's business. As windows, they would keep an alarm up for days.
    has_days = history.dated and history.interval <= DAY / SHORTEST
    period = period_of(
        [known.values[:, slice(*each)] for each in sampled], 1.5 * DAY / history.interval if has_days else np.inf
    )
    steps = np.median(np.diff(edges))
    # A window must fit into a history several times. Two of one length would be one.
    lengths = {max(4, int(min(periods * period, steps // 4))): judged for periods, judged in reversed(WINDOWS)}

    def shared(taught: np.ndarray) -> tuple[np.ndarray, tuple[Shapes, ...]]:
        steps = np.flatnonzero(taught[first:])
        shapes = tuple(learn_shapes(known, steps, *each, len(edges), random) for each in reversed(lengths.items()))
        return learn_forecast(known, steps), shapes

    needed = rows_needed(settings) * (1 + bool(fleet.by))  # half of a fleet's steps may be stand-ins
    return Rehearsal(fleet, lines, spans, max(*lengths, WINDOW), random, needed), shared, origins


def _source(
    history: History,
    rehearsal: Rehearsal,
    shared: SharedLearner,
    settings: Settings,
    options: TableOptions,
    cells: CellReader,
) -> tuple[SeriesSource, StepRows, Split]:
    """With a sample of rehearsed steps, and those among them that can be read."""
    log, sensors, fleet, lines = history.log, history.sensors, rehearsal.fleet, rehearsal.lines
    span = float(np.median([np.ptp(log.moments[slice(*each)]) for each in history.edges])) * history.dated
    calendar = blank_calendar(log.clock, span, history.interval, *fleet.centre.shape) if span else None
    filters = learn_filters(lines, rehearsal.judged)
    patterns, outputs, misfits = rehearsal.learn(filters, shared, calendar)
    if fleet.by:  # the more the known machines differ in size, the further beyond them a new one may be
        patterns.units[:-1, ANY] *= np.exp(np.log(fleet.scale[1:]).std(axis=0))

    columns = [Column(sensor.name + suffix, NUMBER, sensor.gaps) for sensor in sensors for suffix in filters.suffixes]
    filtered, picks = len(columns), _network_rows(rehearsal, settings)
    columns += [Column(history.time[0], DATE, parts=calendar.parts)] if calendar else []
    silent = too_common(int(np.isnan(log.readings).all(axis=1).sum()), len(log), settings.rate)
    raw = raw_steps(outputs[picks], columns[-1], lines.clock[rehearsal.judged[picks]], silent)
    everything = rehearsal.random.permutation(len(raw))
    split = without_unreadable(raw, columns, Split(everything, everything))
    taps = prune(patterns.taps, settings.max_neurons and settings.max_neurons // 2)
    left = replace(settings, max_neurons=settings.max_neurons and settings.max_neurons - sum(tap.width for tap in taps))
    small = replace(options, hidden_layer_sizes=(KINKS,))
    scaling, network, _ = learn_network(raw, columns, split, lambda _: (None, None), left, small)
    # The mean of all steps could lie between two states, where no step does.
    some = raw[split.training[:4096]]
    groups = find_groups(np.nan_to_num(scaling.apply(some)), ORDINARY_GROUPS, 1, rehearsal.random)
    filters = replace(filters, ordinary=known_mean(some[groups == np.bincount(groups).argmax(), :filtered]))

    trending = np.flatnonzero(np.isinf(fleet.slack).any(axis=0)).tolist()
    checks = (*checks_of(history.schema, sensors), *(_trend_check(history, sensor) for sensor in trending))
    source = SeriesSource(
        tuple(columns), tuple(history.schema.left_out), checks, cells.settled(), options, scaling, network,
        history.time, history.dated, tuple(sensors), history.interval, silent, fleet, filters, patterns, tuple(taps),
    )  # fmt: skip
    return source, StepRows(raw, misfits=by_step(misfits[:, picks]), places=rehearsal.judged[picks]), split


def _network_rows(rehearsal: Rehearsal, settings: Settings) -> np.ndarray:
    """Of the judged steps, those that the network will judge too: of known machines, and with a full history."""
    lines, steps = rehearsal.lines, rehearsal.judged
    known = (lines.entries[steps] != ANY) | (not rehearsal.fleet.by)
    settled = lines.history[steps] >= min(WINDOW, np.quantile(lines.history[steps], 0.25))
    picks, most = np.flatnonzero(known & settled), max(MOST_ROWS, rows_needed(settings))
    return np.sort(rehearsal.random.permutation(picks)[:most])


def _trend_check(history: History, sensor: int) -> Check:
    name, values, moments = history.sensors[sensor].name, history.log.readings[:, sensor], history.log.moments
    note(f"{name!r} keeps rising or falling, so its level only has to stay near that trend.")
    low, high = (float(end(values[np.isfinite(values)])) for end in (np.min, np.max))
    reach = (high - low) * (1 if history.time else TREND_REACH)
    growth = TREND_SLACK * (high - low) / np.ptp(moments) * bool(history.time)
    return Check(name, "number", low - reach, high + reach, growth=float(growth), since=float(moments.max()))
