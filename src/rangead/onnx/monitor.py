"""Guarding a model that exists only as an ONNX file."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from rangead.detector import Detector, Features, Layout, Patches, Report
from rangead.models.batch import Batch
from rangead.models.guard import ModelGuard, ModelSource
from rangead.models.plan import Plan
from rangead.onnx.discovery import discover
from rangead.onnx.graft import add_verdict, patches_of, pooled_features, write_model
from rangead.onnx.runtime import Inputs, fingerprint, load_model, start_session
from rangead.onnx.symbols import Builder, Symbol
from rangead.support.atomic import PathLike
from rangead.support.progress import track


class OnnxSource(ModelSource):
    """Runs the graph with the features as one more output."""

    kind = "onnx"
    open, fingerprint, discover = load_model, fingerprint, discover
    read = staticmethod(lambda model, data: Inputs(model).batches(data))
    # ONNX Runtime's own threads spin between runs, so ours would find no free core.
    threads = staticmethod(lambda: 1)

    def __init__(self, model: onnx.ModelProto, plan: Plan) -> None:
        super().__init__(model, plan)
        tapped, xp, *parts = self.grafted()
        named = dict(zip(("values", "lengths"), parts, strict=True))
        if plan.patches:
            patches = patches_of(xp, plan.patches)
            named |= dict(
                patches=xp.reshape(patches.values, [-1, *patches.grid, Layout(self.patch_taps).size]), real=patches.real
            )
        self.names = {key: xp.output("part", part, None) for key, part in named.items() if part is not None}
        self.inputs = Inputs(model)
        self.inputs.batch_first = list(self.names.values())
        self.input_names = list(self.inputs.types)
        self.session = start_session(tapped)

    def grafted(self) -> tuple[onnx.ModelProto, Builder, Symbol, Symbol | None]:
        model = copy.deepcopy(self.model)
        xp = Builder(model)
        return model, xp, *pooled_features(xp, self.taps, [mask.path[0] for mask in self.plan.masks])

    @classmethod
    def batch_for(cls, model: onnx.ModelProto, array: np.ndarray) -> Batch:
        ((name, dtype),) = Inputs(model).types.items()
        return Batch({name: (array if dtype.kind == "f" else array.round()).astype(dtype)})

    def export_onnx(self, detector: Detector, path: PathLike, example: Any) -> None:
        model, xp, features, lengths = self.grafted()
        add_verdict(xp, detector, features, lengths, self.plan.patches)
        write_model(model, path)

    def batches(self, data: Any, action: str) -> Iterator[Batch]:
        return track(self.inputs.batches(data), action)

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return self.inputs.feed(dict(zip(self.inputs.types, args, strict=False)) | kwargs if kwargs else args)

    def features(self, batch: Batch, with_outputs: bool = False) -> Features:
        self.check_open()
        results = self.inputs.run(self.session, batch.arguments, None if with_outputs else self.inputs.batch_first)
        found, patches = dict(zip(self.names, results[-len(self.names) :], strict=True)), None
        if self.plan.patches:
            values, size = found["patches"], [batch.first.shape[axis] for axis in self.plan.patches.axes]
            rows = values.reshape(len(values), -1, values.shape[-1])
            patches = Patches(rows, found.get("real"), values.shape[1:-1], size).singles()
        return Features(found["values"], None, found.get("lengths"), results[: -len(self.names)], patches)

    def describe(self) -> tuple[str, list[str]]:
        return "Monitor of an ONNX graph", self.plan.describe()

    def close(self) -> None:
        super().close()
        self.session = None


class OnnxMonitor(ModelGuard[np.ndarray]):
    """What `rangead.fit` returns for the path of an ONNX model. It runs under ONNX Runtime."""

    source_type = OnnxSource
    source: OnnxSource

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Report[np.ndarray]]:
        """The list of the graph's outputs and a Report, for its inputs by position or by name."""
        return self._verdict(self.source.features(self.source.batch_of(args, kwargs), True))

    def export_onnx(self, path: PathLike, example: Any = None) -> None:
        """Write the graph with the outputs score, p_value, is_anomaly and any maps added. It needs no example."""
        self.source.export_onnx(self.detector, path, example)
