"""The verdict on a batch of inputs."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

# The kernels fill one buffer, since making six arrays takes longer than checking a small model.
# A field's type, and where it starts: in bytes for each input, and further ones for each layer.
PACKING = {
    "count": (np.int64, 0, 0),
    "score": (np.float32, 8, 0),
    "p_value": (np.float32, 12, 0),
    "fraction": (np.float32, 16, 0),
    "layer_fraction": (np.float32, 20, 0),
    "is_anomaly": (np.bool_, 20, 4),
}


_ZERO = array("B", [0])


def report_buffer(rows: int, layers: int) -> "array[int]":
    """Zeros. Unlike NumPy's arrays, these tell their address at once, by `buffer_info()[0]`."""
    return _ZERO * (rows * (21 + 4 * layers))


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
        return type(self)(*map(convert, self.__getstate__().values()))

    def numpy(self) -> Self:
        """The same report as NumPy arrays. For tensors on a GPU this waits for the device."""
        return self.map(
            lambda values: np.asarray(values.cpu() if hasattr(values, "cpu") else values)
        )

    @staticmethod
    def packed(
        buffer: "array[int]", rows: int, layers: int, convert: Callable[[np.ndarray], Any]
    ) -> "Report":
        """Of a `report_buffer`. Each field becomes an array when it is first read."""
        report = object.__new__(Report)
        report.__dict__["_packed"] = buffer, rows, layers, convert
        return report

    @staticmethod
    def blank(rows: int, layers: int) -> "Report":
        return Report.packed(report_buffer(rows, layers), rows, layers, np.asarray)

    @staticmethod
    def join(reports: Sequence["Report"], layers: int) -> "Report":
        """One NumPy report from those of several batches, without the fields that a subclass adds."""
        parts = [vars(report.numpy()).values() for report in (*reports, Report.blank(0, layers))]
        return Report(*(np.concatenate(field) for field in zip(*parts, strict=False)))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            if name not in PACKING:
                raise AttributeError(f"A Report has no {name!r}.")
            buffer, rows, layers, convert = self._packed
            dtype, start, for_each_layer = PACKING[name]
            shape = (rows, layers) if name == "layer_fraction" else rows
            offset = rows * (start + for_each_layer * layers)
            values = self.__dict__[name] = convert(np.ndarray(shape, dtype, buffer, offset))
            return values
