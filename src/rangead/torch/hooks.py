"""Hooks that stay on the model, idle unless their owner has a frame open on this thread."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rangead.models.batch import Path, parts_of
from rangead.torch.model import positional_names

EMBEDDING = "sentence_embedding"  # a SentenceTransformer gives it after its inputs, in one dict


class Frame:
    """What the hooks collect during one forward pass."""

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        """Called after each call of the hooked module number `slot`."""
        raise NotImplementedError

    def enter(self, slot: int, arguments: dict[str, Any]) -> bool:
        """Called before each call of the entered module number `slot`. It may change `arguments`, and then says so."""
        raise NotImplementedError


class Hooks:
    def __init__(self, watched: Iterable[nn.Module], entered: Sequence[nn.Module] = ()) -> None:
        # A plain `threading.local` is the one kind of state that both threads and dynamo accept.
        self.local = threading.local()
        self.after = [(module, _LayerHook(self.local, slot)) for slot, module in enumerate(watched)]
        self.before = [(m, _EntryHook(self.local, slot, positional_names(m))) for slot, m in enumerate(entered)]
        handles = [module.register_forward_hook(hook) for module, hook in self.after]
        handles += [module.register_forward_pre_hook(hook, with_kwargs=True) for module, hook in self.before]
        self.remove = weakref.finalize(self, _remove, handles)

    def run(self, frame: Frame, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        local = self.local
        outer = getattr(local, "frame", None)
        local.frame = frame
        try:
            return forward(*args, **kwargs)
        finally:
            local.frame = outer

    @property
    def are_busy(self) -> bool:
        return getattr(self.local, "frame", None) is not None

    def run_within(
        self, roots: Sequence[nn.Module], forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Exception | None]:
        """For a `forward` that is past the hooks of its `roots`. An error of the open frame waits for its end."""
        frame = _Patient(self.local.frame)

        def hooked() -> Any:
            for module, before in self.before:
                if module in roots:
                    before(module, args, kwargs)
            output = forward(*args, **kwargs)
            for module, after in self.after:
                if module in roots:
                    after(module, args, output)
            return output

        return self.run(frame, hooked, (), {}), frame.error


class _Patient(Frame):
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.error: Exception | None = None

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        self._attempt(self.frame.see, slot, args, output)

    def enter(self, slot: int, arguments: dict[str, Any]) -> bool:
        self._attempt(self.frame.enter, slot, arguments)
        return False

    def _attempt(self, step: Any, *given: Any) -> None:
        try:
            self.error or step(*given)
        except Exception as error:
            self.error = error


def argument_at(arguments: Any, path: Path) -> Any:
    """None if it was not passed."""
    for key in path:
        arguments = (arguments if type(arguments) is dict else parts_of(arguments) or {}).get(key)
    return arguments


def dense(value: Any) -> tuple[Any, Tensor | None]:
    """A layer's main tensor, and the mask that comes with a packed or nested one."""
    if isinstance(value, PackedSequence):
        value, lengths = pad_packed_sequence(value, batch_first=True)
        return value, _mask_of(lengths, value)
    if isinstance(value, Tensor):
        if not value.is_nested:
            return value, None
        padded = value.to_padded_tensor(0.0)
        return padded, _mask_of(torch.tensor([len(row) for row in value.unbind()]), padded)
    parts = parts_of(value)
    return dense(parts.get(EMBEDDING, next(iter(parts.values())))) if parts else (None, None)


def _mask_of(lengths: Tensor, padded: Tensor) -> Tensor:
    return (torch.arange(padded.shape[1], device=lengths.device) < lengths[:, None]).to(padded.device)


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def idle(*_: Any) -> None:
    """Stands in for a hook in a copy or pickle of the model, which no monitor watches."""


def _idle_hook() -> Any:
    return idle


class _Hook:
    def __init__(self, local: threading.local, slot: int, names: Sequence[str] = ()) -> None:
        self.local, self.slot, self.names = local, slot, names

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle_hook, ()


class _LayerHook(_Hook):
    def __call__(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        frame = getattr(self.local, "frame", None)
        if frame is not None:
            frame.see(self.slot, args, output)


class _EntryHook(_Hook):
    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = getattr(self.local, "frame", None)
        if frame is None:
            return None
        names = self.names[: len(args)]
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        if not frame.enter(self.slot, arguments):
            return None
        return (*(arguments.pop(name) for name in names), *args[len(names) :]), arguments
