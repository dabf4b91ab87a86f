"""`--state`: what a job carries from run to run."""

import copy
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from rangead.detector import Report
from rangead.drift import DriftAlarm
from rangead.files import listed
from rangead.format import archive
from rangead.guard import Guard
from rangead.series.incidents import Incidents
from rangead.series.memory import Memory
from rangead.series.source import SeriesSource
from rangead.series.stream import Stream
from rangead.support.notes import note

MOST_FILES = 10_000  # whose scores are remembered, so that none counts twice


class State:
    """For a series, each machine's history. For any other guard, the drift alarm."""

    def __init__(self, path: Path, guard: Guard[Any], stream: Stream | None, incidents: Incidents | None) -> None:
        source, self.path, self.stream, self.scores = guard.source, path, stream, hashlib.sha256()
        # A history is one of plain readings, so it outlives a new fit. An alarm rests on the calibration scores.
        if isinstance(source, SeriesSource):
            if not source.time:
                raise ValueError("--state needs a guard that was fitted with a time column.")
            self.belongs_to = (source.fleet.by or "", *(sensor.name for sensor in source.sensors))
        else:
            self.belongs_to = (hashlib.sha256(guard.detector.threshold.reference.tobytes()).hexdigest(),)
        if path.exists() and archive.kind_of(path) != "state":
            raise ValueError(f"{path} is not the state of a job. Name another file with --state.")
        saved: list[Any] = archive.read(path, "state") if path.exists() else [None, (), None, ()]
        belongs_to, snapshots, drift, self.files = saved
        if belongs_to not in (None, self.belongs_to):
            whose = f"a series with the sensors {listed(belongs_to[1:])}" if snapshots else "another guard"
            raise ValueError(f"{path} is the state of {whose}. Name another file with --state, to start afresh.")
        self.memory = Memory(source, snapshots, incidents) if isinstance(source, SeriesSource) else None
        self.before = None if self.memory else DriftAlarm.of(drift) if drift else DriftAlarm(guard)
        self.drift = copy.deepcopy(self.before)
        if self.memory and stream:
            stream.recall = self.memory.recall

    def add(self, report: Report[np.ndarray]) -> None:
        self.scores.update(report.score.tobytes())

    def save(self) -> DriftAlarm | None:
        """Returns the drift alarm that was saved."""
        drift, files, digest = self.drift, self.files, self.scores.hexdigest()[:24]
        if drift and digest in files:
            note("These rows were scored before, so the drift test does not count them again.")
            drift = self.before
        elif drift:
            files = (*files, digest)[-MOST_FILES:]
        snapshots = self.memory.after(self.stream) if self.memory and self.stream else ()
        archive.write(self.path, "state", [self.belongs_to, snapshots, drift and drift.state, files])
        return drift
