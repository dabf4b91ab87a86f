"""From data in any of its usual forms to the arguments of a model."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from rangead.models.batch import (
    LABELS,
    Batch,
    Ragged,
    as_batches,
    batch_rows,
    find_array,
    is_list_of_arrays,
    is_whole,
    map_arrays,
    parts_of,
    with_parts,
)
from rangead.models.padding import is_two_valued
from rangead.support.progress import track
from rangead.support.signatures import parameters_of
from rangead.torch.adapters import forward_of
from rangead.torch.lists import takes_list
from rangead.torch.model import float_outputs, leading_weight, positional_names, to_numpy, trial

UNKNOWN_SIZE_ROWS = 32  # for a Dataset that cannot be looked into before it is read


class Feeder:
    """`arguments` are those that the model got at fit. Without them it is being fitted now."""

    def __init__(self, model: nn.Module, arguments: Sequence[str] | None) -> None:
        self.model, self.arguments, self.positional = model, arguments, positional_names(model)
        parameters = parameters_of(forward_of(model))
        self.required = sum(parameters[name].default is inspect.Parameter.empty for name in self.positional)
        self.names = list(parameters)
        self.open = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        self._taken: dict[Any, bool] = {}  # what each experiment on the model has shown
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
        if isinstance(data, Batch):
            yield data
        elif is_whole(data, self._are_arguments):
            whole = self._unpack(data)
            yield from whole.in_pieces(whole.first.is_floating_point()) if len(whole) else ()
        elif isinstance(data, Dataset):
            # A generator of its own keeps the loader from advancing the user's random stream.
            loader = partial(DataLoader, data, collate_fn=_collated, generator=torch.Generator())
            single: Iterable[Any] = [] if isinstance(data, IterableDataset) else loader()
            first = next(
                (self._bound(item[:1] if type(item) in (list, tuple) else [item]).first for item in single), None
            )
            size = UNKNOWN_SIZE_ROWS if first is None else batch_rows(first.shape, first.is_floating_point())
            for batch in map(self._unpack, loader(size)):
                if batch.is_ragged and not self._takes_list(batch):
                    yield from (single.map(_stacked) for single in batch.singles())
                else:
                    yield batch
        else:
            yield from map(self._unpack, as_batches(data, self.names))

    def _unpack(self, batch: Any) -> Batch:
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, tuple | list) and not self._takes_whole(batch):
            most = len(self.positional) or 1
            if batch and most > 1 and isinstance(batch[0], tuple | list) and not self._takes_whole(batch[0]):
                return self._bound(batch[0][:most]) if len(batch) <= 2 else self._bound(batch[:most])
            count = len(batch) if self._are_arguments(batch) else max(len(batch) - 1, 1)
            inputs = batch[: min(most, count)]
            single = len(inputs) == 1 and isinstance(inputs[0], Mapping)
            return self._unpack(inputs[0]) if single else self._bound(inputs)
        if isinstance(batch, Mapping) and (self.open or set(self.names) & set(batch)) and not self._takes_whole(batch):
            wanted = [name for name in batch if name not in LABELS and (self.open or name in self.names)]
            return self.listed(Batch(map_arrays({name: batch[name] for name in wanted}, _as_tensor)))
        return self._bound([batch])

    def _bound(self, inputs: Sequence[Any]) -> Batch:
        return self.listed(self.bind(map_arrays(tuple(inputs), _as_tensor), {}))

    def listed(self, batch: Batch) -> Batch:
        """With its lists as inputs, if the model reads them so. Such a model's data may be single inputs too."""
        listed = batch.listed()
        name, first = next(iter(batch.arguments.items()), (None, None))
        if name and isinstance(first, Tensor):
            single = Batch(batch.arguments | {name: Ragged([first])}, batch.positional)
            return single if self._takes_list(single) and not self._runs_on(batch, (name, first.ndim)) else batch
        is_listed = isinstance(find_array(listed.arguments.values()), Ragged) and self._takes_list(listed)
        return listed if is_listed else batch

    def _takes_list(self, batch: Batch) -> bool:
        form = tuple((path, array.ndim) for path, array in batch.arrays().items())
        if form not in self._taken:
            self._taken[form] = any(takes_list(self.model, self._with(batch, (moved, True))) for moved in (0, 2))
        return self._taken[form]

    def _takes_whole(self, batch: Any) -> bool:
        """Whether a list, a named tuple or a dict is one argument, and not several."""
        if is_list_of_arrays(batch):
            return self._takes_list(self.bind([Ragged(_as_tensor((), item) for item in batch)], {}))
        names = set(batch) if isinstance(batch, Mapping) else set(getattr(batch, "_fields", ()))
        if not names or (isinstance(batch, Mapping) and (not self.required or self.positional[0] in names)):
            return False
        return isinstance(batch, Mapping) or self._runs_on(self._bound([batch])[:2], type(batch))

    def _runs_on(self, batch: Batch, form: Any) -> bool:
        if form not in self._taken:
            self._taken[form] = any(self._accepts(batch, (moved, True)) for moved in (0, 2))
        return self._taken[form]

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
            first, second = (self._outputs(self._placed(given)) for given in (batch, without))
        except Exception:
            return False
        matters = len(first) != len(second) or not all(map(np.array_equal, first, second, strict=True))
        if matters and batch.arguments[name][0].numel() == 1:
            raise ValueError(
                f"Cannot tell whether the last item of each batch is a label or the model's argument {name!r}. "
                "Pass dicts of keyword arguments, or leave the label out."
            )
        return matters or "mask" in name

    def _outputs(self, batch: Batch) -> list[np.ndarray]:
        args, kwargs = batch.call
        with trial():
            return float_outputs(self.model(*args, **kwargs))

    def _placed(self, batch: Batch) -> Batch:
        """Changed as little as the model needs, since a live call changes nothing."""
        weight, tensors = leading_weight(self.model), dict[Any, Tensor]()
        map_arrays(batch.call, tensors.setdefault)
        forms = tuple(dict.fromkeys((item.device, item.dtype) for item in (weight, *tensors.values())))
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
            with trial():
                self.model(*args, **kwargs)
        except Exception:
            return False
        return True


def _collated(items: Sequence[Any]) -> Any:
    """As torch's own, but for dataclasses and for inputs of several sizes too."""
    if hasattr(items[0], "shape") and len({item.shape for item in items}) > 1:
        return Ragged(_as_tensor((), item) for item in items)
    parts = [parts_of(item) or {} for item in items]
    if parts[0] and all(part.keys() == parts[0].keys() for part in parts):
        return with_parts(items[0], {key: _collated([part[key] for part in parts]) for key in parts[0]})
    return default_collate(list(items)) if hasattr(items[0], "shape") or np.isscalar(items[0]) else items


def _stacked(_: Any, values: Tensor | Ragged) -> Tensor:
    return torch.stack(values.items) if isinstance(values, Ragged) else values


def _place(tensor: Any, weight: Tensor, moved: int, cast: bool) -> Any:
    """`moved` is 0 for no tensor, 2 for all, and 1 for all but lengths, which packing wants on the CPU."""
    if isinstance(tensor, Ragged):
        return Ragged(_place(item, weight, moved, cast) for item in tensor.items)
    floating = tensor.is_floating_point()
    device = weight.device if moved > (tensor.ndim == 1 and not floating) else tensor.device
    return tensor.to(device, weight.dtype if cast and floating else tensor.dtype)


def _as_tensor(_: Any, values: Any) -> Any:
    if isinstance(values, Ragged):
        return values
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))
