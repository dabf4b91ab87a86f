"""Finding columns by name, whatever their case and spacing."""

import re
from collections.abc import Sequence

import polars as pl

MOST_LISTED = 20  # names in one message


def name_key(name: str) -> str:
    return re.sub(r"[\s_]+", "", name).casefold()


def select(table: pl.DataFrame, names: Sequence[str]) -> dict[str, pl.Series]:
    """The named columns, or an error that names the missing ones."""
    columns = table.to_dict()
    if absent := [name for name in names if name not in columns]:
        alike: dict[str, list[str]] = {}
        for found in columns:
            alike.setdefault(name_key(found), []).append(found)
        if missing := [name for name in absent if name_key(name) not in alike]:
            plural = "s" * (len(missing) > 1)
            raise ValueError(f"Missing column{plural}: {listed(missing)}. The table has {listed(table.columns)}.")
        for name in absent:
            if len(matches := alike[name_key(name)]) > 1:
                raise ValueError(f"Column {name!r} could be any of {listed(matches)}.")
            columns[name] = columns[matches[0]]
    return {name: columns[name] for name in names}


def listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(map(repr, names[:MOST_LISTED])) + f" and {more} more" * (more > 0)
