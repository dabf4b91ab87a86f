"""A model's arguments for some inputs, and splitting a whole dataset into such batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rangead.support import cluster

# An argument's name, then the keys that lead to an array inside it.
Path = tuple[Any, ...]
# When the batches are ours to choose, they hold about this many values, which stay in cache.
BATCH_VALUES, MOST_BATCH_ROWS = 2**20, 1024
VALUES_PER_ID = 512  # a token id stands for a vector about this long inside the model
CLUSTER_ROWS = 64  # on Ray an input's size is not known beforehand, and may be an image's
LABELS = ("label", "labels")


@dataclass
class Batch:
    arguments: dict[str, Any]
    positional: int = 0  # so many of the first ones are passed by position

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, rows: Any) -> "Batch":
        return self.map(lambda _, array: array[rows])

    @property
    def first(self) -> Any:
        return first_array(self.arguments.values())

    @property
    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pairs = list(self.arguments.items())
        return tuple(value for _, value in pairs[: self.positional]), dict(pairs[self.positional :])

    def arrays(self) -> dict[Path, Any]:
        """Those that have a row for each input."""
        found: dict[Path, Any] = {}
        self.map(found.__setitem__)
        return found

    def map(self, change: Callable[[Path, Any], Any]) -> "Batch":
        """Apply `change` to each array that has a row for each input."""
        rows = len(self)

        def per_input(path: Path, array: Any) -> Any:
            return change(path, array) if array.ndim and len(array) == rows else array

        return Batch(map_arrays(self.arguments, per_input), self.positional)

    def in_pieces(self, floating: bool) -> Iterator["Batch"]:
        size = batch_rows(self.first.shape, floating)
        return (self[start : start + size] for start in range(0, len(self), size))


def map_arrays(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if hasattr(value, "__array__"):
        return change(path, value)
    if isinstance(value, Mapping):
        return {key: map_arrays(item, change, (*path, key)) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_arrays(item, change, (*path, i)) for i, item in enumerate(value))
    return value


def find_array(values: Iterable[Any]) -> Any:
    """The first array with an axis, however deep it is nested, or None."""
    pending = list(values)
    while pending:
        value = pending.pop(0)
        if getattr(value, "ndim", 0):
            return value
        if isinstance(value, Mapping | tuple | list):
            pending += value.values() if isinstance(value, Mapping) else value
    return None


def first_array(values: Iterable[Any]) -> Any:
    """The input whose first axis is the batch."""
    if (array := find_array(values)) is None:
        found = ", ".join(dict.fromkeys(type(value).__name__ for value in values))
        raise TypeError(
            f"Expected a batch with a tensor whose first axis is the inputs; got {found or 'nothing'}. "
            'Pass what the model itself takes: transformed images, or texts tokenised with return_tensors="pt".'
        )
    return array


def batch_rows(shape: tuple[int, ...], floating: bool) -> int:
    values = math.prod(shape[1:]) * (1 if floating else VALUES_PER_ID)
    return max(1, min(BATCH_VALUES // max(values, 1), MOST_BATCH_ROWS))


def is_whole(data: Any, are_arguments: Callable[[tuple[Any, ...]], bool]) -> bool:
    """Whether `data` is one batch, perhaps `(x, y)` or `(a, b)`, and not several, as `x.split(32)` is."""
    if not (isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)):
        return isinstance(data, Mapping) or hasattr(data, "__array__")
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
