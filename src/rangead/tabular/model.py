"""A fitted guard for a table: columns, scaling, network and detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rangead.core.blame import Columns
from rangead.core.detector import Detector
from rangead.core.guard import describe
from rangead.core.result import Report
from rangead.core.taps import Skipped
from rangead.tabular.cells import Spelling
from rangead.tabular.network import Network
from rangead.tabular.scaling import Scaling
from rangead.tabular.schema import Column

# Features of this many values stay in the processor's cache between the network and the check.
CHUNK_VALUES = 2**21


@dataclass(frozen=True)
class Target:
    """What the network predicts: one of `classes`, or else `output * spread + mean`."""

    name: str
    classes: tuple[Any, ...] = ()
    mean: float = 0.0
    spread: float = 1.0

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        if self.classes:
            return np.array(self.classes)[outputs.argmax(axis=1)]
        values = outputs.astype(np.float64) * self.spread + self.mean
        return values[:, 0] if values.shape[1] == 1 else values


@dataclass(frozen=True)
class TableModel:
    columns: tuple[Column, ...]
    left_out: tuple[Skipped, ...]
    header: tuple[str, ...]  # every column at fit, in order; for an array, x0, x1, ...
    named: bool
    day_first: bool | None
    target: Target | None
    scaling: Scaling
    network: Network
    detector: Detector
    usual: Columns

    def __post_init__(self) -> None:
        inputs = {len(self.scaling.source), self.network.inputs, len(self.usual.mean)}
        fits = (
            len(inputs) == 1
            and self.scaling.source.max() < self.raw_size
            and self.network.taps == self.detector.taps
        )
        if not fits or len(self.usual.edges) != len(self.explained) + 1:
            raise ValueError("the columns, the network and the ranges do not belong together")

    @cached_property
    def raw_size(self) -> int:
        return sum(len(column.levels) for column in self.columns)

    @cached_property
    def explained(self) -> list[Column]:
        """The columns that have inputs of their own."""
        return [column for column in self.columns if column.levels]

    @cached_property
    def chunk_rows(self) -> int:
        return max(96, CHUNK_VALUES // self.detector.layout.size)

    def spelling(self, decimal: str | None = None, day_first: bool | None = None) -> Spelling:
        return Spelling(decimal, day_first, usual_day_first=self.day_first)

    def features(self, raw: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The network's features and outputs, a chunk of rows at a time; at least one chunk."""
        if raw.shape[1] != self.raw_size:
            raise ValueError(f"Expected {self.raw_size} values a row, got {raw.shape[1]}.")
        for start in range(0, len(raw) or 1, self.chunk_rows):
            yield self.network.run(self.scaling.apply(raw[start : start + self.chunk_rows]))

    def judge(self, raw: np.ndarray) -> tuple[Report, np.ndarray]:
        """The report, and the network's outputs."""
        chunks = [
            (self.detector.judge(features), outputs) for features, outputs in self.features(raw)
        ]
        if len(chunks) == 1:
            return chunks[0]
        reports, outputs = zip(*chunks, strict=True)
        return Report.join(reports, len(self.detector.taps)), np.vstack(outputs)

    def __str__(self) -> str:
        lines = [describe("Table guard", self.detector, ())]
        if self.target:
            kind = f"{len(self.target.classes)} classes" if self.target.classes else "a number"
            lines.append(f"Predicts: {self.target.name} ({kind})")
        for kind in dict.fromkeys(column.kind for column in self.columns):
            lines.append(
                f"Columns ({kind}): {', '.join(own.name for own in self.columns if own.kind == kind)}"
            )
        return "\n".join(
            [*lines, *(f"Left out {item.name!r}: {item.reason}" for item in self.left_out)]
        )
