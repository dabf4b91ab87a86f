"""Running a model on a few samples, to see which of its values can be watched and how."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rangead.models.axes import PROBES, SAMPLE_ROWS, Sketch, distinct_samples, sketch
from rangead.models.batch import Batch
from rangead.models.padding import Arrays, Seen, digest, find_masks, is_two_valued
from rangead.models.plan import Mask, ModelTap
from rangead.torch.frames import TapFrame, Wiring, channels_last
from rangead.torch.hooks import Frame, Hooks, dense
from rangead.torch.model import float_outputs, to_numpy


class Place(NamedTuple):
    module: str
    call: int
    at_input: bool


@dataclass
class Sighting:
    sketch: Sketch
    repeated: bool  # the same tensor was the input of the layer before
    entered: frozenset[str]  # the modules that take masks and have been called so far


class Probe:
    """Has a frame for each of `PROBES`. `inputs` are the `names` whose input is wanted too."""

    def __init__(
        self, model: nn.Module, modules: dict[str, nn.Module], names: list[str], inputs: set[str], batch: Batch
    ) -> None:
        self.model, self.batch = model, batch
        self.given = {("", path): to_numpy(values[:SAMPLE_ROWS]) for path, values in batch.arrays().items()}
        self.takers = {name: found for name, module in modules.items() if (found := _mask_names(module))}
        samples, self.inputs_vary = distinct_samples(list(self.given.values()))
        self.frames = [_ProbeFrame(names, inputs, self.takers) for _ in PROBES]
        hooks = Hooks([modules[name] for name in names], [modules[name] for name in self.takers])
        with _experimenting(hooks):
            for frame, order in zip(self.frames, PROBES, strict=True):
                trial = self._with({key: rows[order] for key, rows in zip(self.given, samples, strict=True)})
                try:
                    hooks.run(frame, model, *trial.call)
                except Exception as error:
                    shapes = ", ".join(str(tuple(values.shape)) for values in trial.arrays().values())
                    error.add_note(
                        f"rangead gave the model {len(order)} inputs of the first batch, in shape {shapes}. Each item "
                        "of a list or generator must be a batch; put single inputs in a Dataset, or stack them."
                    )
                    raise

    def masks(self, pooled: list[tuple[ModelTap, int]]) -> dict[str, Mask]:
        """For taps and their numbers of positions."""
        inner = self.frames[1].inner_masks
        omitted = [("", (name,)) for name in self.takers.get("", ()) if self.batch.arguments.get(name) is None]
        wiring = Wiring(self.model, [tap for tap, _ in pooled], ["", *(module for module, _ in inner)])

        def run(arrays: Arrays, module: str) -> Seen:
            frame, outputs = _DigestFrame(wiring, arrays, self.given, self.batch.first.device), []
            handle = self.model.get_submodule(module).register_forward_hook(
                lambda *call: outputs.extend(float_outputs(call[-1]))
            )
            with handle:
                frame.run(self.model, *self._with(arrays).call)
            return Seen(outputs, frame.digests)

        with _experimenting(wiring.hooks):
            positions = {tap.name: count for tap, count in pooled}
            return find_masks(run, self.given | inner, omitted, positions)

    def _with(self, arrays: Arrays) -> Batch:
        return self.batch.map(lambda path, like: torch.from_numpy(arrays["", path]).to(like))


class _ProbeFrame(Frame):
    def __init__(self, names: list[str], inputs: set[str], takers: dict[str, list[str]]) -> None:
        self.names, self.inputs, self.takers = names, inputs, list(takers.items())
        self.calls: dict[str, int] = {}
        self.sightings: dict[Place, Sighting] = {}
        self.inner_masks: Arrays = {}
        self.entered, self.last_input = frozenset([""]), object()

    def enter(self, slot: int, arguments: dict[str, Any]) -> bool:
        module, names = self.takers[slot]
        self.entered |= {module}
        for name in names if module else ():
            if isinstance(given := arguments.get(name), Tensor) and len(given.shape) > 1:
                values, known = to_numpy(given), self.inner_masks.items()
                # A module that only gets its parent's mask has nothing new to try.
                passed_on = any(module.startswith(f"{key[0]}.") and seen.size == values.size for key, seen in known)
                if len(values) == len(PROBES[1]) and is_two_valued(values) and not passed_on:
                    self.inner_masks[module, (name,)] = values
        return False

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        name = self.names[slot]
        call = self.calls.get(name, 0)
        self.calls[name] = call + 1
        for at_input, raw in ((True, args if name in self.inputs else None), (False, output)):
            value, packing = dense(raw)
            if isinstance(value, Tensor) and value.is_floating_point():
                repeated = at_input and value is self.last_input
                self.last_input = value if at_input else self.last_input
                if packing is not None:  # its length follows the longest sample
                    value = value.sum(dim=1, keepdim=True)
                seen = sketch(torch, value.detach().cpu().float())
                self.sightings[Place(name, call, at_input)] = Sighting(seen, repeated, self.entered)


class _DigestFrame(TapFrame):
    """Hands modules the arguments that the data has not, and keeps a number for each position."""

    def __init__(self, wiring: Wiring, arrays: Arrays, given: Arrays, device: torch.device) -> None:
        super().__init__(wiring, 2)
        self.added = {key: torch.tensor(arrays[key], device=device) for key in arrays.keys() - given.keys()}
        self.digests: dict[str, np.ndarray] = {}

    def enter(self, slot: int, arguments: dict[str, Any]) -> bool:
        for (module, (name,)), values in self.added.items():
            if module == self.wiring.entered[slot]:
                arguments[name] = values.to(arguments[name]) if module else values
        return True

    def take(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
        self.digests[tap.name] = digest(to_numpy(channels_last(tap, value, self.rows)))


def _mask_names(module: nn.Module) -> list[str]:
    return [name for name in inspect.signature(module.forward).parameters if "mask" in name]


@contextmanager
def _experimenting(hooks: Hooks) -> Iterator[None]:
    """Without the fused path on which torch's encoder drops its padding, as it may not in service."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        hooks.remove()
