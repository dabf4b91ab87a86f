"""The machines of a log, and each one's own level. A single series is a fleet of one."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rangead.files import DAY
from rangead.format.schema import stored
from rangead.kernels.threads import inline_kernel
from rangead.series.log import Log

ANY = 0  # the entry of a single series; in a fleet, that of any machine which has none
# A level that moved by w deviations between these parts of the history will move further, so it gets a slack of
# SLACK * w**3 of them. One that would come to less than LEAST_SLACK may be chance, and is none.
WANDER_PARTS, SLACK, LEAST_SLACK = 6, 30, 6
AT_SLACK = 3  # a level is shrunk so that the end of its slack counts as so many deviations
# A sensor is trending if its level moved by so much, and no more than this share of that was beside a straight line.
TRENDING, STEADY = 0.5, 0.15
NEW_MACHINE_REACH = 4  # times as far from the fleet's middle as any known machine's level
CONSTANT_DEVIATIONS = 3  # so many lie between a sensor's only value and zero


class Lines(NamedTuple):
    """Steps in time order, machine by machine, as the kernels read them."""

    values: np.ndarray  # [sensor, step], in deviations from the machine's own level
    clock: np.ndarray
    entries: np.ndarray  # each step's entry in the fleet's arrays
    history: np.ndarray  # the steps before it since a fresh start


@stored("fleet")
@dataclass(frozen=True)
class Fleet:
    """Each array has an entry for each machine, and then an axis of sensors where it needs one."""

    by: str | None
    names: tuple[str, ...]
    longest_gap: np.ndarray  # a longer one is a silence, after which history starts afresh
    centre: np.ndarray
    scale: np.ndarray
    slack: np.ndarray  # how far the recent level may lie from a normal one; infinite for a trend
    levels: np.ndarray  # [machine, level, sensor]: the normal ones, of which the first is 0

    def __post_init__(self) -> None:
        count, shape = len(self.names), self.centre.shape
        fits = self.scale.shape == self.slack.shape == self.levels.shape[::2] == shape and self.levels.size
        if not (fits and len(self.longest_gap) == shape[0] == count):
            raise ValueError("the fleet's arrays do not fit together")

    @cached_property
    def entry_of(self) -> dict[str, int]:
        return {key_of(name): entry for entry, name in enumerate(self.names)}

    def lines(self, log: Log, spans: list[tuple[int, int, int]]) -> Lines:
        """`spans` has the entry, the start and the stop of each machine's steps."""
        readings, moments = log.readings, log.moments
        values, (entries, starts) = np.empty(readings.shape[::-1]), np.zeros((2, len(moments)), np.int64)
        for entry, start, stop in spans:
            values[:, start:stop] = ((readings[start:stop] - self.centre[entry]) / self.scale[entry]).T
            entries[start:stop], starts[start:stop] = entry, start
        steps = np.arange(len(moments))
        restarts = np.diff(moments, prepend=-np.inf) > self.longest_gap[entries]
        return Lines(values, log.clock, entries, steps - np.maximum.accumulate(np.where(restarts, steps, starts)))

    def joined(self, other: Fleet) -> Fleet:
        levels = np.zeros((len(other.names), *self.levels.shape[1:]))
        parts = zip(self._arrays, replace(other, levels=levels)._arrays, strict=True)
        return Fleet(self.by, self.names + other.names, *map(np.concatenate, parts))

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.longest_gap, self.centre, self.scale, self.slack, self.levels


def key_of(name: Any) -> str:
    """One key for the spellings of a machine's name: " Pump A" and "pump a"; 7, "007" and "7.0"."""
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", str(name).strip().casefold())


def learn_fleet(by: str | None, readings: dict[str, np.ndarray], longest_gaps: np.ndarray) -> Fleet:
    centre, scale, slack = np.stack(list(map(_level, readings.values())), axis=1)
    return Fleet(by, tuple(readings), longest_gaps, centre, scale, slack, np.zeros_like(centre)[:, None])


def with_any_machine(fleet: Fleet) -> Fleet:
    """A new machine's level is not known, so it is free within a wide reach of the others'."""
    centre, scale = fleet.centre.mean(axis=0), np.sqrt(np.square(fleet.scale).mean(axis=0))
    reach = NEW_MACHINE_REACH * (abs(fleet.centre - centre) + fleet.scale) + fleet.slack * fleet.scale
    arrays = np.median(fleet.longest_gap), centre, scale, reach.max(axis=0) / scale, np.zeros_like(centre)[None]
    return Fleet(fleet.by, ("",), *(np.array([array]) for array in arrays)).joined(fleet)


@inline_kernel
def allow(recent: np.ndarray, levels: np.ndarray, slack: np.ndarray, out: np.ndarray) -> None:
    """The part of each sensor's `recent` level that is normal: the nearest of the `levels`, and the slack around it."""
    nearest, least = 0, np.inf
    for index in range(len(levels) if len(levels) > 1 else 0):
        total = 0.0
        for sensor in range(len(recent)):
            beyond = abs(recent[sensor] - levels[index, sensor]) - slack[sensor]
            total += beyond * beyond if beyond > 0 else 0.0
        if total < least:
            nearest, least = index, total
    for sensor in range(len(recent)):
        level = levels[nearest, sensor]
        offset = recent[sensor] - level if np.isfinite(recent[sensor]) else 0.0
        out[sensor] = level + min(max(offset, -slack[sensor]), slack[sensor]) * max(0.0, 1 - AT_SLACK / slack[sensor])


def longest_gap(moments: np.ndarray, dated: bool) -> float:
    """Gaps that came more than once, such as nights and weekends, are usual."""
    gaps = np.sort(np.diff(moments))
    if not len(gaps := gaps[gaps > 0]):
        return np.inf
    return float(max(1.5 * gaps[-2:][0], min(3 * np.median(gaps), DAY if dated else np.inf)))


def _level(readings: np.ndarray) -> np.ndarray:
    """Each sensor's centre, scale and slack."""
    centre = known_mean(readings)
    spread = np.sqrt(known_mean(np.square(readings - centre)))
    scale = np.where(spread > 1e-9 * abs(centre), spread, np.maximum(abs(centre), 1) / CONSTANT_DEVIATIONS)
    moved, unsteady = wander((readings - centre) / scale)
    slack = np.where((unsteady < STEADY * moved) & (moved > TRENDING), np.inf, SLACK * moved**3)
    return np.array([centre, scale, slack * (slack > LEAST_SLACK)])


def wander(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each sensor's level moved between parts of its history: in all, and beside a steady trend."""
    means = np.array(list(map(known_mean, np.array_split(values, WANDER_PARTS))))
    time = np.linspace(-1, 1, WANDER_PARTS)
    return means.std(axis=0), (means - np.outer(time, time @ means / (time @ time))).std(axis=0)


def known_mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis, of those that are finite; 0 if none is."""
    known = np.isfinite(values)
    return np.asarray(values.sum(axis=0, where=known) / np.maximum(known.sum(axis=0), 1))
