"""Reading a log piece by piece, so that each machine's steps follow its history."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from rangead.files import CellReader, Spelling, TableFile, is_frame, listed, name_key, to_frame
from rangead.series.fleet import ANY, Fleet, key_of
from rangead.series.log import Log
from rangead.series.mixture import REPEATED, refuse_mixture
from rangead.series.steps import Arranged, Steps, Stretch, arrange
from rangead.series.times import time_text
from rangead.support.notes import note, silenced
from rangead.tables.fitting import concatenate
from rangead.tables.source import tables_of

PIECE_CELLS = 2**19  # more would take memory and save no time


class Reader(Protocol):
    """What a stream needs of a series' source."""

    @property
    def spelling(self) -> Spelling: ...
    @property
    def time(self) -> tuple[str, ...]: ...
    @property
    def dated(self) -> bool: ...
    @property
    def fleet(self) -> Fleet: ...
    @property
    def window(self) -> int: ...
    @property
    def sensors(self) -> Sequence[Any]: ...
    @property
    def left_out(self) -> Sequence[Any]: ...
    def read(self, table: pl.DataFrame, cells: CellReader) -> Log: ...
    def moments(self, table: pl.DataFrame, cells: CellReader) -> tuple[np.ndarray, np.ndarray]: ...


class Silence(NamedTuple):
    """Its ends are on the local clock. In a log without rows, they are not known."""

    name: str
    after: float | None
    until: float | None

    def text(self, dated: bool) -> str:
        if self.after is None or self.until is None:
            return "Silence: there are no rows."
        who = f" from {self.name!r}" * bool(self.name)
        return f"Silence: no readings{who} between {time_text(self.after, dated)} and {time_text(self.until, dated)}."


class Machine(NamedTuple):
    name: str
    first: tuple[float, float]  # the moment and the clock of its first step, or of the last one of an earlier run
    tail: Log  # its latest steps


