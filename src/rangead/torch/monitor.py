"""A model that also says whether its input was anomalous."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from rangead.core import archive
from rangead.core.blame import Columns
from rangead.core.detector import Detector
from rangead.core.explanation import Explanation
from rangead.core.expression import Expression
from rangead.core.extras import require
from rangead.core.files import PathLike
from rangead.core.guard import Closing, Guard, describe
from rangead.core.result import Report
from rangead.torch.attachment import Attachment
from rangead.torch.batches import Batch, first_tensor, read_batches
from rangead.torch.frames import TensorFrame
from rangead.torch.kernel_frames import CountingFrame, PoolingFrame, read_features
from rangead.torch.plan import Plan, leading_weight

torch.export.register_dataclass(Report, serialized_type_name="rangead.Report")


@dataclass(frozen=True)
class SavedMonitor:
    plan: Plan
    detector: Detector
    columns: Columns | None  # what is usual for each input column, when the input is a table

    def __post_init__(self) -> None:
        planned = tuple(tap.plain() for tap in self.plan.taps)
        if planned != self.detector.taps or len(self.plan.calls) != len(planned):
            raise ValueError("the layers and the ranges do not belong together")


class Monitor(nn.Module, Guard, Closing):
    """A guarded model, as `rangead.fit` and `rangead.load` return it.

    Call it as you would the model. It returns the model's own output and a `Report`.
    """

    def __init__(self, model: nn.Module, saved: SavedMonitor) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self.plan, self.columns = saved.plan, saved.columns
        self._attachment = Attachment(model, saved.plan, saved.detector.fused)
        self.wiring = self._attachment.wiring
        self._counts = self.wiring.flat and not saved.detector.fused
        self._adopt(saved.detector)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Report]:
        model = self._attachment.ready()
        first = args[0] if args and type(args[0]) is Tensor else first_tensor(args, kwargs)
        if (
            not first.is_cpu
            or torch.compiler.is_compiling()
            or type(first) is FakeTensor
            or torch._C._is_tracing()
        ):
            return self._forward_with_tensors(first, args, kwargs)
        rows, wiring, packed = first.shape[0], self.wiring, self.detector.packed
        frame = CountingFrame(wiring, rows, packed) if self._counts else PoolingFrame(wiring, rows)
        return frame.run(model, args, kwargs), frame.report(packed)

    def score(self, data: Any) -> Report:
        """One Report, on the CPU, for a tensor, an array, a Dataset, a DataLoader or any batches."""
        return self._report_for(data).map(torch.from_numpy)

    def explain(self, *args: Any, **kwargs: Any) -> list[Explanation]:
        """For each input of a batch, the layers, neurons and parts of it that drove its score."""
        from rangead.torch.explain import explain

        self._attachment.ready()
        return explain(self, Batch(args, kwargs))

    def save(self, path: PathLike) -> None:
        """Write the ranges and the threshold, but not the model, to one safetensors file."""
        archive.write(path, "torch", self._saved())

    def export_onnx(self, path: PathLike, example: Any) -> None:
        """Write model and guard as one ONNX graph. `example` is a batch, as `fit` takes them."""
        require("onnx", "onnx", "onnxscript")
        from rangead.torch.export import export_onnx

        self._attachment.ready()
        export_onnx(self, path, example)

    def close(self) -> None:
        """Remove the hooks, leaving the model as it was."""
        self._attachment.close()

    def __repr__(self) -> str:
        return describe(f"Monitor of {type(self.model).__name__}", self.detector, self.plan.skipped)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self._saved())

    def _saved(self) -> SavedMonitor:
        return SavedMonitor(self.plan, self.detector, self.columns)

    def _forward_with_tensors(
        self, first: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Report]:
        frame = TensorFrame(self.wiring, first.shape[0])
        output = frame.run(self.model, args, kwargs)
        features = (
            frame.features() if frame.rows else first.new_empty(0, self.wiring.layout.size).float()
        )
        expression = self._expressions.get(features.device) or self._expression_on(features.device)
        if features.is_meta:
            return output, expression.report(torch, features)
        with torch.autocast(features.device.type, enabled=False):
            return output, expression.report(torch, features)

    def _expression_on(self, device: torch.device) -> Expression:
        with torch.inference_mode(False):
            expression = Expression(self.detector, lambda array: torch.tensor(array, device=device))
        if type(expression.low) is Tensor:  # fake tensors belong to one trace
            self._expressions[device] = expression
        return expression

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._adopt(self.detector)
        return self

    def _adopt(self, detector: Detector) -> None:
        self.detector = detector
        self._expressions: dict[torch.device, Expression] = {}
        self._expression_on(leading_weight(self.model).device)

    def _features(self, data: Any, action: str) -> Iterator[np.ndarray]:
        model = self._attachment.ready()
        return (
            read_features(model, self.wiring, batch) for batch in read_batches(model, data, action)
        )

    def _judge(self, features: np.ndarray) -> Report:
        return self.detector.judge(features, torch.get_num_threads)
