"""Finding the padding mask among a module's arguments."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# Argument name, and whether a true entry marks padding.
MASK_ARGUMENTS = {
    "attention_mask": False,
    "src_key_padding_mask": True,
    "tgt_key_padding_mask": True,
    "key_padding_mask": True,
}


@dataclass(frozen=True)
class MaskArgument:
    name: str
    position: int | None

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """`[input, position]`, true at real positions; None if no such mask was passed."""
        by_position = self.position is not None and self.position < len(args)
        mask = args[self.position or 0] if by_position else kwargs.get(self.name)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        return mask == 0 if MASK_ARGUMENTS[self.name] else mask != 0


def mask_readers(model: nn.Module, outermost: bool = True) -> dict[nn.Module, list[MaskArgument]]:
    """The outermost modules that take a padding mask, and each Hugging Face (sub)model."""
    readers = {}
    if outermost or hasattr(model, "main_input_name"):
        parameters = inspect.signature(type(model).forward).parameters.values()
        arguments = [
            MaskArgument(p.name, index - 1 if p.kind is p.POSITIONAL_OR_KEYWORD else None)
            for index, p in enumerate(parameters)
            if p.name in MASK_ARGUMENTS
        ]
        if arguments:
            readers[model] = arguments
    for child in model.children():
        if not hasattr(child, "_c"):  # TorchScript
            readers |= mask_readers(child, outermost and model not in readers)
    return readers
