"""Which values of a model are watched, and how to read them. It is settled once, at discovery."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rangead.detector import Skipped, Tap
from rangead.format.schema import stored
from rangead.methods import Method
from rangead.models.batch import Path

EVERY_CALL = -1
NARROWEST_EMBEDDING = 32
MOST_NAMES = 8  # of the layers that were skipped for one reason, a summary lists so many


@stored("mask")
@dataclass(frozen=True)
class Mask:
    """How an argument of a module, or of the model (""), tells real positions from padding.

    Padding is where it "equals" `value`, where it "differs" from it, in its "tail" of that value,
    or past the "length" that it holds. In a batch of images it is the "margin" of zeros below and to the right.
    """

    module: str
    path: Path
    rule: Literal["equals", "differs", "tail", "length", "margin"]
    value: int = 0

    def real(self, xp: Any, given: Any, steps: Callable[[], Any]) -> Any:
        """`[input, position]`, from the argument as `[input, -1]`. `steps` numbers the positions."""
        if self.rule == "length":
            return given > steps()
        marked = given == self.value if self.rule == "differs" else given != self.value
        if self.rule == "tail":
            return xp.amax(xp.where(marked, steps(), -1), 1)[:, None] >= steps()
        return marked


@stored("model tap")
@dataclass(frozen=True)
class ModelTap(Tap):
    place: str = ""  # a module, or a value of a graph
    rank: int = 2
    batch_axis: int = 0
    channel_axis: int = 1  # equal to `rank` for a tensor with a single value per position
    folded: bool = False  # windows or tokens share the batch axis
    mask: Mask | None = None
    at_input: bool = False
    call: int = 0  # which call of the module; EVERY_CALL treats its calls as positions
    calls: int = 1  # how often the module runs in a forward pass


@stored("adapted")
@dataclass(frozen=True)
class Adapted:
    """A layer that had an adapter at fit. Merging keeps these sums of its weights, to within `rounding`."""

    name: str
    sums: np.ndarray
    rounding: float


@stored("patch tap")
@dataclass(frozen=True)
class PatchTap:
    tap: ModelTap
    blur: float  # in steps of its own grid
    stride: int = 0  # unless 0, it has a token for each square of this side, row by row
    extra: int = 0  # tokens before those

    def __post_init__(self) -> None:
        if not (0.1 <= self.blur <= 1000 and self.stride >= 0 <= self.extra):
            raise ValueError(f"the patches of {self.tap.name} have no grid")


@stored("patch plan")
@dataclass(frozen=True)
class PatchPlan:
    taps: tuple[PatchTap, ...]  # the last has the coarsest grid
    axes: tuple[int, ...]  # those of the model's first input that a map has


@stored("plan")
@dataclass(frozen=True)
class Plan:
    taps: tuple[ModelTap, ...]
    skipped: tuple[Skipped, ...]
    weights: str  # their fingerprint
    precision: str | None = None
    arguments: tuple[str, ...] | None = None  # those that held arrays at fit, if that is known
    rank: int | None = None  # the axes of the first of those arrays, with the batch
    adapted: tuple[Adapted, ...] | None = None  # None if the fingerprint is of the weights as they are stored
    patches: PatchPlan | None = None

    @property
    def patch_taps(self) -> list[ModelTap]:
        return [item.tap for item in self.patches.taps] if self.patches else []

    @property
    def masks(self) -> list[Mask]:
        return list(dict.fromkeys(tap.mask for tap in (*self.taps, *self.patch_taps) if tap.mask))

    def describe(self) -> list[str]:
        lines = [f"Maps: from {' and '.join(tap.name for tap in self.patch_taps)}"] * bool(self.patches)
        for mask in self.masks:
            count, source = (sum(tap.mask == mask for tap in self.taps), ".".join(map(str, mask.path)))
            lines.append(f"Padding of {count} layers: from {source} of {mask.module or 'the model'}")
        for reason in dict.fromkeys(item.reason for item in self.skipped):
            names = [item.name for item in self.skipped if item.reason == reason]
            more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
            lines += [f"Skipped ({reason}):", f"  {', '.join(names[:MOST_NAMES])}{more}"]
        return lines


def measured(taps: Sequence[ModelTap]) -> list[ModelTap]:
    """The first pooled tap of each mask, and of none. An input's length is the sum of their positions."""
    return list({tap.mask: tap for tap in reversed(taps) if tap.pooled}.values())


def tap_of(
    name: str, place: str, shape: tuple[int, ...], rows: int, batch_axis: int, channel_axis: int
) -> tuple[ModelTap, int]:
    """For a value that had this shape for `rows` inputs: its tap, and an input's positions."""
    channels = (*shape, 1)[channel_axis]
    positions = math.prod(shape) // (rows * channels)
    pooled, folded = len(shape) > 2 or positions > 1, shape[batch_axis] != rows
    layout = len(shape), batch_axis, channel_axis, folded
    return ModelTap(name, channels, channels, pooled, False, "hidden", place, *layout), positions


def embedding_among(output: ModelTap, taps: Sequence[ModelTap], is_last_layers: bool) -> list[ModelTap]:
    """A model's own output is an embedding if it is as wide as a hidden layer, and no layer gave it as it is."""
    hidden = output.channels in {tap.channels for tap in taps if tap.at_input}
    wanted = hidden and output.channels >= NARROWEST_EMBEDDING and not is_last_layers
    return [replace(output, name="output", role="embedding")] * wanted


def candidates(taps: Sequence[ModelTap], method: Method) -> list[ModelTap]:
    """One layer's input is the last one's output after its activation, so only the end is new."""
    if not method.watches_inputs:
        return list(taps)
    ends = [tap if tap.pooled or tap.role == "embedding" else replace(tap, role="logits") for tap in taps[-1:]]
    return [tap for tap in taps if tap.at_input] + [tap for tap in ends if not tap.at_input]


def default_taps(taps: Sequence[ModelTap], method: Method) -> list[ModelTap]:
    return method.choose(taps, has_head=not (taps[-1].pooled or taps[-1].call))


def left_out(taps: Sequence[ModelTap], chosen: Sequence[ModelTap]) -> list[Skipped]:
    names = {tap.name for tap in chosen}
    return [Skipped(tap.name, "not chosen; layers= can add it") for tap in taps if tap.name not in names]
