"""Steps of a series as a Source: causal filters in front of a table's network, and misfits to its patterns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from rangead.detector import Features, Tap
from rangead.explanations import Reason, Usual
from rangead.faults import EVENT_STEPS, Trial, sensor_faults
from rangead.files import CellReader, listed, select
from rangead.format.schema import stored
from rangead.series import wording
from rangead.series.filters import Filters
from rangead.series.fleet import ANY, Fleet, Lines
from rangead.series.log import Log
from rangead.series.patterns import RELATION, Kind, Patterns
from rangead.series.steps import Steps, readings_of
from rangead.series.stream import Stream
from rangead.series.times import read_moments
from rangead.tables.columns import DATE, Column, date_parts, stand_ins_of
from rangead.tables.source import NetworkSource, Rows

GROSS = 1e4  # deviations
BATCH_VALUES = 2**21  # of filters and patterns, which are several times as many as the readings


@dataclass(slots=True)
class StepRows(Rows):
    """They are the steps at these `places` of some `steps`."""

    misfits: Any = None  # [row, kind and sensor]
    places: Any = None
    steps: Any = None

    def __getitem__(self, rows: Any) -> StepRows:
        at, lengths, failed = (part if part is None else part[rows] for part in (self.at, self.lengths, self.failed))
        return StepRows(
            self.raw[rows], self.table, at, lengths, failed, self.misfits[rows], self.places[rows], self.steps
        )


@stored("series")
@dataclass(frozen=True)
class SeriesSource(NetworkSource):
    """Its `columns` are the filters' outputs and, for dates, the clock."""

    time: tuple[str, ...]  # the columns that give it
    dated: bool  # the times are dates, not plain numbers
    sensors: tuple[Column, ...]
    interval: float  # the usual time between steps
    may_be_silent: bool  # normal steps often had no reading at all
    fleet: Fleet
    filters: Filters
    patterns: Patterns | None
    misfit_taps: tuple[Tap, ...]

    kind = "series"

    def __post_init__(self) -> None:
        super().__post_init__()
        count, patterns = len(self.sensors), self.patterns
        fits = len(self.filters.noise) == self.fleet.centre.shape[1] == count
        fits &= len(self.columns) - count * len(self.filters.suffixes) == (self.columns[-1].kind == DATE)
        fits &= all(tap.channels == count and tap.name in self._kind_at for tap in self.misfit_taps)
        if patterns:
            fits &= patterns.longest_still.shape == self.fleet.centre.shape
            fits &= set(patterns.spans) <= set(self.filters.of_level)
        if not fits:
            raise ValueError("the sensors, the filters and the patterns do not belong together")

    @property
    def taps(self) -> tuple[Tap, ...]:
        return self.network.taps + self.misfit_taps

    @cached_property
    def kinds(self) -> list[Kind]:
        return self.patterns.kinds if self.patterns else []

    @cached_property
    def window(self) -> int:
        return max(self.filters.window, self.patterns.window if self.patterns else 0)

    @cached_property
    def stand_ins(self) -> list[np.ndarray]:
        return stand_ins_of(self.sensors)

    @cached_property
    def column_edges(self) -> np.ndarray:
        """A sensor's filters and misfits take the blame together. The clock comes last."""
        return np.cumsum([0, *np.bincount(self._owners)])

    def stream(self) -> Stream:
        return Stream(self)

    def read(self, table: pl.DataFrame, cells: CellReader) -> Log:
        """In the order of the rows."""
        moments, clock = self.moments(table, cells)
        readings, failed = readings_of(table, self.sensors, cells), self.failures(table, cells)
        failed, names = np.empty((len(table), 0), bool) if failed is None else failed, [s.name for s in self.sensors]
        for index, check in enumerate(self.checks):
            if check.growth:  # that of a trending sensor depends on the time
                failed[:, index] = check.outside(readings[:, names.index(check.name)], moments)
        return Log(moments, clock, readings, failed)

    def moments(self, table: pl.DataFrame, cells: CellReader) -> tuple[np.ndarray, np.ndarray]:
        if self.time:
            return read_moments(table, self.time, self.dated, cells)
        return (np.arange(len(table), dtype=float),) * 2

    def batches(self, data: Any, action: str) -> Iterator[Rows]:
        """In the order of the rows given."""
        if isinstance(data, Rows):
            yield data
            return
        for steps in [data] if isinstance(data, Steps) else self.stream().read(data, action):
            for start in range(0, max(len(steps.places), 1), self.batch_steps):
                rows = self.rows_at(steps, steps.places[start : start + self.batch_steps])
                rows.table, rows.at = steps.table, start + np.arange(len(rows))
                yield rows

    @property
    def batch_steps(self) -> int:
        return max(1024, BATCH_VALUES // len(self._owners))

    def rows_at(self, steps: Steps, places: np.ndarray) -> StepRows:
        order = np.argsort(places)  # the kernels share work between neighbouring steps
        rows = self.rows(steps.lines, places[order])
        rows = rows if (np.diff(order) > 0).all() else rows[np.argsort(order)]
        rows.failed, rows.steps = steps.log.failed[places] if self.checks else None, steps
        return rows

    def rows(self, lines: Lines, places: np.ndarray) -> StepRows:
        outputs, lengths = self.filters.apply(self.fleet, lines, places), lines.history[places] + 1
        misfits = np.empty((0, *outputs.shape[:2]), np.float32)
        if self.patterns:
            misfits = self.patterns.fit(self.fleet, self.filters, lines, places, outputs).misfits
        raw = raw_steps(outputs, self.columns[-1], lines.clock[places], self.may_be_silent)
        is_fresh = lengths <= self.filters.window
        if self.fleet.by:  # the network does not know a new machine either
            is_fresh |= lines.entries[places] == ANY
        if (any_fresh := is_fresh.any()) and len(ordinary := self.filters.ordinary):
            np.copyto(raw[:, : len(ordinary)], ordinary, where=is_fresh[:, None] & np.isfinite(raw[:, : len(ordinary)]))
        return StepRows(raw, None, None, lengths if any_fresh else None, None, by_step(misfits), places)

    def features(self, batch: Any) -> Features:
        features = super().features(batch)
        features.values = np.concatenate([features.values, batch.misfits.take(self._watched, axis=1)], axis=1)
        return features

    def column_values(self, batch: Any) -> np.ndarray:
        return np.hstack([self.scaling.apply(batch.raw), batch.misfits])[:, self._by_sensor]

    def column_features(self, batch: Rows, columns: np.ndarray) -> Features:
        inputs, misfits = np.hsplit(columns[:, np.argsort(self._by_sensor)], [self.network.inputs])
        return Features(np.hstack([self.network.run(np.ascontiguousarray(inputs))[0], misfits[:, self._watched]]))

    def bands(self, lines: Lines, places: np.ndarray, usual: Usual) -> np.ndarray:
        """`[low or high, band, step, sensor]` in the user's units: what each pattern expects, then what is usual."""
        outputs, entries = self.filters.apply(self.fleet, lines, places), lines.entries[places]
        bands, firsts = np.full((2, len(wording.BANDS), *outputs.shape[:2]), np.nan), self.column_edges[:-1]
        ends = [
            [self.scaling.restore(self._by_sensor[at], float(end(usual.values[:, at]))) for at in firsts]
            for end in (np.min, np.max)
        ]
        values = lines.values[:, places].T
        with np.errstate(invalid="ignore"):  # a reading that is not finite needs no band
            bands[:, -1] = np.array(ends)[:, None, : len(self.sensors)] + (values - outputs[:, :, 0])
        if self.patterns:
            _, expected, reach = self.patterns.fit(self.fleet, self.filters, lines, places, outputs)
            # One sensor has no relations, and a gross reading drowns its relation in rounding.
            expected[RELATION, (abs(values) > GROSS) | (len(self.sensors) == 1)] = np.nan
            bands[:, :-1] = expected - reach, expected + reach
        bands = bands * self.fleet.scale[entries] + self.fleet.centre[entries]
        # A sensor that is usually not negative is not expected to be.
        return np.asarray(np.where(bands[0, -1] >= 0, np.maximum(bands, 0), bands))

    def reasons(self, batch: Any, blamed: np.ndarray, usual: Usual) -> list[list[Reason]]:
        reasons: list[list[Reason]] = [[] for _ in blamed]
        if not len(batch):
            return reasons
        bands, readings = self.bands(batch.steps.lines, batch.places, usual), batch.steps.log.readings[batch.places]
        written = select(batch.cells, [sensor.name for sensor in self.sensors])
        for row, sensors in enumerate(self.sensors_among(blamed, batch.misfits, wording.excess(readings, bands))):
            for index in sensors:
                sensor, misfits = self.sensors[index], batch.misfits[row, index :: len(self.sensors)]
                of_step = readings[row, index], written[sensor.name][row], bands[:, :, row, index]
                reasons[row].append(wording.reason(sensor, *of_step, self.kinds, misfits))
        return self.with_failed_checks(batch, reasons)

    def sensors_among(self, blamed: np.ndarray, misfits: np.ndarray, outside: np.ndarray) -> list[list[int]]:
        """From the `blamed` columns, given how far each reading lies `outside[band, step, sensor]`.

        A sensor that is odd on its own breaks its relations too, which is not held against the others.
        Where only the clock is blamed, the sensor that lies furthest outside a band is odd for the time.
        """
        by_kind = misfits.reshape(len(misfits), len(self.kinds), len(self.sensors))
        is_odd = (by_kind[:, [not kind.is_relation for kind in self.kinds]] > 1).any(axis=1) | (not self.kinds)
        is_odd |= (outside[-1] > 0) | np.isinf(outside[-1])
        found = []
        for columns, odd, furthest in zip(blamed.tolist(), is_odd, outside.max(axis=0).argmax(axis=1), strict=True):
            first, *others = [index for index in columns if 0 <= index < len(self.sensors)] or [int(furthest)]
            found.append([first, *(index for index in others if odd[index] or not odd[first])])
        return found

    def faults(self, normal: Sequence[Any], random: np.random.Generator) -> Iterator[Trial]:
        """Events of a few steps in one sensor, from each of the `normal` steps on, after their real history."""
        starts = [(rows.steps.lines, place) for rows in normal for place in rows.places.tolist()]
        spreads = np.ma.masked_invalid([lines.values[:, place] for lines, place in starts]).std(axis=0).filled(0)
        for turn, (whole, start) in enumerate(starts):
            stop, sensor = start + EVENT_STEPS, turn % len(spreads)
            if stop > len(whole.history) or whole.history[stop - 1] < EVENT_STEPS - 1:
                continue
            part, entry = slice(max(0, start - self.window), stop), whole.entries[start]
            centre, scale = self.fleet.centre[entry, sensor], self.fleet.scale[entry, sensor]
            line, picks = whole.values[sensor, start:stop] * scale + centre, np.arange(start, stop) - part.start
            for fault, readings in sensor_faults(line, spreads[sensor] * scale, random):
                if not np.array_equal(readings, line, equal_nan=True):
                    lines = Lines(*(array[..., part].copy() for array in whole))
                    lines.values[sensor, picks] = (readings - centre) / scale
                    yield Trial(fault, self.rows(lines, picks), self.sensors[sensor].name, EVENT_STEPS)

    def describe(self) -> tuple[str, list[str]]:
        clock = f" in {listed(self.time)}, every {self.interval:g}{' s' * self.dated}" if self.time else ""
        lines = [f"Steps{clock}; sensors: {', '.join(sensor.name for sensor in self.sensors)}"]
        if by := self.fleet.by:
            lines.append(f"Machines in {by!r}: {listed(self.fleet.names[1:])}")
        return "Series guard", lines + self.left_out_lines()

    @cached_property
    def _kind_at(self) -> dict[str, int]:
        return {kind.name: index for index, kind in enumerate(self.kinds)}

    @cached_property
    def _watched(self) -> np.ndarray:
        """The misfits that are features."""
        firsts = ((self._kind_at[tap.name] * tap.channels, tap.width) for tap in self.misfit_taps)
        return np.array([first + sensor for first, width in firsts for sensor in range(width)], int)

    @cached_property
    def _owners(self) -> np.ndarray:
        """The sensor of each of the network's inputs, and then of each misfit."""
        count = len(self.sensors)
        of_inputs = np.minimum(self.scaling.source // len(self.filters.suffixes), count)
        return np.append(of_inputs, np.tile(np.arange(count), len(self.kinds)))

    @cached_property
    def _by_sensor(self) -> np.ndarray:
        return np.argsort(self._owners, kind="stable")


def raw_steps(outputs: np.ndarray, last: Column, clock: np.ndarray, may_be_silent: bool) -> np.ndarray:
    raw = outputs.reshape(len(outputs), outputs.shape[1] * outputs.shape[2])
    if not may_be_silent and np.isnan(raw[:, 0].sum()):  # with no reading at all there is nothing to look at
        raw[np.isnan(outputs[:, :, 0]).all(axis=1), 0] = np.inf
    return np.column_stack([raw, *date_parts(np, last, {last.name: (clock,) * 2})]) if last.kind == DATE else raw


def by_step(misfits: np.ndarray) -> np.ndarray:
    kinds, steps, sensors = misfits.shape
    return misfits.swapaxes(0, 1).reshape(steps, kinds * sensors)
