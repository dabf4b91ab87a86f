"""Steps of a series as a Source: causal filters in front of a table's network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from rangead.faults import EVENT_STEPS, Trial, sensor_faults
from rangead.files import CellReader, is_frame, to_frame
from rangead.format.schema import stored
from rangead.series.filters import Filters, history_lengths
from rangead.series.steps import Steps, read_steps
from rangead.support.notes import silenced
from rangead.tables.columns import DATE, Column, date_parts, stand_ins_of
from rangead.tables.fitting import concatenate
from rangead.tables.source import NetworkSource, Rows, tables_of

BATCH_STEPS = 2**15  # each has several times as many raw values as readings


@stored("series")
@dataclass(frozen=True)
class SeriesSource(NetworkSource):
    """Its `columns` are the filters' outputs and, for dates, the clock."""

    time: str | None
    dated: bool  # the times are dates, not plain numbers
    sensors: tuple[Column, ...]
    interval: float  # the usual time between steps
    filters: Filters
    may_be_silent: bool  # normal steps often had no reading at all

    kind = "series"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.filters.noise) != len(self.sensors):
            raise ValueError("the sensors and the filters do not belong together")

    @property
    def window(self) -> int:
        return self.filters.window

    @property
    def longest_gap(self) -> float:
        """After a longer one, history starts afresh."""
        return self.filters.window * self.interval

    @cached_property
    def stand_ins(self) -> list[np.ndarray]:
        return stand_ins_of(self.sensors)

    def steps(self, data: Any) -> Steps:
        """All of a file, a frame or an array, since its rows may need sorting."""
        names, cells = [sensor.name for sensor in self.sensors], CellReader(self.spelling)
        table = concatenate([as_table(part, names) for part in tables_of(data, cells, names, "Reading")])
        return read_steps(table, self.time, self.sensors, cells)

    def batches(self, data: Any, action: str) -> Iterator[Rows]:
        """In the order of the rows given."""
        if isinstance(data, Rows):
            yield data
            return
        steps = data if isinstance(data, Steps) else self.steps(data)
        starts = range(BATCH_STEPS, len(steps.order), BATCH_STEPS)
        yield from self.picked(steps, np.split(np.argsort(steps.order), starts))

    def picked(self, steps: Steps, groups: Sequence[np.ndarray]) -> Iterator[Rows]:
        """A batch for each group of steps."""
        history, lines = (history_lengths(steps.moments, self.longest_gap), np.ascontiguousarray(steps.readings.T))
        failed = self.step_failures(steps)
        for picks in groups:
            rows = self.rows(steps.clock, lines, picks, history[picks])
            rows.failed = None if failed is None else failed[picks]
            rows.table, rows.at = steps.table, steps.order[picks]
            yield rows

    def step_failures(self, steps: Steps) -> np.ndarray | None:
        """`[step, check]`. The check of a trending sensor depends on the time."""
        if (failed := self.failures(steps.table, steps.cells)) is None:
            return None
        failed, names = failed[steps.order], [sensor.name for sensor in self.sensors]
        for index, check in enumerate(self.checks):
            if check.growth:
                failed[:, index] = check.outside(steps.readings[:, names.index(check.name)], steps.moments)
        return failed

    def rows(self, clock: np.ndarray, lines: np.ndarray, steps: np.ndarray, history: np.ndarray) -> Rows:
        raw = raw_steps(self.filters, self.columns[-1], clock, lines, steps, history, self.may_be_silent)
        return Rows(raw, lengths=history + 1 if (history < self.filters.window).any() else None)

    def faults(self, normal: Sequence[Rows], random: np.random.Generator) -> Iterator[Trial]:
        """Events of a few steps in one sensor, from each of the `normal` steps on, after their real history."""
        with silenced():
            steps = self.steps(normal[0].table)
        history, lines = history_lengths(steps.moments, self.longest_gap), steps.readings.T
        spreads = np.ma.masked_invalid(lines).std(axis=1).filled(0)
        starts = np.argsort(steps.order)[np.concatenate([np.asarray(rows.at) for rows in normal])]
        for turn, start in enumerate(starts[starts <= len(history) - EVENT_STEPS]):
            first, event, sensor = start - min(start, self.window), slice(start, start + EVENT_STEPS), turn % len(lines)
            for fault, readings in sensor_faults(lines[sensor, event], spreads[sensor], random):
                changed, picks = lines[:, first : event.stop].copy(), start - first + np.arange(EVENT_STEPS)
                changed[sensor, picks] = readings
                if not np.array_equal(readings, lines[sensor, event], equal_nan=True):
                    rows = self.rows(steps.clock[first:], changed, picks, history[event])
                    yield Trial(fault, rows, self.sensors[sensor].name, EVENT_STEPS)

    def describe(self) -> tuple[str, list[str]]:
        clock = f" in {self.time!r}, every {self.interval:g}{' s' * self.dated}" if self.time else ""
        sensors = ", ".join(sensor.name for sensor in self.sensors)
        return "Series guard", [f"Steps{clock}; sensors: {sensors}", *self.left_out_lines()]


def raw_steps(
    filters: Filters,
    last: Column,
    clock: np.ndarray,
    lines: np.ndarray,
    steps: np.ndarray,
    history: np.ndarray,
    may_be_silent: bool,
) -> np.ndarray:
    raw = filters.apply(lines, steps, history)
    if not may_be_silent:  # with no reading at all there is nothing to look at
        raw[np.isnan(raw[:, :: len(filters.suffixes)]).all(axis=1), 0] = np.inf
    return np.column_stack([raw, *date_parts(np, last, {last.name: (clock[steps],) * 2})]) if last.kind == DATE else raw


def as_table(series: Any, names: Sequence[str] | None = None) -> pl.DataFrame:
    if is_frame(series):
        return to_frame(series)
    values = np.asarray(series, float)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or (names and values.shape[1] != len(names)):
        wanted = f" with {len(names)} sensors" if names else ""
        raise ValueError(f"Expected an array [step, sensor]{wanted}, got shape {values.shape}.")
    return pl.DataFrame(values, schema=names or [f"x{i}" for i in range(values.shape[1])], orient="row")
