"""Commands that need only a saved guard."""

import json
from pathlib import Path
from typing import Any

from rangead.core import archive
from rangead.core.detector import Detector
from rangead.core.extras import require
from rangead.core.guard import describe
from rangead.series.model import SeriesModel
from rangead.tabular.model import TableModel


def open_for_rows(path: Path) -> TableModel | SeriesModel:
    kind = archive.kind_of(path)
    if kind not in ("table", "series"):
        raise ValueError(
            f"{path} is not the guard of a table or a series. Open it in Python, with rangead.load."
        )
    return archive.read(path, TableModel) if kind == "table" else archive.read(path, SeriesModel)


def inspect_guard(path: Path, as_json: bool) -> None:
    kind = archive.kind_of(path)
    if kind == "drift":
        from rangead.core.drift import DriftAlarm

        alarm = DriftAlarm.load(path)
        print(
            json.dumps(
                {"kind": kind, "seen": alarm.seen, "drift": alarm.drift and vars(alarm.drift)}
            )
            if as_json
            else alarm
        )
    elif kind in ("table", "series"):
        model = open_for_rows(path)
        table, columns = (
            (model, model.columns)
            if isinstance(model, TableModel)
            else (model.table, model.sensors)
        )
        details = {
            "target": table.target.name if table.target and kind == "table" else None,
            "columns": {column.name: column.kind for column in columns},
            "left_out": {item.name: item.reason for item in table.left_out},
        }
        show(kind, table.detector, str(model), details, as_json)
    else:
        detector = archive.read(path, Detector, "detector")
        show(kind, detector, describe(f"Guard of a model ({kind})", detector, ()), {}, as_json)


def show(kind: str, detector: Detector, text: str, details: dict[str, Any], as_json: bool) -> None:
    facts = {
        "kind": kind,
        "method": detector.settings.method,
        "rows": detector.rows,
        "calibration_rows": len(detector.threshold.reference),
        "threshold": detector.threshold.cut,
        "false_alarm_rate": detector.threshold.false_alarm_rate,
        "layers": {tap.name: tap.width for tap in detector.taps},
    }
    print(json.dumps(facts | details) if as_json else text)


def export_guard(path: Path, model: Path | None, output: Path) -> None:
    require("onnx", "onnx")
    kind = archive.kind_of(path)
    if kind == "table":
        from rangead.tabular.export import export_table

        export_table(archive.read(path, TableModel), output)
    elif kind == "onnx" and model:
        from rangead.onnx.monitor import load_onnx

        load_onnx(path, model).export_onnx(output)
    else:
        advice = {
            "onnx": "Pass its model with --model.",
            "torch": "Load it with its model in Python, and call export_onnx.",
        }
        raise ValueError(
            f"Cannot export {path}. {advice.get(kind, f'A {kind} guard has no ONNX form.')}"
        )
