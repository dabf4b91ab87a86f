"""`fit` and `load`, which hand over to the part that knows the model or the file."""

import os
from typing import Any

from rangead.core import archive
from rangead.core.extras import require
from rangead.core.files import PathLike
from rangead.core.settings import Settings


def fit(
    model: Any,
    normal_data: Any,
    *,
    method: str = "auto",
    layers: Any = None,
    quantile: float | None = None,
    borders: str = "quantile",
    factor: float | None = None,
    false_alarm_rate: float | None = None,
    confidence: float | None = None,
    neuron_fraction: float | None = None,
    contamination: float | None = None,
    calibration: Any = None,
    max_neurons: int | None = None,
    max_rows: int | None = None,
    shards: int | None = None,
    seed: int = 0,
) -> Any:
    """Record a model's normal ranges in one pass, and return a monitor that checks them.

    >>> import torch, rangead
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    >>> monitor = rangead.fit(model.eval(), torch.randn(1000, 4))
    >>> output, report = monitor(torch.tensor([[0.1, 0.0, -0.3, 0.2], [9.0, 0.0, -7.0, 0.2]]))
    >>> report.is_anomaly.tolist()
    [False, True]

    Args:
        model: A `torch.nn.Module` in eval mode, or the path of an .onnx file.
        normal_data: A tensor, an array, a Dataset, a DataLoader, a Ray dataset or any iterable
            of batches. A batch is a tensor, `(x, y)`, or a dict of keyword arguments.
        method: "auto", or "paper", whose score is exactly the paper's Eq. 1.
        layers: Names, glob patterns or module types, each watched at its output.
        quantile: The paper's sigma: 0.01 for "paper", 0.001 for "auto". 0 is minimum and maximum.
        borders: "quantile", "iqr" (the quartiles) or "extrema" (minimum and maximum).
        factor: The paper's t for "iqr" (0.9) and "extrema" (0.001): each border moves out by
            this share of the interval.
        false_alarm_rate: 1% by default, or the lowest rate that few rows can support.
        confidence: Make the rate an upper bound that holds with this probability.
        neuron_fraction: Instead, alarm when more than this share of neurons is outside.
        contamination: Instead, flag this share of the calibration rows.
        calibration: Normal data that sets the threshold; best is data that the model was not
            trained on. Without it, a random share of `normal_data` is held out.
        max_neurons: Watch at most this many neurons.
        max_rows: Rows to keep in memory; by default those that fit in 256 MB.
        shards: For a Ray dataset, the tasks to fit in; by default one for each core or GPU.
        seed: For the hold-out and the sample.
    """
    settings = Settings(
        method, quantile, borders, factor, false_alarm_rate, confidence, neuron_fraction,
        contamination, max_neurons, max_rows, seed,
    )  # fmt: skip
    if isinstance(model, str | os.PathLike):
        require("onnx", "onnx", "onnxruntime")
        from rangead.onnx.monitor import fit_onnx

        return fit_onnx(model, normal_data, layers, calibration, settings)
    if type(normal_data).__module__.startswith("ray.data"):
        from rangead.integrations.ray import fit_model

        return fit_model(model, normal_data, layers, calibration, settings, shards)
    from rangead.torch.fitting import fit_module

    return fit_module(model, normal_data, layers, calibration, settings)


def load(path: PathLike, model: Any = None) -> Any:
    """Open a saved monitor (with the model it was fitted on), detector or drift alarm."""
    kind = archive.kind_of(path)
    if (model is not None) != (kind in ("torch", "tokens", "onnx")):
        problem = (
            "guards a model: call load(path, model)"
            if model is None
            else "needs no model: call load(path)"
        )
        raise ValueError(f"{path} {problem}.")
    if kind == "torch":
        from rangead.torch.monitor import Monitor, SavedMonitor

        saved = archive.read(path, SavedMonitor)
        saved.plan.check_weights(model, path)
        return Monitor(model, saved)
    if kind == "tokens":
        from rangead.torch.tokens import load_tokens

        return load_tokens(path, model)
    if kind == "onnx":
        require("onnx", "onnx", "onnxruntime")
        from rangead.onnx.monitor import load_onnx

        return load_onnx(path, model)
    if kind == "table":
        from rangead.tabular.estimator import RangeAD
        from rangead.tabular.model import TableModel

        return RangeAD.from_model(archive.read(path, TableModel))
    if kind == "series":
        from rangead.series.detector import SeriesDetector

        return SeriesDetector.load(path)
    if kind == "drift":
        from rangead.core.drift import DriftAlarm

        return DriftAlarm.load(path)
    raise ValueError(
        f"{path} holds a kind of guard that this rangead does not know: {kind[:40]!r}."
    )
