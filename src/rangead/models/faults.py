"""Choosing the faults that suit a model's input."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rangead.faults import Trial, channel_axis, channel_ends, column_faults, signal_faults, text_faults
from rangead.models.batch import Batch
from rangead.models.padding import is_two_valued
from rangead.models.plan import Plan

MOST_COLUMNS = 1024  # a longer row of numbers is a signal


def model_faults(
    normal: Sequence[Batch],
    plan: Plan,
    to_numpy: Callable[..., np.ndarray],
    from_numpy: Any,
    random: np.random.Generator,
) -> Iterator[Trial]:
    """They go into the first array that is no mask: rows of numbers, token ids, or images and signals."""
    arrays = normal[0].arrays()
    contents = (path for path, values in arrays.items() if values.ndim > 1 and not is_two_valued(to_numpy(values)))
    path = next(contents, next(iter(arrays)))
    parts = [to_numpy(batch.arrays()[path]) for batch in normal]
    first, positioned = parts[0], any(tap.pooled or tap.mask for tap in plan.taps)

    def replaced(batch: Batch, values: np.ndarray) -> Batch:
        return batch.map(lambda at, like: from_numpy(values, like) if at == path else like)

    def changed(fault: str, batch: Batch, before: np.ndarray, after: np.ndarray) -> Trial:
        return Trial(fault, replaced(batch, after)[(after != before).reshape(len(before), -1).any(axis=1)])

    if first.dtype.kind in "iu" and first.ndim == 2 and positioned:
        top = max(part.max() for part in parts)
        for batch, ids in zip(normal, parts, strict=True):
            real, given = np.ones(ids.shape, bool), batch.arrays()
            for mask in plan.masks[:1]:
                if not mask.module and mask.path in given:
                    marked = mask.real(
                        np, to_numpy(given[mask.path]).reshape(len(ids), -1), partial(np.arange, ids.shape[1])
                    )
                    real = marked if marked.shape == ids.shape else real
            yield from (changed(fault, batch, ids, after) for fault, after in text_faults(ids, real, top, random))
    elif (
        first.dtype.kind == "f"
        and first.ndim == 2
        and len(arrays) == 1
        and first.shape[1] <= MOST_COLUMNS
        and not positioned
    ):
        for fault, name, rows in column_faults(np.vstack(parts), {i: f"x{i}" for i in range(first.shape[1])}, random):
            yield Trial(fault, replaced(normal[0], rows), name)
    elif first.ndim > 1 and (first.dtype.kind == "f" or first.dtype == np.uint8):
        shaped = [part if part.ndim > 2 else part[:, None] for part in parts]
        axis, ends = channel_axis(shaped[0]), channel_ends(shaped)
        for batch, part, values in zip(normal, parts, shaped, strict=True):
            for fault, after in signal_faults(np.moveaxis(values, axis, 1), ends, random):
                after = np.moveaxis(after, 1, axis).reshape(part.shape)
                yield changed(fault, batch, part, after.clip(0, 255) if part.dtype == np.uint8 else after)
