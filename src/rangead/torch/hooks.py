"""Hooks that stay on the model, idle unless their owner has a frame open on this thread."""

import math
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rangead.torch.batches import first_tensor
from rangead.torch.masks import MaskArgument, is_decoder


class Frame:
    """What the hooks collect during one forward pass."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.masks: list[Tensor] = []

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        """Called after each call of the hooked module number `slot`."""
        raise NotImplementedError

    def length_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """The positions of the sequence that a module is called with, batch first or second."""
        return math.prod(first_tensor(args, kwargs).shape[:2]) // self.rows

    def mask_for(self, positions: int) -> Tensor | None:
        """The latest padding mask with this many positions."""
        for mask in self.masks[::-1]:
            if mask.shape[1] == positions and mask.shape[0] == self.rows:
                return mask
        return None


class Hooks:
    def __init__(
        self, modules: Iterable[nn.Module], readers: dict[nn.Module, list[MaskArgument]]
    ) -> None:
        # A plain `threading.local` is the one kind of state that both threads and dynamo accept.
        self.local = threading.local()
        handles = [
            module.register_forward_hook(_LayerHook(self.local, slot))
            for slot, module in enumerate(modules)
        ]
        for module, arguments in readers.items():
            hook = _MaskHook(self.local, (arguments, is_decoder(module)))
            handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        self.remove = weakref.finalize(self, _remove, handles)

    def run(self, frame: Frame, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        local = self.local
        outer = getattr(local, "frame", None)
        local.frame = frame
        try:
            return forward(*args, **kwargs)
        finally:
            local.frame = outer


def dense(value: Any) -> tuple[Any, Tensor | None]:
    """A layer's main tensor, and the mask that comes with a packed or nested one."""
    if isinstance(value, PackedSequence):
        value, lengths = pad_packed_sequence(value, batch_first=True)
        return value, _mask_of(lengths, value)
    if isinstance(value, Tensor):
        if not value.is_nested:
            return value, None
        padded = value.to_padded_tensor(0.0)
        return padded, _mask_of(padded.new_tensor([len(row) for row in value.unbind()]), padded)
    if isinstance(value, dict):
        value = list(value.values())
    return dense(value[0]) if isinstance(value, tuple | list) and value else (None, None)


def _mask_of(lengths: Tensor, padded: Tensor) -> Tensor:
    return lengths.new_ones(padded.shape[1]).cumsum(0).le(lengths[:, None]).to(padded.device)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def idle(*_: Any) -> None:
    """Stands in for a hook in a copy or pickle of the model, which no monitor watches."""


def _idle_hook() -> Any:
    return idle


class _Hook:
    def __init__(self, local: threading.local, detail: Any) -> None:
        self.local, self.detail = local, detail

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle_hook, ()


class _LayerHook(_Hook):
    def __call__(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        frame = getattr(self.local, "frame", None)
        if frame is not None:
            frame.see(self.detail, args, output)


class _MaskHook(_Hook):
    detail: tuple[list[MaskArgument], bool]

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frame = getattr(self.local, "frame", None)
        if frame is None:
            return
        arguments, decoder = self.detail
        if decoder and frame.masks and frame.rows:
            # An encoder's mask of the same length must not hide the decoder's real positions.
            other = frame.mask_for(frame.length_of(args, kwargs))
            if other is not None:
                frame.masks.append(torch.ones_like(other))
        masks = [argument.read(args, kwargs) for argument in arguments[::-1]]
        frame.masks.extend([mask for mask in masks if mask is not None])
