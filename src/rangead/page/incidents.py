"""A series on a page: the whole log, and each incident on its own sensors."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from rangead.guard import Guard
from rangead.page.charts import Chart, timeline
from rangead.page.findings import TOP, Case, Findings
from rangead.series import wording
from rangead.series.incidents import Incident, Incidents
from rangead.series.steps import Steps
from rangead.series.stream import Silence, Stream
from rangead.series.times import time_text

MOST_TIMELINES = 16  # more would not be read
FEWEST_AROUND = 48  # steps that are drawn on either side of an incident


def add_series(findings: Findings, guard: Guard[Any], stream: Stream, data: Any) -> pl.DataFrame:
    """Judges with hindsight, and returns the rows."""
    (steps,), incidents = stream.read(data, "Scoring", whole=True), Incidents(guard)
    report, source, log = incidents.add(steps).report, incidents.source, steps.log
    findings.add(report[steps.places], lambda _: None)
    found, label = incidents.with_silences(stream.silences), partial(time_text, dated=source.dated)
    findings.incidents = len(found)
    if not len(log):
        return steps.table
    moments, at = np.unique(log.clock, return_inverse=True)
    highest, name = np.zeros(len(moments)), "the highest score of any machine" if source.fleet.by else "score"
    np.maximum.at(highest, at, np.minimum(report.score, 5 * guard.threshold + 1))
    findings.timelines.append(timeline(name, moments, highest, highest > guard.threshold, label))
    for sensor, line in zip([] if source.fleet.by else source.sensors[:MOST_TIMELINES], log.readings.T, strict=False):
        findings.timelines.append(timeline(sensor.name, log.clock, line, report.is_anomaly, label))
    # Silences have no score, and keep a share of the places.
    silent = sorted((each for each in found if each.peak is None), key=lambda each: (each.start or 0) - (each.end or 0))
    scored = sorted((each for each in found if each.peak is not None), key=lambda each: -(each.peak or 0))
    scored = scored[: TOP - min(len(silent), TOP // 3)]
    for incident in scored + silent[: TOP - len(scored)]:
        start, end = label(incident.start or 0), label(incident.end or 0)
        name = f"{incident.who}: " * bool(incident.who) + " to ".join(dict.fromkeys([start, end]))
        if incident.peak is None:
            text = Silence("", incident.start, incident.end).text(source.dated)
            findings.cases.append(Case(name, None, None, True, [text]))
        else:
            chance, reasons = guard.detector.threshold.p_values(np.array([incident.peak]))[0], incident.reasons
            charts = _close_views(incidents, steps, incident)
            findings.cases.append(Case(name, incident.peak, chance, True, list(map(str, reasons)), charts=charts))
    return steps.table


def _close_views(incidents: Incidents, steps: Steps, incident: Incident) -> list[Chart]:
    """Each sensor gets the band that it leaves furthest, or else comes closest to leaving."""
    source, usual = incidents.source, incidents.guard.fitted.usual
    _, start, _, stop = next(stretch for stretch in steps.stretches if stretch.name == incident.who)
    clock = steps.log.clock[start:stop]
    first, last = start + np.flatnonzero(np.isin(clock, [incident.start or 0, incident.end or 0]))[[0, -1]]
    around = max(FEWEST_AROUND, (last - first) // 2)
    places = np.arange(max(start, first - around), min(stop, last + around + 1))
    assert usual
    bands, during = source.bands(steps.lines, places, usual), (places >= first) & (places <= last)
    names, label, charts = [sensor.name for sensor in source.sensors], partial(time_text, dated=source.dated), []
    for index in (names.index(reason.column) for reason in incident.reasons if reason.column in names):
        readings, its_bands = steps.log.readings[places, index], bands[..., index]
        outside = wording.excess(readings, its_bands)[:, during]
        band = wording.clearest(np.where(outside.max(axis=1) > 0, outside.clip(0).sum(axis=1), outside.max(axis=1)))
        charts.append(timeline(names[index], steps.log.clock[places], readings, during, label, its_bands[:, band]))
    return charts