class Stream:
    def __init__(self, source: Reader) -> None:
        self.source, self.machines, self.silences = source, dict[str, Machine](), list[Silence]()
        # Gives a machine's steps from earlier runs, by its key and the moment of its first step in this one.
        self.recall: Callable[[str, float], Log | None] = lambda *_: None
        self._rows = self._repeats = 0
        self._start: tuple[float, float] = np.inf, np.inf

    def read(self, data: Any, action: str, whole: bool = False) -> Iterator[Steps]:
        """At least one piece. A file comes in several if each machine's rows are in time order."""
        names, cells = [sensor.name for sensor in self.source.sensors], CellReader(self.source.spelling)
        pieces = self._pieces(as_table(part, names) for part in tables_of(data, cells, names, action))
        table, following = next(pieces), next(pieces, None)
        if following is not None and (whole or not self._is_sorted(data)):
            table, following = concatenate([table, following, *pieces]), None
        while following is not None:
            yield self._advance(table, cells, False)
            table, following = following, next(pieces, None)
        yield self._advance(table, cells, True)

    def _pieces(self, tables: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Each is longer than the histories that must be put before it."""
        parts, rows = list[pl.DataFrame](), 0
        for table in tables:
            if len(table) and rows > max(PIECE_CELLS // table.width, len(self.machines) * 2 * self.source.window):
                yield concatenate(parts)
                parts, rows = [], 0
            parts.append(table)
            rows += len(table)
        yield concatenate(parts) if parts[1:] else parts[0]

    def _is_sorted(self, data: Any) -> bool:
        """A second reader looks ahead, which a pipe does not allow."""
        source, latest = self.source, dict[str, float]()
        if not isinstance(data, TableFile) or not all(path.is_file() or path.is_dir() for path in data.paths):
            return False
        cells, names = CellReader(source.spelling), [sensor.name for sensor in source.sensors]
        # A fault is left to the reading of the whole, which has the right number for its row and all dates to go by.
        with silenced(), suppress(ValueError):
            for table in replace(data).batches(cells, names, "Checking the order"):
                moments = source.moments(table, cells)[0] * bool(source.time)
                found = arrange(table, source.fleet.by, moments, source.dated)
                for name, (start, stop) in zip(found.names, pairwise(found.edges), strict=True):
                    if not found.is_sorted or moments[found.order[start]] < latest.get(key_of(name), -np.inf):
                        return False
                    latest[key_of(name)] = moments[found.order[stop - 1]]
            return True
        return False

    def _advance(self, table: pl.DataFrame, cells: CellReader, is_last: bool) -> Steps:
        source, fleet = self.source, self.source.fleet
        new = source.read(table, cells)
        found = arrange(table, fleet.by, new.moments, source.dated)
        self._tell(table, new, found, cells)
        added = {
            key_of(name): (name, found.order[start:stop])
            for name, (start, stop) in zip(found.names, pairwise(found.edges), strict=True)
        }
        if is_last:  # the latest steps of every machine are seen once more, now that nothing follows them
            added = {key: (machine.name, found.order[:0]) for key, machine in self.machines.items()} | added
        parts, stretches, places, start = [new[:0]], [], np.empty(len(table), np.int64), 0
        for key, (name, rows) in added.items():
            steps, machine = new[rows], self.machines.get(key)
            if not source.time:  # each machine counts its own steps
                counted = machine.tail.moments[-1] + 1 if machine else 0
                steps.moments[:] = steps.clock[:] = counted + np.arange(len(rows))
            machine = machine or self._met(key, name, steps[:1])
            parts += [machine.tail, steps]
            first = start + len(machine.tail)
            stretches.append(Stretch(machine.name, start, first, start := first + len(rows)))
            places[rows] = np.arange(first, start)
            self.machines[key] = machine
        log, entries = Log.join(parts), [fleet.entry_of.get(key, ANY) for key in added]
        spans = [(entry, stretch.start, stretch.stop) for entry, stretch in zip(entries, stretches, strict=True)]
        lines = fleet.lines(log, spans)
        for key, (name, start, first, stop) in zip(added, stretches, strict=True):
            # One window is the history of the next step, and another that of the steps which wait for hindsight.
            tail = log[np.arange(max(start, stop - 2 * source.window), stop)]
            self.machines[key], first = self.machines[key]._replace(tail=tail), max(first, start + 1)
            restarts = first + np.flatnonzero(lines.history[first:stop] == 0)
            self.silences += [Silence(name, *log.clock[step - 1 : step + 1].tolist()) for step in restarts.tolist()]
        if is_last:
            self._conclude()
        return Steps(log, lines, stretches, places, table, is_last)

    def _met(self, key: str, name: str, first: Log) -> Machine:
        self._start = min(self._start, (first.moments[0], first.clock[0]))
        tail = self.recall(key, first.moments[0]) or first[:0]
        known = tail[-1:] or first
        return Machine(name, (known.moments[0], known.clock[0]), tail)

    def _tell(self, table: pl.DataFrame, new: Log, found: Arranged, cells: CellReader) -> None:
        source = self.source
        if not (self._rows or source.fleet.by) and found.repeats > REPEATED * len(table):
            known = {name_key(item.name) for item in source.left_out if item.reason == "ignored"}
            known |= {name_key(name) for name in (*source.time, *(sensor.name for sensor in source.sensors))}
            refuse_mixture(
                table.select(name for name in table.columns if name_key(name) not in known), new.moments, cells
            )
        if not found.is_sorted:
            note(f"The rows are not in the order of {listed(source.time)}; they are taken in time order.")
        self._rows, self._repeats = self._rows + len(table), self._repeats + found.repeats

    def _conclude(self) -> None:
        """A machine is silent too before it starts and after it stops, while the others report."""
        fleet = self.source.fleet
        if self._repeats:
            note(f"{self._repeats:,} rows repeat a timestamp; each counts as a step of its own.")
        if new := [machine.name for key, machine in self.machines.items() if key not in fleet.entry_of]:
            note_new_machines(new)
        if not self._rows:
            self.silences.append(Silence("", None, None))
        if not (self._rows and self.source.time):
            return
        ends = {key: (machine.tail.moments[-1], machine.tail.clock[-1]) for key, machine in self.machines.items()}
        start, end = self._start, max(ends.values())
        for key, machine in self.machines.items():
            gap = fleet.longest_gap[fleet.entry_of.get(key, ANY)]
            if key in fleet.entry_of and machine.first[0] - start[0] > gap:
                self.silences.append(Silence(machine.name, start[1], machine.first[1]))
            if end[0] - ends[key][0] > gap:
                self.silences.append(Silence(machine.name, ends[key][1], end[1]))
        for key, entry in fleet.entry_of.items():
            if key and key not in self.machines:
                last = self.recall(key, end[0])
                since = (last.moments[-1], last.clock[-1]) if last else start
                # A file of one machine says nothing of the others.
                if (last or len(self.machines) > 1) and end[0] - since[0] > fleet.longest_gap[entry]:
                    self.silences.append(Silence(fleet.names[entry], since[1], end[1]))


def note_new_machines(names: list[str]) -> None:
    note(
        f"New machines are judged by what the fleet has in common, which catches less: {listed(names)}. "
        "Add their normal history with partial_fit, or fit again."
    )


def as_table(series: Any, names: Sequence[str] | None = None) -> pl.DataFrame:
    if is_frame(series):
        return to_frame(series)
    values = np.asarray(series, float)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or (names and values.shape[1] != len(names)):
        wanted = f" with {len(names)} sensors" if names else ""
        raise ValueError(f"Expected an array [step, sensor]{wanted}, got shape {values.shape}.")
    return pl.DataFrame(values, schema=names or [f"x{i}" for i in range(values.shape[1])], orient="row")
