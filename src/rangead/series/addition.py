"""Making room in a series' patterns for more normal steps: new machines, new levels and new shapes."""

from dataclasses import replace

import numpy as np

from rangead.series.fleet import ANY, Fleet, Lines, key_of, known_mean, learn_fleet, longest_gap
from rangead.series.history import FEWEST_OF_A_MACHINE
from rangead.series.patterns import CALENDAR, FIRST_SHAPE, STILL_FACTOR, longest_still
from rangead.series.rehearsal import Rehearsal
from rangead.series.shapes import with_shapes_of
from rangead.series.source import SeriesSource
from rangead.series.steps import Steps

MOST_LEVELS = 8  # of a machine; the oldest added one makes room
# Shapes are learnt from this first share of the steps, so that the others show how well they fit later ones.
TEACHING_SHARE = 0.7
# A pattern that still misfits a tenth of those gets a unit of so many times the misfit that they reach.
LOOSE_SHARE, LOOSENING = 0.9, 2


def with_steps(source: SeriesSource, steps: Steps, seed: int) -> SeriesSource:
    """What was normal stays so."""
    if not source.patterns or not len(steps.log):
        return source
    random = np.random.default_rng([seed, len(steps.log)])
    source = _with_machines(source, steps, random)
    spans = [(source.fleet.entry_of.get(key_of(name), ANY), start, stop) for name, start, _, stop in steps.stretches]
    lines = source.fleet.lines(steps.log, spans)
    known = [span for span in spans if span[0] != ANY or not source.fleet.by]
    for span in known:
        source = replace(source, fleet=_with_level(source, lines, *span))
    if known:
        source = _with_shapes(source, lines, known, random)
    for entry, start, stop in known:
        source = _with_units(source, lines, entry, np.arange(start + int(TEACHING_SHARE * (stop - start)), stop))
    return source


def _with_machines(source: SeriesSource, steps: Steps, random: np.random.Generator) -> SeriesSource:
    assert source.patterns
    fleet, patterns = source.fleet, source.patterns
    new = {
        name: steps.log[start:stop]
        for name, start, _, stop in steps.stretches
        if key_of(name) not in fleet.entry_of and stop - start >= FEWEST_OF_A_MACHINE
    }
    if not new:
        return source
    gaps = np.array([longest_gap(log.moments, source.dated) for log in new.values()])
    added = learn_fleet(fleet.by, {name: log.readings for name, log in new.items()}, gaps)
    log, edges = steps.log.join(list(new.values())), np.cumsum([0, *map(len, new.values())]).tolist()
    spans = [(entry, edges[entry], edges[entry + 1]) for entry in range(len(new))]
    rehearsal = Rehearsal(added, added.lines(log, spans), spans, source.window, random)
    calendar = patterns.calendar and patterns.calendar.for_machines(len(new))
    learnt, *_ = rehearsal.learn(source.filters, lambda _: (patterns.forecast, patterns.shapes), calendar)
    return replace(source, fleet=fleet.joined(added), patterns=patterns.joined(learnt))


def _with_level(source: SeriesSource, lines: Lines, entry: int, start: int, stop: int) -> Fleet:
    """The level of the later half of a machine's steps, if most of those lie beside its normal ones."""
    assert source.patterns
    fleet, patterns, later = source.fleet, source.patterns, np.arange((start + stop) // 2, stop)
    misfits = source.rows(lines, later).misfits.reshape(len(later), len(patterns.kinds), -1)
    of_levels = misfits[:, [kind.role in ("level", "calendar") for kind in patterns.kinds]]
    if np.median(of_levels, axis=0).max() <= 1:
        return fleet
    values = lines.values[:, later].T
    if calendar := patterns.calendar:
        values = values - calendar.usual[entry, calendar.slots(lines.clock[later])]
    level = known_mean(values)
    others = [known for known in fleet.levels[entry, 1:] if known.any()][2 - MOST_LEVELS :]
    levels = np.pad(fleet.levels, ((0, 0), (0, max(0, 2 + len(others) - fleet.levels.shape[1])), (0, 0)))
    levels[entry, 1 : 2 + len(others)] = [*others, level]
    return replace(fleet, levels=levels)


def _with_shapes(
    source: SeriesSource, lines: Lines, spans: list[tuple[int, int, int]], random: np.random.Generator
) -> SeriesSource:
    assert source.patterns
    patterns, fleet = source.patterns, source.fleet
    steps = np.concatenate([np.arange(start, stop) for _, start, stop in spans])
    teaches = np.concatenate([np.arange(stop - start) < TEACHING_SHARE * (stop - start) for _, start, stop in spans])
    fit = patterns.fit(fleet, source.filters, lines, steps, source.filters.apply(fleet, lines, steps))
    shapes, unusual = [], np.zeros(lines.values.shape[::-1], bool)
    for index, each in enumerate(patterns.shapes, FIRST_SHAPE):
        unusual[steps] = (fit.misfits[index] > 1) & teaches[:, None]
        shapes.append(with_shapes_of(each, lines, unusual, random))
    errors = lines.values[:, steps].T - fit.expected[CALENDAR]
    calendar = patterns.calendar and patterns.calendar.widened(lines, steps, errors)
    # Only a sensor that would have counted as stuck has shown more than the history did.
    still = longest_still(lines, len(fleet.names))
    still = np.where(still > STILL_FACTOR * patterns.longest_still, still, patterns.longest_still)
    return replace(source, patterns=replace(patterns, shapes=tuple(shapes), calendar=calendar, longest_still=still))


def _with_units(source: SeriesSource, lines: Lines, entry: int, steps: np.ndarray) -> SeriesSource:
    assert source.patterns
    misfits = source.rows(lines, steps).misfits.reshape(len(steps), len(source.kinds), -1)
    reached, units = np.quantile(misfits[:, :-1], LOOSE_SHARE, axis=0), source.patterns.units.copy()
    units[:-1, entry] *= np.where(reached > 1, LOOSENING * reached, 1)
    return replace(source, patterns=replace(source.patterns, units=units))
