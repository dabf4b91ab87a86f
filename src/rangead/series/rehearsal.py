"""Learning the patterns, and what their misfits will be on later data.

Later data differs from the history in two ways: the patterns have not seen it, and its sensors have drifted a little.
So each part of the history is judged in turn by patterns that were learnt from the others, with such a drift added.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rangead.series.calendar import Calendar
from rangead.series.filters import Filters
from rangead.series.fleet import Fleet, Lines, wander
from rangead.series.patterns import Patterns, kinds_of, longest_still
from rangead.series.relations import learn_relations
from rangead.series.shapes import Shapes

PARTS = 4
# A sensor's level and gain swing by this share of its deviation, over so many windows. Less does not matter.
DRIFT, DRIFT_WINDOWS = 0.1, 6
# A level that wandered in the history also jumps once in each window, in so many steps and by about so many times
# its wander. Steps that look alike in the history then do not make it seem steadier than it is.
JUMP, JUMP_STEPS = 3, 16
# The steps that are judged: as many as give these many values, within these limits.
JUDGED_VALUES, FEWEST_JUDGED, MOST_JUDGED, FEWEST_OF_A_MACHINE = 2**23, 4000, 40_000, 256
RELATED_SPANS = (1, 8, 32)
# A unit is the misfit that this share of steps keep under. A sensor that always fits gets a share of the others'.
UNIT_SHARE, COMMON_SHARE, LEAST_UNIT = 0.99, 0.1, 1e-4
PRIOR_STEPS = 30  # a machine's units are pulled toward the fleet's as if by so many steps

# From whether each step may teach, to the forecast and the shapes.
type SharedLearner = Callable[[np.ndarray], tuple[np.ndarray, tuple[Shapes, ...]]]


@dataclass
class Rehearsal:
    fleet: Fleet
    lines: Lines
    spans: list[tuple[int, int, int]]  # as `Fleet.lines` took them
    window: int
    random: np.random.Generator
    needed: int = 0  # steps that a low false-alarm rate asks for

    @cached_property
    def parts(self) -> np.ndarray:
        """The part that each step lies in."""
        return np.concatenate([np.arange(stop - start) * PARTS // (stop - start) for _, start, stop in self.spans])

    @cached_property
    def judged(self) -> np.ndarray:
        """Evenly spaced steps."""
        most = np.clip(JUDGED_VALUES // (16 * len(self.lines.values)), FEWEST_JUDGED, MOST_JUDGED)
        each = max(FEWEST_OF_A_MACHINE, max(most, 2 * self.needed) // len(self.spans))
        # The spacing is uneven, so that it keeps to no phase of a cycle.
        offsets = np.random.default_rng(0).random(each)
        picks = (start + (np.arange(each) + offsets) * (stop - start) // each for _, start, stop in self.spans)
        return np.unique(np.concatenate(list(picks))).astype(np.int64)

    @cached_property
    def drifted(self) -> Lines:
        values, steps = self.lines.values.copy(), np.arange(len(self.parts))
        angles = steps * (2 * np.pi / (DRIFT_WINDOWS * self.window))
        starts = np.arange(0, len(steps) + self.window, self.window)
        knots = np.column_stack([starts, starts + self.window - JUMP_STEPS]).ravel()
        moved, unsteady = np.stack([wander(values[:, start:stop].T) for _, start, stop in self.spans], axis=2)
        for line, sizes in zip(values, (JUMP * unsteady + moved) * moved**2, strict=True):
            gain, level = DRIFT * np.sqrt(2) * np.sin(angles + self.random.uniform(0, 2 * np.pi, (2, 1)))
            jumps = np.interp(steps, knots, self.random.standard_normal(len(starts)).repeat(2))
            level += jumps * sizes.repeat([stop - start for _, start, stop in self.spans])
            line += gain * line + level * (abs(line) > 1e-6)  # a sensor that never moved stays
        return self.lines._replace(values=values)

    def taught(self, part: int) -> np.ndarray:
        """Whether each step may teach while this `part` is judged. Those just after it have it in their window."""
        taught = self.parts != part
        for _, start, stop in self.spans:
            end = start + int(np.searchsorted(self.parts[start:stop], part, "right"))
            taught[end : min(stop, end + min(self.window, (stop - start) // (2 * PARTS)))] = False
        return taught

    def learn(
        self, filters: Filters, shared: SharedLearner, calendar: Calendar | None
    ) -> tuple[Patterns, np.ndarray, np.ndarray]:
        """The patterns; and the filters' outputs and the misfits of the `judged` steps, as if they came later."""
        fleet, lines, judged, machines = self.fleet, self.lines, self.judged, len(self.fleet.names)
        outputs, entries = filters.apply(fleet, self.drifted, judged), lines.entries[judged]
        levels = outputs[:, :, [filters.of_level[span] for span in RELATED_SPANS]].swapaxes(1, 2)
        still = longest_still(lines, machines)
        settled = lines.history[judged] >= min(RELATED_SPANS[-1], lines.history.max() // 4)

        def learnt(taught: np.ndarray) -> Patterns:
            (forecast, shapes), used = shared(taught), taught[judged] & settled
            relations = learn_relations(levels[used], entries[used], machines)
            usual = calendar and calendar.learnt(lines, np.flatnonzero(taught))
            units = np.ones((len(kinds_of(shapes, RELATED_SPANS, usual)), *still.shape), np.float32)
            return Patterns(forecast, shapes, RELATED_SPANS, relations, usual, still, units)

        patterns = learnt(np.ones(len(self.parts), bool))
        misfits = np.empty((len(patterns.kinds), *outputs.shape[:2]), np.float32)
        for part in range(PARTS):
            held, others = self.parts[judged] == part, learnt(self.taught(part))
            misfits[:, held] = others.fit(fleet, filters, self.drifted, judged[held], outputs[held]).misfits
        units = _units(patterns, misfits, entries)
        return replace(patterns, units=units), outputs, misfits / units[:, entries]


def _units(patterns: Patterns, misfits: np.ndarray, entries: np.ndarray) -> np.ndarray:
    # A broken relation shows in several sensors at once, so levels share their unit.
    are_levels, sizes = [kind.role == "level" for kind in patterns.kinds], misfits.copy()
    sizes[are_levels] = np.sqrt(np.square(misfits[are_levels]).mean(axis=2, keepdims=True))
    parts = np.split(sizes, np.flatnonzero(np.diff(entries)) + 1, axis=1)
    units = np.stack([np.quantile(part, UNIT_SHARE, axis=1) for part in parts], axis=1)
    steps = np.bincount(entries)[:, None]
    units = (steps * units + PRIOR_STEPS * np.median(units, axis=1, keepdims=True)) / (steps + PRIOR_STEPS)
    units += COMMON_SHARE * units.mean(axis=2, keepdims=True) + LEAST_UNIT
    units[-1] = 1  # a sensor is stuck or it is not
    return units.astype(np.float32)
