"""From data in any of its usual forms to the arguments of a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rangead.core.batching import batch_rows, is_labelled
from rangead.core.progress import track
from rangead.torch.plan import leading_weight

LABELS = ("label", "labels")


@dataclass
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __len__(self) -> int:
        return len(first_tensor(self.args, self.kwargs))

    def __getitem__(self, rows: Any) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    def tensors(self) -> list[Tensor]:
        """The tensors that have a row for each input."""
        found: list[Tensor] = []
        self.map(lambda tensor: found.append(tensor))
        return found

    def map(self, change: Callable[[Tensor], Any]) -> "Batch":
        """Apply `change` to each tensor that has a row for each input."""
        rows = len(self)

        def per_input(tensor: Tensor) -> Any:
            return change(tensor) if tensor.ndim and len(tensor) == rows else tensor

        return Batch(_map_arrays(self.args, per_input), _map_arrays(self.kwargs, per_input))

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        replacements = iter(tensors)
        return self.map(lambda _: next(replacements))


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The input whose first axis is the batch."""
    pending = [*args, *kwargs.values()]
    while pending:
        value = pending.pop(0)
        if isinstance(value, Tensor) and value.ndim:
            return value
        if isinstance(value, Mapping | tuple | list):
            pending += value.values() if isinstance(value, Mapping) else value
    found = dict.fromkeys(type(value).__name__ for value in (*args, *kwargs.values()))
    raise TypeError(
        f"Expected a batch with a tensor whose first axis is the inputs; got {', '.join(found) or 'nothing'}. "
        'Pass what the model itself takes: transformed images, or texts tokenised with return_tensors="pt".'
    )


def read_batches(model: nn.Module, data: Any, action: str) -> Iterator[Batch]:
    """Non-empty batches on the model's device, with a progress bar."""
    feeder = _Feeder(model)
    batches = (feeder.place(batch) for batch in feeder.split(data) if len(batch))
    whole = data.dataset if isinstance(data, DataLoader) else data
    sized = isinstance(whole, Tensor | np.ndarray | Dataset) and hasattr(whole, "__len__")
    return track(batches, action, len, len(whole) if sized else None)  # type: ignore[arg-type]


class _Feeder:
    def __init__(self, model: nn.Module) -> None:
        self.weight = leading_weight(model)
        parameters = inspect.signature(model.forward).parameters.values()
        positional = [
            p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self.required = sum(p.default is p.empty for p in positional)
        self.most = len(positional) or 1
        self.names = {p.name for p in parameters}
        self.open = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def split(self, data: Any) -> Iterator[Batch]:
        if isinstance(data, Tensor | Mapping) or hasattr(data, "__array__") or is_labelled(data):
            whole = self.unpack(data)
            size = _batch_rows(whole)
            for start in range(0, len(whole), size):
                yield whole[start : start + size]
        elif isinstance(data, Dataset):
            streamed = isinstance(data, IterableDataset)
            # A generator of its own keeps the loader from advancing the user's random stream.
            first: Iterable[Any] = [] if streamed else DataLoader(data, generator=torch.Generator())
            size = next((_batch_rows(self.unpack(batch)) for batch in first), 32)
            yield from map(self.unpack, DataLoader(data, size, generator=torch.Generator()))
        elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
            yield from map(self.unpack, data)
        else:
            raise TypeError(
                "Expected a tensor, an array, a Dataset, a DataLoader or an iterable of batches; "
                f"got {type(data).__name__}."
            )

    def unpack(self, batch: Any) -> Batch:
        if isinstance(batch, tuple | list):
            if self.required > 1 and isinstance(batch[0], tuple | list):
                return self.unpack(batch[0])
            # The last item is the label, unless the model cannot do without it.
            inputs = batch[: min(self.most, max(self.required, len(batch) - 1, 1))]
            if len(inputs) == 1 and isinstance(inputs[0], Mapping):
                return self.unpack(inputs[0])
            if len(inputs) == 1 and isinstance(inputs[0], tuple | list) and self.most > 1:
                inputs = inputs[0]
            return Batch(_map_arrays(tuple(inputs), _as_tensor), {})
        if isinstance(batch, Mapping) and (self.open or self.names & set(batch)):
            wanted = {
                k: v for k, v in batch.items() if k not in LABELS and (self.open or k in self.names)
            }
            return Batch((), _map_arrays(wanted, _as_tensor))
        return Batch((_map_arrays(batch, _as_tensor),), {})

    def place(self, batch: Batch) -> Batch:
        def place(tensor: Tensor) -> Tensor:
            dtype = self.weight.dtype if tensor.is_floating_point() else None
            return tensor.to(self.weight.device, dtype)

        return Batch(_map_arrays(batch.args, place), _map_arrays(batch.kwargs, place))


def _batch_rows(batch: Batch) -> int:
    first = first_tensor(batch.args, batch.kwargs)
    return batch_rows(first.shape, first.is_floating_point())


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor) or hasattr(value, "__array__"):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_arrays(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map_arrays(item, change) for item in value)
    return value
