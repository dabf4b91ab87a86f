"""Tracing a score back to the positions of a model's input."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from rangead.detector import Detector
from rangead.explanations import Explanation
from rangead.models.plan import EVERY_CALL, ModelTap
from rangead.torch.frames import TensorFrame, Wiring, channels_last

# A vision transformer puts up to this many class and register tokens before its patches.
MOST_EXTRA_TOKENS = 8


class HeatFrame(TensorFrame):
    """Also notes how far each position pushes its channels toward and past their upper borders."""

    def __init__(self, wiring: Wiring, rows: int, detector: Detector) -> None:
        super().__init__(wiring, rows)
        self.borders = [detector.borders[:, span] for span in detector.layout.peaks]
        self.heats: list[Tensor] = []

    def take(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
        super().take(index, tap, value, mask)
        if not tap.pooled:
            return
        low, high = torch.tensor(self.borders[index], device=value.device)
        reach = high - low + 0.1 * (high - low).median() + 1e-12
        past = (channels_last(tap, value, self.rows).float() - low) / reach - 0.5
        heat = past.nan_to_num(nan=1e3, posinf=1e3).clamp(0, 1e3).square().mean(dim=2)
        if mask is not None:
            heat = heat * mask
        grid = [size for axis, size in enumerate(value.shape) if axis not in (tap.batch_axis, tap.channel_axis)]
        if value.shape[tap.batch_axis] == self.rows and grid:
            self.heats.append(heat.reshape(self.rows, *grid).cpu())
        elif not grid or tap.call == EVERY_CALL:  # folded tokens keep their order; windows do not
            self.heats.append(heat.cpu())

    def add_to(self, explanations: list[Explanation], first: Tensor) -> None:
        """Give each explanation its `tokens` or its `heatmap`. `first` is the model's first input."""
        maps = [heat for heat in self.heats if heat.shape[1:] == first.shape[1:2]]
        ids = first.ndim == 2 and not first.is_floating_point()
        is_sequence = ids or (first.ndim == 3 and len(maps) == len(self.heats))
        if not is_sequence:
            maps = [found for heat in self.heats if (found := _on_input(heat, first)) is not None]
        means = torch.stack(maps).mean(dim=0).numpy() if maps else ()
        for explanation, heat in zip(explanations, means, strict=False):
            setattr(explanation, "tokens" if is_sequence else "heatmap", heat)


def _on_input(heat: Tensor, inputs: Tensor) -> Tensor | None:
    """A layer's heat, stretched over the positions of a channels-first input."""
    size = inputs.shape[2:] or inputs.shape[1:]
    if heat.ndim == 2 and len(size) == 2:
        patch = (size.numel() / heat.shape[1]) ** 0.5
        grid = [round(side / patch - 0.25) for side in size]
        extra = heat.shape[1] - grid[0] * grid[1]
        if not 0 <= extra <= MOST_EXTRA_TOKENS:
            return None
        heat = heat[:, extra:].unflatten(1, grid)
    if heat.ndim != 1 + len(size) or len(size) > 3:
        return None
    return interpolate(heat[:, None], size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])[:, 0]
