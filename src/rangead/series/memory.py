"""What a job carries over from one run on a series to the next."""

from dataclasses import dataclass, replace

import numpy as np

from rangead.format.schema import stored
from rangead.series.incidents import Incident, Incidents
from rangead.series.log import Log
from rangead.series.source import SeriesSource
from rangead.series.stream import Stream
from rangead.support.notes import note


@stored("snapshots")
@dataclass(frozen=True)
class Snapshots:
    """Each machine as it was at some moment: its latest steps, and its latest incident."""

    keys: tuple[str, ...]
    ends: np.ndarray  # of each machine's steps in the log
    log: Log
    valid_until: np.ndarray  # the moment of the step that came next; infinite if none has
    incidents: np.ndarray  # [machine, its start, the moment of its last flag, or its flagged steps]; or NaN

    def __post_init__(self) -> None:
        counts = {len(self.keys), len(self.ends), len(self.valid_until), len(self.incidents)}
        sizes = np.diff(self.ends, prepend=0)
        if len(counts) > 1 or self.incidents.shape[1] != 3 or (sizes < 0).any() or sizes.sum() != len(self.log):
            raise ValueError("the machines' histories do not fit together")


@dataclass(frozen=True)
class Snapshot:
    tail: Log
    valid_until: float
    incident: tuple[float, float, float]


class Memory:
    """Keeps each machine as the last run left it and as that run found it, so the last file can be scored again."""

    def __init__(self, source: SeriesSource, saved: tuple[Snapshots, ...], incidents: Incidents | None) -> None:
        self.source, self.incidents = source, incidents
        self.latest, self.earlier = map(self._unpacked, saved) if saved else ({}, {})
        self._used: dict[str, Snapshot] = {}

    def recall(self, key: str, first: float) -> Log | None:
        """The steps that came just before the moment `first`."""
        found = Snapshot(self._no_steps, first, (np.nan,) * 3)
        for snapshot in filter(None, (self.earlier.get(key), self.latest.get(key))):
            if next(iter(snapshot.tail.moments), -np.inf) < first <= snapshot.valid_until:
                start, until, flagged = snapshot.incident
                offset = (snapshot.tail.clock - snapshot.tail.moments)[-1:].sum()  # a start is on the local clock
                incident = (start, min(until, first), flagged) if start < first + offset else found.incident
                found = Snapshot(snapshot.tail[snapshot.tail.moments < first], first, incident)
                break
        else:
            if key in self.latest:
                note("The state has no history from just before these rows, so they start afresh.")
        if self.incidents and not np.isnan(found.incident[0]):
            start, until, flagged = found.incident
            self.incidents.latest[key] = Incident(
                "", "anomaly", start, start, is_certain=True, until=until, flagged=int(flagged)
            )
        self._used[key] = found
        return found.tail

    def after(self, stream: Stream) -> tuple[Snapshots, Snapshots]:
        """An older file changes nothing."""
        latest, earlier = dict(self.latest), dict(self.earlier)
        for key, machine in stream.machines.items():
            if key not in latest or machine.tail.moments[-1] >= latest[key].tail.moments[-1]:
                ends = self._used[key].incident
                if self.incidents and (incident := self.incidents.latest.get(key)):
                    flagged = self.incidents.longest if self.incidents.stands_out(incident) else incident.flagged
                    ends = incident.start or 0.0, incident.until, flagged
                latest[key], earlier[key] = Snapshot(machine.tail, np.inf, ends), self._used[key]
        return self._packed(latest), self._packed(earlier)

    @property
    def _no_steps(self) -> Log:
        sizes = len(self.source.sensors), len(self.source.checks)
        return Log(np.empty(0), np.empty(0), np.empty((0, sizes[0])), np.empty((0, sizes[1]), bool))

    def _packed(self, snapshots: dict[str, Snapshot]) -> Snapshots:
        tails = [snapshot.tail for snapshot in snapshots.values()]
        return Snapshots(
            tuple(snapshots),
            np.cumsum(list(map(len, tails)), dtype=np.int64),
            Log.join([self._no_steps, *tails]),
            np.array([snapshot.valid_until for snapshot in snapshots.values()]),
            np.reshape([snapshot.incident for snapshot in snapshots.values()], (-1, 3)),
        )

    def _unpacked(self, saved: Snapshots) -> dict[str, Snapshot]:
        # A guard that was fitted again may have other checks, and earlier steps are not judged again.
        log = replace(saved.log, failed=np.zeros((len(saved.log), len(self.source.checks)), bool))
        starts = [0, *saved.ends]
        return {
            key: Snapshot(log[starts[at] : starts[at + 1]], saved.valid_until[at], tuple(saved.incidents[at]))
            for at, key in enumerate(saved.keys)
        }
