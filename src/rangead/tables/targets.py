"""What a table's network learns to predict."""

import numpy as np
import polars as pl

from rangead.files import CellReader
from rangead.support.notes import note
from rangead.tables.training import Target, Task

MAX_CLASSES = 2000  # a column with more is an identifier that was named by mistake
# Text files cannot say that numbers are codes, so few distinct whole numbers count as classes.
FEW_CLASSES = 20

Lesson = tuple[Target | None, np.ndarray | None]


def lesson_of(labels: pl.Series | None, task: Task, cells: CellReader, rows: np.ndarray) -> Lesson:
    """What the network is to predict for `rows`: class numbers or standardised values, NaN if unknown."""
    if labels is None:
        return None, None
    name = labels.name or "y"
    cells.learn_decimal([labels] if task == "regression" or labels.n_unique() > FEW_CLASSES else [])
    values = cells.numbers(labels)
    distinct = np.unique(values[np.isfinite(values)])
    numeric = np.isinf(values).mean() < 0.1 and labels.dtype not in (pl.Categorical, pl.Enum)
    codes = len(distinct) and np.ptp(distinct) < 1.1 * len(distinct) and distinct[0] in (0, 1)
    discrete = (distinct % 1 == 0).all() and (len(distinct) <= FEW_CLASSES or codes)
    if task == "regression" or (task == "auto" and numeric and not discrete):
        values = np.where(np.isfinite(values), values, np.nan)[rows]
        if not numeric or np.isnan(values).all():
            raise ValueError(f"The target {name!r} has no numbers to regress.")
        mean, spread = float(np.nanmean(values)), float(np.nanstd(values)) or 1.0
        return Target(name, (), mean, spread), (values - mean) / spread

    keys = cells.keys(labels)
    typed = labels.dtype.is_integer() or labels.dtype.is_float() or labels.dtype == pl.Boolean
    shown = labels if typed else labels.cast(pl.String)
    pairs = pl.DataFrame({"key": keys, "shown": shown}).filter(keys != "")
    classes = pairs.unique("key", keep="first").sort("shown")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"The target {name!r} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    wanted = keys[rows].replace_strict(classes["key"], range(len(classes)), default=None, return_dtype=pl.Float64)
    if wanted.drop_nulls().n_unique() < 2:
        note(f"{name!r} has one value only, so there is nothing to learn from it.")
        return None, None
    return Target(name, tuple(classes["shown"])), wanted.to_numpy()
