"""A model's arguments for some inputs, and splitting a whole dataset into such batches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import chain
from typing import Any

import numpy as np

from rangead.support import cluster

# An argument's name, then the keys that lead to an array inside it.
Path = tuple[Any, ...]
# When the batches are ours to choose, they hold about this many values, which stay in cache.
BATCH_VALUES, MOST_BATCH_ROWS = 2**20, 1024
VALUES_PER_ID = 512  # a token id stands for a vector about this long inside the model
CLUSTER_ROWS = 64  # on Ray an input's size is not known beforehand, and may be an image's
LABELS = ("label", "labels")


class Ragged:
    """An array for each input, which the model takes as a list. Their sizes may differ."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = list(items)
        self.ndim = 1 + self.items[0].ndim if self.items else 1

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Any) -> Ragged:
        return Ragged(self.items[row] for row in np.arange(len(self))[rows])


@dataclass
class Batch:
    arguments: dict[str, Any]
    positional: int = 0  # so many of the first ones are passed by position

    def __len__(self) -> int:
        return len(first_array(self.arguments.values()))

    def __getitem__(self, rows: Any) -> Batch:
        return self.map(lambda _, array: array[rows])

    @property
    def first(self) -> Any:
        """The first array. Of a ragged one, the first input as a batch."""
        found = first_array(self.arguments.values())
        return found.items[0][None] if isinstance(found, Ragged) else found

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(array, Ragged) for array in self.arrays().values())

    @property
    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """In containers of their own, since a model may write to those."""
        given = map_arrays(self.arguments, lambda _, array: list(array.items) if isinstance(array, Ragged) else array)
        pairs = list(given.items())
        return tuple(value for _, value in pairs[: self.positional]), dict(pairs[self.positional :])

    def arrays(self) -> dict[Path, Any]:
        """Those that have a row for each input."""
        found: dict[Path, Any] = {}
        self.map(lambda path, array: found.setdefault(path, array))
        return found

    def map(self, change: Callable[[Path, Any], Any]) -> Batch:
        """Apply `change` to each array that has a row for each input."""
        rows = len(self)

        def per_input(path: Path, array: Any) -> Any:
            return change(path, array) if array.ndim and len(array) == rows else array

        return Batch(map_arrays(self.arguments, per_input), self.positional)

    def in_pieces(self, floating: bool) -> Iterator[Batch]:
        size = batch_rows(self.first.shape, floating)
        return (self[start : start + size] for start in range(0, len(self), size))

    def listed(self) -> Batch:
        """With each list of like arrays read as one array for each input."""
        return Batch(map_arrays(self.arguments, lambda _, items: Ragged(items), is_list_of_arrays), self.positional)

    def singles(self) -> list[Batch]:
        return [self[row : row + 1] for row in range(len(self))]


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a dict, a list, any tuple or a dataclass holds, by key."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None


def with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """A container like `value` that holds these."""
    if isinstance(value, tuple | list):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)(parts.values())
    if isinstance(value, Mapping) and (type(value) is dict or not isinstance(value, MutableMapping)):
        return parts
    twin = copy.copy(value)
    for key, part in parts.items():
        (type(twin).__setitem__ if isinstance(twin, MutableMapping) else object.__setattr__)(twin, key, part)
    return twin


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, Ragged)


def map_arrays(
    value: Any, change: Callable[[Path, Any], Any], is_leaf: Callable[[Any], bool] = is_array, path: Path = ()
) -> Any:
    if is_leaf(value):
        return change(path, value)
    if is_array(value) or not (parts := parts_of(value)):
        return value
    return with_parts(value, {key: map_arrays(part, change, is_leaf, (*path, key)) for key, part in parts.items()})


def is_list_of_arrays(value: Any) -> bool:
    """Whether it could hold an array for each input."""
    if type(value) not in (list, tuple) or not all(hasattr(item, "dtype") for item in value):
        return False
    return len({(item.ndim, item.dtype) for item in value}) == 1 and value[0].ndim > 0


def find_array(values: Iterable[Any], rank: int | None = None) -> Any:
    """The first array with an axis, however deep it is nested, or None. A list may stand for one of this `rank`."""
    pending = list(values)
    while pending:
        value = pending.pop(0)
        if getattr(value, "ndim", 0):
            return value
        if rank and is_list_of_arrays(value) and value[0].ndim == rank - 1:
            return Ragged(value)
        pending += (parts_of(value) or {}).values()
    return None


def first_array(values: Iterable[Any], rank: int | None = None) -> Any:
    """The input whose first axis is the batch."""
    if (array := find_array(values, rank)) is None:
        found = ", ".join(dict.fromkeys(type(value).__name__ for value in values))
        raise TypeError(
            f"Expected a batch with a tensor whose first axis is the inputs; got {found or 'nothing'}. "
            'Pass what the model itself takes: transformed images, or texts tokenised with return_tensors="pt". '
            "Or pass the function that takes these inputs, as call=."
        )
    return array


def batch_rows(shape: tuple[int, ...], floating: bool) -> int:
    values = math.prod(shape[1:]) * (1 if floating else VALUES_PER_ID)
    return max(1, min(BATCH_VALUES // max(values, 1), MOST_BATCH_ROWS))


def is_whole(data: Any, are_arguments: Callable[[tuple[Any, ...]], bool]) -> bool:
    """Whether `data` is one batch, perhaps `(x, y)` or `(a, b)`, and not several, as `x.split(32)` is."""
    if not (isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)):
        return (
            isinstance(data, Mapping)
            or hasattr(data, "__array__")
            or (is_dataclass(data) and not isinstance(data, Iterable))
        )
    if hasattr(data, "_fields"):
        return True
    kinds = {(item.ndim, str(getattr(item, "dtype", "")), item.shape[1:] == (1,)) for item in data}
    return len({item.shape[:1] for item in data}) == 1 and (len(kinds) > 1 or are_arguments(data))


def as_batches(data: Any, names: Iterable[str]) -> Iterable[Any]:
    """An iterable as it is. Of a Ray dataset, the columns named as the model's arguments."""
    if cluster.is_dataset(data):
        return (model_columns(rows, names) for rows in data.iter_batches(batch_size=CLUSTER_ROWS))
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise TypeError(
            f"Expected a tensor, an array, a dict of them or an iterable of batches; got {type(data).__name__}."
        )
    return data


def model_columns(columns: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Those with these names, or else the one column that is not a label."""
    named = {name: columns[name] for name in names if name in columns}
    candidates = [name for name in ("data", "image", "features") if name in columns] or [
        name for name in columns if name not in ("id", *LABELS)
    ]
    if not named and len(candidates) != 1:
        raise ValueError(
            f"Cannot tell which of the columns {', '.join(columns)} the model takes. Name them as its arguments."
        )
    return named or columns[candidates[0]]


def peek(data: Any, read: Callable[[Any], Iterator[Batch]]) -> tuple[Batch, Any]:
    """The first batch, and all of the data still, though it may be readable only once."""
    data = cluster.settled(data)
    batches = read(data)
    if (first := next(batches, None)) is None:
        raise ValueError("The data has no rows.")
    return first, data if cluster.is_dataset(data) else chain([first], batches)
