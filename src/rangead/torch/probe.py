"""Running a model on a few samples, to see which of its values can be watched and how."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from rangead.models.axes import PROBES, SAMPLE_ROWS, Sketch, distinct_samples, sketch
from rangead.models.batch import Batch, Ragged
from rangead.models.padding import Arrays, Seen, digest, find_masks, is_two_valued
from rangead.models.plan import Mask, ModelTap
from rangead.support.signatures import parameters_of
from rangead.torch.adapters import forward_of
from rangead.torch.frames import TapFrame, Wiring, channels_last
from rangead.torch.hooks import EMBEDDING, Frame, Hooks, dense
from rangead.torch.margins import grid_of, image_sizes
from rangead.torch.model import float_outputs, from_numpy, to_numpy, trial

# Operations whose results have a size that depends on values.
_SELECTING = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}


class Place(NamedTuple):
    module: str
    call: int
    at_input: bool


@dataclass
class Sighting:
    sketch: Sketch
    repeated: bool  # the same tensor was the input of the layer before
    entered: frozenset[str]  # the modules that take masks and have been called so far
    selections: int  # how many had been made
    is_embedding: bool  # by the model's own word


class Probe:
    """Has a frame for each of `PROBES`. `inputs` are the `names` whose input is wanted too."""

    def __init__(
        self, model: nn.Module, modules: dict[str, nn.Module], names: list[str], inputs: set[str], batch: Batch
    ) -> None:
        self.model, self.batch = model, batch
        self.given = {("", path): to_numpy(values[:SAMPLE_ROWS]) for path, values in batch.arrays().items()}
        self.takers = {name: found for name, module in modules.items() if (found := _mask_names(module))}
        samples, self.inputs_vary = distinct_samples(list(self.given.values()))
        images = {name for name in names if isinstance(modules[name], nn.Conv2d)}
        self.frames = [_ProbeFrame(names, inputs, self.takers, images) for _ in PROBES]
        hooks = Hooks([modules[name] for name in names], [modules[name] for name in self.takers])
        with _experimenting(hooks):
            for frame, order in zip(self.frames, PROBES, strict=True):
                given = self._with({key: rows[order] for key, rows in zip(self.given, samples, strict=True)})
                try:
                    with _Selections(frame.selected):
                        hooks.run(frame, model, *given.call)
                except Exception as error:
                    shapes = ", ".join(str(values[order].shape) for values in samples)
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
            margins = self._margins(wiring)
            rest = {name: count for name, count in positions.items() if name not in margins}
            return margins | find_masks(run, self.given | inner, omitted, rest)

    def is_selected(self, place: Place, folded: bool) -> bool:
        """Whether the rows there may have been chosen by their values, though these samples kept all theirs."""
        two, three = (frame.selected[: frame.sightings[place].selections] for frame in self.frames[:2])
        return bool(three) if folded else (2, 3) in zip(two, three, strict=False)

    def _margins(self, wiring: Wiring) -> dict[str, Mask]:
        """For a model that pads a list of images itself, or is told of padded ones by `pixel_mask`."""
        name, same = self.frames[1].first_image_layer, self.batch[[0, 0]]
        path = next((path for path, array in same.arrays().items() if array.ndim == 4), None)
        if name is None or path is None:
            return {}
        image, told = same.arrays()[path], "pixel_mask" in self.takers.get("", ())
        if told:
            mixed = same.map(lambda _, array: pad(array, (0, 64, 0, 64)) if array.ndim > 2 else array)
        else:  # a wide one and a tall one
            image = image.items[0] if isinstance(image, Ragged) else image[0]
            halves = Ragged([image[:, : image.shape[1] // 2], image[:, :, : image.shape[2] // 2]])
            mixed = same.map(lambda at, array: halves if at == path else array)
        with suppress(Exception):  # most models take no list
            (images, second), (_, first) = (self._grids(wiring, name, batch) for batch in (mixed, same))
            if told or (image_sizes(images) < torch.tensor(images.shape[2:], device=images.device)).any():
                both = {tap: (first[tap], second[tap]) for tap in first if first[tap] and second[tap]}
                # Other positions, such as a detector's queries, can be as many by chance, but not at two sizes.
                found = [tap for tap, (a, b) in both.items() if a[0] == b[0] and (a != b or not told)]
                return dict.fromkeys(found, Mask(name, ("input",), "margin"))
        return {}

    def _grids(self, wiring: Wiring, name: str, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
        """What the layer `name` gets, and the grid that each tap has on those images."""
        frame, given = _DigestFrame(wiring, {}, {}, batch.first.device), []
        with self.model.get_submodule(name).register_forward_pre_hook(lambda _, args: given.append(args[0])):
            frame.run(self.model, *batch.call)
        (images,), unfolded = given, [tap.name for tap in wiring.taps if not tap.folded]
        return images, {tap: grid_of(images.shape[2:], frame.digests[tap].shape[1]) for tap in unfolded}

    def _with(self, arrays: Arrays) -> Batch:
        return self.batch.map(lambda path, like: from_numpy(arrays["", path], like))


class _Selections(TorchFunctionMode):
    """Notes how many entries each selection by value kept."""

    def __init__(self, counts: list[int]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        keys = (args[1] if isinstance(args[1], tuple) else args[1:]) if name == "__getitem__" else ()
        by_mask = any(isinstance(key, Tensor) and key.dtype is torch.bool for key in keys)
        if by_mask or name in _SELECTING or (name == "where" and len(args) == 1 and not kwargs):
            self.counts.append(len(result[0] if isinstance(result, tuple) else result))
        return result


class _ProbeFrame(Frame):
    def __init__(self, names: list[str], inputs: set[str], takers: dict[str, list[str]], images: set[str]) -> None:
        self.images, self.selected = images, list[int]()
        self.names, self.inputs, self.takers = names, inputs, list(takers.items())
        self.calls: dict[str, int] = {}
        self.sightings: dict[Place, Sighting] = {}
        self.inner_masks: Arrays = {}
        self.entered, self.last_input = frozenset([""]), object()

    @property
    def first_image_layer(self) -> str | None:
        return next((name for name in self.calls if name in self.images), None)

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
        self.entered |= {name}
        for at_input, raw in ((True, args if name in self.inputs else None), (False, output)):
            value, packing = dense(raw)
            if isinstance(value, Tensor) and value.is_floating_point():
                repeated = at_input and value is self.last_input
                self.last_input = value if at_input else self.last_input
                if packing is not None:  # its length follows the longest sample
                    value = value.sum(dim=1, keepdim=True)
                seen = sketch(torch, value.detach().cpu().float())
                facts = self.entered, len(self.selected), isinstance(raw, Mapping) and EMBEDDING in raw
                self.sightings[Place(name, call, at_input)] = Sighting(seen, repeated, *facts)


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
    return [name for name in parameters_of(forward_of(module)) if "mask" in name]


@contextmanager
def _experimenting(hooks: Hooks) -> Iterator[None]:
    """Without the fused path on which torch's encoder drops its padding, as it may not in service."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with trial():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        hooks.remove()
