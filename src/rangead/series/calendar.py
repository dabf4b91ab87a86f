"""Daily and weekly patterns: what each sensor usually reads at a time on the local clock."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rangead.files import DAY
from rangead.format.schema import stored
from rangead.kernels.threads import kernel
from rangead.series.filters import LONGEST_SPAN
from rangead.series.fleet import Fleet, Lines, allow

CYCLES = {7 * DAY: 168, DAY: 96}  # and the most slots that each is cut into
FEWEST_CYCLES = 3
SPAN = 8  # the latest steps, whose mean misfit counts
NEIGHBOURS = 2  # slots on either side, which share in a slot's spread
# A slot's variance is raised by this share of the mean one, and is at least so many squared deviations.
COMMON_SHARE, LEAST_VARIANCE = 0.1, 0.0025


@stored("calendar")
@dataclass(frozen=True)
class Calendar:
    cycle: float  # in seconds
    origin: float  # where the first slot starts; midway between two stamps, so that a late one keeps its slot
    usual: np.ndarray  # [machine, slot, sensor]
    spread: np.ndarray
    span: int = SPAN

    def __post_init__(self) -> None:
        in_range = 1 <= self.cycle < 1e9 and abs(self.origin) < 1e9 and 0 < self.span <= LONGEST_SPAN
        if not (in_range and self.usual.size and self.usual.shape == self.spread.shape):
            raise ValueError("the calendar's arrays do not fit together")

    @property
    def parts(self) -> tuple[str, ...]:
        """Those of a date that recur in this cycle."""
        return ("time",) * (self.cycle / self.usual.shape[1] < DAY) + ("weekday",) * (self.cycle > DAY)

    def for_machines(self, count: int) -> Calendar:
        blank = np.zeros((count, *self.usual.shape[1:]), np.float32)
        return replace(self, usual=blank, spread=blank)

    def slots(self, clock: np.ndarray) -> np.ndarray:
        _find_slots(clock, float(self.origin), float(self.cycle), self.usual.shape[1], out := np.empty(len(clock), int))
        return out

    def compare(self, fleet: Fleet, lines: Lines, steps: np.ndarray, level_span: int, *out: np.ndarray) -> None:
        """Fills `[step, sensor]` arrays: the misfit, the expected reading and its deviation."""
        terms = float(self.origin), float(self.cycle), self.span, max(level_span, self.span)
        _compare(*lines, steps, terms, self.usual, self.spread, fleet.levels, fleet.slack, *out)

    def learnt(self, lines: Lines, steps: np.ndarray) -> Calendar:
        """From these steps. Where a machine has none in a slot, it follows the others."""
        counts, sums, squares = self._moments(lines, steps, lines.values[:, steps])
        usual = np.where(counts, sums / np.maximum(counts, 1), sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1))
        # What a further reading's squared error would be, since the slot's own mean is in doubt too.
        errors, freedom = (squares - sums * usual) * (1 + 1 / np.maximum(counts, 1)), np.maximum(counts - 1, 0)
        common = (errors.sum(axis=1, keepdims=True) + 1) / (freedom.sum(axis=1, keepdims=True) + 1)
        variance = (_with_neighbours(errors) + common) / (_with_neighbours(freedom) + 1)
        spread = np.sqrt(variance + COMMON_SHARE * common + LEAST_VARIANCE)
        return replace(self, usual=usual.astype(np.float32), spread=spread.astype(np.float32))

    def widened(self, lines: Lines, steps: np.ndarray, errors: np.ndarray) -> Calendar:
        """In the slots where these `[step, sensor]` errors are clearly larger than those before them."""
        counts, _, squares = self._moments(lines, steps, errors.T)
        spread = np.sqrt(_with_neighbours(squares) / np.maximum(_with_neighbours(counts), 1), dtype=np.float32)
        return replace(self, spread=np.where(spread > 2 * self.spread, 2 * spread, self.spread))

    def _moments(self, lines: Lines, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
        machines, slots, _ = self.usual.shape
        cells, found = lines.entries[steps] * slots + self.slots(lines.clock[steps]), []
        for line in values:
            known = np.isfinite(line)
            found.append([np.bincount(cells[known], line[known] ** power, machines * slots) for power in range(3)])
        return np.moveaxis(np.array(found, float), 0, 2).reshape(3, machines, slots, -1)


def blank_calendar(clock: np.ndarray, span: float, interval: float, machines: int, sensors: int) -> Calendar | None:
    """For the longest cycle that a history of this `span` has been through often enough, if there is one."""
    for cycle, most in CYCLES.items():
        if span + interval >= FEWEST_CYCLES * cycle and (slots := min(most, round(cycle / interval))) > 2:
            blank = np.zeros((machines, slots, sensors), np.float32)
            return Calendar(
                cycle, float(np.quantile(clock % interval, 0.5, method="lower") - interval / 2), blank, blank
            )
    return None


def _with_neighbours(by_slot: np.ndarray) -> np.ndarray:
    return np.sum([np.roll(by_slot, shift, axis=1) for shift in range(-NEIGHBOURS, NEIGHBOURS + 1)], axis=0)


@kernel
def _find_slots(clock: np.ndarray, origin: float, cycle: float, count: int, out: np.ndarray) -> None:
    for step in range(len(clock)):
        out[step] = min(max(int((clock[step] - origin) % cycle * (count / cycle)), 0), count - 1)


@kernel
def _compare(values: Any, clock: Any, entries: Any, history: Any, steps: Any, terms: Any, *arrays: Any) -> None:
    (origin, cycle, span, level_span), sensors = terms, len(values)
    usual, spread, levels, slack, misfits, expected, deviations = arrays
    recent, normal, slots = np.empty(sensors), np.empty(sensors), np.empty(level_span, np.int64)
    for row, step in enumerate(steps):
        entry = entries[step]
        is_free = levels.shape[1] > 1
        for sensor in range(sensors):
            is_free |= slack[entry, sensor] > 0
        reach = min(level_span if is_free else span, history[step] + 1)
        _find_slots(clock[step + 1 - reach : step + 1], origin, cycle, usual.shape[1], slots)
        for sensor in range(sensors):
            total, count = 0.0, 0
            for back in range(reach if levels.shape[1] > 1 or slack[entry, sensor] else 0):
                if np.isfinite(values[sensor, step - back]):
                    total += values[sensor, step - back] - usual[entry, slots[reach - 1 - back], sensor]
                    count += 1
            recent[sensor] = total / count
        allow(recent, levels[entry], slack[entry], normal)
        for sensor in range(sensors):
            total = 0.0
            for back in range(min(span, reach)):
                slot = slots[reach - 1 - back]
                error = values[sensor, step - back] - usual[entry, slot, sensor] - normal[sensor]
                if np.isfinite(error):
                    total += error / spread[entry, slot, sensor]
            misfits[row, sensor] = abs(total) / span
            expected[row, sensor] = usual[entry, slots[reach - 1], sensor] + normal[sensor]
            deviations[row, sensor] = spread[entry, slots[reach - 1], sensor]
