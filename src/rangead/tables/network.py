"""A small dense network that runs in one kernel, a block of rows at a time."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numba.extending import register_jitable

from rangead.detector import Tap
from rangead.format.schema import stored
from rangead.kernels.intrinsics import TILE_ROWS
from rangead.kernels.linear import BLOCK_ROWS, multiply, pack, scratch, stack_padded
from rangead.kernels.threads import default_threads, kernel, parallel_kernel, prange, run, share

# The kernel takes these by their position.
ACTIVATIONS, SIDES = ("identity", "relu", "tanh", "logistic"), (None, "before", "after")
BEFORE_ACTIVATION, AFTER_ACTIVATION = 1, 2
MAX_LAYERS = 64  # they are padded to one size, so a file with many more could exhaust the memory
INPUTS = "columns"  # the name of the tap on the inputs


@register_jitable
def activate(xp: Any, value: Any, activation: int) -> Any:
    if activation == 1:
        return value * (value > 0)  # unlike a maximum, this keeps NaN in every runtime
    if activation == 2:
        return xp.tanh(value)
    if activation == 3:
        return 1 / (1 + xp.exp(-value))
    return value


@stored("layer")
@dataclass(frozen=True)
class Layer:
    name: str
    weights: np.ndarray
    bias: np.ndarray
    activation: str
    watched: Literal["before", "after"] | None  # its activation
    reads_inputs: bool  # as opposed to the layer before it


@stored("network")
@dataclass(frozen=True)
class Network:
    """Its features are the inputs (if watched), then each watched layer."""

    inputs: int
    layers: tuple[Layer, ...]
    taps: tuple[Tap, ...]

    def __post_init__(self) -> None:
        if len(self.layers) > MAX_LAYERS:
            raise ValueError(f"a network has at most {MAX_LAYERS} layers, not {len(self.layers)}")
        width = -1
        for layer in self.layers:
            expected = (self.inputs if layer.reads_inputs else width, len(layer.bias))
            width = len(layer.bias)
            if layer.weights.shape != expected or not width:
                raise ValueError(f"layer {layer.name!r} has weights {layer.weights.shape}, not {expected}")
        sizes = {INPUTS: self.inputs} | {layer.name: len(layer.bias) for layer in self.layers if layer.watched}
        watched = [(name, sizes[name]) for name in sizes if self.watched_width(name)]
        distinct = len({INPUTS, *(layer.name for layer in self.layers)}) > len(self.layers) > 0
        if not distinct or watched != [(tap.name, tap.channels) for tap in self.taps]:
            raise ValueError("the network's layers and taps do not belong together")

    def __getstate__(self) -> dict[str, Any]:
        # The packed arrays are made again after unpickling, aligned and writable.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def watched_width(self, name: str) -> int:
        return next((tap.width for tap in self.taps if tap.name == name), 0)

    @cached_property
    def _packed(self) -> tuple[tuple[Any, ...], int, int, int]:
        steps = [
            (len(layer.bias), ACTIVATIONS.index(layer.activation), SIDES.index(layer.watched),
             layer.reads_inputs, self.watched_width(layer.name))
            for layer in self.layers
        ]  # fmt: skip
        arrays = (
            np.array(steps, np.intp),
            *pack([layer.weights for layer in self.layers]),
            stack_padded([layer.bias for layer in self.layers], np.float32, 1),
            self.watched_width(INPUTS),
        )
        work = sum(layer.weights.size for layer in self.layers) // 4
        return arrays, sum(tap.width for tap in self.taps), len(self.layers[-1].bias), work

    def run(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The watched features, and the last layer's outputs."""
        arrays, size, width, work = self._packed
        rows = len(inputs)
        if inputs.shape[1] != self.inputs:
            raise ValueError(f"The network takes {self.inputs} inputs, got {inputs.shape[1]}.")
        features, outputs = np.empty((rows, size), np.float32), np.empty((rows, width), np.float32)
        work *= rows * (rows > TILE_ROWS)
        run(_forward, _forward_parallel, work, default_threads, inputs, arrays, features, outputs)
        return features, outputs


@kernel
def _copy(source: np.ndarray, rows: int, width: int, target: np.ndarray, at: int) -> int:
    for row in range(rows):
        line = target[row, at:]
        for i in range(width):
            line[i] = source[row, i]
    return at + width


@kernel
def _activate(values: np.ndarray, rows: int, width: int, activation: int) -> None:
    for row in range(rows):
        line = values[row]
        if activation == 1:  # a constant here lets the loop vectorise
            for i in range(width):
                line[i] = activate(np, line[i], 1)
        elif activation:
            for i in range(width):
                line[i] = activate(np, line[i], activation)


@kernel
def _forward(part: int, parts: int, inputs: np.ndarray, arrays: Any, features: Any, outputs: Any) -> None:
    steps, panels, spans, biases, watched_inputs = arrays
    first, last = share(len(inputs), part, parts)
    given = scratch(last - first, inputs.shape[1])
    before, values = scratch(last - first, biases.shape[1]), scratch(last - first, biases.shape[1])
    for start in range(first, last, BLOCK_ROWS):
        rows, block = min(BLOCK_ROWS, last - start), features[start:]
        _copy(inputs[start:], rows, inputs.shape[1], given, 0)
        at = _copy(given, rows, watched_inputs, block, 0)
        for layer in range(len(steps)):
            width, activation, watched, reads_inputs, kept = steps[layer]
            before, values = values, before
            multiply(given if reads_inputs else before, rows, panels[layer], spans[layer], width, values)
            for row in range(rows):
                for i in range(width):
                    values[row, i] += biases[layer, i]
            if watched == BEFORE_ACTIVATION:
                at = _copy(values, rows, kept, block, at)
            _activate(values, rows, width, activation)
            if watched == AFTER_ACTIVATION:
                at = _copy(values, rows, kept, block, at)
        _copy(values, rows, outputs.shape[1], outputs[start:], 0)


@parallel_kernel
def _forward_parallel(parts: int, inputs: Any, arrays: Any, features: Any, outputs: Any) -> None:
    for part in prange(parts):
        _forward(np.intp(part), parts, inputs, arrays, features, outputs)
