"""Splitting a whole dataset into batches."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

Item = TypeVar("Item")

# When the batches are ours to choose, they hold about this many input values.
BATCH_VALUES, MOST_BATCH_ROWS = 2**20, 1024
# A token id stands for a vector about this long inside the model.
VALUES_PER_ID = 512


def batch_rows(shape: Sequence[int], floating: bool) -> int:
    values = math.prod(shape[1:]) * (1 if floating else VALUES_PER_ID)
    return max(1, min(BATCH_VALUES // max(values, 1), MOST_BATCH_ROWS))


def is_labelled(data: Any) -> bool:
    """Whether `data` is one `(x, y)`, as opposed to a tuple of batches such as `x.split(32)`."""
    if not (isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)):
        return False
    kinds = {
        (item.ndim, str(getattr(item, "dtype", "")), tuple(item.shape[1:]) == (1,)) for item in data
    }
    return len(kinds) > 1 and len({tuple(item.shape[:1]) for item in data}) == 1


def first_and_all(
    batches: Iterator[Item], what: str = "normal data"
) -> tuple[Item, Iterator[Item]]:
    """The first batch, and every batch from that one on, with no second pass."""
    first = next(batches, None)
    if first is None:
        raise ValueError(f"The {what} has no rows.")
    return first, chain([first], batches)
