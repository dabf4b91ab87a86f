"""From data in any of its usual forms to the arguments of a model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rangead.models.batch import LABELS, Batch, as_batches, batch_rows, is_whole, map_arrays
from rangead.models.padding import is_two_valued
from rangead.support.progress import track
from rangead.torch.model import float_outputs, leading_weight, positional_names, to_numpy

UNKNOWN_SIZE_ROWS = 32  # for a Dataset that cannot be looked into before it is read


class Feeder:
    """`arguments` are those that the model got at fit. Without them it is being fitted now."""

    def __init__(self, model: nn.Module, arguments: Sequence[str] | None) -> None:
        self.model, self.arguments, self.positional = model, arguments, positional_names(model)
        parameters = inspect.signature(model.forward).parameters
        self.required = sum(parameters[name].default is inspect.Parameter.empty for name in self.positional)
        self.names = list(parameters)
        self.open = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        self._taken: dict[str, bool] = {}
        self._placements: dict[Any, tuple[int, bool]] = {}

    def batches(self, data: Any, action: str) -> Iterator[Batch]:
        """Non-empty batches as the model takes them, with a progress bar."""
        batches = (self._placed(batch) for batch in self._split(data) if len(batch))
        whole: Any = data.dataset if isinstance(data, DataLoader) else data
        sized = isinstance(whole, Tensor | np.ndarray | Dataset) and hasattr(whole, "__len__")
        return track(batches, action, len(whole) if sized else None) if action else batches

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        names = [*self.positional, *map(str, range(len(self.positional), len(args)))]
        return Batch({**dict(zip(names, args, strict=False)), **kwargs}, len(args))

    def _split(self, data: Any) -> Iterator[Batch]:
        if is_whole(data, self._are_arguments):
            whole = self._unpack(data)
            yield from whole.in_pieces(whole.first.is_floating_point())
        elif isinstance(data, Dataset):
            # A generator of its own keeps the loader from advancing the user's random stream.
            streamed = isinstance(data, IterableDataset)
            single: Iterable[Any] = [] if streamed else DataLoader(data, generator=torch.Generator())
            first = next((self._bound(item[:1] if isinstance(item, list) else [item]).first for item in single), None)
            size = UNKNOWN_SIZE_ROWS if first is None else batch_rows(first.shape, first.is_floating_point())
            yield from map(self._unpack, DataLoader(data, size, generator=torch.Generator()))
        else:
            yield from map(self._unpack, as_batches(data, self.names))

    def _unpack(self, batch: Any) -> Batch:
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, tuple | list):
            most = len(self.positional) or 1
            if batch and most > 1 and isinstance(batch[0], tuple | list):
                return self._bound(batch[0][:most]) if len(batch) <= 2 else self._bound(batch[:most])
            count = len(batch) if self._are_arguments(batch) else max(len(batch) - 1, 1)
            inputs = batch[: min(most, count)]
            single = len(inputs) == 1 and isinstance(inputs[0], Mapping)
            return self._unpack(inputs[0]) if single else self._bound(inputs)
        if isinstance(batch, Mapping) and (self.open or set(self.names) & set(batch)):
            wanted = [name for name in batch if name not in LABELS and (self.open or name in self.names)]
            return Batch(map_arrays({name: batch[name] for name in wanted}, _as_tensor))
        return self._bound([batch])

    def _bound(self, inputs: Sequence[Any]) -> Batch:
        return self.bind(map_arrays(tuple(inputs), _as_tensor), {})

    def _are_arguments(self, items: Sequence[Any]) -> bool:
        """Whether the model takes the last item too. Otherwise that is the label."""
        if not 1 < len(items) <= len(self.positional) or len(items) <= self.required:
            return 1 < len(items) <= self.required
        name, last = self.positional[len(items) - 1], items[-1]
        if name in (*LABELS, "y", "target", "targets") or not hasattr(last, "__array__"):
            return False
        if "mask" in name and not is_two_valued(to_numpy(_as_tensor((), last)[:2])):
            return False
        if self.arguments is not None:
            return name in self.arguments
        if name not in self._taken:
            self._taken[name] = self._uses(self._bound(items)[:2], name)
        return self._taken[name]

    def _uses(self, batch: Batch, name: str) -> bool:
        """By trying the model with and without its optional argument `name`."""
        without = Batch({k: v for k, v in batch.arguments.items() if k != name}, batch.positional - 1)
        try:
            first, second = (self._outputs(self._placed(trial)) for trial in (batch, without))
        except Exception:
            return False
        matters = len(first) != len(second) or not all(map(np.array_equal, first, second))
        if matters and batch.arguments[name][0].numel() == 1:
            raise ValueError(
                f"Cannot tell whether the last item of each batch is a label or the model's argument {name!r}. "
                "Pass dicts of keyword arguments, or leave the label out."
            )
        return matters or "mask" in name

    def _outputs(self, batch: Batch) -> list[np.ndarray]:
        args, kwargs = batch.call
        with torch.no_grad():
            return float_outputs(self.model(*args, **kwargs))

    def _placed(self, batch: Batch) -> Batch:
        """Changed as little as the model needs, since a live call changes nothing."""
        weight, tensors = leading_weight(self.model), dict[Any, Tensor]()
        map_arrays(batch.arguments, tensors.__setitem__)
        forms = tuple((item.device, item.dtype) for item in (weight, *tensors.values()))
        if forms not in self._placements:
            options = [(moved, cast) for moved in range(3) for cast in (False, True)]
            native = all(_place(item, weight, *options[-1]) is item for item in tensors.values())
            working = (option for option in options if native or self._accepts(batch[:2], option))
            self._placements[forms] = next(working, options[-1])
        return self._with(batch, self._placements[forms])

    def _with(self, batch: Batch, option: tuple[int, bool]) -> Batch:
        if not any(option):
            return batch
        weight = leading_weight(self.model)
        placed = map_arrays(batch.arguments, lambda _, tensor: _place(tensor, weight, *option))
        return Batch(placed, batch.positional)

    def _accepts(self, batch: Batch, option: tuple[int, bool]) -> bool:
        try:
            args, kwargs = self._with(batch, option).call
            with torch.no_grad():
                self.model(*args, **kwargs)
        except Exception:
            return False
        return True


def _place(tensor: Tensor, weight: Tensor, moved: int, cast: bool) -> Tensor:
    """`moved` is 0 for no tensor, 2 for all, and 1 for all but lengths, which packing wants on the CPU."""
    floating = tensor.is_floating_point()
    device = weight.device if moved > (tensor.ndim == 1 and not floating) else tensor.device
    return tensor.to(device, weight.dtype if cast and floating else tensor.dtype)


def _as_tensor(_: Any, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))
