"""What the files of apps, chats, images and texts hold around their plans. Reading them needs no torch."""

from dataclasses import dataclass
from typing import Literal

from rangead.detector import Detector
from rangead.format.schema import stored
from rangead.models.plan import Plan

LARGEST_SIDE = 4096


@stored("app")
@dataclass(frozen=True)
class Entry:
    """How an app reaches its model."""

    plan: Plan
    module: str  # whose `method` is a pass of the model
    method: str
    call: str | None  # the app: "" for the usual one, a method of the model, or None for a function of the user's
    in_order: bool = True  # its rows follow its inputs; otherwise it is given one at a time

    def describe(self) -> list[str]:
        return [f"A pass is a call of {self.module or 'model'}.{self.method}", *self.plan.describe()]


@stored("texts")
@dataclass(frozen=True)
class Texts:
    entry: Entry
    model: str  # a sentence embedder's name or folder
    column: str | None  # of a table, if the user named one

    def describe(self) -> list[str]:
        return [f"The texts are read by {self.model}", *self.entry.plan.describe()]


@stored("backbone")
@dataclass(frozen=True)
class Backbone:
    """A pretrained image model, and how images are prepared for it."""

    name: str
    library: Literal["timm", "transformers", "onnx"]
    width: int
    height: int
    mean: tuple[float, ...]  # for each colour, or one for grey
    spread: tuple[float, ...]
    channels_last: bool = False

    def __post_init__(self) -> None:
        if not (self.width > 0 < self.height and self.width * self.height <= LARGEST_SIDE**2):
            raise ValueError(f"the size of images for a model must be from 1 to {LARGEST_SIDE} pixels squared")
        if len(self.mean) not in (1, 3) or len(self.spread) != len(self.mean) or not min(self.spread) > 0:
            raise ValueError("mean and std need a number for each colour, and std must be positive")

    @property
    def preparation(self) -> str:
        mean, spread = (", ".join(f"{value:.4g}" for value in part) for part in (self.mean, self.spread))
        colours = "RGB" if len(self.mean) == 3 else "grey"
        return (
            f"{colours} images of {self.width} × {self.height} pixels, with the colours "
            f"{'last' if self.channels_last else 'first'}, as (value / 255 - [{mean}]) / [{spread}]"
        )


@stored("images")
@dataclass(frozen=True)
class Images:
    plan: Plan
    backbone: Backbone

    def describe(self) -> list[str]:
        return [f"{self.backbone.name} gets {self.backbone.preparation}", *self.plan.describe()]


@stored("chat")
@dataclass(frozen=True)
class Chat:
    plan: Plan
    sample: tuple[int, ...]  # the tokens of a fixed sentence, which tell one tokenizer from another
    tokens: Detector  # judges single tokens, of a message and of the reply

    def __post_init__(self) -> None:
        if [tap.width for tap in self.plan.taps] != [tap.width for tap in self.tokens.taps]:
            raise ValueError("the layers and the ranges of single tokens do not belong together")

    def describe(self) -> list[str]:
        return ["The verdict is on the user's last message.", *self.plan.describe()]
