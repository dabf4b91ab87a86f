"""Tracing a score back to the parts of a model's input."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from rangead.core.blame import blame
from rangead.core.explanation import Explanation, explain_features, numbered_reasons
from rangead.torch.batches import Batch, first_tensor
from rangead.torch.frames import TensorFrame, channels_last
from rangead.torch.plan import EVERY_CALL, TorchTap

if TYPE_CHECKING:
    from rangead.torch.monitor import Monitor

# A vision transformer puts up to this many class and register tokens before its patches.
MOST_EXTRA_TOKENS = 8


class _HeatFrame(TensorFrame):
    """Also notes how far each position pushes its channels toward and past their upper borders."""

    def __init__(self, monitor: "Monitor", rows: int) -> None:
        super().__init__(monitor.wiring, rows)
        self.borders = monitor.detector.tap_borders
        self.heats: list[Tensor] = []

    def take(self, index: int, tap: TorchTap, value: Tensor, mask: Tensor | None) -> None:
        super().take(index, tap, value, mask)
        if not tap.pooled:
            return
        low, high = torch.tensor(self.borders[index], device=value.device)
        reach = high - low + 0.1 * (high - low).median() + 1e-12
        past = (channels_last(tap, value, self.rows).float() - low) / reach - 0.5
        heat = past.nan_to_num(nan=1e3, posinf=1e3).clamp(0, 1e3).square().mean(dim=2)
        if mask is not None:
            heat = heat * mask
        grid = [
            size
            for axis, size in enumerate(value.shape)
            if axis not in (tap.batch_axis, tap.channel_axis)
        ]
        if value.shape[tap.batch_axis] == self.rows and grid:
            self.heats.append(heat.reshape(self.rows, *grid).cpu())
        elif not grid or tap.call == EVERY_CALL:  # folded tokens keep their order; windows do not
            self.heats.append(heat.cpu())


def explain(monitor: "Monitor", batch: Batch) -> list[Explanation]:
    if not len(batch):
        return []
    frame = _HeatFrame(monitor, len(batch))
    with torch.no_grad():
        frame.run(monitor.model, batch.args, batch.kwargs)
    explanations = explain_features(monitor.detector, frame.features().cpu().numpy())
    first = first_tensor(batch.args, batch.kwargs)
    if monitor.columns is not None:
        rows = first.detach().float().cpu().numpy()
        blamed = blame(
            rows, monitor.columns, lambda trial: _scores(monitor, batch, trial), monitor.threshold
        )
        for explanation, row, columns in zip(explanations, rows, blamed, strict=True):
            explanation.columns = numbered_reasons(row, columns, monitor.columns)
        return explanations

    sequence = [heat for heat in frame.heats if heat.shape[1:] == first.shape[1:2]]
    is_sequence = (first.ndim == 2 and not first.is_floating_point()) or (
        first.ndim == 3 and len(sequence) == len(frame.heats)
    )
    maps = (
        sequence
        if is_sequence
        else [m for heat in frame.heats if (m := _on_input(heat, first)) is not None]
    )
    for explanation, heat in zip(
        explanations, torch.stack(maps).mean(dim=0).numpy() if maps else (), strict=False
    ):
        setattr(explanation, "tokens" if is_sequence else "heatmap", heat)
    return explanations


def _scores(monitor: "Monitor", batch: Batch, rows: np.ndarray) -> np.ndarray:
    trial = batch.map(lambda original: torch.from_numpy(rows).to(original))
    with torch.no_grad():
        return np.asarray(monitor(*trial.args, **trial.kwargs)[1].score.cpu())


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
    return interpolate(
        heat[:, None], size, mode=("linear", "bilinear", "trilinear")[len(size) - 1]
    )[:, 0]
