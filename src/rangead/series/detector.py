"""The estimator for sensor series."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self, Unpack

import numpy as np
import polars as pl

from rangead.detector import Report
from rangead.files import CellReader, Spelling, is_frame
from rangead.fitting import Fitted, Options, Settings
from rangead.series.filters import history_lengths
from rangead.series.fitting import fit_series
from rangead.series.source import SeriesSource, as_table
from rangead.series.steps import read_steps
from rangead.tables.columns import blanked
from rangead.tables.guard import RowGuard
from rangead.tables.training import Kinds, Missing, TableOptions


class SeriesDetector(RowGuard):
    """Score each time step of one or many sensors, using only that step and earlier ones.

    >>> import numpy as np, rangead
    >>> wave = np.sin(np.arange(3000) / 9) + np.random.default_rng(0).normal(0, 0.05, 3000)
    >>> detector = rangead.SeriesDetector().fit(wave[:2500])
    >>> wave[2800] += 1
    >>> detector.report(wave[2500:]).is_anomaly[299:301].tolist()
    [False, True]

    Args:
        time: The column of dates or numbers that orders the rows. Without it they are in order.
        ignore: Columns that are not sensors.
        keep: Sensors to use although they look like counters.
        kinds, missing, timezone, decimal, day_first: As for `RangeAD`.
        options: `method`, `false_alarm_rate`, `seed` and the other options of `rangead.fit`.
    """

    _kind = "series"
    source: SeriesSource
    _moments: np.ndarray
    _lines: np.ndarray

    def __init__(
        self,
        time: str | None = None,
        *,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
        kinds: Kinds = None,
        missing: Missing = None,
        timezone: str | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.time, self.decimal, self.day_first, self.timezone = time, decimal, day_first, timezone
        self.ignore, self.keep, self.kinds, self.missing = ignore, keep, kinds, missing
        self.settings = Settings.of(options)
        self.reset()

    def fit(self, history: Any, anomalies: Any = None) -> Self:
        """Learn from normal history: a frame, or an array `[step]` or `[step, sensor]`.

        `anomalies` is a stretch of readings, in the same form, in which something is known to be wrong.
        """
        table, cells = as_table(history), CellReader(Spelling(self.decimal, self.day_first, self.timezone))
        keep = self.keep if is_frame(history) else tuple(table.columns)
        options = TableOptions.of(self.ignore, keep, self.kinds, self.missing)
        self._adopt(fit_series(table, self.time, self.settings, options, cells, anomalies))
        self.reset()
        return self

    def update(self, sample: Any) -> Report[np.ndarray]:
        """Score the next sample: a mapping from column to value, or the readings in order.

        It gives what `report` would for the last row of all samples since `reset`.
        """
        source, (moment, clock, readings, failed) = self.source, self._read_sample(sample)
        if len(self._moments) and moment < self._moments[-1]:
            raise ValueError("This sample is older than the last one. Sort the samples, or call reset().")
        kept, earlier = (-source.window, self._lines if len(self._moments) else readings[:, None][:, :0])
        self._moments = np.append(self._moments[kept:], moment)
        self._lines = np.concatenate([earlier[:, kept:], readings[:, None]], axis=1)
        history, last = history_lengths(self._moments, source.longest_gap), len(self._moments) - 1
        rows = source.rows(np.full(last + 1, clock), self._lines, np.array([last]), history[-1:])
        rows.failed = failed
        return self.detector.judge(source.features(rows))

    def reset(self) -> None:
        """Forget the samples given to `update`."""
        self._moments, self._lines = np.empty(0), np.empty((0, 0))
        self._cells: CellReader | None = None

    def __str__(self) -> str:
        return self.summary() if self._fitted else "SeriesDetector, not fitted"

    @staticmethod
    def _parameters(fitted: Fitted) -> dict[str, Any]:
        source = fitted.source
        assert isinstance(source, SeriesSource)
        return fitted.settings.options | source.stated | {"time": source.time}

    def _read_sample(self, sample: Any) -> tuple[float, float, np.ndarray, np.ndarray | None]:
        """Its moment, in UTC and on the clock; its readings; and the checks that it fails."""
        source = self.source
        time, names = source.time, [sensor.name for sensor in source.sensors]
        if not isinstance(sample, Mapping):
            row = None if hasattr(sample, "to_dict") else as_table(np.reshape(sample, (1, -1)), names)
            sample = sample.to_dict() if row is None else row.row(0, named=True)
        moment = sample.get(time) if time else float(len(self._moments) and self._moments[-1] + 1)
        if isinstance(moment, datetime) and not moment.tzinfo:
            moment = moment.replace(tzinfo=UTC).timestamp()
        values, checked = [sample.get(name) for name in names], [sample.get(check.name) for check in source.checks]
        numeric = all(check.kind == "number" for check in source.checks)
        # Plain numbers need none of the reader, which takes longer than the scoring.
        if numeric and isinstance(moment, float) and all(isinstance(cell, int | float) for cell in values + checked):
            if not np.isfinite(moment):
                raise ValueError(f"This sample has no {time!r}.")
            pairs = zip(source.checks, checked, strict=True)
            failed = np.array([[check.outside(np.float64(cell), moment) for check, cell in pairs]]) if checked else None
            return moment, moment, blanked(np, np.array(values, float), source.stand_ins), failed
        self._cells = self._cells or CellReader(source.spelling)
        steps = read_steps(pl.DataFrame([dict(sample)]), time, source.sensors, self._cells)
        return steps.moments[0] if time else moment, steps.clock[0], steps.readings[0], source.step_failures(steps)
