"""Finding the values to watch in a graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

import numpy as np
import onnx

from rangead.core.axes import (
    PROBES,
    Sketch,
    Unwatchable,
    distinct_samples,
    find_batch_axis,
    find_fixed_batch_axis,
    sketch,
)
from rangead.core.padding import Arrays, Padding, find_padding, is_binary
from rangead.core.settings import Settings
from rangead.core.taps import Skipped, choose_taps, prune
from rangead.onnx.graft import GraphTap
from rangead.onnx.runtime import Feed, Inputs, start_session

CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "FusedConv")
PRODUCTS = (
    "Gemm",
    "MatMul",
    "MatMulInteger",
    "FusedGemm",
    "FusedMatMul",
    "DynamicQuantizeMatMul",
    "MatMulNBits",
    "LSTM",
    "GRU",
    "RNN",
)
MASK, DECODER_MASK = "attention_mask", "decoder_attention_mask"
# Dynamic quantisation rounds a sample differently in each batch.
TOLERANCE = 0.1


@dataclass(frozen=True)
class _Layer:
    name: str
    op: str
    input: str
    output: str

    @property
    def channel_axis(self) -> int:
        return 1 if self.op in CONVOLUTIONS else -1


def discover(
    model: onnx.ModelProto,
    inputs: Inputs,
    feed: Feed,
    names: str | Sequence[str] | None,
    settings: Settings,
) -> tuple[list[GraphTap], list[Skipped], bool]:
    """The taps, what was skipped, and whether the batch had different samples."""
    layers, axes = _weighted_layers(model.graph)
    by_input = names is None and settings.method == "auto"
    if names is not None:
        wanted = _match(model.graph, [names] if isinstance(names, str) else names)
    elif not layers:
        found = ", ".join(sorted({node.op_type for node in model.graph.node})[:12])
        raise ValueError(
            f"The graph has no convolution or matrix product with floating-point activations; it has {found}. "
            "Trees, statically quantised graphs and layers inside If or Loop cannot be watched."
        )
    elif by_input:
        wanted = {layer.input: f"{layer.name} (input)" for layer in layers} | {
            layers[-1].output: layers[-1].name
        }
        axes |= {layer.input: layer.channel_axis for layer in layers}
    else:
        wanted = {layer.output: layer.name for layer in layers}

    arrays = [own[:64] for own in feed.values()]
    chosen, vary = distinct_samples(
        arrays, [len(feed) > 1 and own.ndim == 2 and is_binary(own) for own in arrays]
    )
    samples = dict(zip(feed, chosen, strict=True))
    sketches = _probe(model, inputs, samples, list(wanted))
    padding = Padding(MASK, False) if MASK in feed else _padding_input(model, inputs, samples)
    decoder_padding = Padding(DECODER_MASK, False) if DECODER_MASK in feed else None
    decoded = _downstream(model.graph, {name for name in feed if name.startswith("decoder_")})
    taps, skipped = [], []
    for value, name in wanted.items():
        axis, mask = axes.get(value, -1), decoder_padding if value in decoded else padding
        try:
            taps.append(
                _describe(name, value, sketches[value], axis, inputs.fixed_rows, feed, mask)
            )
        except Unwatchable as reason:
            skipped.append(Skipped(name, str(reason)))
    if not taps or any(item.name in (names or ()) for item in skipped):
        raise ValueError(
            "Cannot watch "
            + "; ".join(f"{item.name!r}: {item.reason}" for item in skipped[:10])
            + "."
        )
    if names is None:
        if by_input and taps[-1].value == layers[-1].output and not taps[-1].pooled:
            taps[-1] = replace(taps[-1], role="logits")
        taps, left_out = choose_taps(taps, by_input)
        skipped += left_out
    return prune(taps, settings.max_neurons), skipped, vary


def _downstream(graph: onnx.GraphProto, sources: set[str]) -> set[str]:
    """`sources`, and every value that is computed from one of them."""
    reached = set(sources)
    for node in graph.node:
        if not reached.isdisjoint(node.input):
            reached.update(node.output)
    return reached


def _weighted_layers(graph: onnx.GraphProto) -> tuple[list[_Layer], dict[str, int]]:
    """The layers with constant weights; and for each value, the channel axis of the layer before it."""
    varying = _downstream(graph, {own.name for own in graph.input})
    producers = {name: node for node in graph.node for name in node.output}
    readers = {name: node for node in reversed(graph.node) for name in node.input}
    layers: list[_Layer] = []
    axes: dict[str, int] = {}
    for node in graph.node:
        axes |= dict.fromkeys(
            node.output, next((axes[name] for name in node.input if name in axes), -1)
        )
        if (
            node.op_type not in CONVOLUTIONS + PRODUCTS
            or node.input[0] not in varying
            or node.input[1] in varying
        ):
            continue
        source, result = node.input[0], next(filter(None, node.output))
        # A quantised layer's floats are before the quantiser and after the rescaling.
        if node.op_type.endswith("Integer"):
            if source not in producers or producers[source].op_type != "DynamicQuantizeLinear":
                continue
            source = producers[source].input[0]
            for step in ("Cast", "Mul"):
                result = (
                    readers[result].output[0]
                    if result in readers and readers[result].op_type == step
                    else result
                )
        bias = readers.get(result)
        if (
            bias
            and bias.op_type == "Add"
            and any(own.name in bias.input for own in graph.initializer)
        ):
            result = bias.output[0]
        layers.append(_Layer(node.name or result, node.op_type, source, result))
        axes |= dict.fromkeys(node.output, layers[-1].channel_axis)
    return layers, axes


def _match(graph: onnx.GraphProto, patterns: Sequence[str]) -> dict[str, str]:
    """Values by their own name, or by the name or operator of the node that makes them."""
    wanted: dict[str, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"For an ONNX model, layers takes names, glob patterns and operators; got {pattern!r}."
            )
        nodes = [
            n
            for n in graph.node
            if any(
                own == pattern or fnmatchcase(own, pattern)
                for own in (n.name, n.op_type, n.output[0])
            )
        ]
        if not nodes:
            raise ValueError(f"No node, operator or value of the graph matches {pattern!r}.")
        wanted |= {
            node.output[0]: pattern if pattern == node.output[0] else node.name or node.output[0]
            for node in nodes
        }
    return wanted


def _probe(
    model: onnx.ModelProto, inputs: Inputs, samples: Feed, values: list[str]
) -> dict[str, list[Sketch | None]]:
    outputs = len(model.graph.output)
    exposed = {own.name for own in model.graph.output}
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in values if name not in exposed
    )
    try:
        session = start_session(model, optimise=False)
    finally:
        del model.graph.output[outputs:]
    rows = inputs.fixed_rows
    orders = PROBES if rows is None else (np.arange(rows) % 3, np.roll(np.arange(rows) % 3, 1))
    sketches: dict[str, list[Sketch | None]] = {name: [] for name in values}
    for order in orders:
        results = session.run(
            values, inputs.typed({name: own[order] for name, own in samples.items()})
        )
        for name, result in zip(values, results, strict=True):
            floating = _is_floating(result)
            sketches[name].append(sketch(np, result.astype(np.float32)) if floating else None)
    return sketches


def _padding_input(model: onnx.ModelProto, inputs: Inputs, samples: Feed) -> Padding | None:
    session = cache(lambda: start_session(model))  # most graphs have nothing to try

    def run(arrays: Arrays) -> list[np.ndarray]:
        results = session().run(None, inputs.typed(dict(arrays)))
        return [own for own in results if _is_floating(own)]

    rows = np.arange(inputs.fixed_rows or 3) % 3
    return find_padding(run, {name: own[rows] for name, own in samples.items()})


def _is_floating(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind == "f"


def _describe(
    name: str,
    value: str,
    found: list[Sketch | None],
    channel_axis: int,
    fixed_rows: int | None,
    feed: Feed,
    padding: Padding | None,
) -> GraphTap:
    sketches = [own for own in found if own is not None and own.shape]
    if not sketches:
        raise Unwatchable("it is not a floating-point tensor")
    batch_axis = (
        find_fixed_batch_axis(sketches, fixed_rows, TOLERANCE)
        if fixed_rows
        else find_batch_axis(sketches, TOLERANCE)
    )
    shape, rows = sketches[1].shape, fixed_rows or 3
    channel_axis = min(channel_axis, len(shape) - 1) % len(shape)
    if channel_axis == batch_axis:
        channel_axis = 1 - batch_axis if len(shape) == 2 else len(shape) - 1 + (len(shape) == 1)
    channels = (*shape, 1)[channel_axis]
    positions = math.prod(shape) // (rows * channels)
    pooled = len(shape) > 2 or positions > 1
    tap = GraphTap(
        name,
        channels,
        channels,
        pooled,
        "hidden",
        value,
        len(shape),
        batch_axis,
        channel_axis,
        shape[batch_axis] != rows,
    )
    if padding and pooled and feed[padding.name].shape[1:] == (positions,):
        return replace(tap, mask=padding.name, marker=padding.marker)
    return tap
