"""`rangead inspect`, `evaluate` and `export`, and opening a saved guard."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from rangead.detector import Detector
from rangead.drift import DriftAlarm
from rangead.files import TableFile
from rangead.fitting import Settings
from rangead.format import archive
from rangead.guard import Guard, summarise
from rangead.models.plan import Plan
from rangead.models.saved import Chat, Entry
from rangead.series.detector import SeriesDetector
from rangead.series.source import SeriesSource
from rangead.tables.guard import RowGuard
from rangead.tables.source import TableSource


def open_for_rows(path: Path) -> RowGuard:
    kind = archive.kind_of(path)
    if kind not in ("table", "series"):
        raise ValueError(f"{path} is not the guard of a table or a series. Open it in Python, with rangead.load.")
    return (RowGuard if kind == "table" else SeriesDetector).load(path)


def model_inputs(file: TableFile) -> Any:
    data, *others = file.paths
    if others or data.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"With --model, {data} must be one .npy file, or one .npz with an array for each input.")
    arrays = np.load(data, mmap_mode="r")
    return arrays if isinstance(arrays, np.ndarray) else dict(arrays)


def evaluate_guard(
    path: Path, model: Path | None, normal: TableFile, anomalies: TableFile | None, rate: float | None, as_json: bool
) -> None:
    guard: Guard[Any]
    if model:
        from rangead.onnx.monitor import OnnxMonitor

        guard, normal, anomalies = (
            OnnxMonitor.load(path, model),
            model_inputs(normal),
            anomalies and model_inputs(anomalies),
        )
    elif archive.kind_of(path) == "onnx":
        raise ValueError(f"{path} guards an ONNX model. Pass that with --model.")
    else:
        guard = open_for_rows(path)
    found = (guard if rate is None else guard.calibrate(false_alarm_rate=rate)).evaluate(normal, anomalies)
    print(json.dumps(found.to_dict()) if as_json else found)


def inspect_guard(path: Path, as_json: bool) -> None:
    kind = archive.kind_of(path)
    if kind != "drift":
        return show(kind, *archive.read(path, kind)[:3], as_json=as_json)
    alarm = DriftAlarm.load(path)
    facts = dict(kind=kind, seen=alarm.seen, drift=alarm.drift and vars(alarm.drift))
    return print(json.dumps(facts) if as_json else alarm)


def show(
    kind: str,
    source: Plan | Entry | Chat | TableSource | SeriesSource,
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
    if isinstance(source, Plan | Entry | Chat):
        title, details = f"Guard of a model ({kind})", source.describe()
    else:
        title, details = source.describe()
        target, columns = (source.target, source.columns) if isinstance(source, TableSource) else (None, source.sensors)
        facts["target"], facts["columns"] = (target and target.name, {column.name: column.kind for column in columns})
        facts["left_out"] = {item.name: item.reason for item in source.left_out}
    print(json.dumps(facts) if as_json else summarise(detector, settings, title, details))


def export_guard(path: Path, model: Path | None, output: Path) -> None:
    kind = archive.kind_of(path)
    if kind == "table":
        from rangead.tables.export import export_table

        source, detector, *_ = archive.read(path, kind)
        export_table(source, detector, output)
    elif kind == "onnx" and model:
        from rangead.onnx.monitor import OnnxMonitor

        OnnxMonitor.load(path, model).export_onnx(output)
    else:
        advice = dict(
            onnx="Pass its model with --model.", torch="Load it with its model in Python, and call export_onnx."
        )
        raise ValueError(f"Cannot export {path}. {advice.get(kind, f'A {kind} guard has no ONNX form.')}")
