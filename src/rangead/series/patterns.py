"""All that a sensor's readings keep to, and their misfit to each pattern."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rangead.detector import Tap
from rangead.format.schema import stored
from rangead.kernels.threads import kernel
from rangead.series.calendar import Calendar
from rangead.series.filters import LONGEST_SPAN, Filters
from rangead.series.fleet import Fleet, Lines
from rangead.series.forecast import forecast_errors
from rangead.series.relations import relate
from rangead.series.shapes import Shapes

SHAPE, RELATION, CALENDAR = range(3)  # the patterns that expect a reading
FIRST_SHAPE = 2  # among the kinds of misfit
BAND = 2.6  # deviations on either side of an expected reading, which hold 99% of normal ones
# A sensor that changes in this share of its steps is stuck once it stands still so many times as long as it ever
# did, and for at least so many steps. Others, such as switches, may rest for any time.
LIVELY, STILL_FACTOR, SHORTEST_STUCK = 0.2, 3, 10


class Kind(NamedTuple):
    name: str
    role: Any  # of its tap
    span: int  # the steps that a misfit is evidence about
    is_relation: bool = False  # it depends on the other sensors


class Fit(NamedTuple):
    misfits: np.ndarray  # [kind, step, sensor]; about 1 at the end of what is normal
    expected: np.ndarray  # [pattern, step, sensor], or NaN
    reach: np.ndarray  # of the band on either side


@stored("patterns")
@dataclass(frozen=True)
class Patterns:
    """Machines share the forecast and the shapes. The other arrays have an entry for each."""

    forecast: np.ndarray  # as `learn_forecast` gives it
    shapes: tuple[Shapes, ...]  # the first also expects a reading
    spans: tuple[int, ...]  # of the levels that are related
    relations: np.ndarray  # as `learn_relations` gives them
    calendar: Calendar | None
    longest_still: np.ndarray  # [machine, sensor]; in more steps without a change, it is stuck
    units: np.ndarray  # [kind, machine, sensor]

    def __post_init__(self) -> None:
        machines, sensors = shape = self.longest_still.shape
        fits = self.relations.shape == (machines, len(self.spans), sensors + 1, sensors)
        fits &= self.units.shape == (len(self.kinds), *shape) and {
            len(self.forecast),
            *(len(each.means) for each in self.shapes),
        } == {sensors}
        if not (fits and self.shapes and self.spans and (not self.calendar or self.calendar.usual.shape[::2] == shape)):
            raise ValueError("the patterns do not fit together")

    @cached_property
    def kinds(self) -> list[Kind]:
        return kinds_of(self.shapes, self.spans, self.calendar)

    @cached_property
    def window(self) -> int:
        return max(
            self.forecast.shape[1], *(shapes.length for shapes in self.shapes), *(kind.span for kind in self.kinds)
        )

    @property
    def taps(self) -> list[Tap]:
        sensors = self.longest_still.shape[1]
        return [Tap(kind.name, sensors, sensors, role=kind.role) for kind in self.kinds]

    def fit(self, fleet: Fleet, filters: Filters, lines: Lines, steps: np.ndarray, outputs: np.ndarray) -> Fit:
        """`outputs` are those of the `filters` for these `steps`."""
        entries, size, first = lines.entries[steps], outputs.shape[:2], FIRST_SHAPE + len(self.shapes)
        misfits, (expected, reach) = np.empty((len(self.kinds), *size), np.float32), np.full((2, 3, *size), np.nan)
        for index in reversed(range(len(self.shapes))):
            self.shapes[index].match(lines, steps, misfits[FIRST_SHAPE + index], expected[SHAPE])
        forecast_errors(lines.values, lines.history, steps, self.forecast, misfits[0])
        levels, of_level = misfits[first : first + len(self.spans)], tuple(map(filters.of_level.get, self.spans))
        of_steps = entries, lines.history[steps]
        relate(outputs, of_level, self.spans, self.relations, *of_steps, levels, expected[RELATION], reach[RELATION])
        if self.calendar:
            out = misfits[-2], expected[CALENDAR], reach[CALENDAR]
            self.calendar.compare(fleet, lines, steps, filters.mean_spans[-1], *out)
        window = max(self.window, filters.window)
        _finish(*lines, steps, self.longest_still, window, self.units, misfits, expected, reach)
        return Fit(misfits, expected, reach)

    def joined(self, other: Patterns) -> Patterns:
        """With the machines of `other`."""
        calendar = self.calendar
        if calendar and other.calendar:
            usual = np.vstack([calendar.usual, other.calendar.usual])
            calendar = replace(calendar, usual=usual, spread=np.vstack([calendar.spread, other.calendar.spread]))
        relations = np.vstack([self.relations, other.relations])
        still = np.vstack([self.longest_still, other.longest_still])
        units = np.hstack([self.units, other.units])
        return replace(self, relations=relations, calendar=calendar, longest_still=still, units=units)


def kinds_of(shapes: tuple[Shapes, ...], spans: tuple[int, ...], calendar: Calendar | None) -> list[Kind]:
    return [
        Kind("forecast", "forecast", 1),
        Kind("end of shape", "reading", 1),
        *(Kind(f"shape over {each.length}", "shape", each.width * each.judged) for each in shapes),
        *(
            Kind(f"level over {span}", "level", span, True) if span > 1 else Kind("relation", "reading", 1, True)
            for span in spans
        ),
        *([Kind("calendar", "calendar", calendar.span)] if calendar else []),
        Kind("stuck", "stuck", SHORTEST_STUCK),
    ]


def longest_still(lines: Lines, machines: int) -> np.ndarray:
    steps, counts, found = np.arange(len(lines.history)), np.bincount(lines.entries, minlength=machines), []
    for line in lines.values:
        moves, longest = (np.diff(line, prepend=np.nan) != 0) | (lines.history == 0), np.zeros(machines, np.int64)
        np.maximum.at(longest, lines.entries, steps - np.maximum.accumulate(steps * moves) + 1)
        rests = np.bincount(lines.entries, moves, machines) < LIVELY * counts
        found.append(np.where(rests, LONGEST_SPAN, np.maximum(STILL_FACTOR * longest, SHORTEST_STUCK)))
    return np.column_stack(found)


@kernel
def _finish(values: Any, _: Any, entries: Any, history: Any, steps: Any, still: Any, window: int, *arrays: Any) -> None:
    """Adds the misfit of a shape's end and that of a stuck sensor, and puts all into their units."""
    units, misfits, expected, reach = arrays
    for row, step in enumerate(steps):
        entry = entries[step]
        for sensor in range(len(values)):
            line, longest, run = values[sensor], still[entry, sensor], 1
            while longest < window and run <= min(longest, history[step]) and line[step - run] == line[step]:
                run += 1
            error = (line[step] - expected[SHAPE, row, sensor]) ** 2
            misfits[1, row, sensor], misfits[-1, row, sensor] = error if np.isfinite(error) else 0, run > longest
            for kind in range(len(units)):
                misfits[kind, row, sensor] /= units[kind, entry, sensor]
            expected[RELATION, row, sensor] = line[step] - expected[RELATION, row, sensor]
            reach[SHAPE, row, sensor] = np.sqrt(units[1, entry, sensor])
            reach[RELATION, row, sensor] *= BAND
            reach[CALENDAR, row, sensor] *= BAND
