"""Settling each tap's padding mask by experiment, whatever the model's arguments are called.

A wrong mask would leave real positions unchecked. So an argument counts as a mask only if it
keeps changes at the positions that it marks from the output. It then belongs to the taps whose
positions are those of the inputs that it hides.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rangead.models.batch import Path
from rangead.models.plan import Mask

Key = tuple[str, Path]  # a module ("" is the model), and an argument of it
Arrays = dict[Key, np.ndarray]
# A change counts as stopped when under this share of it gets through; the rest is rounding.
STOPPED = 0.05
# How masks mark padding when the samples have none to show it: by a flag, or by a term to add.
FLAG, ADDEND = 1, -1e4


class Seen(NamedTuple):
    outputs: Sequence[np.ndarray]  # the floating-point ones
    taps: Mapping[str, np.ndarray]  # `[input, position]`, by `digest`


# Runs the model on two inputs, with these arguments, and gives the outputs of this module.
Run = Callable[[Arrays, str], Seen]


def digest(values: np.ndarray) -> np.ndarray:
    """A number for each position. The weights differ, since a normalised layer's sum is constant."""
    return np.einsum("ipc,c->ip", values, np.cos(np.arange(values.shape[2], dtype=np.float32)))


def is_two_valued(values: np.ndarray) -> bool:
    """Whether it has the form of a mask: a zero or one other value for each input and position."""
    if values.ndim < 2 or values[0].size != max(values.shape[1:]):
        return False
    return len(np.unique(values[values != 0])) <= 1


def find_masks(run: Run, given: Arrays, omitted: Sequence[Key], positions: Mapping[str, int]) -> dict[str, Mask]:
    """The mask of each tap that has one.

    `given` has samples of the model's inputs and of inner modules' masks. `omitted` are mask
    arguments that the data does not use, but a later call may.
    """
    inputs = {key: values for key, values in given.items() if not key[0]}
    masks: dict[str, Mask] = {}
    for mask, length, samples in _candidates(given, omitted, sorted(set(positions.values()))):
        waiting = [name for name, size in positions.items() if size == length and name not in masks]
        # A model may refuse what is no mask, or one that is read the wrong way round.
        with suppress(Exception), np.errstate(all="ignore"):
            if waiting and samples is None:
                masks |= _by_padding_value(run, inputs, mask, waiting)
            elif waiting and samples is not None:
                masks |= dict.fromkeys(_Trial(run, inputs, mask, length, samples).governed(waiting), mask)
    return masks


def _candidates(
    given: Arrays, omitted: Sequence[Key], lengths: list[int]
) -> Iterator[tuple[Mask, int, np.ndarray | None]]:
    """The likeliest first. Token ids, which mark their own padding, come without samples."""
    keys = sorted(given, key=lambda key: (bool(key[0]), not is_two_valued(given[key]), "mask" not in str(key)))
    for key, values in ((key, given[key]) for key in keys):
        if is_two_valued(values):
            yield Mask(*key, "equals"), values[0].size, values
            yield Mask(*key, "differs"), values[0].size, values
        elif values.dtype.kind in "iu" and values.ndim == 1:
            fitting = (length for length in lengths if 0 < values.min() <= values.max() <= length)
            yield from ((Mask(*key, "length"), length, values) for length in fitting)
        elif values.dtype.kind in "iu" and values.ndim == 2 and values.shape[1] > 1:
            ends = values[:, [0, -1]][values[:, [0, -1]] == values[:, [1, -2]]]
            repeated, counts = np.unique(ends, return_counts=True)
            for value in dict.fromkeys([*repeated[np.argsort(-counts)][:2].tolist(), 0, 1]):
                yield Mask(*key, "equals", value), values.shape[1], None
    for key in omitted:
        for length in {values.shape[1] for values in given.values() if values.ndim > 1}:
            yield Mask(*key, "equals"), length, np.ones((1, length), bool)
            yield Mask(*key, "differs"), length, np.zeros((1, length), bool)


class _Effect(NamedTuple):
    leaks: list[float]  # the change outside the hidden positions: of the output, then of each tap
    total: float  # the output's change anywhere
    taps: set[str]  # those that change at the hidden positions only


