"""Loading a graph, feeding it batches, and running it under ONNX Runtime."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from rangead.core.batching import batch_rows, is_labelled
from rangead.core.files import PathLike
from rangead.onnx.graft import serialised

Feed = dict[str, np.ndarray]
OLDEST_OPSET = 13


def load_model(path: PathLike) -> onnx.ModelProto:
    """With its external weights read in, and in an opset that has the guard's operators."""
    try:
        model = onnx.load(Path(path), format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"Cannot read {path} as an ONNX model: {error}") from error
    opset = next((own.version for own in model.opset_import if own.domain in ("", "ai.onnx")), None)
    if opset is None or not model.graph.node:
        raise ValueError(f"{path} has no neural network layers to watch.")
    if opset < OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise ValueError(
                f"{path} uses opset {opset}, and cannot be raised to {OLDEST_OPSET}: {error}"
            ) from error
    # Old files list their weights as inputs too.
    weights = {own.name for own in model.graph.initializer}
    inputs = [own for own in model.graph.input if own.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    return model


def start_session(model: onnx.ModelProto, optimise: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(
            serialised(model), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # its errors share no base class
        raise ValueError(f"ONNX Runtime cannot load this model: {error}") from error


class Inputs:
    """What a graph takes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        tensors = {own.name: own.type.tensor_type for own in model.graph.input}
        if not all(own.elem_type and own.shape.dim for own in tensors.values()):
            raise ValueError(
                "Every input of the graph must be a tensor with the batch as its first axis."
            )
        self.types = {
            name: onnx.helper.tensor_dtype_to_np_dtype(own.elem_type)
            for name, own in tensors.items()
        }
        self.shapes = {
            name: [max(size.dim_value, 0) or None for size in own.shape.dim]
            for name, own in tensors.items()
        }
        self.fixed_rows = next(iter(self.shapes.values()))[0]

    def feed(self, batch: Any) -> Feed:
        if isinstance(batch, tuple | list):
            batch = (
                batch[0]
                if batch and isinstance(batch[0], Mapping)
                else dict(zip(self.types, batch, strict=False))
            )
        elif not isinstance(batch, Mapping):
            batch = {next(iter(self.types)): batch}
        if missing := [name for name in self.types if name not in batch]:
            raise ValueError(f"The batch lacks the graph's input {', '.join(map(repr, missing))}.")
        feed = {name: np.asarray(batch[name]) for name in self.types}
        for name, values in feed.items():
            shape = self.shapes[name]
            if values.ndim != len(shape) or any(
                own not in (None, size)
                for own, size in zip(shape[1:], values.shape[1:], strict=True)
            ):
                raise ValueError(
                    f"Input {name!r} takes shape {[None, *shape[1:]]}, got {list(values.shape)}."
                )
            if values.dtype.kind == "f" and self.types[name].kind in "iu":
                raise ValueError(f"Input {name!r} takes whole numbers, got {values.dtype}.")
        return feed

    def typed(self, feed: Feed) -> Feed:
        return {
            name: np.ascontiguousarray(values, self.types[name]) for name, values in feed.items()
        }

    def batches(self, data: Any) -> Iterator[Feed]:
        """Non-empty feeds, from an array, a dict of arrays, a Dataset or any iterable of batches."""
        if isinstance(data, Mapping) or hasattr(data, "__array__") or is_labelled(data):
            whole = self.feed(data)
            first = next(iter(whole.values()))
            size = batch_rows(first.shape, first.dtype.kind == "f")
            yield from (
                {name: own[at : at + size] for name, own in whole.items()}
                for at in range(0, len(first), size)
            )
        elif any(
            cls.__name__ == "Dataset" and cls.__module__.startswith("torch")
            for cls in type(data).__mro__
        ):
            raise TypeError("Wrap a torch Dataset in a DataLoader to use it with an ONNX model.")
        elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
            yield from filter(rows_of, map(self.feed, data))
        else:
            raise TypeError(
                f"Expected an array, a dict of arrays or an iterable of batches; got {type(data).__name__}."
            )


def rows_of(feed: Feed) -> int:
    return len(next(iter(feed.values())))


def run(
    session: onnxruntime.InferenceSession,
    inputs: Inputs,
    feed: Feed,
    names: list[str] | None = None,
) -> list[Any]:
    """A graph with a fixed batch size runs piece by piece, the last piece filled up with copies."""
    rows, size = rows_of(feed), inputs.fixed_rows
    if size in (None, rows):
        return session.run(names, inputs.typed(feed))
    assert size is not None
    picks = np.minimum(np.arange(-(-rows // size) * size), rows - 1).reshape(-1, size)
    pieces = [
        session.run(names, inputs.typed({name: own[pick] for name, own in feed.items()}))
        for pick in picks
    ]
    return [np.concatenate(parts)[:rows] for parts in zip(*pieces, strict=True)]
