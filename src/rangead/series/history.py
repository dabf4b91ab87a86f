"""Reading a series' normal history: its time, its machines and its sensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from rangead.files import CellReader, listed, name_key, select
from rangead.series.fleet import longest_gap
from rangead.series.log import Log
from rangead.series.mixture import refuse_mixture
from rangead.series.steps import Arranged, arrange, readings_of
from rangead.series.stream import note_new_machines
from rangead.series.times import are_dates, read_moments, time_columns
from rangead.support.notes import note
from rangead.tables.columns import Column, blanked, stand_ins_of
from rangead.tables.inference import Schema, infer
from rangead.tables.missing import with_missing
from rangead.tables.training import TableOptions

FEWEST_STEPS, FEWEST_OF_A_MACHINE = 100, 40
MOST_READINGS = 50_000_000  # they are held a few times over


@dataclass(frozen=True)
class History:
    """Step i of the `log` is row `rows[i]` of the `table`, and of the machine `names[machines[i]]`."""

    table: pl.DataFrame
    time: tuple[str, ...]
    by: str | None
    dated: bool
    interval: float
    schema: Schema
    sensors: list[Column]
    names: list[str]
    longest_gaps: np.ndarray
    log: Log
    rows: np.ndarray
    machines: np.ndarray

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Where each machine's steps start and stop."""
        return list(pairwise([0, *np.bincount(self.machines).cumsum().tolist()]))

    def only(self, steps: np.ndarray) -> History:
        return replace(self, log=self.log[steps], rows=self.rows[steps], machines=self.machines[steps])


def read_history(
    table: pl.DataFrame,
    time: str | Sequence[str] | None,
    by: str | None,
    options: TableOptions,
    cells: CellReader,
    rate: float,
) -> History:
    if table.height < FEWEST_STEPS:
        raise ValueError(f"A series needs at least {FEWEST_STEPS} steps of normal history; got {table.height}.")
    time, by = time_columns(table, time, cells), by and select(table, [by])[by].name
    if by in time:
        raise ValueError(f"{by!r} cannot give both the time and the machine.")
    dated, others = are_dates(table, time, cells), table.drop(*time, *([by] if by else []))
    moments, clock = read_moments(table, time, dated, cells) if time else (np.arange(len(table), dtype=float),) * 2
    # These two are no sensors anyway, so what the user says of them as such is moot.
    others_of = partial(filter, lambda name: name_key(name) not in map(name_key, (*time, by or "")))
    options = replace(options, ignore=tuple(others_of(options.ignore)), keep=tuple(others_of(options.keep)))
    if not by:
        refuse_mixture(others.drop([column.name for column in select(others, options.ignore).values()]), moments, cells)
    kept = _kept_rows(arrange(table, by, moments, dated), time, MOST_READINGS // max(others.width, 1))
    rows, machines = np.concatenate(list(kept.values())), np.arange(len(kept)).repeat(list(map(len, kept.values())))
    for part in () if time else kept.values():  # each machine counts its own steps
        moments[part] = np.arange(len(part))
    gaps = np.diff(moments[rows])[np.diff(machines) == 0]
    if not gaps.any():
        raise ValueError(f"Every row has the same {listed(time)}.")

    schema = infer(others := others[rows], options, cells, rate, sensors=True)
    schema.announce()
    readings = readings_of(others, schema.columns, cells)
    sensors = with_missing(schema.columns, readings, schema.stated_missing, rate)
    log = Log(moments[rows], clock[rows], blanked(np, readings, stand_ins_of(sensors)), np.empty((len(rows), 0), bool))
    interval, longest = float(np.median(gaps[gaps > 0])), [longest_gap(moments[part], dated) for part in kept.values()]
    return History(
        table, time, by, dated, interval, schema, sensors, list(kept), np.array(longest), log, rows, machines
    )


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