class _Trial:
    """Changes inputs where a supposed mask hides them, and watches where the change shows."""

    def __init__(self, run: Run, inputs: Arrays, mask: Mask, length: int, samples: np.ndarray) -> None:
        self.run, self.inputs, self.mask, self.samples = run, inputs, mask, samples
        padding = ~mask.real(np, samples.reshape(len(samples), -1), lambda: np.arange(length))
        empty = padding.all(axis=1)
        if 2 * empty.sum() > len(empty):
            raise ValueError("read this way, most samples are nothing but padding")
        row = int(np.where(empty, -1, padding.sum(axis=1)).argmax())
        self.row = {key: values[[row % len(values)]] for key, values in inputs.items()}
        half = np.arange(length) >= (length + 1) // 2
        # In a causal model only padding on the left has anything to hide.
        self.patterns = [padding[row] if padding[row].any() else half]
        self.patterns += [half[::-1]] * (mask.rule != "length")

    def governed(self, taps: list[str]) -> set[str]:
        length, mask_key = len(self.patterns[0]), (self.mask.module, self.mask.path)
        axes = {
            key: 1 + int(np.abs(np.array(values.shape[1:]) - length).argmin())
            for key, values in self.row.items()
            if key != mask_key and values.ndim > 1
        }
        verdicts = {key: self._hides(key, axis) for key, axis in axes.items()}
        hidden = [key for key, shown in verdicts.items() if isinstance(shown, set)]
        found = {name for shown in verdicts.values() if isinstance(shown, set) for name in shown}
        # A tap after padding was zeroed shows no change, but it shortens with its sequence.
        alongside = [key for key in axes if verdicts[key] is None and is_two_valued(self.inputs[key])]
        # Token types and the like may have to shorten too.
        for keys in [hidden, hidden + alongside] if hidden and not found.issuperset(taps) else []:
            with suppress(Exception):
                cut = self.row | {key: np.delete(self.row[key], -1, axes[key]) for key in keys}
                cut |= self._written(np.zeros(length - 1, bool))
                seen = self.run(_pair(cut, cut), self.mask.module)
                found |= {name for name in taps if seen.taps[name].shape[1] == length - 1}
                break
        return found & set(taps)

    def _hides(self, key: Key, axis: int) -> set[str] | bool | None:
        """The taps that follow this input's positions, if the mask hides it.

        Otherwise False, or None if it cannot be changed or makes no difference.
        """
        verdict = None
        for hidden in self.patterns:
            if (versions := _versions(self.row[key], self.inputs[key], axis, hidden)) is None:
                break
            shut, bare = (self._effect(key, versions, hidden, masked) for masked in (hidden, hidden & False))
            stopped = any(a < STOPPED * b for a, b in zip(shut.leaks, bare.leaks, strict=True))
            leak, total = shut.leaks[0], shut.total
            if leak <= STOPPED * bare.leaks[0] < np.inf and (stopped or total < STOPPED * bare.total):
                return shut.taps
            verdict = False if total else verdict
        return verdict

    def _effect(self, key: Key, versions: Any, hidden: np.ndarray, masked: np.ndarray) -> _Effect:
        first, second = (self.row | self._written(masked) | {key: values} for values in versions)
        # Both batches hold both versions, so dynamic quantisation rounds them alike.
        before, after = (self.run(_pair(*pair), self.mask.module) for pair in ((first, second), (second, first)))
        outputs = [_change(*pair) for pair in zip(before.outputs, after.outputs, strict=True)]
        taps = {name: _change(before.taps[name], after.taps[name]) for name in before.taps}
        leaks = {name: _leak(change, hidden) for name, change in taps.items()}
        return _Effect(
            [max(_leak(change, hidden) for change in outputs), *leaks.values()],
            max(change.max(initial=0) for change in outputs),
            {name for name in taps if leaks[name] < STOPPED * taps[name].max()},
        )

    def _written(self, hidden: np.ndarray) -> Arrays:
        """The argument that marks `hidden` as padding."""
        samples, key = self.samples, (self.mask.module, self.mask.path)
        if self.mask.rule == "length":
            return {key: np.array([(~hidden).sum()], samples.dtype)}
        other = next(iter(samples[samples != 0]), ADDEND if samples.dtype.kind == "f" else FLAG)
        values = np.where(hidden == (self.mask.rule == "differs"), other, 0).astype(samples.dtype)
        return {key: values.reshape(1, *(1 if size == 1 else -1 for size in samples.shape[1:]))}


