"""Adding pooling and the verdict to a graph, and writing it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from rangead.core.detector import Detector
from rangead.core.expression import Expression
from rangead.core.files import PathLike, atomic_path
from rangead.core.taps import Tap
from rangead.onnx.symbols import Builder, Symbol

MAX_BYTES = 2**31 - 2**24
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
# Stands for "some type": a cast from it is always written, and ONNX Runtime drops an idle one.
_UNKNOWN = np.void


@dataclass(frozen=True)
class GraphTap(Tap):
    value: str = ""
    rank: int = 2
    batch_axis: int = 0
    channel_axis: int = 1
    folded: bool = False  # windows or tokens share the batch axis
    mask: str | None = None  # a `[input, position]` value that is 0 at padding


def pooled_features(xp: Builder, taps: Sequence[GraphTap], means: bool) -> Symbol:
    """A row of features for each input, as `core.taps.Layout` orders them."""
    first = Symbol(xp, xp.graph.input[0].name, _UNKNOWN)
    rows = xp.node("Slice", xp.node("Shape", first, dtype=np.int64), [0], [1])
    pairs = [_pool(xp, tap, rows) for tap in taps]
    averages = [mean for _, mean in pairs if mean is not None]
    features = xp.concatenate([peak for peak, _ in pairs] + averages * means, axis=1)
    # A runtime's ReLU and maximum may drop a NaN, so sums of the inputs and means carry it along.
    witnesses = averages * (not means)
    for own in xp.graph.input:
        if (
            own.type.tensor_type.elem_type in FLOAT_TYPES
            and own.type.tensor_type.shape.dim[:1]
            == xp.graph.input[0].type.tensor_type.shape.dim[:1]
        ):
            witnesses.append(
                xp.node("Flatten", xp.asarray(Symbol(xp, own.name, _UNKNOWN), np.float32))
            )
    if not witnesses:
        return features
    first_total, *totals = (xp.sum(own, axis=1) for own in witnesses)
    total = sum(totals, first_total)
    return features + xp.expand_dims(total - total, 1)


def _pool(xp: Builder, tap: GraphTap, rows: Symbol) -> tuple[Symbol, Symbol | None]:
    value = xp.asarray(Symbol(xp, tap.value, _UNKNOWN), np.float32)
    if (
        tap.rank > 2
        and (tap.batch_axis, tap.channel_axis) == (0, 1)
        and not (tap.folded or tap.mask)
    ):
        # These two run in a convolution's own memory layout.
        peak, mean = (
            xp.node("Flatten", xp.node(op, value)) for op in ("GlobalMaxPool", "GlobalAveragePool")
        )
    else:
        middle = [
            axis for axis in range(tap.rank) if axis not in (tap.batch_axis, tap.channel_axis)
        ]
        order = [tap.batch_axis, *middle, tap.channel_axis][: tap.rank]
        if order != sorted(order):
            value = xp.node("Transpose", value, perm=order)
        if not tap.pooled:
            return xp.node("Reshape", value, [-1, tap.channels])[:, : tap.width], None
        if tap.rank != 3 or tap.folded:
            value = xp.node(
                "Reshape", value, xp.concatenate([rows, xp.constant([-1, tap.channels])], axis=0)
            )
        peak, mean = _pool_positions(xp, value, tap.mask)
    return (
        (peak, mean) if tap.width == tap.channels else (peak[:, : tap.width], mean[:, : tap.width])
    )


def _pool_positions(xp: Builder, value: Symbol, mask: str | None) -> tuple[Symbol, Symbol]:
    if mask is None:
        return xp.reduce("ReduceMax", value, 1), xp.mean(value, axis=1)
    kept = xp.asarray(Symbol(xp, mask, _UNKNOWN), bool)
    weights = xp.where(kept, 1.0, 0.0)
    weights = weights / xp.expand_dims(xp.sum(weights, axis=1), 1)
    peak = xp.reduce("ReduceMax", value + xp.expand_dims(xp.where(kept, 0.0, -math.inf), 2), 1)
    return peak, xp.node("Flatten", xp.expand_dims(weights, 1) @ value)


def add_verdict(xp: Builder, detector: Detector, features: Symbol) -> None:
    report = Expression(detector, xp.constant).report(xp, features)
    batch = xp.graph.input[0].type.tensor_type.shape.dim[0]
    for name in ("score", "p_value", "is_anomaly"):
        xp.output(name, getattr(report, name), [batch.dim_param or batch.dim_value or None])


def write_model(model: onnx.ModelProto, path: PathLike) -> None:
    """One file, with only the nodes and constants that its outputs need."""
    graph = model.graph
    if not any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        needed, nodes = {value.name for value in graph.output}, []
        for index in reversed(range(len(graph.node))):
            if needed.isdisjoint(graph.node[index].output):
                nodes.append(index)
            else:
                needed.update(graph.node[index].input)
        for index in nodes:
            del graph.node[index]
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in needed:
                del graph.initializer[index]
    with atomic_path(path) as draft:
        draft.write_bytes(serialised(model))


def serialised(model: onnx.ModelProto) -> bytes:
    if sum(len(weights.raw_data) for weights in model.graph.initializer) > MAX_BYTES:
        raise ValueError(
            "This model's weights take over 2 GB, which is the limit of one ONNX file."
        )
    return model.SerializeToString(deterministic=True)
