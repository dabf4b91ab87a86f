"""What the files of apps and chats hold around their plans. Reading them needs no torch."""

from dataclasses import dataclass

from rangead.detector import Detector
from rangead.format.schema import stored
from rangead.models.plan import Plan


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
