"""The estimator for sensor series."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Self, Unpack

import numpy as np
import polars as pl

from rangead.detector import Report
from rangead.files import CellReader, Spelling, is_frame, select
from rangead.fitting import Fitted, Options, Settings
from rangead.series.addition import with_steps
from rangead.series.fitting import fit_series
from rangead.series.fleet import ANY, key_of
from rangead.series.hindsight import Hindsight
from rangead.series.incidents import Incidents
from rangead.series.live import Recent
from rangead.series.source import SeriesSource
from rangead.series.stream import as_table, note_new_machines
from rangead.series.times import unix_unit
from rangead.support import cluster
from rangead.support.notes import silenced
from rangead.tables.columns import blanked
from rangead.tables.fitting import concatenate
from rangead.tables.guard import RowGuard
from rangead.tables.source import tables_of
from rangead.tables.training import Kinds, Missing, TableOptions


class SeriesDetector(RowGuard):
    """Score each time step of one or many sensors, on one machine or on a fleet.

    >>> import numpy as np, rangead
    >>> wave = np.sin(np.arange(3000) / 9) + np.random.default_rng(0).normal(0, 0.05, 3000)
    >>> detector = rangead.SeriesDetector().fit(wave[:2500])
    >>> wave[2800] += 1
    >>> detector.report(wave[2500:]).is_anomaly[299:301].tolist()
    [False, True]

    Args:
        time: The column of dates or numbers that orders the rows, or a date's column and a time of day's.
            Without it the rows are in order.
        by: The column that names each row's machine. Each machine then has its own history and level.
        ignore: Columns that are not sensors.
        keep: Sensors to use although they look like counters.
        kinds, missing, timezone, decimal, day_first: As for `RangeAD`.
        options: `method`, `false_alarm_rate`, `seed` and the other options of `rangead.fit`.
    """

    _kind = "series"
    source: SeriesSource

    def __init__(
        self,
        time: str | Sequence[str] | None = None,
        *,
        by: str | None = None,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
        kinds: Kinds = None,
        missing: Missing = None,
        timezone: str | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.time, self.by, self.decimal, self.day_first, self.timezone = time, by, decimal, day_first, timezone
        self.ignore, self.keep, self.kinds, self.missing = ignore, keep, kinds, missing
        self.settings = Settings.of(options)
        self.reset()

    def fit(self, history: Any, anomalies: Any = None) -> Self:
        """Learn from normal history: a frame, a Ray dataset, or an array `[step]` or `[step, sensor]`.

        `anomalies` is a stretch of readings, in the same form, in which something is known to be wrong.
        """
        cells = CellReader(Spelling(self.decimal, self.day_first, self.timezone))
        table = concatenate(list(map(as_table, tables_of(cluster.settled(history), cells, (), "Reading"))))
        keep = self.keep if is_frame(history) or cluster.is_dataset(history) else tuple(table.columns)
        options = TableOptions.of(self.ignore, keep, self.kinds, self.missing)
        self._adopt(fit_series(table, self.time, self.by, self.settings, options, cells, anomalies))
        self.reset()
        return self

    def report(self, data: Any, *, hindsight: bool = False) -> Report[np.ndarray]:
        """A score for each row, in the order given, from that step and earlier ones of its machine.

        With `hindsight`, later steps count too: a window's evidence goes to all the steps that it covers.
        """
        if not hindsight:
            return super().report(data)
        (steps,) = self.source.stream().read(data, "Scoring", whole=True)
        return Hindsight(self.source, self.detector, steps, np.arange(len(steps.log))).report[steps.places]

    def incidents(self, data: Any) -> pl.DataFrame:
        """A row for each stretch of time in which a machine was unusual or silent, judged with hindsight.

        The columns are `who` (the machine), `start`, `end`, `peak` (the highest score), `peak_time`, `kind`
        ("anomaly", "stuck" or "silence") and `sensors`, which has the readings to blame and what was expected.
        """
        stream, found = self.source.stream(), Incidents(self)
        for steps in stream.read(data, "Scoring"):
            found.add(steps)
        return found.table(stream.silences)

    def partial_fit(self, data: Any) -> Self:
        """As for any guard. A lasting change of level or shape becomes normal too, and a new machine is learnt."""
        with silenced():  # the second reading tells the user
            (steps,) = self.source.stream().read(data, "Reading", whole=True)
        widened = RowGuard.of(replace(self.fitted, source=with_steps(self.source, steps, self.settings.seed)))
        self._adopt(widened.partial_fit(steps.table).fitted)
        for key, recent in self._recent.items():
            self._recent[key] = recent.in_fleet(self.source.fleet, self.source.fleet.entry_of.get(key, ANY))
        return self

    def update(self, sample: Any) -> Report[np.ndarray]:
        """Score the next sample: a mapping from column to value, or the readings in order.

        It gives what `report` would for the last row of all samples since `reset`.
        """
        source = self.source
        if not isinstance(sample, Mapping):
            names = [sensor.name for sensor in source.sensors]
            row = None if hasattr(sample, "to_dict") else as_table(np.reshape(sample, (1, -1)), names)
            sample = sample.to_dict() if row is None else row.row(0, named=True)
        recent = self._recent_of(sample)
        moment, clock, readings, failed = self._read_sample(sample, recent.latest + 1 if len(recent) else 0.0)
        rows = source.rows(*recent.add(moment, clock, readings))
        rows.failed = failed
        return self.detector.judge(source.features(rows))

    def reset(self) -> None:
        """Forget the samples given to `update`."""
        self._recent: dict[str, Recent] = {}
        self._cells: CellReader | None = None

    def __str__(self) -> str:
        return self.summary() if self._fitted else "SeriesDetector, not fitted"

    @staticmethod
    def _parameters(fitted: Fitted) -> dict[str, Any]:
        source = fitted.source
        assert isinstance(source, SeriesSource)
        time = source.time if source.time[1:] else next(iter(source.time), None)
        return fitted.settings.options | source.stated | {"time": time, "by": source.fleet.by}

    def _recent_of(self, sample: Mapping[str, Any]) -> Recent:
        fleet, name = self.source.fleet, ""
        if fleet.by is not None:
            name = (
                sample[fleet.by]
                if fleet.by in sample
                else select(pl.DataFrame([dict(sample)]), [fleet.by])[fleet.by][0]
            )
            if name is None or name != name or not str(name).strip():
                raise ValueError(f"This sample has nothing in {fleet.by!r}, so its machine is unknown.")
        if (key := name if name in self._recent else key_of(name)) not in self._recent:
            if key not in fleet.entry_of:
                note_new_machines([str(name)])
            self._recent[key] = Recent(fleet, fleet.entry_of.get(key, ANY), self.source.window)
        return self._recent[key]

    def _read_sample(self, sample: Mapping[str, Any], count: float) -> tuple[float, float, np.ndarray, Any]:
        """Its moment, in UTC and on the clock; its readings; and the checks that it fails."""
        source = self.source
        moment = _plain_moment(sample.get(source.time[0]), source) if source.time else count
        values, checked = ([sample.get(each.name) for each in part] for part in (source.sensors, source.checks))
        numeric = all(check.kind == "number" for check in source.checks)
        # Plain numbers need none of the reader, which takes longer than the scoring.
        if numeric and moment is not None and all(isinstance(cell, int | float) for cell in values + checked):
            pairs = zip(source.checks, checked, strict=True)
            failed = np.array([[check.outside(np.float64(cell), moment) for check, cell in pairs]]) if checked else None
            return moment, moment, blanked(np, np.array(values, float), source.stand_ins), failed
        self._cells = self._cells or CellReader(source.spelling)
        log = source.read(pl.DataFrame([dict(sample)]), self._cells)
        return (
            log.moments[0] if source.time else count,
            log.clock[0],
            log.readings[0],
            log.failed if source.checks else None,
        )


def _plain_moment(cell: Any, source: SeriesSource) -> float | None:
    """If it is the same in UTC and on the local clock, and takes no reader."""
    if source.time[1:]:
        return None
    if isinstance(cell, str) and ":" in cell:
        with suppress(ValueError):
            cell = datetime.fromisoformat(cell)
    if isinstance(cell, datetime):
        return None if cell.tzinfo else cell.replace(tzinfo=UTC).timestamp()
    if not isinstance(cell, int | float) or not np.isfinite(cell):
        return None
    if not source.dated:
        return float(cell)
    in_utc = (source.spelling.timezone or source.spelling.usual_timezone) in (None, "UTC")
    return round(cell * (1e6 / unit)) / 1e6 if in_utc and (unit := unix_unit(cell)) else None
