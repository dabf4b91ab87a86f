"""One pass of a model over normal data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rangead.core.batching import first_and_all
from rangead.core.blame import MAX_COLUMNS, learn_columns
from rangead.core.fitting import ROUNDING, fit_detector, new_state
from rangead.core.settings import Settings
from rangead.core.state import FitState
from rangead.torch.batches import Batch, read_batches
from rangead.torch.discovery import Layers, discover
from rangead.torch.frames import Wiring
from rangead.torch.kernel_frames import read_features
from rangead.torch.monitor import Monitor, SavedMonitor
from rangead.torch.plan import Plan, check_model, leading_weight, precision


@dataclass
class Observations:
    """What a pass over one shard leaves behind."""

    features: FitState
    inputs: FitState | None = None  # kept only when the input is a table, to explain its rows

    def merge(self, other: "Observations") -> "Observations":
        self.features.merge(other.features)
        if self.inputs and other.inputs:
            self.inputs.merge(other.inputs)
        self.inputs = self.inputs or other.inputs
        return self


def fit_module(
    model: nn.Module, data: Any, layers: Layers, calibration: Any, settings: Settings
) -> Monitor:
    check_model(model)
    first, batches = first_and_all(read_batches(model, data, "Fitting"))
    plan, inputs_vary = discover(model, first, layers, settings)
    observations = observe(model, plan, batches, settings)
    return conclude(model, plan, observations, calibration, settings, inputs_vary)


def observe(
    model: nn.Module,
    plan: Plan,
    batches: Iterator[Batch],
    settings: Settings,
    shard: int | None = None,
) -> Observations:
    seen = Observations(new_state(plan.taps, settings, shard))
    wiring = Wiring(model, plan, settings.method == "auto")
    try:
        for batch in batches:
            if wiring.flat and (table := table_of(batch)) is not None:
                seen.inputs = seen.inputs or FitState(
                    table.shape[1], Settings(max_rows=4096), shard
                )
                seen.inputs.add(table.float().cpu().numpy())
            seen.features.add(read_features(model, wiring, batch))
    finally:
        wiring.hooks.remove()
    return seen


def table_of(batch: Batch) -> torch.Tensor | None:
    """The model's input, if it is one table of numbers."""
    table, *others = batch.tensors()
    is_table = not others and table.ndim == 2 and table.is_floating_point()
    return table if is_table and table.shape[1] <= MAX_COLUMNS else None


def conclude(
    model: nn.Module,
    plan: Plan,
    seen: Observations,
    calibration: Any,
    settings: Settings,
    inputs_vary: bool,
) -> Monitor:
    rounding = max(ROUNDING, torch.finfo(precision(leading_weight(model))).eps)
    detector = fit_detector(
        seen.features, plan.taps, settings, calibration is None, inputs_vary, rounding
    )
    columns = learn_columns(seen.inputs.shuffled()) if seen.inputs and seen.inputs.seen else None
    monitor = Monitor(model, SavedMonitor(plan, detector, columns))
    try:
        return monitor if calibration is None else monitor.calibrate(calibration)
    except BaseException:
        monitor.close()
        raise
