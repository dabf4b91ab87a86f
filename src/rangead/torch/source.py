"""A PyTorch model as a Source, and the checks that make its ranges valid for a call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from rangead.detector import NUMPY_GRIDS, Detector, Features
from rangead.explanations import Explanation, explain_features
from rangead.models.batch import LABELS, Batch, Ragged, find_array, first_array
from rangead.models.guard import ModelSource
from rangead.models.plan import Plan
from rangead.source import ROUNDING
from rangead.support.atomic import PathLike
from rangead.support.extras import require
from rangead.torch.adapters import innermost, layer_at
from rangead.torch.batches import Feeder
from rangead.torch.discovery import discover
from rangead.torch.frames import TensorFrame, Wiring
from rangead.torch.heat import HeatFrame
from rangead.torch.kernel_frames import PoolingFrame, is_plain, is_transformed
from rangead.torch.model import (
    check_model,
    from_numpy,
    is_cache,
    leading_weight,
    positional_names,
    precision,
    to_numpy,
    trial,
)
from rangead.torch.weights import NoValuesError, Tripwire, fingerprint, has_weights

# The layers that behave otherwise in training mode.
_MODAL = nn.modules.batchnorm._NormBase | nn.modules.dropout._DropoutNd | nn.RNNBase | nn.MultiheadAttention


class TorchSource(ModelSource):
    kind = "torch"
    threads = staticmethod(torch.get_num_threads)
    open, fingerprint = check_model, fingerprint
    discover: ClassVar[Any] = discover
    read = staticmethod(lambda model, data: Feeder(model, None).batches(data, ""))
    to_numpy = staticmethod(to_numpy)
    from_numpy = staticmethod(from_numpy)
    has_weights = staticmethod(has_weights)
    chooses_masks = False  # whether a pass gets a mask is not up to the user

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        super().__init__(model, plan)
        self.wiring, self.feeder = Wiring(model, plan.taps, (), plan.patches), Feeder(model, plan.arguments or ())
        self.input_names = self.feeder.names
        self.lock = threading.Lock()
        self._follow(unchanged=True)
        self.precision = getattr(torch, str(plan.precision).removeprefix("torch."))
        self.rounding, self.gpus = (max(ROUNDING, torch.finfo(self.precision).eps), int(self.weight.is_cuda))
        # A call without its mask has no padding, and no mask matters where nothing is pooled.
        masks = [mask.path[0] for mask in plan.masks if not mask.module]
        lenient = self.has_columns or self.chooses_masks or any(mask.rule == "margin" for mask in plan.masks)
        masks += [name for name in self.feeder.names if "mask" in name and lenient]
        self.optional = {*LABELS, *masks}
        self.needed = (
            None if plan.arguments is None else {name for name in plan.arguments if not name.isdigit()} - self.optional
        )
        self.takes_one = self.needed is None or self.needed == self._named((np.ones(1),), {})

    @classmethod
    def batch_for(cls, model: nn.Module, array: np.ndarray) -> Batch:
        return Batch({positional_names(model)[0]: torch.from_numpy(array).to(leading_weight(model))}, 1)

    def export_onnx(self, detector: Detector, path: PathLike, example: Any) -> None:
        require("onnx", "onnx", "onnxscript")
        resolve_name("rangead.torch.export:export_onnx")(self, detector, path, example)

    def ready(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        """The model, if it would run on these arguments as it did at fit."""
        if self.closed:
            self.check_open()
        if precision(self.weight) is not self.precision:
            raise ValueError(
                f"The monitor was fitted in {self.precision} and the model now runs in {precision(self.weight)}, "
                "which would change the false-alarm rate. Fit in the precision (and autocast) that you serve in."
            )
        if not is_compiling() and not (self.tripwire.is_intact() and self.unchanged):
            self._compare_weights()
        for module in self.modal:
            if module.training:
                check_model(self.model)
        usual = self.takes_one and len(args) == 1 and not kwargs
        if not usual and self.needed is not None and (named := self._named(args, kwargs)) != self.needed:
            raise ValueError(
                f"The monitor was fitted with the arguments {sorted(self.needed)} and now gets {sorted(named)}, so its "
                "ranges do not apply. Fit on batches that are dicts of the arguments that you serve with."
            )
        return self.model

    def first_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, int]:
        """A tensor of a call, and the call's number of inputs."""
        found = first_array((*args, *kwargs.values()), self.plan.rank)
        return (found.items[0], len(found)) if isinstance(found, Ragged) else (found, found.shape[0])

    def batches(self, data: Any, action: str) -> Iterator[Batch]:
        return self.feeder.batches(data, action)

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        batch = self.feeder.bind(args, kwargs)
        if isinstance(first_array(batch.arguments.values(), self.plan.rank), Ragged):
            return batch.listed()
        return batch

    def features(self, batch: Batch) -> Features:
        with trial():
            return self.of_pass(self.model, *batch.call)

    def of_pass(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Features:
        self.ready(args, kwargs)
        first, rows = self.first_input(args, kwargs)
        frame = (PoolingFrame if is_plain(first) else TensorFrame)(self.wiring, rows)
        output = frame.run(forward, args, kwargs)
        features = _features(frame)
        features.output = output
        features.patches = frame.patches(NUMPY_GRIDS, first, to_numpy).singles() if self.plan.patches and rows else None
        return features

    def is_new_pass(self, kwargs: dict[str, Any]) -> bool:
        """Not one that is being looked at already, nor one more step of generating."""
        return not (self.wiring.hooks.are_busy or any(is_cache(value, filled=True) for value in kwargs.values()))

    def alongside[Found](
        self, look: Callable[[Any], Found], forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Found | Exception]:
        """Make an app's pass, exactly once, whatever becomes of the `look` that is handed it to make."""
        outputs, failures = [], []

        def once(*_: Any, **__: Any) -> Any:
            try:
                output, error = self.wiring.hooks.run_within((self.model, innermost(self.model)), forward, args, kwargs)
            except Exception as failure:
                failures.append(failure)
                raise
            outputs.append(output)
            if error:
                raise error
            return output

        found: Found | Exception
        try:
            found = look(once)
        except Exception as error:
            if failures:  # the model's own
                raise
            found = error
        return outputs[0] if outputs else forward(*args, **kwargs), found

    def explain(self, batch: Batch, detector: Detector) -> list[Explanation]:
        if self.plan.patches or not any(tap.pooled for tap in self.taps):
            return explain_features(detector, self.features(batch), self.threads)
        if batch.is_ragged and len(batch) > 1:  # each map has the size of its image
            return [found for single in batch.singles() for found in TorchSource.explain(self, single, detector)]
        self.ready(*batch.call)
        frame = HeatFrame(self.wiring, len(batch), detector)
        with trial():
            frame.run(self.model, *batch.call)
        explanations = explain_features(detector, _features(frame), self.threads)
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

    def _compare_weights(self) -> None:
        """A change that keeps the weights' values, such as a move or the merging of an adapter, keeps the guard."""
        with self.lock:
            if not self.tripwire.is_intact() and not is_transformed():
                try:
                    self._follow(has_weights(self.model, self.plan))
                except NoValuesError:  # then it gives no values either
                    self._follow(self.unchanged)
        if not self.unchanged:
            raise ValueError(
                "The model's weights have changed since the monitor was fitted, or an adapter was added or switched. "
                "Fit it again."
            )

    def _follow(self, unchanged: bool) -> None:
        """Look at the model as it is now, where layers may have been swapped."""
        model, wiring = self.model, self.wiring
        if unchanged and wiring.modules != [[layer_at(model, name) for name in part] for part in wiring.names]:
            self.wiring = Wiring(model, self.plan.taps, (), self.plan.patches)
            wiring.hooks.remove()
        self.modal = (model, *(module for module in model.modules() if isinstance(module, _MODAL)))
        self.weight, self.unchanged, self.tripwire = leading_weight(model), unchanged, Tripwire(model)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[str]:
        given = (*zip(self.feeder.positional, args, strict=False), *kwargs.items())
        wanted = [pair for pair in given if pair[0] not in self.optional and pair[1] is not None]
        return {name for name, value in wanted if type(value) is Tensor or find_array([value]) is not None}


def _features(frame: PoolingFrame | TensorFrame) -> Features:
    values = frame.values if isinstance(frame, PoolingFrame) else to_numpy(frame.features())
    return Features(values, lengths=frame.lengths().numpy() if frame.extents else None)
