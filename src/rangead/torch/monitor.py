"""A model that also says whether its input was anomalous."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from rangead.detector import Expression, Grids, PositionReport, Report
from rangead.fitting import Fitted
from rangead.support.atomic import PathLike
from rangead.torch.frames import TensorFrame
from rangead.torch.guard import TorchGuard
from rangead.torch.kernel_frames import CountingFrame, PoolingFrame, is_plain, is_transformed
from rangead.torch.model import leading_weight
from rangead.torch.source import TorchSource

torch.export.register_dataclass(Report, serialized_type_name="rangead.Report")
torch.export.register_dataclass(PositionReport, serialized_type_name="rangead.PositionReport")


class Monitor(TorchGuard, nn.Module):
    """A guarded PyTorch model, as `rangead.fit` and `rangead.load` return it."""

    source_type = TorchSource
    source: TorchSource
    model: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Report[Tensor]]:
        result = self._looked_at(None, args, kwargs)
        return self._told(result) if self._watches.open else result

    if TYPE_CHECKING:  # a Module's own types would accept any attribute, and lose the result's
        __call__ = forward
        __getattr__: None  # type: ignore[assignment, misc]

    def export_onnx(self, path: PathLike, example: Any) -> None:
        """Write model and guard as one ONNX graph. `example` is a batch, as `fit` takes them."""
        self.source.export_onnx(self.detector, path, example)

    def _looked_at(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Report[Tensor]]:
        source = self._source
        model = source.ready(args, kwargs)
        forward, wiring, packed = model if forward is None else forward, source.wiring, self._packed
        first, rows = (
            (args[0], args[0].shape[0]) if args and type(args[0]) is Tensor else source.first_input(args, kwargs)
        )
        if not is_plain(first):
            tensors = TensorFrame(wiring, rows)
            return tensors.run(forward, args, kwargs), self._report_with_tensors(tensors, first)
        if wiring.patches:
            return self._verdict(source.of_pass(forward, args, kwargs))
        frame = CountingFrame(wiring, rows, packed) if self._counts else PoolingFrame(wiring, rows)
        return frame.run(forward, args, kwargs), frame.report(packed)

    def _report_with_tensors(self, frame: TensorFrame, first: Tensor) -> Report[Tensor]:
        wiring = frame.wiring
        features = frame.features() if frame.rows else first.new_empty(0, wiring.layout.size).float()
        expression = self._expressions.get(features.device) or self._expression_on(features.device)
        lengths = frame.lengths(features.device) if self._packed.by_length else None
        with nullcontext() if features.is_meta else torch.autocast(features.device.type, enabled=False):
            if not (wiring.patches and frame.rows):
                return expression.report(torch, features, lengths, *[features[:, 0]] * bool(wiring.patches))
            grids = Grids(torch, lambda count: torch.arange(count, dtype=torch.float32, device=features.device))
            patches = frame.patches(grids, first, lambda tensor: tensor.to(features.device))
            return expression.localized(grids, features, lengths, patches)

    def _expression_on(self, device: torch.device) -> Expression:
        with torch.inference_mode(False):
            expression = Expression(self.detector, lambda array: torch.tensor(array, device=device))
        if type(expression.low) is Tensor and not is_transformed():  # others belong to one trace
            self._expressions[device] = expression
        return expression

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._adopt(self.fitted)
        return self

    def _adopt(self, fitted: Fitted) -> None:
        super()._adopt(fitted)
        self.training, self.model = False, self.source.model
        # A property would cost a small model's call a few percent.
        self._source, self._packed = self.source, fitted.detector.packed
        self._counts = self.source.has_columns and not fitted.detector.fused
        self._expressions: dict[torch.device, Expression] = {}
        self._expression_on(leading_weight(self.model).device)
