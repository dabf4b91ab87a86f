"""Finding out, by experiment, where an activation keeps its samples.

A model is run on the samples [a, b], [a, b, c] and [c, a, b]. The batch axis grows 2:3, even
when windows or tokens are folded into it, and its values follow their samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rangead.models.padding import is_two_valued

PROBES = ([0, 1], [0, 1, 2], [2, 0, 1])
# How much a sample's values may change with its batch. Half precision and dynamic quantisation
# round it differently in each, and need the loose one.
TIGHT, LOOSE = 0.02, 0.1
SAMPLE_ROWS = 64  # of the first batch, enough to find three different inputs and some padding
SELECTED = "its rows are chosen by their values, so they belong to no input in a fixed way"
_NOT_FOLLOWING = "its values are random, not finite, or depend on the other inputs of the batch"


class Unwatchable(Exception):
    """The reason why a value cannot be watched."""


@dataclass(frozen=True)
class Sketch:
    """An activation's shape, and for each axis a digest of each index along it."""

    shape: tuple[int, ...]
    digests: tuple[np.ndarray, ...]

    def equals(self, other: Sketch) -> bool:
        return self.shape == other.shape and all(map(np.array_equal, self.digests, other.digests, strict=True))


def sketch(xp: Any, value: Any) -> Sketch:
    """`value` is a float32 NumPy array or CPU tensor, and `xp` its namespace."""
    size, digests = abs(value), []
    for axis in range(value.ndim):
        others = tuple(other for other in range(value.ndim) if other != axis)
        sums = [xp.sum(part, axis=others) if others else part for part in (value, size)]
        digests.append(np.stack([np.asarray(part, np.float64) for part in sums], axis=1))
    return Sketch(tuple(value.shape), tuple(digests))


def find_batch_axis(sketches: Sequence[Sketch], tolerance: float) -> int:
    """The batch axis, from the sketches of `PROBES`."""
    two, three, rotated = (found.shape for found in sketches)
    grown = [axis for axis, (a, b) in enumerate(zip(two, three, strict=False)) if a != b]
    if two == three == rotated:
        raise Unwatchable("it has no batch axis, so it is the same for every input")
    if three != rotated or len(two) != len(three) or len(grown) != 1 or 3 * two[grown[0]] != 2 * three[grown[0]]:
        raise Unwatchable("its size does not follow the batch")
    axis = grown[0]
    digests = [found.digests[axis].reshape(len(order), -1, 2) for found, order in zip(sketches, PROBES, strict=True)]
    if not all(_alike(digest, digests[1][order], tolerance) for digest, order in zip(digests, PROBES, strict=True)):
        raise Unwatchable(_NOT_FOLLOWING)
    return axis


def find_fixed_batch_axis(sketches: Sequence[Sketch], rows: int, tolerance: float) -> int:
    """For a model that takes only `rows` inputs: from a batch, and that batch rolled by one."""
    for axis, size in enumerate(sketches[0].shape):
        if size % rows == 0 and sketches[0].shape == sketches[1].shape:
            first, rolled = (found.digests[axis].reshape(rows, -1, 2) for found in sketches)
            if _alike(np.roll(first, 1, axis=0), rolled, tolerance):
                return axis
    raise Unwatchable(_NOT_FOLLOWING)


def _alike(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return bool((abs(first - second) <= tolerance * (second[..., 1:] + second[..., 1].mean())).all())


def distinct_samples(inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], bool]:
    """Three different samples from a batch, and whether the batch itself had different ones.

    Where it has fewer, copies of one are disturbed. Masks and lengths stay as they are.
    """
    chosen: dict[bytes, int] = {}
    fixed = [i > 0 and (x.ndim == 1 or is_two_valued(x)) for i, x in enumerate(inputs)]
    for row in range(len(inputs[0])):
        if all(keep or np.isfinite(x[row]).all() for x, keep in zip(inputs, fixed, strict=True)):
            chosen.setdefault(b"".join(values[row].tobytes() for values in inputs), row)
        if len(chosen) == 3:
            break
    rows = [*chosen.values(), *[next(iter(chosen.values()), 0)] * 3][:3]
    samples = [
        x[rows] if keep else np.nan_to_num(x[rows], posinf=0, neginf=0) for x, keep in zip(inputs, fixed, strict=True)
    ]
    random = np.random.default_rng(0)
    for values, keep in zip(samples, fixed, strict=True):
        for row in range(len(chosen) if not keep else 3, 3):
            if values.dtype.kind == "f":
                values[row] += random.uniform(0, 0.3, values[row].shape) * (values[row].std() or 1)
            else:
                values[row] = np.roll(values[row], row) // (1 + row * (values[row].size == 1))
    return samples, len(chosen) > 1
