"""Learning a series' fleet, patterns and network from normal history, before the fit loop."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from rangead.files import CellReader, listed, select
from rangead.fitting import Fitted, Held, Settings, Split, rows_needed, take_turn
from rangead.methods.budget import prune
from rangead.methods.groups import find_groups
from rangead.series.calendar import Calendar, blank_calendar
from rangead.series.filters import Filters, learn_filters
from rangead.series.fleet import ANY, Fleet, Lines, learn_fleet, with_any_machine
from rangead.series.forecast import learn_forecast
from rangead.series.mixture import refuse_mixture
from rangead.series.rehearsal import MOST_JUDGED, PARTS, Rehearsal, SharedLearner
from rangead.series.shapes import Shapes, learn_shapes, period_of
from rangead.series.source import SeriesSource, StepRows, by_step, raw_steps
from rangead.series.steps import Arranged, arrange, readings_of
from rangead.series.stream import note_new_machines
from rangead.series.times import are_dates, read_moments, time_columns
from rangead.support.notes import note
from rangead.tables.checks import Check
from rangead.tables.columns import DATE, NUMBER, Column, blanked, stand_ins_of
from rangead.tables.fitting import checks_of, fit_rows, known_of, learn_network, without_unreadable
from rangead.tables.inference import infer
from rangead.tables.missing import too_common, with_missing
from rangead.tables.training import TableOptions

FEWEST_STEPS, FEWEST_OF_A_MACHINE = 100, 40
MOST_READINGS = 50_000_000  # they are held a few times over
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
    if table.height < FEWEST_STEPS:
        raise ValueError(f"A series needs at least {FEWEST_STEPS} steps of normal history; got {table.height}.")
    time, by = time_columns(table, time, cells), by and select(table, [by])[by].name
    if by in time:
        raise ValueError(f"{by!r} cannot give both the time and the machine.")
    dated, others = are_dates(table, time, cells), table.drop(*time, *([by] if by else []))
    moments, clock = read_moments(table, time, dated, cells) if time else (np.arange(len(table), dtype=float),) * 2
    if not by:
        refuse_mixture(others.drop([column.name for column in select(others, options.ignore).values()]), moments, cells)
    found = arrange(table, by, moments, dated)
    kept = _kept_rows(found, time, MOST_READINGS // max(others.width, 1))
    order, edges = np.concatenate(list(kept.values())), list(pairwise(np.cumsum([0, *map(len, kept.values())])))
    moments, clock, others = moments[order], clock[order], others[order]
    if not (gaps := np.diff(moments))[gaps > 0].size:
        raise ValueError(f"Every row has the same {listed(time)}.")
    interval = float(np.median(gaps[gaps > 0]))

    schema = infer(others, options, cells, settings.rate, sensors=True)
    schema.announce()
    readings = readings_of(others, schema.columns, cells)
    sensors = with_missing(schema.columns, readings, schema.stated_missing, settings.rate)
    readings = blanked(np, readings, stand_ins_of(sensors))
    silent = too_common(int(np.isnan(readings).all(axis=1).sum()), len(readings), settings.rate)
    histories = {
        name: (moments[start:stop], readings[start:stop]) for name, (start, stop) in zip(kept, edges, strict=True)
    }
    fleet = learn_fleet(by, histories, dated)
    for index in np.flatnonzero(np.isinf(fleet.slack).any(axis=0)):
        note(f"{sensors[index].name!r} keeps rising or falling, so its level only has to stay near that trend.")
        schema.checks.append(_trend_check(sensors[index].name, readings[:, index], moments, bool(time)))

    span = float(np.median([np.ptp(each) for each, _ in histories.values()]))
    rehearsal, shared, rows = _rehearsal(fleet, (readings, moments, clock), edges, settings)
    lines, fleet = rehearsal.lines, rehearsal.fleet
    calendar = blank_calendar(clock, span, interval, len(fleet.names), len(sensors)) if dated else None
    filters = learn_filters(lines, rehearsal.judged)
    patterns, outputs, misfits = rehearsal.learn(filters, shared, calendar)

    picks = _network_rows(rehearsal, filters, settings)
    steps, columns = rehearsal.judged[picks], _columns(sensors, filters, time, calendar)
    raw = raw_steps(outputs[picks], columns[-1], lines.clock[steps], silent)
    everything = np.random.default_rng(settings.seed).permutation(len(raw))
    split = without_unreadable(raw, columns, Split(everything, everything))
    taps = prune(patterns.taps, settings.max_neurons and settings.max_neurons // 2)
    left = replace(settings, max_neurons=settings.max_neurons and settings.max_neurons - sum(t.width for t in taps))
    scaling, network, _ = learn_network(raw, columns, split, lambda _: (None, None), left, replace(options, hidden_layer_sizes=(KINKS,)))
    filters = replace(
        filters,
        ordinary=_ordinary(
            raw[split.training],
            scaling.apply(raw[split.training]),
            len(sensors) * len(filters.suffixes),
            rehearsal.random,
        ),
    )
    source = SeriesSource(
        tuple(columns), tuple(schema.left_out), checks_of(schema, sensors), cells.settled(), options, scaling, network,
        time, dated, tuple(sensors), interval, silent, fleet, filters, patterns, tuple(taps),
    )  # fmt: skip
    failed = source.read(table[order[rows[steps]]], cells).failed if source.checks else None
    sample = StepRows(raw, failed=failed, misfits=by_step(misfits[:, picks]), places=steps)
    return _fit(source, sample, rehearsal, split, settings, cells, anomalies)


def _fit(
    source: SeriesSource,
    sample: StepRows,
    rehearsal: Rehearsal,
    split: Split,
    settings: Settings,
    cells: CellReader,
    anomalies: Any,
) -> Fitted:
    """The ranges come from every step, and the threshold from each part as the ranges of the others judge it."""
    features, known = source.features(sample), known_of(source, anomalies, settings, cells)

    def turn(part: int) -> Held:
        taught = features.sound & rehearsal.taught(part)[sample.places]
        held = features[rehearsal.parts[sample.places] == part]
        return take_turn(source, [features.values[taught if taught.any() else features.sound]], known, [held], settings)

    only_turns, aside = Split(split.training, split.held_out[:0]), np.flatnonzero(~features.sound)
    return fit_rows(source, sample, sample, only_turns, aside, settings, cells, known, map(turn, range(PARTS)))


def _kept_rows(found: Arranged, time: Sequence[str], most: int) -> dict[str, np.ndarray]:
    """Those of each machine that has enough, in time order."""
    if not found.is_sorted:
        note(f"The rows are not in the order of {listed(time)}; they are taken in time order.")
    if found.repeats:
        note(f"{found.repeats:,} rows repeat a timestamp; each counts as a step of its own.")
    rows = dict(zip(found.names, np.split(found.order, found.edges[1:-1]), strict=True))
    kept = {name: part for name, part in rows.items() if len(part) >= FEWEST_OF_A_MACHINE}
    if not kept:
        raise ValueError(f"A machine needs at least {FEWEST_OF_A_MACHINE} steps of normal history, and none has.")
    if len(kept) < len(rows):
        note_new_machines([name for name in rows if name not in kept])
    each = max(most // len(kept), FEWEST_STEPS)
    if max(map(len, kept.values())) > each:
        note(f"Only the latest {each:,} steps{' of each machine' * (len(kept) > 1)} are used.")
    return {name: part[-each:] for name, part in kept.items()}


def _rehearsal(
    fleet: Fleet, history: Sequence[np.ndarray], edges: list[Any], settings: Settings
) -> tuple[Rehearsal, SharedLearner, np.ndarray]:
    """With what learns the shapes, and each step's row of the `history`. Some machines also stand in for a new one."""
    random, machines = np.random.default_rng([settings.seed, 3]), len(edges)
    sampled = [(max(start, stop - SAMPLED_STEPS), stop) for start, stop in random.permutation(edges)[:SAMPLED_MACHINES]]
    stretches = list(enumerate(edges))
    if fleet.by:
        fleet, stretches = with_any_machine(fleet), [*((ANY, each) for each in sampled), *enumerate(edges, 1)]
    rows = np.concatenate([np.arange(*each) for _, each in stretches])
    ends = pairwise(np.cumsum([0, *(stop - start for _, (start, stop) in stretches)]).tolist())
    spans = [(entry, *each) for (entry, _), each in zip(stretches, ends, strict=True)]
    readings, moments, clock = (array[rows] for array in history)
    lines, first = fleet.lines(readings, moments, clock, spans), spans[-machines][1]
    known = Lines(*(np.ascontiguousarray(array[..., first:]) for array in lines))
    period, steps = period_of([known.values[:, slice(*each)] for each in sampled]), np.median(np.diff(edges))
    # A window must fit into a history several times. Two of one length would be one.
    lengths = {max(4, int(min(periods * period, steps // 4))): judged for periods, judged in reversed(WINDOWS)}

    def shared(taught: np.ndarray) -> tuple[np.ndarray, tuple[Shapes, ...]]:
        steps = np.flatnonzero(taught[first:])
        shapes = tuple(learn_shapes(known, steps, *each, machines, random) for each in reversed(lengths.items()))
        return learn_forecast(known, steps), shapes

    return Rehearsal(fleet, lines, spans, max(*lengths, Filters(np.empty(0)).window), random), shared, rows


def _network_rows(rehearsal: Rehearsal, filters: Filters, settings: Settings) -> np.ndarray:
    """Of the judged steps, those that the network will judge too: of known machines, and with a full history."""
    lines, steps = rehearsal.lines, rehearsal.judged
    known = (lines.entries[steps] != ANY) | (not rehearsal.fleet.by)
    settled = lines.history[steps] >= min(filters.window, np.quantile(lines.history[steps], 0.25))
    picks, most = np.flatnonzero(known & settled), max(MOST_ROWS, rows_needed(settings))
    return np.sort(rehearsal.random.permutation(picks)[:most])


def _columns(sensors: list[Column], filters: Filters, time: Sequence[str], calendar: Calendar | None) -> list[Column]:
    columns = [Column(sensor.name + suffix, NUMBER, sensor.gaps) for sensor in sensors for suffix in filters.suffixes]
    return columns + ([Column(time[0], DATE, parts=calendar.parts)] if calendar else [])


def _ordinary(raw: np.ndarray, inputs: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """The mean of a large group of steps. That of all could lie between two states, where no step does."""
    groups = find_groups(np.nan_to_num(inputs[:4096]), ORDINARY_GROUPS, 1, random)
    largest = np.ma.masked_invalid(raw[:4096][groups == np.bincount(groups).argmax(), :size])
    return np.asarray(largest.mean(axis=0).filled(0))


def _trend_check(name: str, values: np.ndarray, moments: np.ndarray, timed: bool) -> Check:
    low, high = (float(end(values[np.isfinite(values)])) for end in (np.min, np.max))
    reach, growth = (high - low) * (1 if timed else TREND_REACH), TREND_SLACK * (high - low) / np.ptp(moments) * timed
    return Check(name, "number", low - reach, high + reach, growth=float(growth), since=float(moments.max()))
