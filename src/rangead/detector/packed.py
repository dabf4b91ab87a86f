"""A detector's arrays in the form that the kernels take."""

from collections.abc import Callable, Sequence

import numpy as np

from rangead.detector.report import Array, Report
from rangead.detector.taps import Layout
from rangead.detector.threshold import Threshold
from rangead.detector.views import View
from rangead.kernels.intrinsics import TILE_ROWS
from rangead.kernels.judge import judge, judge_parallel
from rangead.kernels.linear import pack, stack_padded
from rangead.kernels.packing import report_buffer
from rangead.kernels.threads import run


class Packed:
    def __init__(
        self,
        layout: Layout,
        ranges: Sequence[np.ndarray],
        views: Sequence[View],
        fusion: np.ndarray,
        ceiling: float,
        threshold: Threshold,
    ) -> None:
        self.size, self.layers = layout.size, len(layout.taps)
        edges = np.array([0, *(span.stop for span in layout.peaks)], np.int64)
        sizes = [(len(view.centre), len(view.bias), len(view.runs)) for view in views]
        reference, limits = np.array(threshold.reference, np.float32), (threshold.cut, ceiling)
        cut, ceiling = map(float, limits)
        # One flat tuple: parallel loops take no nested ones.
        self.arrays = (
            edges, np.vstack(ranges, dtype=np.float32), np.array(fusion, np.float32), reference, cut, ceiling,
            np.array(sizes, np.intp).reshape(-1, 3),
            stack_padded([view.runs for view in views], np.intp, 2),
            np.array([view.length_floor for view in views], np.float32),
            stack_padded([view.centre for view in views], np.float32, 1),
            *pack([view.matrix for view in views]),
            stack_padded([view.bias for view in views], np.float32, 1),
            stack_padded([view.low for view in views], np.float32, 2),
            stack_padded([view.high for view in views], np.float32, 2),
        )  # fmt: skip
        # The addresses that `check` and `conclude_counts` take.
        self._borders = [np.array(ranges[0][:, span], np.float32, order="C") for span in layout.peaks]
        self.borders = [borders.ctypes.data for borders in self._borders]
        self.for_counts = edges.ctypes.data, reference.ctypes.data, len(reference), cut, ceiling
        # A multiplication in registers costs about a quarter of reading a value.
        self.work = layout.size + sum(view.matrix.size for view in views) // 8

    def judge(
        self, values: np.ndarray, threads: Callable[[], int], convert: Callable[[np.ndarray], Array]
    ) -> Report[Array]:
        """The verdict on each row, on its own."""
        rows, size = values.shape
        if size != self.size:
            raise ValueError(f"Expected {self.size} features, got {size}.")
        buffer, work = report_buffer(rows, self.layers), self.work * rows * (rows > TILE_ROWS)
        run(judge, judge_parallel, work, threads, values, self.arrays, buffer.buffer_info()[0])
        return Report.packed(buffer, rows, self.layers, convert)
