"""Learning what stands for "missing" in each column, and how normal a gap is there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rangead.support.notes import note
from rangead.tables.columns import CATEGORY, NUMBER, Column

# A stand-in is the lowest or highest value, repeated at least so often, among so many others.
FEWEST_REPEATS, LEAST_SHARE, FEWEST_OTHERS = 5, 0.002, 10
# Outright alarms may take this share of the false-alarm rate. The score needs the rest.
OUTRIGHT_SHARE = 0.25


def too_common(cases: int, rows: int, rate: float) -> bool:
    """Whether something that happened to so many normal rows must not be an outright alarm."""
    return cases > max(1, OUTRIGHT_SHARE * rate * rows)


def with_missing(
    columns: Sequence[Column], raw: np.ndarray, stated: Mapping[str, Sequence[float]], rate: float
) -> list[Column]:
    """From the training rows' raw values. `stated` are the stand-ins that the user names.

    A gap in a column that had none is flagged outright, and so is unreadable text. But new rows
    bring such a thing about as often as training rows were the only ones with it. Where that is
    too often, it counts as a slightly unusual value instead.
    """
    firsts = np.cumsum([0, *(len(column.levels) for column in columns)])
    found, gaps, junk = list(columns), {}, np.zeros(len(raw), bool)
    for index, column in enumerate(columns):
        if column.kind != CATEGORY and column.levels:
            values = raw[:, firsts[index + 1] - 1]
            if column.kind == NUMBER:
                stand_ins = stated[column.name] if column.name in stated else _stand_ins(column.name, values)
                found[index] = replace(column, stand_ins=tuple(stand_ins))
            gaps[index] = int((np.isnan(values) | np.isin(values, found[index].stand_ins)).sum())
            junk |= np.isinf(values)
    junky = too_common(int(junk.sum()), len(raw), rate)
    scattered = junky or too_common(list(gaps.values()).count(1), len(raw), rate)
    for index, count in gaps.items():
        # Beside scattered gaps, an input for a column's few would be a rare spike that owns the threshold.
        usual = count >= FEWEST_REPEATS if scattered else count > 0
        stand_ins = found[index].stand_ins + (-np.inf, np.inf) * junky
        found[index] = replace(
            found[index], gaps="usual" if usual else "rare" if scattered else "never", stand_ins=stand_ins
        )
    return found


def _stand_ins(name: str, column: np.ndarray) -> list[float]:
    values, found = column[np.isfinite(column)], list[float]()
    while len(values):
        ends = (end for end in (values.min(), values.max()) if _stands_apart(end, values))
        if (end := next(ends, None)) is None:
            break
        note(
            f"In {name!r}, {end:.10g} is read as missing, since it is far from all other values and much repeated. "
            f"If it is a real value, pass --missing '{name}=' (missing={{{name!r}: []}} in Python)."
        )
        values, found = values[values != end], [*found, float(end)]
    return found


def _stands_apart(end: float, values: np.ndarray) -> bool:
    """Zero is a real value too often to be taken for one."""
    repeats = int((values == end).sum())
    if not end or repeats < max(FEWEST_REPEATS, LEAST_SHARE * len(values)):
        return False
    others = values[values != end].astype(np.float64)
    if len(np.unique(others)) < FEWEST_OTHERS:
        return False
    gap, spread = np.abs(others - end).min(), np.ptp(np.quantile(others, [0.05, 0.95]))
    only_negative = end < 0 <= others.min()
    return bool(gap > 0.1 * spread if only_negative else gap > max(spread, np.ptp(others)))
