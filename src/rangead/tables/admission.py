"""Reading a table so that more normal rows are no alarm for their categories, gaps or identifiers alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from rangead.files import CellReader, select
from rangead.tables.columns import CATEGORY, UNSEEN, Column
from rangead.tables.inference import MAX_CATEGORIES
from rangead.tables.scaling import FILLS, NUMBER
from rangead.tables.source import NetworkSource, Rows


def admitting(source: NetworkSource, batches: Iterable[Rows]) -> NetworkSource:
    """The earlier rows are read as they were, and the network keeps its inputs."""
    firsts, checks = np.cumsum([0, *(len(column.levels) for column in source.columns)]), list(source.checks)
    cells, gaps, words = CellReader(source.spelling), np.zeros(source.raw_size, bool), [Counter[str]() for _ in firsts]
    for batch in batches:
        gaps |= np.isnan(batch.raw).any(axis=0)
        for index, column in enumerate(source.columns):
            if column.kind == CATEGORY and (unseen := batch.raw[:, firsts[index]] == UNSEEN).any():
                written = select(batch[unseen].cells, [column.name])[column.name]
                words[index].update(written.cast(pl.String).fill_null("").str.strip_chars())
        for index, check in enumerate(checks if batch.failed is not None else ()):
            if batch.failed is not None and not check.growth and (failed := batch.failed[:, index]).any():
                checks[index] = check.admitting(select(batch[failed].cells, [check.name])[check.name], cells)
    scaling, terms = source.scaling, source.scaling.terms.copy()
    opened = gaps[scaling.source] & (scaling.kind == NUMBER) & np.isnan(terms[4])
    terms[4, opened] = FILLS["rare"]
    owners = np.searchsorted(firsts, scaling.source[opened], "right") - 1
    columns = (
        replace(column, gaps="rare") if index in owners else _with_categories(column, words[index], cells)
        for index, column in enumerate(source.columns)
    )
    return replace(source, columns=tuple(columns), checks=tuple(checks), scaling=replace(scaling, terms=terms))


def _with_categories(column: Column, words: Counter[str], cells: CellReader) -> Column:
    """A category that comes once is what an unseen one looks like, so it stays unseen."""
    counts, spelt = Counter[str](), dict[str, str]()
    for word, key in zip(words, cells.keys(pl.Series(list(words), dtype=pl.String)), strict=True):
        counts[key] += words[word]
        spelt.setdefault(key, word if key else "")
    keys = [key for key, count in counts.most_common(max(0, MAX_CATEGORIES - len(column.keys))) if count > 1]
    return replace(
        column,
        categories=(*column.categories, *map(spelt.__getitem__, keys)),
        counts=(*column.counts, *map(counts.__getitem__, keys)),
        keys=(*column.keys, *keys),
    )
