"""The estimator for sensor series."""

import warnings
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import polars as pl

from rangead.core import archive
from rangead.core.explanation import Reason
from rangead.core.files import PathLike
from rangead.core.result import Report
from rangead.core.settings import Settings
from rangead.series.filters import WINDOW
from rangead.series.fitting import fit_series
from rangead.series.model import SeriesModel, score_steps
from rangead.series.steps import Steps, read_steps
from rangead.tabular.cells import Spelling
from rangead.tabular.fitting import Recipe
from rangead.tabular.frames import is_frame, to_frame


class SeriesDetector:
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
        decimal, day_first: As for `RangeAD`.
        options: `method`, `false_alarm_rate`, `seed` and the other options of `rangead.fit`.
    """

    _moments: np.ndarray
    _readings: np.ndarray

    def __init__(
        self,
        time: str | None = None,
        *,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
        decimal: str | None = None,
        day_first: bool | None = None,
        **options: Any,
    ) -> None:
        self.time, self.decimal, self.day_first = time, decimal, day_first
        self._recipe = Recipe(Settings(**options), ignore=ignore, keep=keep)
        self._model: SeriesModel | None = None
        self.reset()

    @property
    def model(self) -> SeriesModel:
        if self._model is None:
            raise ValueError("This SeriesDetector is not fitted yet. Call fit first.")
        return self._model

    @property
    def threshold(self) -> float:
        return self.model.table.detector.threshold.cut

    def fit(self, history: Any) -> Self:
        """Learn from normal history: a frame, or an array `[step]` or `[step, sensor]`."""
        notes: list[str] = []
        names = (
            None
            if is_frame(history)
            else [f"x{i}" for i in range(np.shape(history)[1] if np.ndim(history) > 1 else 1)]
        )
        recipe = self._recipe if names is None else Recipe(self._recipe.settings, keep=names)
        self._model = fit_series(
            _table(history, names), self.time, recipe, Spelling(self.decimal, self.day_first), notes
        )
        self.reset()
        _warn(notes)
        return self

    def report(self, series: Any) -> Report:
        """One entry for each row, in the order given. Higher scores are more anomalous."""
        return self._score(series, False)[0]

    def explain(self, series: Any) -> dict[int, list[Reason]]:
        """For each flagged row, the sensors and filters that drove its score."""
        return self._score(series, True)[1]

    def update(self, sample: Any) -> Report:
        """Score the next sample: a mapping from column to value, or the readings in order.

        It gives what `report` would for the last row of all samples since `reset`.
        """
        moment, readings = self._read_sample(sample)
        if len(self._moments) and moment < self._moments[-1]:
            raise ValueError(
                "This sample is older than the last one. Sort the samples, or call reset()."
            )
        self._moments = np.append(self._moments[-WINDOW:], moment)
        self._readings = np.vstack([self._readings[-WINDOW:], readings])
        return self.model.judge(self._moments, self._readings, len(self._moments) - 1)[0]

    def reset(self) -> None:
        """Forget the samples given to `update`."""
        self._moments = np.empty(0)
        self._readings = np.empty((0, len(self._model.sensors) if self._model else 0))
        self._spelling = Spelling(
            self.decimal,
            self.day_first,
            usual_day_first=self._model.table.day_first if self._model else None,
        )

    def save(self, path: PathLike) -> None:
        archive.write(path, "series", self.model)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        model = archive.read(path, SeriesModel)
        detector = cls(model.time, **vars(model.table.detector.settings))
        detector._model = model
        detector.reset()
        return detector

    def __str__(self) -> str:
        return str(self._model or "SeriesDetector, not fitted")

    def steps(self, series: Any, notes: list[str]) -> Steps:
        """The series as the guard reads it: sorted moments and readings."""
        model = self.model
        table = _table(series, [sensor.name for sensor in model.sensors])
        return read_steps(
            table,
            model.time,
            model.sensors,
            model.table.spelling(self.decimal, self.day_first),
            notes,
        )

    def _score(self, series: Any, explain: bool) -> tuple[Report, dict[int, list[Reason]]]:
        notes: list[str] = []
        steps = self.steps(series, notes)
        _warn(notes)
        return score_steps(self.model, steps, explain)

    def _read_sample(self, sample: Any) -> tuple[float, np.ndarray]:
        model = self.model
        names = [sensor.name for sensor in model.sensors]
        if not isinstance(sample, Mapping):
            sample = (
                sample.to_dict()
                if hasattr(sample, "to_dict")
                else _table(np.reshape(sample, (1, -1)), names).row(0, named=True)
            )
        moment = (
            sample.get(model.time) if model.time else len(self._moments) and self._moments[-1] + 1
        )
        if isinstance(moment, datetime):
            moment = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        values = [sample.get(name) for name in names]
        # Plain numbers need none of the reader, which takes longer than the scoring.
        if all(isinstance(value, int | float) for value in values) and (
            isinstance(moment, float) or not model.time
        ):
            if not np.isfinite(moment):
                raise ValueError(f"This sample has no {model.time!r}.")
            return moment, np.array(values, float)
        steps = read_steps(
            pl.DataFrame([dict(sample)]), model.time, model.sensors, self._spelling, []
        )
        return steps.moments[0] if model.time else moment, steps.readings[0]


def _table(series: Any, names: Sequence[str] | None) -> pl.DataFrame:
    if is_frame(series):
        return to_frame(series)
    values = np.asarray(series, float)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] != (len(names or ()),):
        raise ValueError(
            f"Expected an array [step, sensor] with {len(names or ())} sensors, got shape {values.shape}."
        )
    return pl.DataFrame(values, schema=names, orient="row")


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)
