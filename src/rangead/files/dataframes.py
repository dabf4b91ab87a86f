"""Taking in pandas, Polars and Arrow frames."""

import re
from typing import Any

import polars as pl
import pyarrow as pa


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns") and hasattr(table, "shape")


def from_arrow(table: Any) -> pl.DataFrame:
    """What Polars has no type for becomes text, which reads as it would in a CSV file."""

    def foreign(kind: Any) -> bool:
        return pa.types.is_decimal256(kind) or bool(re.search(r"tz=[+-]", str(kind)))

    fields = [field.with_type(pa.string()) if foreign(field.type) else field for field in table.schema]
    return pl.DataFrame(table if fields == list(table.schema) else table.cast(pa.schema(fields)))


def to_frame(table: Any) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame):
        return table
    if isinstance(table, pa.Table | pa.RecordBatch):
        return from_arrow(table)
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
    if kind in ("object", "category") or re.match(r"period|datetime64.*UTC[+-]", kind):
        gaps = values.isna() if hasattr(values, "isna") else [cell is None or cell != cell for cell in values]
        cells = [None if gap else cell for cell, gap in zip(values, gaps, strict=True)]
        if kind == "object" and {type(cell) for cell in cells} - {type(None)} in ({int}, {float}, {bool}):
            return pl.Series(name, cells)
        series = pl.Series(name, [cell if cell is None else str(cell) for cell in cells], pl.String)
        return series.cast(pl.Categorical) if kind == "category" else series
    return pl.Series(name, values)
