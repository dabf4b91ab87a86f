"""Adding pooling and the verdict to a graph, and writing it."""

import math
from collections.abc import Container, Sequence
from functools import reduce
from itertools import groupby
from operator import add, itemgetter
from typing import Any

import numpy as np
import onnx

from rangead.detector import Detector, Expression, Grids, Patches
from rangead.models.patches import patch_rows
from rangead.models.plan import ModelTap, PatchPlan, measured
from rangead.onnx.symbols import Builder, Symbol
from rangead.support.atomic import PathLike, atomic_path

MOST_BANDS, NARROWEST_BAND = 16, 64  # enough for any thread count, and wide enough for vector code
MAX_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the nodes
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
# Stands for "some type": a cast from it is always written, and ONNX Runtime drops an idle one.
_UNKNOWN = np.void


def pooled_features(xp: Builder, taps: Sequence[ModelTap], masks: Container[object]) -> tuple[Symbol, Symbol | None]:
    """A row of features for each input, as `Layout` orders them, and its length. `masks` name such inputs."""
    means, batch = (any(tap.averaged for tap in taps), xp.graph.input[0].type.tensor_type.shape.dim[:1])
    rows = _rows(xp)
    pairs = [_pool(xp, tap, rows) for tap in taps]
    peaks = _side_by_side(xp, [(rank, peak) for rank, peak, _ in pairs])
    averages = _side_by_side(xp, [(rank, mean) for rank, _, mean in pairs if mean is not None])
    features = xp.concatenate(peaks + averages * means, axis=1)
    # A runtime's ReLU and maximum may drop a NaN, so sums of the inputs and means carry it along.
    witnesses = averages * (not means)
    for given in xp.graph.input:
        form = given.type.tensor_type
        if form.elem_type in FLOAT_TYPES and form.shape.dim[:1] == batch and given.name not in masks:
            witnesses.append(xp.node("Flatten", _floats(xp, given.name)))
    if witnesses:
        total = reduce(add, (xp.sum(part, axis=1) for part in witnesses))
        features = features + (total - total)[:, None]
    lengths = [_length(xp, tap, rows) for tap in measured(taps)]
    return features, reduce(add, lengths) if lengths else None


def patches_of(xp: Builder, plan: PatchPlan) -> Patches:
    taps, rows = [item.tap for item in plan.taps], _rows(xp)
    shapes, values = [xp.shape(_floats(xp, tap.place), tap.rank) for tap in taps], []
    for tap in taps:
        value = xp.reshape(_channels_last(xp, tap), [rows, -1, tap.channels])
        values.append(xp.node("Slice", value, [0], [tap.width], [2]) if tap.width < tap.channels else value)
    whole = xp.shape(Symbol(xp, xp.graph.input[0].name, _UNKNOWN), 1 + max(plan.axes))
    size, real = [whole[axis] for axis in plan.axes], taps[-1].mask and _real_positions(xp, taps[-1], rows)[0]
    found, grid = patch_rows(Grids(xp, xp.steps), plan, values, shapes, real, size)
    return Patches(found, real, grid, size)


def _rows(xp: Builder) -> Symbol:
    first = Symbol(xp, xp.graph.input[0].name, _UNKNOWN)
    return xp.node("Slice", xp.node("Shape", first, dtype=np.int64), [0], [1])


def _channels_last(xp: Builder, tap: ModelTap) -> Symbol:
    middle = [axis for axis in range(tap.rank) if axis not in (tap.batch_axis, tap.channel_axis)]
    value, order = _floats(xp, tap.place), [tap.batch_axis, *middle, tap.channel_axis][: tap.rank]
    return value if order == sorted(order) else xp.node("Transpose", value, perm=order)


def _length(xp: Builder, tap: ModelTap, rows: Symbol) -> Symbol:
    if tap.mask:
        return xp.sum(xp.where(_real_positions(xp, tap, rows)[0], 1.0, 0.0), axis=1)
    size = xp.node("Size", _floats(xp, tap.place), dtype=np.int64) / xp.maximum(rows * tap.channels, 1)
    return xp.asarray(xp.node("Expand", size, rows), np.float32)


