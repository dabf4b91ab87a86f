"""Taking in pandas and Polars frames."""

from typing import Any

import polars as pl


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns") and hasattr(table, "shape")


def to_frame(table: Any) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame):
        return table
    if not hasattr(table, "iloc"):
        return pl.DataFrame(table)
    names = list(map(str, table.columns))
    if len(set(names)) < len(names):
        raise ValueError(f"Column names must be unique; {max(names, key=names.count)!r} is repeated.")
    return pl.DataFrame([to_series(column, name) for name, (_, column) in zip(names, table.items(), strict=True)])


def to_series(values: Any, name: str = "") -> pl.Series:
    """From a pandas or Polars series, an array or a list. Cells of mixed types become text."""
    if isinstance(values, pl.Series):
        return values
    kind = str(getattr(values, "dtype", "object"))
    if kind in ("object", "category") or kind.startswith("period"):
        gaps = values.isna() if hasattr(values, "isna") else [cell is None or cell != cell for cell in values]
        cells = [None if gap else cell for cell, gap in zip(values, gaps, strict=True)]
        if kind == "object" and {type(cell) for cell in cells} - {type(None)} in ({int}, {float}, {bool}):
            return pl.Series(name, cells)
        series = pl.Series(name, [cell if cell is None else str(cell) for cell in cells], pl.String)
        return series.cast(pl.Categorical) if kind == "category" else series
    return pl.Series(name, values)
