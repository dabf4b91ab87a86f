"""Rows of a table as a Source: their cells become numbers, which a small network reads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from rangead.detector import Features, Skipped, Tap
from rangead.explanations import Reason, Usual
from rangead.faults import OTHER_ROW, TYPO, Trial, column_faults, with_cells
from rangead.files import CellReader, Spelling, TableFile, is_frame, listed, name_key, select, to_frame
from rangead.format.schema import stored
from rangead.source import Source
from rangead.support import cluster
from rangead.support.notes import note
from rangead.tables.checks import Check
from rangead.tables.columns import CATEGORY, NUMBER, UNSEEN, Column, blanked, raw_values, stand_ins_of
from rangead.tables.network import Network
from rangead.tables.reasons import Wording
from rangead.tables.scaling import Scaling
from rangead.tables.training import TableOptions, Target

# Features of this many values stay in the processor's cache between the network and the check.
PIECE_VALUES, FEWEST_PIECE_ROWS = 2**21, 96
CLUSTER_ROWS = 32_768  # a batch on Ray, large enough for its overhead not to show


@dataclass(slots=True)
class Rows:
    """A batch: `raw[row, value]`, and the rows `at` of the `table` that it was read from."""

    raw: np.ndarray
    table: pl.DataFrame | None = None
    at: np.ndarray | None = None
    lengths: np.ndarray | None = None
    failed: np.ndarray | None = None  # `[row, check]`

    def __len__(self) -> int:
        return len(self.raw)

    def __getitem__(self, rows: Any) -> Rows:
        parts = (part if part is None else part[rows] for part in (self.at, self.lengths, self.failed))
        return Rows(self.raw[rows], self.table, *parts)

    @property
    def cells(self) -> pl.DataFrame:
        """The rows as they were written."""
        assert self.table is not None and self.at is not None
        consecutive = len(self.at) and (np.diff(self.at) == 1).all()
        return self.table.slice(self.at[0], len(self.at)) if consecutive else self.table[self.at]


@dataclass(frozen=True)
class NetworkSource(Source[Rows]):
    """What tables and series share, from raw values on."""

    columns: tuple[Column, ...]
    left_out: tuple[Skipped, ...]
    checks: tuple[Check, ...]
    spelling: Spelling
    options: TableOptions
    scaling: Scaling
    network: Network

    has_columns = True

    def __post_init__(self) -> None:
        if len(self.scaling.source) != self.network.inputs or self.scaling.reads != self.raw_size:
            raise ValueError("the columns and the network do not belong together")

    @property
    def taps(self) -> tuple[Tap, ...]:
        return self.network.taps

    @cached_property
    def raw_size(self) -> int:
        return sum(len(column.levels) for column in self.columns)

    @cached_property
    def explained(self) -> list[Column]:
        """The columns that have inputs of their own."""
        return [column for column in self.columns if column.levels]

    @cached_property
    def piece_rows(self) -> int:
        return max(FEWEST_PIECE_ROWS, PIECE_VALUES // sum(tap.width for tap in self.taps))

    @property
    def column_edges(self) -> np.ndarray:
        owners = np.repeat(np.arange(len(self.columns)), [len(column.levels) for column in self.columns])
        return np.flatnonzero(np.diff(owners[self.scaling.source], prepend=-1, append=len(self.columns)))

    @property
    def unseen(self) -> list[str]:
        return [item.name for item in self.left_out]

    def pieces(self, batch: Rows) -> Sequence[Rows]:
        rows, size = len(batch.raw), self.piece_rows
        return [batch[at : at + size] for at in range(0, rows, size)] if rows > size else (batch,)

    def features(self, batch: Rows) -> Features:
        values, outputs = self.network.run(self.scaling.apply(batch.raw))
        if batch.failed is not None:
            values[batch.failed.any(axis=1)] = np.nan
        return Features(values, None, batch.lengths, outputs)

    def column_values(self, batch: Rows) -> np.ndarray:
        return self.scaling.apply(batch.raw)

    def column_features(self, batch: Rows, columns: np.ndarray) -> Features:
        return Features(self.network.run(columns)[0])

    def reasons(self, batch: Rows, blamed: np.ndarray, usual: Usual) -> list[list[Reason]]:
        written = self.written(batch)
        reasons: list[list[Any]] = [[None] * count for count in (blamed >= 0).sum(axis=1)]
        for index in np.unique(blamed[blamed >= 0]):
            wording, (rows, ranks) = (Wording(self.explained, index, self.scaling, usual), np.nonzero(blamed == index))
            values, name = batch.raw[rows, wording.raw].tolist(), wording.column.name
            cells = written[name][rows].to_list() if written else [raw[0] for raw in values]
            for row, rank, raw, cell in zip(rows.tolist(), ranks.tolist(), values, cells, strict=True):
                reasons[row][rank] = wording.reason(raw, cell)
        return self.with_failed_checks(batch, reasons)

    def with_failed_checks(self, batch: Rows, reasons: list[list[Reason]]) -> list[list[Reason]]:
        failed = np.zeros((0, 0)) if batch.failed is None else batch.failed
        for row in np.flatnonzero(failed.any(axis=1)).tolist():
            # The other columns keep the blame only for what is unreadable.
            reasons[row] = reasons[row][: int(np.isinf(batch.raw[row]).any())]
            for check in compress(self.checks, failed[row]):
                cell = select(batch[[row]].cells, [check.name])[check.name]
                missing = not CellReader(self.spelling).text(cell).count()
                reasons[row].insert(0, Reason(check.name, None if missing else cell[0], check.usual(missing)))
        return reasons

    def failures(self, table: pl.DataFrame, cells: CellReader) -> np.ndarray | None:
        """`[row, check]`. A column that only gets a check need not be there."""
        if not self.checks:
            return None
        keys, failed = set(map(name_key, table.columns)), np.zeros((len(table), len(self.checks)), bool)
        present = select(table, [check.name for check in self.checks if name_key(check.name) in keys])
        if absent := [check.name for check in self.checks if check.name not in present]:
            note(f"These rows lack {listed(absent)}, so the plain checks of those columns are skipped.")
        for index, check in enumerate(self.checks):
            if check.name in present and not check.growth:
                failed[:, index] = check.failures(present[check.name], cells)
        return failed

    def written(self, batch: Rows) -> dict[str, pl.Series]:
        """The cells of each explained column, where the user wrote such."""
        return {}

    def verdict_extras(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Further columns for a scored table, from the network's outputs."""
        return {}

    @property
    def stated(self) -> dict[str, Any]:
        """What the user said of the columns and their spelling."""
        return self.options.columns | {
            name: getattr(self.spelling, name) for name in ("decimal", "day_first", "timezone")
        }

    def left_out_lines(self) -> list[str]:
        return [f"Left out {item.name!r}: {item.reason}" for item in self.left_out]