def _real_positions(xp: Builder, tap: ModelTap, rows: Symbol) -> tuple[Any, Symbol]:
    """`[input, position]`: which are real, or None for all; and a number for each.

    Taps that share a mask share all nodes that follow from it.
    """
    given = tap.mask and xp.node("Flatten", _floats(xp, tap.mask.path[0]))
    by_mask = tap.mask and tap.mask.rule != "length"
    count = xp.node("Size", given if by_mask else _floats(xp, tap.place), dtype=np.int64) / (
        1 if by_mask else tap.channels
    )
    lines = xp.reshape(xp.node("Range", 0, count, 1), [rows, -1])
    return tap.mask and tap.mask.real(xp, given, lambda: xp.asarray(lines - lines[:, :1], np.float32)), lines


def _floats(xp: Builder, name: str) -> Symbol:
    return xp.asarray(Symbol(xp, name, _UNKNOWN), np.float32)


def _side_by_side(xp: Builder, parts: list[tuple[int, Symbol]]) -> list[Symbol]:
    """As `[input, channel]`. Neighbours of one rank are joined first, which takes fewer nodes."""
    return [
        xp.node("Flatten", xp.concatenate([part for _, part in alike], axis=1))
        for _, alike in groupby(parts, itemgetter(0))
    ]


def _pool(xp: Builder, tap: ModelTap, rows: Symbol) -> tuple[int, Symbol, Symbol | None]:
    """Maxima and means, and their rank: they may have further axes of size 1."""
    value, channels_first = _floats(xp, tap.place), (tap.batch_axis, tap.channel_axis) == (0, 1)
    if tap.rank > 2 and channels_first and not (tap.folded or tap.mask):
        # These two run in a convolution's own memory layout.
        rank, peak, mean = (tap.rank, xp.node("GlobalMaxPool", value), xp.node("GlobalAveragePool", value))
    else:
        value = _channels_last(xp, tap)
        if not tap.pooled:
            return 2, xp.node("Reshape", value, [-1, tap.channels])[:, : tap.width], None
        if tap.rank != 3 or tap.folded:
            value = xp.reshape(value, [rows, -1, tap.channels])
        rank, (peak, mean) = 2, _pool_positions(xp, value, tap, rows)
    if tap.width < tap.channels:
        peak, mean = peak[:, : tap.width], mean[:, : tap.width]
    return rank, peak, mean


def _pool_positions(xp: Builder, value: Symbol, tap: ModelTap, rows: Symbol) -> tuple[Symbol, Symbol]:
    """`value` is `[input, position, channel]`.

    ONNX Runtime's maximum is several times slower while there are fewer inputs than threads. So
    one Gather makes each input several bands of channels, and puts a real position for padding.
    """
    kept, lines = _real_positions(xp, tap, rows)
    if tap.mask is None:
        mean = xp.mean(value, axis=1)
    else:
        weights = xp.where(kept, 1.0, 0.0)
        real = xp.node("ArgMax", weights, dtype=np.int64, axis=1) + lines[:, :1]
        lines = xp.where(kept, lines, real)
        weights = weights / xp.sum(weights, axis=1)[:, None]
        mean = xp.node("Flatten", weights[:, None] @ value)
    bands = math.gcd(tap.channels, MOST_BANDS, 2 ** (tap.channels // NARROWEST_BAND // 2).bit_length())
    picks = (lines * bands)[:, None] + np.arange(bands)[:, None]
    banded = xp.node("Reshape", value, [-1, tap.channels // bands])[picks]
    return xp.node("Flatten", xp.amax(banded, 2)), mean


def add_verdict(
    xp: Builder, detector: Detector, features: Symbol, lengths: Symbol | None = None, plan: PatchPlan | None = None
) -> None:
    expression, outputs = Expression(detector, xp.constant), dict(score=0, p_value=0, is_anomaly=0)
    if plan:
        report: Any = expression.localized(Grids(xp, xp.steps), features, lengths, patches_of(xp, plan))
        outputs |= dict.fromkeys(("position_score", "position_is_anomaly"), len(plan.axes))
    else:
        report = expression.report(xp, features, lengths)
    batch = xp.graph.input[0].type.tensor_type.shape.dim[0]
    for name, axes in outputs.items():
        xp.output(name, getattr(report, name), [batch.dim_param or batch.dim_value or None, *[None] * axes])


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
        raise ValueError("This model's weights take over 2 GB, which is the limit of one ONNX file.")
    return model.SerializeToString(deterministic=True)
