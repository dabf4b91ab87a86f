"""Faults that are made from normal inputs, to see what a guard catches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Random = np.random.Generator
COLUMN_TRIALS, FEWEST_COLUMN_TRIALS = 20_000, 10  # for each fault over all columns, and for each column
UNIT = 2.54  # inches for centimetres
TYPO, OTHER_ROW = "a typo", "a value from another row"
NOISE, WRONG_TOKENS = 0.12, 0.2  # of the range of values, and of a text
EVENT_STEPS = 20


@dataclass
class Trial:
    """Inputs that all have one fault. It counts as caught if any of `span` consecutive ones is flagged."""

    fault: str
    batch: Any
    column: str | None = None
    span: int = 1


def column_faults(rows: np.ndarray, names: dict[int, str], random: Random) -> Iterator[tuple[str, str, np.ndarray]]:
    """For each of the named number columns: a fault, the name, and rows in which it changed something."""
    count, places = max(FEWEST_COLUMN_TRIALS, COLUMN_TRIALS // max(len(names), 1)), list(names)
    for place, neighbour in zip(places, np.roll(places, -1), strict=True):
        some = rows[random.permutation(len(rows))[:count]]
        values = some[:, place]
        changes = {
            f"a change of unit (times {UNIT})": {place: values * UNIT},
            "swapped columns": {place: some[:, neighbour], neighbour: values},
            TYPO: {place: values * 10},
            OTHER_ROW: {place: random.choice(rows[:, place], len(some))},
        }
        for fault, cells in changes.items():
            yield fault, names[place], with_cells(some, cells)


def with_cells(rows: np.ndarray, cells: dict[int, Any]) -> np.ndarray:
    """Those of the rows that these columns' new values change."""
    changed = rows.copy()
    for place, values in cells.items():
        changed[:, place] = values
    return changed[~np.isclose(changed, rows, atol=0, equal_nan=True).all(axis=1)]


def channel_axis(values: np.ndarray) -> int:
    """Of a batch with at least three axes: the shorter of its second and its last."""
    return 1 if values.shape[1] <= values.shape[-1] else values.ndim - 1


def channel_ends(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`[lowest or highest, channel]`. The first part tells where the channels are."""
    axis = channel_axis(parts[0])
    flat = [np.moveaxis(part, axis, 0).reshape(part.shape[axis], -1) for part in parts]
    return np.array(
        [np.min([f.min(axis=1) for f in flat], axis=0), np.max([f.max(axis=1) for f in flat], axis=0)], float
    )


def signal_faults(values: np.ndarray, ends: np.ndarray, random: Random) -> Iterator[tuple[str, np.ndarray]]:
    """For images, volumes and signals as `[input, channel, *position]`, with their `channel_ends`."""
    from scipy.ndimage import gaussian_filter

    low, high = ends.reshape(2, -1, *[1] * (values.ndim - 2))
    values, sizes = values.astype(np.float32), values.shape[2:]
    if len(sizes) == 2 and len(low) <= 4:
        if len(low) == 3:
            yield "channels in reverse order (BGR)", values[:, ::-1]
        # Without normalising, pixels lie between 0 and 1; without scaling, between 0 and 255.
        unscaled = values * (255 if high.max() <= 1 else 1 / 255)
        yield "missing normalisation", (values - low) / np.maximum(high - low, 1e-12) if low.min() < 0 else unscaled
    else:
        yield "another scale (times 4)", values * 4
    yield "blur", gaussian_filter(values, [0, 0, *np.clip(np.divide(sizes, 75), 1, 3)])
    yield "noise", np.clip(values + NOISE * (high - low) * random.standard_normal(values.shape, np.float32), low, high)
    middle: Any = (..., *(slice(size // 3, size - size // 3) for size in sizes))
    values[middle] = 0
    yield "a blank middle", values


def text_faults(ids: np.ndarray, real: np.ndarray, top: int, random: Random) -> Iterator[tuple[str, np.ndarray]]:
    """For token ids up to `top`. A text's first and last tokens stay, since they often only mark its ends."""
    counted = real.cumsum(axis=1)
    inner = real & (counted > 1) & (counted < counted[:, -1:])
    rows, others = np.nonzero(inner)[0], random.integers(top // 2, top + 1, ids.shape)
    shuffled = ids.copy()
    shuffled[inner] = ids[inner][np.lexsort([random.random(len(rows)), rows])]
    yield "words in random order", shuffled
    yield "typos in a fifth of the words", np.where(inner & (random.random(ids.shape) < WRONG_TOKENS), others, ids)
    yield "gibberish", np.where(inner, others, ids)
    yield "one word repeated", np.where(inner, ids[np.arange(len(ids)), inner.argmax(axis=1), None], ids)


def sensor_faults(line: np.ndarray, spread: float, random: Random) -> Iterator[tuple[str, np.ndarray]]:
    """For the readings of one sensor during an event. `spread` is that of all its readings."""
    sign = random.choice([-1, 1])
    yield "a spike (5 deviations)", line + sign * 5 * spread * (np.arange(len(line)) == 0)
    yield "a shift (2 deviations)", line + sign * 2 * spread
    yield "noise (1 deviation)", line + spread * random.standard_normal(len(line))
    yield "a stuck sensor", np.full_like(line, line[0])
    yield f"a change of unit (times {UNIT})", line * UNIT
