"""From flagged steps and silences to incidents: who, when, how strong, and in which sensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from rangead.explanations import Reason
from rangead.guard import Guard
from rangead.series import wording
from rangead.series.fleet import key_of
from rangead.series.hindsight import Hindsight
from rangead.series.source import SeriesSource, StepRows
from rangead.series.steps import Steps
from rangead.series.stream import Silence

CALM_STEPS = 12  # an incident is over after so many unflagged steps, or after half of the longest window
STRONG = 2  # an incident reaches so many times the threshold, or is flagged for as long as the longest window
MOST_COMPARED = 2048  # steps of a run of flags in which the worst reading is looked for


@dataclass
class Incident:
    """Its times are on the local clock."""

    who: str
    kind: str  # "anomaly", "stuck" or "silence"
    start: float | None
    end: float | None
    peak: float | None = None
    peak_time: float | None = None
    reasons: list[Reason] = field(default_factory=list)
    is_certain: bool = False  # its ends are those of certain steps, not of all flagged ones
    until: float = -np.inf  # the moment of its last flagged step
    flagged: int = 0  # steps

    def extend(self, later: Incident) -> None:
        if later.is_certain >= self.is_certain:
            self.start = self.start if self.is_certain == later.is_certain else later.start
            self.end, self.is_certain = later.end, later.is_certain
        if (later.peak or 0) > (self.peak or 0):
            self.peak, self.peak_time, self.reasons = later.peak, later.peak_time, later.reasons
        self.flagged += later.flagged
        self.who, self.until, self.kind = later.who, later.until, max(self.kind, later.kind)


class Incidents:
    """Takes the pieces of a stream in turn. Steps wait until the windows that cover them are complete."""

    def __init__(self, guard: Guard[Any]) -> None:
        assert isinstance(guard.source, SeriesSource)
        self.guard, self.source, self._all = guard, guard.source, list[Incident]()
        self.longest = max([2 * CALM_STEPS, *(kind.span for kind in self.source.kinds)])
        # Each machine's latest incident, which may be that of an earlier run.
        self.latest: dict[str, Incident] = {}
        self._waiting: dict[str, int] = {}

    def add(self, steps: Steps) -> Hindsight:
        ranges = [np.arange(first - self._waiting.get(name, 0), stop) for name, _, first, stop in steps.stretches]
        places = np.concatenate([np.empty(0, int), *ranges])
        hindsight, start, runs = Hindsight(self.source, self.guard.detector, steps, places), 0, []
        for (name, *_), part in zip(steps.stretches, ranges, strict=True):
            self._waiting[name] = 0 if steps.is_last else min(len(part), self.source.window - 1)
            flags = hindsight.report.is_anomaly[start : start + len(part) - self._waiting[name]]
            edges = start + np.flatnonzero(np.diff(flags, prepend=False, append=False))
            runs += [(name, np.arange(*run)) for run in edges.reshape(-1, 2)]
            start += len(part)
        calm = self.longest // 2 * self.source.interval
        for since, incident in self._of_runs(steps, places, hindsight, runs):
            latest = self.latest.get(key := key_of(incident.who))
            if not latest or since - latest.until > calm:
                self.latest[key] = incident
                self._all.append(incident)
            else:
                self._all += [latest] * (latest.peak is None)
                latest.extend(incident)
        return hindsight

    @property
    def found(self) -> list[Incident]:
        """Normal data has flags too, at the false-alarm rate. Those are mild and soon over."""
        return list(filter(self.stands_out, self._all))

    def stands_out(self, incident: Incident) -> bool:
        return (incident.peak or 0) >= STRONG * self.guard.threshold or incident.flagged >= self.longest

    def with_silences(self, silences: list[Silence]) -> list[Incident]:
        quiet = [Incident(name, "silence", after, until) for name, after, until in silences]
        return sorted([*self.found, *quiet], key=lambda incident: (incident.start or 0, incident.who))

    def table(self, silences: list[Silence]) -> pl.DataFrame:
        found, source = self.with_silences(silences), self.source

        def times(name: str) -> pl.Series:
            values = pl.Series([getattr(incident, name) for incident in found], dtype=pl.Float64)
            if source.dated:
                return (values * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
            return values.cast(pl.Int64) if (values % 1 == 0).all() and not (values.abs() > 2**53).any() else values

        texts = {
            "who": [incident.who or None for incident in found],
            "kind": [incident.kind for incident in found],
            "sensors": ["; ".join(map(str, incident.reasons)) or "no readings" for incident in found],
        }
        table = pl.DataFrame(texts, dict.fromkeys(texts, pl.String))
        peaks = pl.Series([incident.peak for incident in found], dtype=pl.Float32)
        between = dict(start=times("start"), end=times("end"), peak=peaks, peak_time=times("peak_time"))
        return table.select("who", **between).hstack(table.drop("who"))

    def _of_runs(
        self, steps: Steps, places: np.ndarray, hindsight: Hindsight, runs: list[tuple[str, np.ndarray]]
    ) -> Iterator[tuple[float, Incident]]:
        """For each run of flags: its first moment, and it as an incident."""
        log, scores = steps.log, hindsight.report.score
        # A live score is for what a step's windows hold, so the highest one shows which sensors are to blame.
        highest = places[[rows[hindsight.live.score[rows].argmax()] for _, rows in runs]]
        strongest = self.source.rows_at(steps, highest)
        for index, ((name, rows), blamed) in enumerate(zip(runs, self.guard.blamed(strongest), strict=True)):
            certain = rows[hindsight.is_certain[rows]]
            extent = certain if len(certain) else rows
            reasons = self._reasons(strongest[[index]], blamed, places[extent])
            kind = "stuck" if any(reason.usual == wording.STUCK for reason in reasons) else "anomaly"
            start, end, peak_time = log.clock[places[[extent[0], extent[-1], extent[scores[extent].argmax()]]]].tolist()
            since, until = log.moments[places[rows[[0, -1]]]].tolist()
            peak = float(scores[rows].max())
            yield since, Incident(name, kind, start, end, peak, peak_time, reasons, len(certain) > 0, until, len(rows))

    def _reasons(self, strongest: StepRows, blamed: np.ndarray, extent: np.ndarray) -> list[Reason]:
        """Each sensor that the `strongest` step blames, at its worst reading in the `extent` of the incident."""
        source, usual, steps, (place,) = self.source, self.guard.fitted.usual, strongest.steps, strongest.places
        if failed := list(compress(source.checks, steps.log.failed[place])):
            # The steps that waited have no cells any more, so only a sensor's reading can be shown.
            shown = dict(
                zip((sensor.name for sensor in source.sensors), steps.log.readings[place].tolist(), strict=True)
            )
            return [Reason(check.name, shown.get(check.name, "an odd value"), check.usual(False)) for check in failed]
        assert usual
        compared = np.append(place, extent[abs(extent - place) <= MOST_COMPARED // 2])
        bands, readings, reasons = source.bands(steps.lines, compared, usual), steps.log.readings[compared], []
        beyond = wording.excess(readings, bands)
        for sensor in source.sensors_among(blamed[None], strongest.misfits, beyond[:, :1])[0]:
            outside = beyond[..., sensor].max(axis=0)
            worst = int(outside.argmax()) if outside.max() > 0 and np.isfinite(readings[0, sensor]) else 0
            reading, misfits = float(readings[worst, sensor]), strongest.misfits[0, sensor :: len(source.sensors)]
            its_bands = bands[:, :, worst, sensor]
            reasons.append(wording.reason(source.sensors[sensor], reading, reading, its_bands, source.kinds, misfits))
        return reasons
