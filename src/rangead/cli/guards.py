"""`rangead inspect`, `evaluate` and `export`."""

import json
from pathlib import Path
from typing import Any

from rangead.cli.inputs import data_for, open_guard
from rangead.detector import Detector
from rangead.drift import DriftAlarm
from rangead.files import TableFile
from rangead.fitting import Settings
from rangead.format import archive
from rangead.guard import summarise
from rangead.models.plan import Plan
from rangead.models.saved import Chat, Entry, Images, Texts
from rangead.series.source import SeriesSource
from rangead.tables.source import TableSource


def evaluate_guard(
    path: Path, model: str | None, normal: TableFile, anomalies: TableFile | None, rate: float | None, as_json: bool
) -> None:
    guard = open_guard(path, model)
    guard = guard if rate is None else guard.calibrate(false_alarm_rate=rate)
    found = guard.evaluate(data_for(guard, normal), anomalies and data_for(guard, anomalies))
    print(json.dumps(found.to_dict()) if as_json else found)


def inspect_guard(path: Path, as_json: bool) -> None:
    kind = archive.kind_of(path)
    if kind == "state":
        raise ValueError(f"{path} is the state of a job, not a guard.")
    if kind != "drift":
        return show(kind, *archive.read(path, kind)[:3], as_json=as_json)
    alarm = DriftAlarm.load(path)
    facts = dict(kind=kind, seen=alarm.seen, drift=alarm.drift and vars(alarm.drift))
    return print(json.dumps(facts) if as_json else alarm)


def show(
    kind: str,
    source: Plan | Entry | Chat | Images | Texts | TableSource | SeriesSource,
    detector: Detector,
    settings: Settings,
    *,
    as_json: bool,
) -> None:
    threshold = detector.threshold
    facts: dict[str, Any] = dict(
        kind=kind, method=settings.method_name, rows=detector.rows, calibration_rows=len(threshold.reference),
        threshold=threshold.cut, false_alarm_rate=threshold.false_alarm_rate,
        layers={tap.name: tap.width for tap in detector.taps},
    )  # fmt: skip
    if isinstance(source, Plan | Entry | Chat | Images | Texts):
        title, details = f"Guard of a model ({kind})", source.describe()
    else:
        title, details = source.describe()
        target, columns = (source.target, source.columns) if isinstance(source, TableSource) else (None, source.sensors)
        facts["target"], facts["columns"] = (target and target.name, {column.name: column.kind for column in columns})
        facts |= {"machines": source.fleet.names[1:]} if isinstance(source, SeriesSource) and source.fleet.by else {}
        facts["left_out"] = {item.name: item.reason for item in source.left_out}
    print(json.dumps(facts) if as_json else summarise(detector, settings, title, details))


def export_guard(path: Path, model: str | None, output: Path) -> None:
    kind = archive.kind_of(path)
    if kind == "table":
        from rangead.tables.export import export_table

        source, detector, *_ = archive.read(path, kind)
        export_table(source, detector, output)
    elif kind in ("onnx", "images"):
        open_guard(path, model).export_onnx(output)
    else:
        advice = "Load it with its model in Python, and call export_onnx."
        raise ValueError(f"Cannot export {path}. {advice if kind == 'torch' else f'A {kind} guard has no ONNX form.'}")
