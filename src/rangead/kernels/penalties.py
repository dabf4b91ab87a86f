"""How far a row lies outside the raw ranges, and outside each view."""

from typing import Any

import numpy as np

from rangead.kernels import scalars
from rangead.kernels.intrinsics import LANES, bend_lanes
from rangead.kernels.linear import multiply, scratch
from rangead.kernels.pool import reduce_line
from rangead.kernels.rule import distance, excess
from rangead.kernels.threads import counting_kernel, inline_kernel, kernel


def in_lanes(ramps: np.ndarray) -> np.ndarray:
    """As `[16 values, ramp, their four terms one after another]`, so that each step is a whole vector."""
    padded = np.pad(ramps, ((0, 0), (0, 0), (0, -ramps.shape[2] % LANES)))
    chunks, count = padded.shape[2] // LANES, ramps.shape[1]
    lanes = padded.reshape(4, count, chunks, LANES).transpose(2, 1, 0, 3)
    return np.array(lanes, np.float32, order="C").reshape(chunks, count, 4 * LANES)


def bent(values: np.ndarray, ramps: np.ndarray) -> np.ndarray:
    """Each column of `values`, put through its curve."""
    lines = np.pad(np.asarray(values, np.float32), ((0, 0), (0, -values.shape[1] % LANES)))
    _bend(lines, len(lines), values.shape[1], in_lanes(ramps), ramps.shape[1])
    return lines[:, : values.shape[1]]


@kernel
def _bend(lines: np.ndarray, rows: int, size: int, ramps: np.ndarray, count: int) -> None:
    for chunk in range((size + LANES - 1) // LANES):
        for row in range(rows):
            bend_lanes(lines, (row, chunk), ramps, count)


@inline_kernel
def _mean(terms: np.ndarray, size: int) -> Any:
    return reduce_line(terms[:size])[1] / np.float32(size)


@inline_kernel
def range_penalty(values: np.ndarray, ranges: np.ndarray, terms: np.ndarray) -> Any:
    low, high, down, up = ranges[0], ranges[1], ranges[2], ranges[3]
    for i in range(len(values)):
        terms[i] = distance(scalars, values[i], low[i], high[i], down[i], up[i])
    return _mean(terms, len(values))


@inline_kernel
def _gather(features: np.ndarray, runs: np.ndarray, origins: np.ndarray, floor: Any, out: np.ndarray) -> None:
    at = 0
    for index in range(len(runs)):
        values, origin, part = features[runs[index, 0] : runs[index, 1]], origins[at:], out[at:]
        gain = np.float32(1)
        if floor:
            for i in range(len(values)):
                part[i] = (values[i] - origin[i]) * (values[i] - origin[i])
            gain /= np.sqrt(reduce_line(part[: len(values)])[1] + floor)
        for i in range(len(values)):
            part[i] = (values[i] - origin[i]) * gain
        at += len(values)


@counting_kernel
def nearest(leads: np.ndarray, bias: np.ndarray) -> Any:
    """`argmax(leads + bias)`, in loops that vectorise."""
    for group in range(len(leads)):
        leads[group] += bias[group]
    best, last = reduce_line(leads)[0], np.int32(len(leads) - 1)
    found = last
    for group in range(len(leads)):
        found = min(found, np.int32(group) if leads[group] >= best else last)
    return found


@inline_kernel
def view_scratch(rows: int, views: Any) -> tuple[np.ndarray, np.ndarray]:
    centres, biases, lows = views[4], views[7], views[8]
    return scratch(rows, centres.shape[1]), scratch(rows, lows.shape[2] + biases.shape[1])


@kernel
def view_penalties(features: np.ndarray, views: Any, block: np.ndarray, mapped: np.ndarray, out: np.ndarray) -> None:
    """For one block of rows. `out[row, 0]` is left for the raw ranges."""
    sizes, runs, floors, ramps, centres, panels, spans, biases, lows, highs, origins = views
    rows = len(features)
    for view in range(len(sizes)):
        size, new, groups, run_count, ramp_count, squared = sizes[view]
        used, floor, centre, bias = runs[view, :run_count], floors[view], centres[view], biases[view]
        origin = origins[view]
        for row in range(rows):
            _gather(features[row], used, origin, floor, block[row])
        if ramp_count:
            _bend(block, rows, size, ramps[view], ramp_count)
        for row in range(rows):
            for i in range(size):
                block[row, i] -= centre[i]
        if new or groups > 1:
            multiply(block, rows, panels[view], spans[view], new + groups, mapped)
        coordinates, count = (mapped, new) if new else (block, size)
        for row in range(rows):
            group = nearest(mapped[row, new : new + groups], bias) if groups > 1 else 0
            line, low, high = coordinates[row], lows[view, group], highs[view, group]
            for i in range(count):
                beyond = abs(excess(scalars, line[i], low[i], high[i]))
                line[i] = beyond * beyond if squared else beyond
            out[row, 1 + view] = _mean(line, count)
