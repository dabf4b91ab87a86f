"""Finding the values to watch in a graph."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
import onnx

from rangead.detector import Skipped
from rangead.fitting import Settings
from rangead.models import axes
from rangead.models.batch import Batch
from rangead.models.padding import Arrays, Seen, digest, find_masks
from rangead.models.patches import plan_patches
from rangead.models.plan import ModelTap, Plan, candidates, default_taps, embedding_among, left_out, tap_of
from rangead.onnx.runtime import Feed, Inputs, fingerprint, start_session

CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "FusedConv")
RECURRENT = ("LSTM", "GRU", "RNN")
SELECTIONS = ("NonZero", "NonMaxSuppression", "Compress", "Unique")  # their sizes depend on values
PRODUCTS = ("Gemm", "FusedGemm", "MatMul", "MatMulInteger", "FusedMatMul", "DynamicQuantizeMatMul", "MatMulNBits")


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
    model: onnx.ModelProto, batch: Batch, names: str | Sequence[str] | None, settings: Settings
) -> tuple[Plan, bool]:
    """The plan for watching `model`, and whether the batch had different samples."""
    layers, channel_axes = _weighted_layers(model.graph)
    inputs = {layer.input: layer for layer in layers if names is None and settings.method.watches_inputs}
    if names is not None:
        wanted = _match(model.graph, [names] if isinstance(names, str) else names)
    elif not layers:
        found = ", ".join(sorted({node.op_type for node in model.graph.node})[:12])
        raise ValueError(
            f"The graph has no convolution or matrix product with floating-point activations; it has {found}. "
            "Trees, statically quantised graphs and layers inside If or Loop cannot be watched."
        )
    else:
        wanted = {value: f"{layer.name} (input)" for value, layer in inputs.items()}
        wanted |= {layer.output: layer.name for layer in (layers[-1:] if inputs else layers)}
        channel_axes |= {value: layer.channel_axis for value, layer in inputs.items()}

    # The model's own output is looked at too, in case it is an embedding.
    ends = [output.name for output in model.graph.output[:1] if inputs and output.name not in wanted]
    probe, positions, taps, skipped = _Probe(model, batch, [*wanted, *ends]), {}, [], []
    selected = _after_selection(model.graph)
    for value, name in wanted.items():
        try:
            tap, positions[name] = probe.describe(name, value, channel_axes.get(value, -1))
            if tap.folded and value in selected:
                raise axes.Unwatchable(axes.SELECTED)
            taps.append(replace(tap, at_input=value in inputs))
        except axes.Unwatchable as reason:
            skipped.append(Skipped(name, str(reason)))
    if not taps or any(item.name in (names or ()) for item in skipped):
        problems = "; ".join(f"{item.name!r}: {item.reason}" for item in skipped[:10])
        raise ValueError(f"Cannot watch {problems}.")
    for value in ends:
        with suppress(axes.Unwatchable):
            tap, positions["output"] = probe.describe("output", value, channel_axes.get(value, -1))
            taps += embedding_among(tap, taps, probe.sketches[value][1].equals(probe.sketches[taps[-1].place][1]))
    possible = taps
    if names is None:
        possible = candidates(taps, settings.method)
        taps = default_taps(possible, settings.method)
        skipped += left_out(possible, taps)
    pooled = [tap for tap in (possible if settings.localize else taps) if tap.pooled]
    counts = {tap.name: positions[tap.name] for tap in pooled}
    masks = find_masks(lambda arrays, _: probe.see(arrays, pooled), probe.given, (), counts)
    taps, possible = ([replace(tap, mask=masks.get(tap.name)) for tap in part] for part in (taps, possible))
    patches = plan_patches(possible, positions, batch.first.shape, names is not None) if settings.localize else None
    prepared = settings.method.prepare(taps, settings.max_neurons)
    plan = Plan(prepared, tuple(skipped), fingerprint(model), patches=patches)
    return plan, probe.inputs_vary


def _weighted_layers(graph: onnx.GraphProto) -> tuple[list[_Layer], dict[str, int]]:
    """The layers with constant weights; and for each value, the channel axis of the layer before it."""
    varying, weights = ({item.name for item in part} for part in (graph.input, graph.initializer))
    producers = {name: node for node in graph.node for name in node.output}
    readers = {name: node for node in reversed(graph.node) for name in node.input}
    layers: list[_Layer] = []
    inherited: dict[str, int] = {}
    for node in graph.node:
        varying.update(() if varying.isdisjoint(node.input) else node.output)
        axis = next((inherited[name] for name in node.input if name in inherited), -1)
        inherited |= dict.fromkeys(node.output, axis)
        weighted = node.op_type in CONVOLUTIONS + RECURRENT + PRODUCTS and node.input[1] not in varying
        if not weighted or node.input[0] not in varying:
            continue
        source, result = node.input[0], next(filter(None, node.output))
        # A quantised layer's floats are before the quantiser and after the rescaling.
        if node.op_type.endswith("Integer"):
            if source not in producers or producers[source].op_type != "DynamicQuantizeLinear":
                continue
            source = producers[source].input[0]
            for step in ("Cast", "Mul"):
                if result in readers and readers[result].op_type == step:
                    result = readers[result].output[0]
        if (bias := readers.get(result)) and bias.op_type == "Add" and weights & set(bias.input):
            result = bias.output[0]
        layers.append(_Layer(node.name or result, node.op_type, source, result))
        inherited |= dict.fromkeys(node.output, layers[-1].channel_axis)
    return layers, inherited


def _after_selection(graph: onnx.GraphProto) -> set[str]:
    values: set[str] = set()
    for node in graph.node:
        if node.op_type in SELECTIONS or not values.isdisjoint(node.input):
            values.update(filter(None, node.output))
    return values


def _match(graph: onnx.GraphProto, patterns: Sequence[str]) -> dict[str, str]:
    """Values by their own name, or by the name or operator of the node that makes them."""
    wanted: dict[str, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"For an ONNX model, layers takes names, glob patterns and operators; got {pattern!r}.")
        labels = ((node, (node.name, node.op_type, node.output[0])) for node in graph.node)
        nodes = [node for node, names in labels if any(n == pattern or fnmatchcase(n, pattern) for n in names)]
        if not nodes:
            raise ValueError(f"No node, operator or value of the graph matches {pattern!r}.")
        wanted |= {
            node.output[0]: pattern if pattern == node.output[0] else node.name or node.output[0] for node in nodes
        }
    return wanted


class _Probe:
    """The graph with `values` as further outputs, and its runs on a few samples."""

    def __init__(self, model: onnx.ModelProto, batch: Batch, values: list[str]) -> None:
        self.inputs, self.outputs = Inputs(model), [output.name for output in model.graph.output]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values if name not in self.outputs)
        try:
            self.session = start_session(model, probing=True)
        finally:
            del model.graph.output[len(self.outputs) :]
        self.given = {("", path): rows[: axes.SAMPLE_ROWS] for path, rows in batch.arrays().items()}
        samples, self.inputs_vary = axes.distinct_samples(list(self.given.values()))
        cycle = np.arange(self.inputs.fixed_rows or 0) % 3
        self.sketches: dict[str, list[axes.Sketch]] = {name: [] for name in values}
        for order in (cycle, np.roll(cycle, 1)) if len(cycle) else axes.PROBES:
            feed = {name: rows[order] for name, rows in zip(batch.arguments, samples, strict=True)}
            for name, result in self._floats(values, feed).items():
                self.sketches[name].append(axes.sketch(np, result))

    def describe(self, name: str, value: str, channel_axis: int) -> tuple[ModelTap, int]:
        sketches, rows = self.sketches[value], self.inputs.fixed_rows
        if not sketches:
            raise axes.Unwatchable("it is not a floating-point tensor")
        if rows:
            batch_axis = axes.find_fixed_batch_axis(sketches, rows, axes.LOOSE)
        else:
            batch_axis = axes.find_batch_axis(sketches, axes.LOOSE)
        rank = len(sketches[1].shape)
        channel_axis = min(channel_axis, rank - 1) % rank
        if channel_axis == batch_axis:
            channel_axis = 1 - batch_axis if rank == 2 else rank - 1 + (rank == 1)
        return tap_of(name, value, sketches[1].shape, rows or 3, batch_axis, channel_axis)

    def see(self, arrays: Arrays, taps: Sequence[ModelTap]) -> Seen:
        rows, digests = np.arange(self.inputs.fixed_rows or 2) % 2, {}
        names = list(dict.fromkeys([*self.outputs, *(tap.place for tap in taps)]))
        results = self._floats(names, {path[0]: values[rows] for (_, path), values in arrays.items()})
        for tap in taps:
            moved = np.moveaxis(results[tap.place], (tap.batch_axis, tap.channel_axis), (0, -1))
            digests[tap.name] = digest(moved.reshape(len(rows), -1, tap.channels))
        return Seen([results[name] for name in self.outputs if name in results], digests)

    def _floats(self, names: list[str], feed: Feed) -> dict[str, np.ndarray]:
        results = zip(names, self.session.run(names, self.inputs.typed(feed)), strict=True)
        arrays = ((name, result) for name, result in results if isinstance(result, np.ndarray))
        return {name: array.astype(np.float32) for name, array in arrays if array.dtype.kind == "f" and array.ndim}
