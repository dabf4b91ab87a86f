"""A PyTorch model as a Source, and the checks that make its ranges valid for a call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from rangead.detector import Detector, Features
from rangead.explanations import Explanation, explain_features
from rangead.models.batch import LABELS, Batch, find_array
from rangead.models.guard import ModelSource
from rangead.models.plan import Plan
from rangead.source import ROUNDING
from rangead.torch.batches import Feeder
from rangead.torch.discovery import discover
from rangead.torch.frames import TensorFrame, Wiring
from rangead.torch.heat import HeatFrame
from rangead.torch.kernel_frames import PoolingFrame, is_plain
from rangead.torch.model import check_model, fingerprint, leading_weight, precision, to_numpy

# The layers that behave otherwise in training mode.
_MODAL = nn.modules.batchnorm._NormBase | nn.modules.dropout._DropoutNd | nn.RNNBase | nn.MultiheadAttention
_CHANGES = attrgetter("_version")


class TorchSource(ModelSource):
    kind = "torch"
    threads = staticmethod(torch.get_num_threads)
    open, fingerprint = check_model, fingerprint
    discover: ClassVar[Any] = discover
    read = staticmethod(lambda model, data: Feeder(model, None).batches(data, ""))
    to_numpy = staticmethod(to_numpy)
    from_numpy = staticmethod(lambda values, like: torch.from_numpy(np.ascontiguousarray(values)).to(like))

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        super().__init__(model, plan)
        self.wiring, self.feeder = Wiring(model, plan.taps), Feeder(model, plan.arguments or ())
        self.input_names = self.feeder.names
        self.weight = leading_weight(model)
        self.precision = getattr(torch, str(plan.precision).removeprefix("torch."))
        self.rounding, self.gpus = (max(ROUNDING, torch.finfo(self.precision).eps), int(self.weight.is_cuda))
        self.modal = (model, *(module for module in model.modules() if isinstance(module, _MODAL)))
        # torch counts the in-place changes of each tensor, which is far quicker to read than its values.
        self.counted = [weight for weight in model.parameters() if not weight.is_inference()]
        self.changes = sum(map(_CHANGES, self.counted))
        # A call without its mask has no padding, and no mask matters where nothing is pooled.
        masks = [mask.path[0] for mask in plan.masks if not mask.module]
        masks += [name for name in self.feeder.names if "mask" in name and self.has_columns]
        self.optional = {*LABELS, *masks}
        self.needed = (
            None if plan.arguments is None else {name for name in plan.arguments if not name.isdigit()} - self.optional
        )
        self.takes_one = self.needed is None or self.needed == self._named((np.ones(1),), {})

    def ready(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        """The model, if it would run on these arguments as it did at fit."""
        if self.closed:
            self.check_open()
        for module in self.modal:
            if module.training:
                check_model(self.model)
        if precision(self.weight) is not self.precision:
            raise ValueError(
                f"The monitor was fitted in {self.precision} and the model now runs in {precision(self.weight)}, "
                "which would change the false-alarm rate. Fit in the precision (and autocast) that you serve in."
            )
        if not is_compiling() and (changes := sum(map(_CHANGES, self.counted))) != self.changes:
            if fingerprint(self.model) != self.plan.weights:
                raise ValueError("The model's weights have changed since the monitor was fitted. Fit it again.")
            self.changes = changes
        usual = self.takes_one and len(args) == 1 and not kwargs
        if not usual and self.needed is not None and (named := self._named(args, kwargs)) != self.needed:
            raise ValueError(
                f"The monitor was fitted with the arguments {sorted(self.needed)} and now gets {sorted(named)}, so its "
                "ranges do not apply. Fit on batches that are dicts of the arguments that you serve with."
            )
        return self.model

    def batches(self, data: Any, action: str) -> Iterator[Batch]:
        return self.feeder.batches(data, action)

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return self.feeder.bind(args, kwargs)

    def features(self, batch: Batch) -> Features:
        frame = (PoolingFrame if is_plain(batch.first) else TensorFrame)(self.wiring, len(batch))
        return self._run(frame, batch)

    def explain(self, batch: Batch, detector: Detector) -> list[Explanation]:
        if not any(tap.pooled for tap in self.taps):
            return super().explain(batch, detector)
        frame = HeatFrame(self.wiring, len(batch), detector)
        explanations = explain_features(detector, self._run(frame, batch), self.threads)
        frame.add_to(explanations, batch.first)
        return explanations

    def as_fitted(self, on_worker: bool) -> AbstractContextManager[Any]:
        lost = on_worker and precision(self.weight) is not self.precision
        return torch.autocast(self.weight.device.type, self.precision) if lost else nullcontext()

    def move_to(self, device: str) -> None:
        self.model.to(device)

    def describe(self) -> tuple[str, list[str]]:
        title = "Token monitor" if self.has_positions else "Monitor"
        return f"{title} of {type(self.model).__name__}", self.plan.describe()

    def close(self) -> None:
        super().close()
        self.wiring.hooks.remove()

    def _run(self, frame: PoolingFrame | TensorFrame, batch: Batch) -> Features:
        args, kwargs = batch.call
        with torch.no_grad():
            frame.run(self.ready(args, kwargs), args, kwargs)
        values = frame.values if isinstance(frame, PoolingFrame) else to_numpy(frame.features())
        return Features(values, lengths=frame.lengths().numpy() if frame.extents else None)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[str]:
        given = (*zip(self.feeder.positional, args, strict=False), *kwargs.items())
        wanted = [pair for pair in given if pair[0] not in self.optional and pair[1] is not None]
        return {name for name, value in wanted if type(value) is Tensor or find_array([value]) is not None}
