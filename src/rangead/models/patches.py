"""Which taps give an input's patches, and laying their values on one grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise, product
from typing import Any

import numpy as np

from rangead.detector import Grids
from rangead.methods import share_out
from rangead.models.plan import ModelTap, PatchPlan, PatchTap

MOST_CHANNELS, MOST_NAMED, FEWEST_POSITIONS = 1024, 3, 4
NEW_STAGE = 1.4  # a stage has the layers whose numbers of positions differ by less than this factor
WIDER = 3  # a token's own state is what a transformer's block widens at least so much
DEPTHS = (0.35, 0.7)  # for a model with a single stage
BLUR = 0.8  # in steps of a tap's own grid, so that a patch is judged with its neighbours
MOST_EXTRA_TOKENS, WIDEST_STRIDE = 8, 128  # class and register tokens come before a vision transformer's patches
Size = Sequence[Any]


def plan_patches(taps: Sequence[ModelTap], positions: dict[str, int], shape: Sequence[int], named: bool) -> PatchPlan:
    """From all that can be watched, in running order, for a first input of this `shape`."""
    axes = _position_axes(taps[0], shape)
    size = [shape[axis] for axis in axes]
    usable = [
        found
        for tap in taps
        if positions[tap.name] >= FEWEST_POSITIONS and (found := _on_grid(tap, positions[tap.name], size))
    ]
    if not usable:
        raise ValueError(
            "localize=True needs a layer whose positions lie over those of the model's first input, "
            f"as for an image or a signal. That input has the shape {tuple(shape)}."
        )
    chosen = usable[-MOST_NAMED:] if named else _by_stage(usable, positions, math.prod(size))
    chosen.sort(key=lambda item: -positions[item.tap.name])
    if any(item.tap.mask for item in chosen):  # padding would shift a finer grid against the last one
        last = chosen[-1].tap
        chosen = [c for c in chosen if (positions[c.tap.name], c.tap.mask) == (positions[last.name], last.mask)]
    widths, patches = share_out([item.tap.channels for item in chosen], MOST_CHANNELS), []
    for item, width in zip(chosen, widths, strict=True):
        ratio = (positions[item.tap.name] / positions[chosen[-1].tap.name]) ** (1 / len(axes))
        patches.append(replace(item, tap=replace(item.tap, width=width), blur=max(BLUR, ratio / 2)))
    return PatchPlan(tuple(patches), axes)


def patch_rows(
    grids: Grids, plan: PatchPlan, values: Sequence[Any], shapes: Sequence[Size], real: Any, size: Size
) -> tuple[Any, Size]:
    """`[input, patch, channel]` on the grid of the last tap, and that grid.

    Each of the `values` is `[input, position, channel]`, and came in one of the `shapes`. `real` is None, or
    `[input, position]` and false for padding. `size` is that of the input.
    """
    xp, parts = grids.xp, []
    found = [_grid_of(item, shape, size) for item, shape in zip(plan.taps, shapes, strict=True)]
    for item, value, grid in zip(plan.taps, values, found, strict=True):
        value = value[:, item.extra :] if item.extra else value
        value = value if real is None else xp.where(xp.reshape(real, [-1, math.prod(grid), 1]), value, 0.0)
        # Edges fade as padding does. A mean over fewer values would vary more, and set the threshold.
        parts.append(grids.resampled(value, grid, found[-1], item.tap.width, item.blur, fades=True))
    return xp.concatenate(parts, axis=2), found[-1]


def _grid_of(item: PatchTap, shape: Size, size: Size) -> Size:
    tap = item.tap
    sides = [shape[axis] for axis in range(tap.rank) if axis not in (tap.batch_axis, tap.channel_axis)]
    if not item.stride:
        return sides
    # Some models drop what is left over at an edge, and some pad it.
    tokens = sides[0] - item.extra
    pads = -((math.prod(side // item.stride for side in size) - tokens) // tokens)
    grid = [(side + pads * (item.stride - 1)) // item.stride for side in size]
    if isinstance(tokens, int) and math.prod(grid) != tokens:
        raise ValueError(f"The {tokens} tokens of {tap.name} do not make a grid over an input of size {tuple(size)}.")
    return grid


def _position_axes(first: ModelTap, shape: Sequence[int]) -> tuple[int, ...]:
    """Channels are where the first layer has them, if it reads the input itself, or else on the shorter end."""
    if len(shape) < 3:
        return (1,)[: len(shape) - 1]
    ends = [axis for axis in (1, len(shape) - 1) if first.at_input and shape[axis] == first.channels]
    channels = ends[0] if len(ends) == 1 else min((1, len(shape) - 1), key=shape.__getitem__)
    return tuple(axis for axis in range(1, len(shape)) if axis != channels)


def _on_grid(tap: ModelTap, positions: int, size: Sequence[int]) -> PatchTap | None:
    rank = tap.rank - 1 - (tap.channel_axis < tap.rank)
    if tap.folded or tap.call < 0 or not size:
        return None
    if rank == len(size):
        return PatchTap(tap, BLUR)
    options = product(range(1, WIDEST_STRIDE + 1), range(MOST_EXTRA_TOKENS + 1), (math.floor, math.ceil))
    fitting = [
        (sum(abs(side / stride - rounded(side / stride)) for side in size), extra, stride)
        for stride, extra, rounded in options
        if math.prod(rounded(side / stride) for side in size) == positions - extra > 1
    ]
    if rank != 1 or not fitting:
        return None
    _, extra, stride = min(fitting)
    return PatchTap(replace(tap, mask=None) if extra else tap, BLUR, stride, extra)


def _by_stage(usable: list[PatchTap], positions: dict[str, int], of_input: int) -> list[PatchTap]:
    """Early stages know too little, and the last one is too coarse and knows only what it was trained for."""
    taps = [item.tap for item in usable]
    streams = {a.name for a, b in pairwise(taps[1:]) if b.channel_axis != 1 and b.channels >= WIDER * a.channels}
    usable = [item for item in usable if not streams or item.tap.name in streams or item.tap.channel_axis == 1]
    is_input = taps[0].at_input and positions[taps[0].name] == of_input
    usable = [item for item in usable if not (is_input and item.tap is taps[0])] or usable
    ordered = sorted(usable, key=lambda item: -positions[item.tap.name])
    steps = -np.diff(np.log([positions[item.tap.name] for item in ordered]), prepend=np.nan)
    numbered = zip(np.cumsum(steps > np.log(NEW_STAGE)), ordered, strict=True)
    stages = [[item for _, item in stage] for _, stage in groupby(numbered, lambda pair: pair[0])]
    if len(stages) == 1:
        return list(dict.fromkeys(usable[int(depth * len(usable))] for depth in DEPTHS))
    return [max(stage, key=usable.index) for stage in stages[-3:][:2]]
