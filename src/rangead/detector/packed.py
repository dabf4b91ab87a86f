"""A detector's arrays in the form that the kernels take."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rangead.detector.fusion import Fusion
from rangead.detector.report import Report
from rangead.detector.taps import Layout
from rangead.detector.threshold import Threshold
from rangead.detector.views import View
from rangead.kernels.intrinsics import TILE_ROWS
from rangead.kernels.judge import judge, judge_parallel
from rangead.kernels.linear import pack, stack_padded
from rangead.kernels.memory import address_of
from rangead.kernels.packing import report_buffer
from rangead.kernels.penalties import in_lanes
from rangead.kernels.threads import run


class Packed:
    def __init__(
        self,
        layout: Layout,
        ranges: Sequence[np.ndarray],
        views: Sequence[View],
        fusion: Fusion | None,
        ceiling: float,
        threshold: Threshold,
    ) -> None:
        self.size, self.layers = layout.size, len(layout.taps)
        edges = np.array([0, *(span.stop for span in layout.peaks)], np.int64)
        sizes = [
            (len(view.centre), view.mapped, len(view.bias), len(view.runs), view.ramps.shape[1], view.squared)
            for view in views
        ]
        fusion = fusion or Fusion.blank(np.empty(0, np.float32))
        self.terms, self.by_length = len(fusion.weights), len(fusion.edges) > 0
        # The weights, the units, and then a row for each entry: its gains, its offsets, its factor and its edge.
        terms = np.zeros((2 + len(fusion.gains), 2 * self.terms + 2), np.float32)
        terms[:2, : self.terms] = fusion.weights, fusion.units
        terms[2:] = np.column_stack([fusion.gains, fusion.offsets, fusion.factors, np.append(fusion.edges, np.inf)])
        reference, limits = np.array(threshold.reference, np.float32), (threshold.cut, ceiling)
        cut, ceiling = map(float, limits)
        # One flat tuple: parallel loops take no nested ones.
        self.arrays = (
            edges, np.vstack(ranges, dtype=np.float32), terms, in_lanes(fusion.ramps), float(fusion.power),
            reference, cut, ceiling, np.array(sizes, np.intp).reshape(-1, 6),
            stack_padded([view.runs for view in views], np.intp, 2),
            np.array([view.length_floor for view in views], np.float32),
            stack_padded([in_lanes(view.ramps) for view in views], np.float32, 3),
            stack_padded([view.centre for view in views], np.float32, 1),
            *pack([view.matrix for view in views]),
            stack_padded([view.bias for view in views], np.float32, 1),
            stack_padded([view.low for view in views], np.float32, 2),
            stack_padded([view.high for view in views], np.float32, 2),
            stack_padded([view.origin if len(view.origin) else 0 * view.centre for view in views], np.float32, 1),
        )  # fmt: skip
        # The addresses that `check` and `conclude_counts` take.
        self._borders = [np.array(ranges[0][:, span], np.float32, order="C") for span in layout.peaks]
        self.borders = [borders.ctypes.data for borders in self._borders]
        self.for_counts = edges.ctypes.data, reference.ctypes.data, len(reference), cut, ceiling
        # A multiplication in registers costs about a quarter of reading a value.
        self.work = layout.size + sum(view.matrix.size + view.ramps.size for view in views) // 8

    def judge[Array](
        self,
        values: np.ndarray,
        threads: Callable[[], int],
        convert: Callable[[np.ndarray], Array],
        lengths: Any = None,
        kept: int = 0,
        last: np.ndarray | None = None,
    ) -> Report[Array]:
        """The verdict on each row, on its own. `last` is a penalty of each that was worked out elsewhere."""
        rows, size = values.shape
        if size != self.size:
            raise ValueError(f"Expected {self.size} features, got {size}.")
        buffer, work = report_buffer(rows, self.layers), self.work * rows * (rows > TILE_ROWS)
        at = 0
        if self.by_length:
            lengths = np.ascontiguousarray(np.broadcast_to(lengths, rows), np.float32)
            at = address_of(lengths)
        addresses = buffer.buffer_info()[0], at, kept, 0 if last is None else address_of(last)
        run(judge, judge_parallel, work, threads, values, self.arrays, *addresses)
        return Report.packed(buffer, rows, self.layers, convert)

    def penalties(self, values: np.ndarray, threads: Callable[[], int], last: np.ndarray | None = None) -> np.ndarray:
        """`[row, the raw ranges and then each view]`. Without a fusion, the one column is the count."""
        kept = np.zeros((len(values), self.terms), np.float32)
        report = self.judge(values, threads, np.asarray, 0, kept.ctypes.data, last)
        return kept if self.terms else report.score[:, None]
