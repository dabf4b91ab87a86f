"""Reducing activations inside the hooks, before an in-place operation can overwrite them."""

from typing import Any

import torch
from torch import Tensor, nn

from rangead.core.taps import Layout
from rangead.torch.hooks import Frame, Hooks, dense
from rangead.torch.masks import mask_readers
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
        self.flat = not any(tap.pooled for tap in plan.taps)
        self.columns = [
            (self.layout.size, peaks.stop - peaks.start, peaks.start, means.start if means else -1)
            for peaks, means in zip(self.layout.peaks, self.layout.means, strict=True)
        ]
        readers = mask_readers(model, plan.padding) if masks and not self.flat else {}
        self.hooks = Hooks([model.get_submodule(name) for name in names], readers)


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
            if (
                len(shape) != tap.rank
                or (
                    shape[tap.batch_axis] != self.rows
                    and (not tap.pooled or shape[tap.batch_axis] % self.rows)
                )
                or (*shape, 1)[tap.channel_axis] != tap.channels
            ):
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
    return moved(tap, value).reshape(rows, -1, tap.channels)[:, :, : tap.width]


def moved(tap: TorchTap, value: Tensor) -> Tensor:
    """With the batch axis first and the channels last."""
    if tap.channel_axis == value.ndim:
        value = value.unsqueeze(-1)
    return value.movedim((tap.batch_axis, tap.channel_axis), (0, -1))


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
