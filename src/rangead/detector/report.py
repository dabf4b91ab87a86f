"""The verdict on a batch of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rangead.kernels.packing import PACKING, Buffer, report_buffer


@dataclass(eq=False)
class Report[Array]:
    """One entry per input: tensors for a PyTorch model, NumPy arrays otherwise.

    Attributes:
        score: Higher is more anomalous.
        p_value: The chance that a normal input scores at least as high.
        is_anomaly: Whether the score is above the threshold.
        count: Neurons outside their range (the paper's Eq. 1).
        fraction: That count over the neurons watched.
        layer_fraction: The same fraction for each watched layer, `[inputs, layers]`.
    """

    score: Array
    p_value: Array
    is_anomaly: Array
    count: Array
    fraction: Array
    layer_fraction: Array

    def __len__(self) -> int:
        return len(self.score)  # type: ignore[arg-type]

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(values[rows] for values in self.__getstate__().values()))

    def map[Other](self, convert: Callable[[Array], Other]) -> Report[Other]:
        """A report with `convert` applied to each field."""
        cls: Any = type(self)
        return cls(*map(convert, self.__getstate__().values()))

    def read_as[Other](self, convert: Callable[[np.ndarray], Other]) -> Report[Other]:
        """As `map` on a NumPy report. One that is still packed converts only the fields that get read."""
        if packed := vars(self).get("_packed"):
            return Report.packed(packed[0], packed[1], packed[2], convert)
        return self.numpy().map(convert)

    def numpy(self) -> Report[np.ndarray]:
        """The same report as NumPy arrays. For tensors on a GPU this waits for the device."""
        return self.map(lambda field: np.asarray(field.cpu() if hasattr(field, "cpu") else field))

    def to_dict(self) -> dict[str, Any]:
        """A list for each field, fit for JSON. A token without a score has None."""
        arrays = vars(self.numpy()).items()
        return {name: np.ma.masked_invalid(values).tolist() for name, values in arrays}

    @staticmethod
    def packed[Other](buffer: Buffer, rows: int, layers: int, convert: Callable[[np.ndarray], Other]) -> Report[Other]:
        """Of a `report_buffer`. Each field becomes an array when it is first read."""
        report = object.__new__(Report)
        report.__dict__["_packed"] = buffer, rows, layers, convert
        return report

    @staticmethod
    def join(reports: Sequence[Report[Any]], layers: int) -> Report[np.ndarray]:
        """One NumPy report from those of several batches, without the scores of single tokens."""
        blank = Report.packed(report_buffer(0, layers), 0, layers, np.asarray)
        parts = [vars(report.numpy()).values() for report in (*reports, blank)]
        joined = [np.concatenate(field) for field in zip(*parts, strict=False)]
        if maps := [report.numpy() for report in reports if isinstance(report, PositionReport)]:
            scores, marks = [each.position_score for each in maps], [each.position_is_anomaly for each in maps]
            return PositionReport(*joined, stacked(scores, np.nan), stacked(marks, False))  # type: ignore[call-arg]
        return Report(*joined)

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


@dataclass(eq=False)
class TokenReport[Array](Report[Array]):
    """A Report for each sequence, and `[sequence, token]` arrays.

    Attributes:
        token_score: NaN for padding, and for the last generated token, which the model never reads.
        token_is_anomaly: Whether a token's score is above the threshold for single tokens.
    """

    token_score: Array
    token_is_anomaly: Array

    if TYPE_CHECKING:

        def map[Other](self, convert: Callable[[Array], Other]) -> TokenReport[Other]: ...
        def numpy(self) -> TokenReport[np.ndarray]: ...


@dataclass(eq=False)
class PositionReport[Array](Report[Array]):
    """A Report with a map of each input, as `[input, height, width]` or `[input, step]`.

    Attributes:
        position_score: Higher is more anomalous. Where inputs differ in size, it is NaN past the end of each.
        position_is_anomaly: Whether that score is above a threshold which a normal input passes anywhere at the
            false-alarm rate.
    """

    position_score: Array
    position_is_anomaly: Array

    if TYPE_CHECKING:

        def map[Other](self, convert: Callable[[Array], Other]) -> PositionReport[Other]: ...
        def numpy(self) -> PositionReport[np.ndarray]: ...


def stacked(maps: Sequence[np.ndarray], filler: float) -> np.ndarray:
    """Batches of maps as one, which is as large as the largest."""
    size = np.max([batch.shape[1:] for batch in maps], axis=0)
    whole, start = np.full((sum(map(len, maps)), *size), filler, maps[0].dtype), 0
    for batch in maps:
        whole[start : start + len(batch), *map(slice, batch.shape[1:])] = batch
        start += len(batch)
    return whole
