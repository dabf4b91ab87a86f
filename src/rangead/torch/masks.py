"""Finding the padding mask among a module's arguments."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rangead.core.padding import Padding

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
    marker: bool

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """`[input, position]`, true at real positions; None if no such mask was passed."""
        by_position = self.position is not None and self.position < len(args)
        mask = args[self.position or 0] if by_position else kwargs.get(self.name)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        return mask == 0 if self.marker else mask != 0


def is_decoder(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Decoder") or getattr(module, "is_decoder", False) is True


def positional_names(module: nn.Module) -> list[str]:
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def known_masks(module: nn.Module) -> list[MaskArgument]:
    names = inspect.signature(type(module).forward).parameters
    return [
        _argument(module, name, MASK_ARGUMENTS[name]) for name in names if name in MASK_ARGUMENTS
    ]


def mask_readers(model: nn.Module, padding: Padding | None) -> dict[nn.Module, list[MaskArgument]]:
    """The modules that take a mask under a known name, and the model if it takes `padding`."""
    readers = _known_readers(model, outermost=True)
    if padding is not None:
        readers[model] = [_argument(model, padding.name, padding.marker)]
    return readers


def _known_readers(model: nn.Module, outermost: bool) -> dict[nn.Module, list[MaskArgument]]:
    """The outermost ones, and each encoder or decoder, whose sequence may be its own."""
    readers = {}
    stack = isinstance(model, nn.TransformerEncoder | nn.TransformerDecoder)
    hugging_face = hasattr(model, "main_input_name")
    if (outermost or stack or hugging_face) and (arguments := known_masks(model)):
        readers[model] = arguments
    for child in model.children():
        if not hasattr(child, "_c"):  # TorchScript
            readers |= _known_readers(child, outermost and model not in readers)
    return readers


def _argument(module: nn.Module, name: str, marker: bool) -> MaskArgument:
    names = positional_names(module)
    return MaskArgument(name, names.index(name) if name in names else None, marker)
