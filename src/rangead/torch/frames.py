"""Reducing activations inside the hooks, before an in-place operation can overwrite them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rangead.detector import Grids, Layout, Patches
from rangead.models.patches import patch_rows
from rangead.models.plan import EVERY_CALL, ModelTap, PatchPlan, measured
from rangead.torch.adapters import layer_at
from rangead.torch.hooks import Frame, Hooks, argument_at, dense
from rangead.torch.margins import image_sizes, within


class Wiring:
    """Taps, attached to a model. `entered` are further modules whose arguments a frame wants."""

    def __init__(
        self, model: nn.Module, taps: Sequence[ModelTap], entered: Sequence[str] = (), patches: PatchPlan | None = None
    ) -> None:
        # An input's length is that of one tap for each of its sequences.
        self.measured = {taps.index(tap) for tap in measured(taps)}
        # The taps of the patches come after those that are pooled.
        self.layout, self.pooling, self.patches = Layout(taps), len(taps), patches
        self.taps = taps = [*taps, *(item.tap for item in (patches.taps if patches else ()))]
        names = list(dict.fromkeys(tap.place for tap in taps))
        self.routes = [[(i, tap) for i, tap in enumerate(taps) if tap.place == name] for name in names]
        self.calls = [route[0][1].calls for route in self.routes]
        self.stepping = [i for i, tap in enumerate(taps) if tap.call == EVERY_CALL]
        self.columns = [
            (self.layout.size, peaks.stop - peaks.start, peaks.start, means.start if means else -1)
            for peaks, means in zip(self.layout.peaks, self.layout.means, strict=True)
        ]
        self.masks = list(dict.fromkeys(tap.mask for tap in taps if tap.mask and tap.pooled))
        self.mask_numbers = [self.masks.index(tap.mask) if tap.mask in self.masks else -1 for tap in taps]
        self.entered = list(dict.fromkeys([*entered, *(mask.module for mask in self.masks)]))
        self.names = names, self.entered
        self.modules = [[layer_at(model, name) for name in part] for part in self.names]
        self.hooks = Hooks(*self.modules)


class TapFrame(Frame):
    """Hands each tap's value to `take`, and makes sure that none is missed."""

    padded: tuple[int, ...]  # the size of images with their margins

    def __init__(self, wiring: Wiring, rows: int) -> None:
        self.wiring, self.rows = wiring, rows
        self.calls = [0] * len(wiring.routes)
        self.kept: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.steps: list[tuple[int, Tensor]] = []
        self.extents: list[Any] = []  # a mask or a number of positions, for each measured tap
        # For each mask: its argument in this pass, and the real positions once they are needed.
        self.masks: dict[int, tuple[Tensor, Tensor | None]] = {}

    def take(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
        """`value` is in the layer's own layout; `mask` is `[input, position]`."""
        raise NotImplementedError

    def keep(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
        self.kept[index] = (value.detach().clone(), mask)

    def patches(self, grids: Grids, first: Tensor, convert: Callable[[Tensor], Any]) -> Patches:
        """After the pass of a guard that localizes. `first` is the model's first input."""
        wiring, plan = self.wiring, self.wiring.patches
        assert plan
        kept, real = zip(*(self.kept[index] for index in range(wiring.pooling, len(wiring.taps))), strict=True)
        values = [
            convert(channels_last(item.tap, value, self.rows).float().contiguous())
            for item, value in zip(plan.taps, kept, strict=True)
        ]
        size, mask = [first.shape[axis] for axis in plan.axes], None if real[-1] is None else convert(real[-1])
        rows, grid = patch_rows(grids, plan, values, [value.shape for value in kept], mask, size)
        return Patches(rows, mask, grid, size)

    def enter(self, slot: int, arguments: dict[str, Any]) -> bool:
        for number, mask in enumerate(self.wiring.masks):
            if mask.module == self.wiring.entered[slot]:
                self.masks.pop(number, None)
                given = argument_at(arguments, mask.path)
                if mask.rule == "margin":
                    self.padded, given = given.shape[2:], image_sizes(given)
                if isinstance(given, Tensor | list):
                    self.masks[number] = torch.as_tensor(given), None
        return False

    def real_positions(self, index: int, value: Tensor) -> Tensor | None:
        """None, so that every position is checked, unless this call has the tap's mask."""
        number, tap = self.wiring.mask_numbers[index], self.wiring.taps[index]
        if number not in self.masks:
            return None
        (given, real), mask = self.masks[number], self.wiring.masks[number]
        positions = value.numel() // (self.rows * tap.channels)
        if real is not None and real.shape[1] == positions:
            return real
        if mask.rule == "margin":
            real = within(given.to(value.device), self.padded, positions)
        elif given.numel() == self.rows * (1 if mask.rule == "length" else positions):
            flat = given.reshape(self.rows, -1).to(value.device)
            real = mask.real(torch, flat, lambda: torch.arange(positions, device=value.device)).contiguous()
        else:
            return None
        self.masks[number] = given, real
        return real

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
                or (shape[tap.batch_axis] != self.rows and (not tap.pooled or shape[tap.batch_axis] % self.rows))
                or (*shape, 1)[tap.channel_axis] != tap.channels
            ):
                raise RuntimeError(
                    f"{tap.name} gave shape {tuple(shape)} for {self.rows} inputs; at fit it had {tap.rank} "
                    f"axes and {tap.channels} channels. Pass inputs as at fit, with the batch first."
                )
            if tap.call == EVERY_CALL:
                self.steps.append((index, value.detach().clone()))
                continue
            if self.masks and mask is None:
                mask = self.real_positions(index, value)
            if index in self.wiring.measured:
                self.extents.append(value.numel() // (self.rows * tap.channels) if mask is None else mask)
            (self.take if index < self.wiring.pooling else self.keep)(index, tap, value, mask)

    def run(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wiring = self.wiring
        output = wiring.hooks.run(self, forward, args, kwargs)
        if self.calls != wiring.calls:
            self._check_calls()
        for index in wiring.stepping if self.rows else ():
            tap = wiring.taps[index]
            steps = torch.stack([value for owner, value in self.steps if owner == index], dim=-1)
            mask = self.real_positions(index, steps)
            self.extents += [steps.shape[-1] if mask is None else mask] * (index in wiring.measured)
            self.take(index, tap, steps, mask)
        return output

    def lengths(self, device: torch.device | str = "cpu") -> Tensor:
        total = torch.zeros(self.rows, dtype=torch.float32, device=device)
        for extent in self.extents:
            total = total + (extent.sum(dim=1).to(device) if isinstance(extent, Tensor) else extent)
        return total

    def _check_calls(self) -> None:
        for route, calls, expected in zip(self.wiring.routes, self.calls, self.wiring.calls, strict=True):
            tap = route[0][1]
            if calls != expected and not (calls and tap.call == EVERY_CALL) and self.rows:
                raise RuntimeError(
                    f"Layer {tap.place!r} ran {calls} times in this pass and {expected} at fit, so the "
                    "input cannot be checked. If the model branches on its input, name layers that always "
                    "run in layers=. If it was compiled or changed after fit, fit again."
                )


def channels_last(tap: ModelTap, value: Tensor, rows: int) -> Tensor:
    """`[input, position, channel]`, for the watched channels."""
    return moved(tap, value).reshape(rows, -1, tap.channels)[:, :, : tap.width]


def moved(tap: ModelTap, value: Tensor) -> Tensor:
    """With the batch axis first and the channels last."""
    if tap.channel_axis == value.ndim:
        value = value.unsqueeze(-1)
    return value.movedim((tap.batch_axis, tap.channel_axis), (0, -1))


class KeepingFrame(TapFrame):
    """Keeps a copy of each tap's value, with its mask."""

    take = TapFrame.keep


class TensorFrame(TapFrame):
    """Pools with torch operations: for GPUs, compiled code and export."""

    def __init__(self, wiring: Wiring, rows: int) -> None:
        TapFrame.__init__(self, wiring, rows)
        self.peaks: list[Any] = [None] * wiring.pooling
        self.means: list[Any] = [None] * wiring.pooling

    def take(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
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
        if tap.averaged:
            self.means[index] = mean

    def features(self) -> Tensor:
        # A model may be spread over several devices.
        parts = [part for part in self.peaks + self.means if part is not None]
        return torch.cat([part.to(self.peaks[-1].device) for part in parts], dim=1)
