"""Reducing activations inside the hooks, before an in-place operation can overwrite them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rangead.core.detector import Detector
from rangead.core.kernels.check import check
from rangead.core.kernels.pool import NO_MASK, pool
from rangead.core.result import Report
from rangead.core.taps import Layout
from rangead.torch.batches import Batch, first_tensor
from rangead.torch.hooks import Frame, Hooks, dense
from rangead.torch.plan import EVERY_CALL, Plan, TorchTap


class Wiring:
    """A plan, attached to a model."""

    def __init__(self, model: nn.Module, plan: Plan, means: bool, masks: bool = True) -> None:
        self.taps = plan.taps
        self.layout = Layout(plan.taps, means)
        names = list(dict.fromkeys(tap.module for tap in plan.taps))
        self.routes = [
            [(i, tap) for i, tap in enumerate(plan.taps) if tap.module == name] for name in names
        ]
        self.calls = [plan.calls[route[0][0]] for route in self.routes]
        self.stepping = [i for i, tap in enumerate(plan.taps) if tap.call == EVERY_CALL]
        masks = masks and any(tap.pooled for tap in plan.taps)
        self.hooks = Hooks(model, [model.get_submodule(name) for name in names], masks)


class TapFrame(Frame):
    """Hands each tap's value to `take`, and makes sure that none is missed."""

    def __init__(self, wiring: Wiring, rows: int) -> None:
        self.rows, self.masks = rows, []
        self.wiring = wiring
        self.calls = [0] * len(wiring.routes)
        self.steps: list[tuple[int, Tensor]] = []

    def take(self, index: int, tap: TorchTap, value: Tensor, mask: Tensor | None) -> None:
        """`value` is in the layer's own layout; `mask` is `[input, position]`."""
        raise NotImplementedError

    def see(self, slot: int, args: tuple[Any, ...], output: Any) -> None:
        call = self.calls[slot]
        self.calls[slot] = call + 1
        for index, tap in self.wiring.routes[slot]:
            if tap.call not in (call, EVERY_CALL) or not self.rows:
                continue
            value, mask = args[0] if tap.at_input else output, None
            if type(value) is not Tensor or value.is_nested:
                value, mask = dense(value)
            shape = value.shape
            folded = (
                len(shape) == tap.rank and tap.pooled and shape[tap.batch_axis] % self.rows == 0
            )
            whole = len(shape) == tap.rank and shape[tap.batch_axis] == self.rows
            if not (whole or folded) or (*shape, 1)[tap.channel_axis] != tap.channels:
                raise RuntimeError(
                    f"{tap.name} gave shape {tuple(shape)} for {self.rows} inputs; at fit it had {tap.rank} "
                    f"axes and {tap.channels} channels. Pass inputs as at fit, with the batch first."
                )
            if tap.call == EVERY_CALL:
                self.steps.append((index, value.detach().clone()))
                continue
            if self.masks and mask is None and tap.pooled and tap.masked:
                mask = self.mask_for(value.numel() // (self.rows * tap.channels))
            self.take(index, tap, value, mask)

    def run(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wiring = self.wiring
        output = wiring.hooks.run(self, forward, args, kwargs)
        if self.calls != wiring.calls:
            self._check_calls()
        for index in wiring.stepping if self.rows else ():
            tap = wiring.taps[index]
            steps = torch.stack([value for own, value in self.steps if own == index], dim=-1)
            self.take(index, tap, steps, self.mask_for(steps.shape[-1]))
        return output

    def _check_calls(self) -> None:
        for route, calls, expected in zip(
            self.wiring.routes, self.calls, self.wiring.calls, strict=True
        ):
            tap = route[0][1]
            if calls != expected and not (calls and tap.call == EVERY_CALL) and self.rows:
                raise RuntimeError(
                    f"Layer {tap.module!r} ran {calls} times in this pass and {expected} at fit, so the "
                    "input cannot be checked. If the model branches on its input, name layers that always "
                    "run in layers=. If it was compiled or changed after fit, fit again."
                )


def channels_last(tap: TorchTap, value: Tensor, rows: int) -> Tensor:
    """`[input, position, channel]`, for the watched channels."""
    if tap.channel_axis == value.ndim:
        value = value.unsqueeze(-1)
    value = value.movedim((tap.batch_axis, tap.channel_axis), (0, -1))
    return value.reshape(rows, -1, tap.channels)[:, :, : tap.width]


class TensorFrame(TapFrame):
    """Pools with torch operations: for GPUs, compiled code and export."""

    def __init__(self, wiring: Wiring, rows: int) -> None:
        TapFrame.__init__(self, wiring, rows)
        self.peaks: list[Any] = [None] * len(wiring.taps)
        self.means: list[Any] = [None] * len(wiring.taps)

    def take(self, index: int, tap: TorchTap, value: Tensor, mask: Tensor | None) -> None:
        value = channels_last(tap, value.detach(), self.rows)
        if not tap.pooled:
            self.peaks[index] = value[:, 0].to(torch.float32, copy=True)
            return
        if mask is None:
            peak, mean = value.amax(dim=1), value.mean(dim=1, dtype=torch.float32)
        else:
            kept = mask[:, :, None]
            peak = torch.where(kept, value, -torch.inf).amax(dim=1)
            mean = torch.where(kept, value, 0).sum(dim=1, dtype=torch.float32) / kept.sum(dim=1)
        self.peaks[index] = torch.where(mean.isfinite(), peak.float(), torch.nan)
        if self.wiring.layout.means[index] is not None:
            self.means[index] = mean

    def features(self) -> Tensor:
        return torch.cat([part for part in self.peaks + self.means if part is not None], dim=1)


class KernelFrame(TapFrame):
    """Pools with the fused CPU kernels."""

    def __init__(self, wiring: Wiring, rows: int) -> None:
        TapFrame.__init__(self, wiring, rows)
        self.features = np.empty((rows, wiring.layout.size), np.float32)

    def take(self, index: int, tap: TorchTap, value: Tensor, mask: Tensor | None) -> None:
        layout = self.wiring.layout
        _pool_into(self.features, layout.peaks[index], layout.means[index], tap, value, mask)


class CountingFrame(TapFrame):
    """The paper's method on CPU: each layer is checked where it lies, and nothing is kept."""

    def __init__(self, wiring: Wiring, rows: int, detector: Detector) -> None:
        TapFrame.__init__(self, wiring, rows)
        self.borders = detector.tap_borders
        self.report = Report.blank(rows, len(wiring.taps))

    def take(self, index: int, tap: TorchTap, value: Tensor, mask: Tensor | None) -> None:
        if tap.pooled or tap.channel_axis != 1 or tap.rank != 2:
            values = np.empty((self.rows, tap.width), np.float32)
            _pool_into(values, slice(0, tap.width), None, tap, value, mask)
        else:
            values = np.ascontiguousarray(_as_array(value))
        report = self.report
        check(
            values,
            self.borders[index],
            report.layer_fraction,
            index,
            report.is_anomaly,
            torch.get_num_threads,
        )


def _as_array(value: Tensor) -> np.ndarray:
    if value.dtype is not torch.float32:
        value = value.float()
    return value.detach().numpy() if value.requires_grad else value.numpy()


def _pool_into(
    features: np.ndarray,
    peaks: slice,
    means: slice | None,
    tap: TorchTap,
    value: Tensor,
    mask: Tensor | None,
) -> None:
    rows, values = len(features), _as_array(value)
    if tap.channel_axis == values.ndim:
        values = values[..., None]
    if tap.batch_axis == 0 and tap.channel_axis == 1 and mask is None and values.flags.c_contiguous:
        values = values.reshape(rows, len(values) // rows, tap.channels, values[0, 0].size)
    else:  # a view when the channels are adjacent in memory, as in a transformer
        if tap.batch_axis or tap.channel_axis != values.ndim - 1:
            values = np.moveaxis(values, (tap.batch_axis, tap.channel_axis), (0, -1))
        values = np.ascontiguousarray(values).reshape(
            rows, values.size // (rows * tap.channels), tap.channels, 1
        )
    kept = NO_MASK if mask is None else np.ascontiguousarray(mask.numpy())
    pool(values, kept, features, peaks, means, torch.get_num_threads)


def read_features(model: nn.Module, wiring: Wiring, batch: Batch) -> np.ndarray:
    """The features of one batch, on the host."""
    on_cpu = first_tensor(batch.args, batch.kwargs).is_cpu
    frame = KernelFrame(wiring, len(batch)) if on_cpu else TensorFrame(wiring, len(batch))
    with torch.no_grad():
        frame.run(model, batch.args, batch.kwargs)
    return frame.features if isinstance(frame, KernelFrame) else frame.features().cpu().numpy()
