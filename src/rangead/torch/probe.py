"""Running a model on three samples, to see which of its values can be watched."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rangead.core.axes import PROBES, Sketch, distinct_samples, sketch
from rangead.core.padding import Arrays, Padding, find_padding, is_binary
from rangead.torch.batches import Batch
from rangead.torch.hooks import Frame, Hooks, dense
from rangead.torch.masks import known_masks, mask_readers, positional_names

Place = tuple[int, int, bool]  # module slot, call number, whether it is the module's input


@dataclass
class Sighting:
    sketch: Sketch
    masks: list[int]  # the lengths of the padding masks in force
    repeated: bool  # the same tensor was the input of the layer before
    masks_to_come: bool = False  # a module that takes a padding mask has yet to run


class ProbeFrame(Frame):
    def __init__(self, rows: int, inputs: set[int], outputs: set[int]) -> None:
        super().__init__(rows)
        self.sides = {True: inputs, False: outputs}
        self.calls: dict[int, int] = {}
        self.sightings: dict[Place, Sighting] = {}
        self.last_input: Any = None
        self.masked_length: int | None = None  # of the sequence that the first mask reader gets

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        call = self.calls[slot] = self.calls.get(slot, -1) + 1
        for at_input, raw in ((True, args), (False, output)):
            value, own_mask = dense(raw) if slot in self.sides[at_input] else (None, None)
            if isinstance(value, Tensor) and value.is_floating_point():
                repeated = at_input and value is self.last_input
                self.last_input = value if at_input else self.last_input
                lengths = [mask.shape[1] for mask in self.masks]
                if own_mask is not None:  # its length follows the longest sample
                    value = value.sum(dim=1, keepdim=True)
                seen = sketch(torch, value.detach().float().cpu())
                self.sightings[slot, call, at_input] = Sighting(seen, lengths, repeated)


def probe(
    model: nn.Module, modules: list[nn.Module], inputs: set[int], outputs: set[int], batch: Batch
) -> tuple[list[ProbeFrame], bool, Padding | None]:
    """A frame for each of `PROBES`, whether the batch had different samples, and its padding mask."""
    tensors = batch.tensors()
    arrays = [_as_array(tensor[:64]) for tensor in tensors]
    is_mask = [index > 0 and is_binary(array) for index, array in enumerate(arrays)]
    samples, vary = distinct_samples(arrays, is_mask)
    trials = [
        batch.with_tensors(
            torch.from_numpy(s[order]).to(t) for s, t in zip(samples, tensors, strict=True)
        )
        for order in PROBES
    ]
    padding = None if known_masks(model) else _padding_argument(model, trials[1])
    readers = mask_readers(model, padding)
    hooks = Hooks(modules, readers)
    frames = [ProbeFrame(len(order), inputs, outputs) for order in PROBES]
    try:
        for frame, trial in zip(frames, trials, strict=True):
            _run(hooks, readers, frame, model, trial)
    finally:
        hooks.remove()
    return frames, vary, padding


def _as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy()


def _padding_argument(model: nn.Module, batch: Batch) -> Padding | None:
    given = dict(zip(positional_names(model), batch.args, strict=False)) | batch.kwargs
    names = {id(value): name for name, value in given.items()}

    @torch.no_grad()
    def run(arrays: Arrays) -> list[np.ndarray]:
        trial = batch.map(
            lambda t: torch.tensor(arrays[names[id(t)]]).to(t) if id(t) in names else t
        )
        leaves = tree_leaves(model(*trial.args, **trial.kwargs))
        return [_as_array(v) for v in leaves if isinstance(v, Tensor) and v.is_floating_point()]

    return find_padding(
        run, {names[id(t)]: _as_array(t) for t in batch.tensors() if id(t) in names}
    )


def _run(
    hooks: Hooks, readers: Iterable[nn.Module], frame: ProbeFrame, model: nn.Module, batch: Batch
) -> None:
    def first_reader(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with suppress(TypeError):
            frame.masked_length = frame.length_of(args, kwargs)
        for sighting in frame.sightings.values():
            sighting.masks_to_come = True
        for handle in handles:
            handle.remove()

    handles = [
        reader.register_forward_pre_hook(first_reader, with_kwargs=True) for reader in readers
    ]
    try:
        with torch.no_grad():
            hooks.run(frame, model, batch.args, batch.kwargs)
    except Exception as error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in batch.tensors())
        error.add_note(
            f"rangead gave the model {frame.rows} inputs of the first batch, in shape {shapes}. Each item "
            "of a list or generator must be a batch; put single inputs in a Dataset, or stack them."
        )
        raise
    finally:
        for handle in handles:
            handle.remove()