def _by_padding_value(run: Run, inputs: Arrays, mask: Mask, taps: list[str]) -> dict[str, Mask]:
    """For ids whose padding the model finds by itself: cutting it off must change nothing."""
    key, row = (mask.module, mask.path), {key: values[:1] for key, values in inputs.items()}
    ids = inputs[key]
    length, kept = ids.shape[1], (ids.shape[1] + 1) // 2
    full = np.resize(ids[ids != mask.value], (1, length))
    padded = np.where(np.arange(length) < kept, full, mask.value).astype(ids.dtype)
    short = row | {key: full[:, :kept]}
    try:
        cut = run(_pair(short, short), "")
    except Exception:  # token types and the like go with the ids
        short |= {k: row[k][:, :kept] for k in row if k != key and is_two_valued(inputs[k])}
        cut = run(_pair(short, short), "")

    def effect(values: np.ndarray) -> float:
        outputs = run(_pair(row | {key: values}, row | {key: values}), "").outputs
        pairs = zip(outputs, cut.outputs, strict=True)
        return max(_change(a[tuple(map(slice, b.shape))], b).max(initial=0) for a, b in pairs)

    leak, open_leak = effect(padded), effect(full)
    if not leak < STOPPED * open_leak:
        # A causal model ignores whatever comes last, so only the data can show its padding.
        marked = ids == mask.value
        in_runs = marked[:, -2].any() and (marked[:, 1:] >= marked[:, :-1]).all()
        if leak or open_leak or not in_runs:
            return {}
        mask = Mask(*key, "tail", mask.value)
    return {name: mask for name in taps if cut.taps[name].shape[1] == kept}


def _versions(
    row: np.ndarray, samples: np.ndarray, axis: int, hidden: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """A row with real values at the hidden positions, and a copy with others at the furthest of them.

    A convolution may read the nearest ones. Whole numbers stay among those that the data has.
    """
    hidden = hidden[np.linspace(0, len(hidden) - 1, row.shape[axis]).round().astype(int)]
    real, steps = np.flatnonzero(~hidden), np.arange(len(hidden))
    if not 0 < len(real) < len(steps):
        return None
    after = np.minimum(np.searchsorted(real, steps), len(real) - 1)
    depth = np.minimum(abs(steps - real[after]), abs(steps - real[after - 1]))
    far = (2 * depth > depth.max()).reshape(-1, *[1] * (row.ndim - 1 - axis))
    first = np.nan_to_num(np.take(row, np.where(hidden, np.resize(real, len(steps)), steps), axis))
    noisy = first + np.random.default_rng(0).normal(size=row.shape) * (first.std() or 1)
    for other in [noisy] if row.dtype.kind == "f" else np.unique(samples)[::-1]:
        if ((second := np.where(far, other, first).astype(row.dtype)) != first).any():
            return first, second
    return None


def _pair(first: Arrays, second: Arrays) -> Arrays:
    return {key: np.concatenate([first[key], second[key]]) for key in first}


def _change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    same = np.isclose(before, after, rtol=1e-4, atol=1e-6, equal_nan=True)
    return np.where(same, 0, np.nan_to_num(np.abs(before - after), nan=np.inf))


def _leak(change: np.ndarray, hidden: np.ndarray) -> float:
    """The largest change outside the hidden positions, along whichever axis has the positions."""
    outside = [
        np.compress(np.resize(~hidden, size), change, axis)
        for axis, size in enumerate(change.shape)
        if size % len(hidden) == 0
    ]
    return float(min(part.max(initial=0) for part in (change, *outside)))
