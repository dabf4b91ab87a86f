"""The verdict on a batch of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(eq=False)
class Report:
    """One entry per input: tensors for a PyTorch model, NumPy arrays otherwise.

    Attributes:
        score: Higher is more anomalous.
        p_value: The chance that a normal input scores at least as high.
        is_anomaly: Whether the score is above the threshold.
        count: Neurons outside their range (the paper's Eq. 1).
        fraction: That count over the neurons watched.
        layer_fraction: The same fraction for each watched layer, `[inputs, layers]`.
    """

    score: Any
    p_value: Any
    is_anomaly: Any
    count: Any
    fraction: Any
    layer_fraction: Any

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda values: values[rows])

    def map(self, convert: Callable[[Any], Any]) -> Self:
        """A report with `convert` applied to each field."""
        return type(self)(*map(convert, vars(self).values()))

    def numpy(self) -> Self:
        """The same report as NumPy arrays. For tensors on a GPU this waits for the device."""
        return self.map(
            lambda values: np.asarray(values.cpu() if hasattr(values, "cpu") else values)
        )

    @staticmethod
    def blank(rows: int, layers: int) -> "Report":
        """Arrays for the kernels to fill."""
        return Report(
            np.empty(rows, np.float32),
            np.empty(rows, np.float32),
            np.zeros(rows, np.bool_),
            np.empty(rows, np.int64),
            np.empty(rows, np.float32),
            np.empty((rows, layers), np.float32),
        )

    @staticmethod
    def join(reports: Sequence["Report"], layers: int) -> "Report":
        """One NumPy report from those of several batches, without the fields that a subclass adds."""
        parts = [vars(report.numpy()).values() for report in (*reports, Report.blank(0, layers))]
        return Report(*(np.concatenate(field) for field in zip(*parts, strict=False)))
