"""Loading a graph, feeding it batches, and running it under ONNX Runtime."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from rangead.models.axes import TIGHT, Unwatchable, find_fixed_batch_axis, sketch
from rangead.models.batch import Batch, as_batches, is_whole
from rangead.onnx.graft import serialised
from rangead.onnx.symbols import content_of, opset_of
from rangead.support.atomic import PathLike

Feed = Mapping[str, np.ndarray]
OLDEST_OPSET = 13  # the first with all the operators that the guard writes


def load_model(path: PathLike) -> onnx.ModelProto:
    """With its external weights read in, and in an opset that has the guard's operators."""
    try:
        model = onnx.load(Path(path), format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"Cannot read {path} as an ONNX model: {error}") from error
    opset = opset_of(model)
    if opset is None or not model.graph.node:
        raise ValueError(f"{path} has no neural network layers to watch.")
    if opset < OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise ValueError(f"{path} uses opset {opset}, and cannot be raised to {OLDEST_OPSET}: {error}") from error
    # Old files list their weights as inputs too.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [given for given in model.graph.input if given.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    return model


def fingerprint(model: onnx.ModelProto) -> str:
    """Of the graph's operators and values, however those are stored."""
    digest = hashlib.sha256()
    for part in _contents(model.graph):
        digest.update(part)
    for function in model.functions:
        digest.update(function.SerializeToString(deterministic=True))
    return digest.hexdigest()


def _contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, onnx.GraphProto):
        yield from _contents([*value.initializer, *value.sparse_initializer])
        for node in value.node:
            yield repr((node.op_type, list(node.input))).encode()
            yield from _contents([onnx.helper.get_attribute_value(item) for item in node.attribute])
    elif isinstance(value, onnx.SparseTensorProto):
        yield from _contents([value.values, value.indices])
    elif isinstance(value, onnx.TensorProto):
        yield content_of(onnx.numpy_helper.to_array(value))
    elif isinstance(value, list):
        yield from (part for item in value for part in _contents(item))
    else:
        yield repr(value).encode()


def start_session(model: onnx.ModelProto, probing: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    if probing:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(serialised(model), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise ValueError(f"ONNX Runtime cannot load this model: {error}") from error


class Inputs:
    """What a graph takes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        forms = {given.name: given.type.tensor_type for given in model.graph.input}
        if not all(form.elem_type and form.shape.dim for form in forms.values()):
            raise ValueError("Every input of the graph must be a tensor with the batch as its first axis.")
        self.types = {name: onnx.helper.tensor_dtype_to_np_dtype(forms[name].elem_type) for name in forms}
        self.shapes = {name: [max(size.dim_value, 0) or None for size in forms[name].shape.dim] for name in forms}
        self.batch_first: list[str] = []  # outputs that are known to be so
        self.fixed_rows = next(iter(self.shapes.values()))[0]

    def feed(self, batch: Any) -> Batch:
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, tuple | list):
            named = batch and isinstance(batch[0], Mapping)
            batch = batch[0] if named else dict(zip(self.types, batch, strict=False))
        elif not isinstance(batch, Mapping):
            batch = {next(iter(self.types)): batch}
        if missing := [name for name in self.types if name not in batch]:
            raise ValueError(f"The batch lacks the graph's input {', '.join(map(repr, missing))}.")
        feed = {name: np.asarray(batch[name]) for name in self.types}
        for name, values in feed.items():
            shape = self.shapes[name]
            sizes = zip(shape[1:], values.shape[1:], strict=False)
            if values.ndim != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
                raise ValueError(f"Input {name!r} takes shape {[None, *shape[1:]]}, got {list(values.shape)}.")
            if values.dtype.kind == "f" and self.types[name].kind in "iu":
                raise ValueError(f"Input {name!r} takes whole numbers, got {values.dtype}.")
        return Batch(feed)

    def typed(self, feed: Feed) -> dict[str, np.ndarray]:
        return {name: np.ascontiguousarray(values, self.types[name]) for name, values in feed.items()}

    def batches(self, data: Any) -> Iterator[Batch]:
        """Non-empty ones, from an array, a dict of arrays or any iterable of batches."""
        if is_whole(data, lambda items: 1 < len(items) == len(self.types)):
            whole = self.feed(data)
            return whole.in_pieces(whole.first.dtype.kind == "f")
        if any(str(cls).startswith("<class 'torch.utils.data.dataset.") for cls in type(data).__mro__):
            raise TypeError("Wrap a torch Dataset in a DataLoader to use it with an ONNX model.")
        return filter(len, map(self.feed, as_batches(data, self.types)))

    def run(self, session: onnxruntime.InferenceSession, feed: Feed, names: list[str] | None) -> list[Any]:
        """A graph with a fixed batch size runs piece by piece, the last piece filled up with copies."""
        rows, size = len(next(iter(feed.values()))), self.fixed_rows
        if size is None or size == rows:
            return session.run(names, self.typed(feed))
        picks = np.minimum(np.arange(-(-rows // size) * size), rows - 1).reshape(-1, size)
        pieces = [session.run(names, self.typed({name: feed[name][pick] for name in feed})) for pick in picks]
        outputs: list[Any] = []
        for index, parts in enumerate(zip(*pieces, strict=True)):
            if isinstance(parts[0], list):  # a sequence of maps, as scikit-learn's classifiers give
                outputs.append([item for part in parts for item in part][:rows])
                continue
            name = names[index] if names else session.get_outputs()[index].name
            axis = self._batch_axis(session, name, parts[0], {key: feed[key][picks[0]] for key in feed})
            outputs.append(np.concatenate(parts, axis).take(range(rows * parts[0].shape[axis] // size), axis))
        return outputs

    def _batch_axis(self, session: onnxruntime.InferenceSession, name: str, output: np.ndarray, feed: Feed) -> int:
        """Where a fixed-size graph's output, for this feed, has its inputs."""
        size = self.fixed_rows or 1
        axes = [axis for axis, length in enumerate(output.shape) if length == size]
        if name in self.batch_first or len(axes) == 1 or (axes and (size == 1 or output.dtype.kind != "f")):
            return axes[0] if axes else 0
        (rolled,) = session.run([name], self.typed({key: np.roll(feed[key], 1, axis=0) for key in feed}))
        try:
            return find_fixed_batch_axis([sketch(np, output), sketch(np, rolled)], size, TIGHT)
        except Unwatchable:
            raise ValueError(
                f"The output {name!r} has no axis for the inputs. Pass exactly {size} at a time."
            ) from None
