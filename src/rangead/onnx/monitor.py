"""Guarding a model that exists only as an ONNX file."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from rangead.core import archive
from rangead.core.batching import first_and_all
from rangead.core.detector import Detector
from rangead.core.explanation import Explanation, explain_features
from rangead.core.files import PathLike
from rangead.core.fitting import fit_detector, new_state
from rangead.core.guard import Closing, Guard, describe
from rangead.core.progress import track
from rangead.core.result import Report
from rangead.core.settings import Settings
from rangead.core.taps import Skipped
from rangead.onnx.discovery import discover
from rangead.onnx.graft import GraphTap, add_verdict, pooled_features, write_model
from rangead.onnx.runtime import Feed, Inputs, load_model, rows_of, run, start_session
from rangead.onnx.symbols import Builder


@dataclass(frozen=True)
class SavedGraph:
    taps: tuple[GraphTap, ...]
    skipped: tuple[Skipped, ...]
    weights: str
    detector: Detector


class _Tapped:
    """A session whose last output is the features."""

    def __init__(self, model: onnx.ModelProto, taps: Sequence[GraphTap], means: bool) -> None:
        self.inputs, model = Inputs(model), copy.deepcopy(model)
        xp = Builder(model)
        self.name = xp.output("features", pooled_features(xp, taps, means), [None, None])
        self.session = start_session(model)

    def features(self, feed: Feed) -> np.ndarray:
        return run(self.session, self.inputs, feed, [self.name])[0]


class OnnxMonitor(Guard, Closing):
    """What `rangead.fit` returns for the path of an ONNX model. It runs under ONNX Runtime.

    Call it with the graph's inputs, by position or by name. It returns the list of the graph's
    outputs and a `Report`.
    """

    def __init__(self, model: onnx.ModelProto, saved: SavedGraph, tapped: _Tapped) -> None:
        self._model, self._saved, self._open = model, saved, [tapped]
        self.detector = saved.detector

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Report]:
        *outputs, features = run(
            self._tapped.session, self._tapped.inputs, self._feed(args, kwargs)
        )
        return outputs, self._judge(features)

    def score(self, data: Any) -> Report:
        """One Report for an array, a dict of arrays or any iterable of batches."""
        return self._report_for(data)

    def explain(self, *args: Any, **kwargs: Any) -> list[Explanation]:
        """For each input, the layers and neurons that drove its score."""
        return explain_features(self.detector, self._tapped.features(self._feed(args, kwargs)))

    def batches(self, data: Any, action: str) -> Iterator[Feed]:
        """`data` as the graph takes it."""
        return track(self._tapped.inputs.batches(data), action, rows_of)

    def save(self, path: PathLike) -> None:
        saved = self._saved
        archive.write(
            path, "onnx", SavedGraph(saved.taps, saved.skipped, saved.weights, self.detector)
        )

    def export_onnx(self, path: PathLike, example: Any = None) -> None:
        """Write the graph with the outputs score, p_value and is_anomaly added. It needs no example."""
        model = copy.deepcopy(self._model)
        xp = Builder(model)
        add_verdict(xp, self.detector, pooled_features(xp, self._saved.taps, self.detector.fused))
        write_model(model, path)

    def close(self) -> None:
        self._open.clear()

    def __repr__(self) -> str:
        return describe("Monitor of an ONNX graph", self.detector, self._saved.skipped)

    @property
    def _tapped(self) -> _Tapped:
        if not self._open:
            raise RuntimeError("This monitor is closed. Fit or load another one.")
        return self._open[0]

    def _feed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Feed:
        return self._tapped.inputs.feed(kwargs or args)

    def _features(self, data: Any, action: str) -> Iterator[np.ndarray]:
        return map(self._tapped.features, self.batches(data, action))

    def _judge(self, features: np.ndarray) -> Report:
        # ONNX Runtime's own threads spin between runs, so ours would find no free core.
        return self.detector.judge(features, lambda: 1)


def fit_onnx(
    path: PathLike, data: Any, layers: Any, calibration: Any, settings: Settings
) -> OnnxMonitor:
    model = load_model(path)
    inputs = Inputs(model)
    first, feeds = first_and_all(track(inputs.batches(data), "Fitting", rows_of))
    taps, skipped, inputs_vary = discover(model, inputs, first, layers, settings)
    tapped, state = _Tapped(model, taps, settings.method == "auto"), new_state(taps, settings)
    for feed in feeds:
        state.add(tapped.features(feed))
    detector = fit_detector(state, taps, settings, calibration is None, inputs_vary)
    monitor = OnnxMonitor(
        model, SavedGraph(tuple(taps), tuple(skipped), _fingerprint(model), detector), tapped
    )
    return monitor if calibration is None else monitor.calibrate(calibration)


def load_onnx(path: PathLike, model_path: PathLike) -> OnnxMonitor:
    saved, model = archive.read(path, SavedGraph), load_model(model_path)
    if _fingerprint(model) != saved.weights:
        raise ValueError(
            f"{path} was fitted on other weights than those of {model_path} (fingerprint mismatch)."
        )
    return OnnxMonitor(model, saved, _Tapped(model, saved.taps, saved.detector.fused))


def _fingerprint(model: onnx.ModelProto) -> str:
    digest = hashlib.sha256()
    for weights in model.graph.initializer:
        digest.update(onnx.numpy_helper.to_array(weights).tobytes())
    for node in model.graph.node:
        digest.update(b"".join(own.t.raw_data for own in node.attribute) + node.op_type.encode())
    return digest.hexdigest()