@stored("table")
@dataclass(frozen=True)
class TableSource(NetworkSource):
    target: Target | None
    header: tuple[str, ...]  # every column at fit, in order; for an array, x0, x1, ...
    named: bool

    kind = "table"

    @cached_property
    def is_numeric(self) -> bool:
        """Whether an array's values are raw values as they stand."""
        return not self.left_out and all(column.kind == NUMBER for column in self.columns)

    @cached_property
    def stand_ins(self) -> list[np.ndarray]:
        return stand_ins_of(self.columns)

    def batches(self, data: Any, action: str) -> Iterator[Rows]:
        if isinstance(data, Rows):
            yield data
        elif isinstance(data, np.ndarray) and self.is_numeric:
            yield Rows(blanked(np, data, self.stand_ins))
        else:
            if isinstance(data, np.ndarray):
                data = pl.DataFrame(data, schema=self.header, orient="row")
            cells = CellReader(self.spelling)
            for table in tables_of(data, cells, self.header, action):
                raw = blanked(np, raw_values(self.columns, table, cells), self.stand_ins)
                yield Rows(raw, table, np.arange(len(table)), None, self.failures(table, cells))

    def written(self, batch: Rows) -> dict[str, pl.Series]:
        return {} if batch.table is None else select(batch.cells, [column.name for column in self.explained])

    def as_given(self, batch: Rows) -> dict[str, Any]:
        if batch.table is None:
            return dict(zip(self.header, batch.raw[0].tolist(), strict=True))
        return batch.cells.row(0, named=True)

    def kept(self, batch: Rows, inputs: np.ndarray) -> Rows:
        return Rows(batch.raw[inputs])

    def faults(self, normal: Sequence[Rows], random: np.random.Generator) -> Iterator[Trial]:
        raw, firsts = np.vstack([rows.raw for rows in normal]), np.cumsum([0, *(len(c.levels) for c in self.columns)])
        places = dict(zip(firsts.tolist(), self.columns, strict=False))
        numbers = {place: column.name for place, column in places.items() if column.kind == NUMBER}
        yield from (Trial(fault, Rows(rows), name) for fault, name, rows in column_faults(raw, numbers, random))
        for place, column in places.items():
            if column.kind == CATEGORY:
                for fault, codes in ((TYPO, UNSEEN), (OTHER_ROW, random.permutation(raw[:, place]).astype(int))):
                    yield Trial(
                        fault, Rows(with_cells(raw, {place: codes, place + 1: column.rarity[codes]})), column.name
                    )

    def verdict_extras(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"prediction": self.target.predict(outputs)} if self.target else {}

    def describe(self) -> tuple[str, list[str]]:
        lines = [f"Predicts: {self.target}"] * bool(self.target)
        for kind in dict.fromkeys(column.kind for column in self.columns):
            names = ", ".join(column.name for column in self.columns if column.kind == kind)
            lines.append(f"Columns ({kind}): {names}")
        return "Table guard", lines + self.left_out_lines()


def tables_of(data: Any, cells: CellReader, expected: Sequence[str], action: str) -> Iterable[Any]:
    """The frames of a file or of a Ray dataset; a frame or an array is the only one."""
    if isinstance(data, TableFile):
        return data.batches(cells, expected, action)
    if cluster.is_dataset(data):
        return map(to_frame, data.iter_batches(batch_format="pyarrow", batch_size=CLUSTER_ROWS))
    return [to_frame(data) if is_frame(data) else data]
