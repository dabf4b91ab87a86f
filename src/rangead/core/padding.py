"""Finding out, by experiment, which input of a model is a padding mask.

A name does not say whether 0 or 1 marks padding, and a wrong guess would leave real positions
unchecked. So a mask counts only if it keeps changes at the marked positions from the model's output.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

Arrays = Mapping[str, np.ndarray]
Outputs = Callable[[Arrays], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Padding:
    name: str
    marker: bool  # the mask's value at padding


class _Reach(IntEnum):
    """Where in the output a change at some positions shows."""

    NOWHERE = 0
    THOSE_POSITIONS = 1
    ELSEWHERE = 2


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def find_padding(run: Outputs, samples: Arrays) -> Padding | None:
    """`run` gives the floating-point outputs. With several masks, a layer's own one is not known."""
    masks = [name for name, own in samples.items() if own.ndim == 2 and is_binary(own)]
    contents = [name for name in samples if name not in masks]
    found = []
    for name in masks:
        for marker in (False, True):
            # A model may refuse a mask that was read the wrong way round.
            with suppress(Exception):
                if _hides(run, samples, contents, Padding(name, marker)):
                    found.append(Padding(name, marker))
    return found[0] if len(found) == 1 else None


def _hides(run: Outputs, samples: Arrays, contents: list[str], padding: Padding) -> bool:
    mask = samples[padding.name]
    hidden = mask == padding.marker
    if not hidden.any():
        hidden[:, (hidden.shape[1] + 1) // 2 :] = True
    if hidden.all(axis=1).any():
        return False

    def reach(changed: Arrays, marked: np.ndarray) -> _Reach:
        given = {**samples, padding.name: (marked == padding.marker).astype(mask.dtype)}
        pairs = zip(run(given), run({**given, **changed}), strict=True)
        return max((_reach(*pair, hidden) for pair in pairs), default=_Reach.NOWHERE)

    # One input at a time, since a decoder's may be as long as the mask and not be covered by it.
    verdicts = []
    for name in contents:
        changed = {name: samples[name].copy()}
        if (steps := _by_position(changed[name], hidden)) is not None:
            steps[hidden] = np.random.default_rng(0).choice(steps[~hidden], hidden.sum())
            if unmasked := reach(changed, np.zeros_like(hidden)):
                verdicts.append(reach(changed, hidden) < unmasked)
    return bool(verdicts) and all(verdicts)


def _reach(before: np.ndarray, after: np.ndarray, hidden: np.ndarray) -> _Reach:
    differs = ~np.isclose(before, after, rtol=1e-4, atol=1e-6, equal_nan=True)
    if not differs.any():
        return _Reach.NOWHERE
    steps = _by_position(differs, hidden)
    return _Reach.ELSEWHERE if steps is None or steps[~hidden].any() else _Reach.THOSE_POSITIONS


def _by_position(values: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """A view as `[input, position, ...]`, if `values` has the mask's positions."""
    rows, length = mask.shape
    if values.shape[:1] != (rows,) or length not in values.shape[1:]:
        return None
    return np.moveaxis(values, values.shape.index(length, 1), 1)
