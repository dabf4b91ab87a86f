"""Choosing which layers of a model to watch."""

import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from rangead.core.axes import Unwatchable, find_batch_axis
from rangead.core.settings import Settings
from rangead.core.taps import Skipped, choose_taps, prune
from rangead.torch.batches import Batch
from rangead.torch.plan import EVERY_CALL, Plan, TorchTap, fingerprint, leading_weight, precision
from rangead.torch.probe import Place, ProbeFrame, probe

Layers = str | type[nn.Module] | Sequence[str | type[nn.Module]] | None

# A module that runs this often on flat values is stepping through time.
RECURRENT_CALLS = 8
NEVER_CALLED = "never called; a parent may use its weights directly"


def default_taps(taps: list[TorchTap], by_input: bool) -> tuple[list[TorchTap], list[Skipped]]:
    if by_input and taps:
        # One layer's input is the last one's output after its activation, so only the end is new.
        last = [
            replace(tap, role="hidden" if tap.pooled else "logits")
            for tap in taps[-1:]
            if not tap.at_input
        ]
        taps = [tap for tap in taps if tap.at_input] + last
    return choose_taps(taps, by_input, reused=bool(taps and taps[-1].call))


def discover(
    model: nn.Module,
    batch: Batch,
    layers: Layers,
    settings: Settings,
    choose: Callable[[list[TorchTap], bool], tuple[list[TorchTap], list[Skipped]]] = default_taps,
    without: Any = None,
) -> tuple[Plan, bool]:
    """The plan for watching `model`, and whether the batch had different samples."""
    modules = {
        name: m for name, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)
    }
    weighted = [
        name for name, module in modules.items() if _is_weighted(module) and module is not without
    ]
    requests = _match(modules, layers)
    names = list(dict.fromkeys(n for found in requests.values() for n in found)) or weighted or [""]
    by_input = layers is None and settings.method == "auto"
    survey = _Survey(model, modules, names, by_input, batch)

    taps, skipped = survey.taps_and_skipped()
    for request, found in requests.items():
        if not any(tap.module in found for tap in taps):
            reasons = dict.fromkeys(
                item.reason for item in skipped if item.name.split("#")[0] in found
            )
            raise ValueError(f"Cannot watch {request!r}: {'; '.join(reasons)}.")
    if layers is None:
        taps, more = choose(taps, by_input)
        skipped += more
    if not taps:
        problems = "".join(f"\n  {item.name}: {item.reason}" for item in skipped[:20])
        raise ValueError(
            f"No layer of this model can be watched. Inputs must have the batch first.{problems}"
        )
    scripted = [name for name, _ in model.named_modules() if name not in modules]
    skipped += [Skipped(name, "TorchScript runs no hooks") for name in scripted]
    taps = prune(taps, settings.max_neurons)
    calls = tuple(survey.calls(tap.module) for tap in taps)
    dtype = str(precision(leading_weight(model)))
    plan = Plan(tuple(taps), calls, tuple(skipped), dtype, fingerprint(model), survey.padding)
    return plan, survey.inputs_vary


def _is_weighted(module: nn.Module) -> bool:
    return _channel_axis(module) is not None and not isinstance(module, nn.Embedding)


def _channel_axis(module: nn.Module) -> int | None:
    """Where a layer of a known type keeps its channels, on both sides."""
    if isinstance(module, nn.modules.conv._ConvNd):
        return 1
    linear = hasattr(module, "out_features") or hasattr(module, "nf")  # GPT-2's Conv1D has `nf`
    if linear and (hasattr(module, "weight") or hasattr(module, "qweight")):
        return -1
    return (
        -1
        if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention | nn.Embedding)
        else None
    )


def _match(modules: dict[str, nn.Module], layers: Layers) -> dict[Any, list[str]]:
    """For each name, pattern or type asked for, the modules that it stands for."""
    if layers is None:
        return {}
    requests: dict[Any, list[str]] = {}
    for request in [layers] if isinstance(layers, str | type) else layers:
        if isinstance(request, type):
            found = [name for name, module in modules.items() if isinstance(module, request)]
        elif isinstance(request, str):
            found = (
                [request]
                if request in modules
                else [n for n in modules if n and fnmatchcase(n, request)]
            )
        else:
            raise TypeError(
                f"layers takes names, glob patterns and module types; got {type(request).__name__}."
            )
        if not found:
            near = difflib.get_close_matches(str(request), modules) or list(modules)[1:6]
            raise ValueError(
                f"No layer matches {request!r}. The model has, for example: {', '.join(near)}."
            )
        requests[request] = found
    if not requests:
        raise ValueError("layers is empty. Leave it out to have the layers chosen.")
    return requests


class _Survey:
    """The candidate taps of some modules, as three probing runs show them."""

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        names: list[str],
        by_input: bool,
        batch: Batch,
    ) -> None:
        self.wanted = set(names)
        self.names = [
            name
            for name, m in modules.items()
            if name in self.wanted or _channel_axis(m) is not None
        ]
        self.modules = [modules[name] for name in self.names]
        outputs = set(range(len(self.names)))
        inputs = {slot for slot in outputs if by_input and self.names[slot] in self.wanted}
        self.frames, self.inputs_vary, self.padding = probe(
            model, self.modules, inputs, outputs, batch
        )
        self.frame: ProbeFrame = self.frames[1]
        # Half precision and dynamic quantisation both round a sample differently in each batch.
        self.tolerance = 0.02 if precision(leading_weight(model)).itemsize > 2 else 0.1
        # Channels and their axis, of the typed layers so far.
        self.widths: list[tuple[int, int]] = []

    def calls(self, name: str) -> int:
        return self.frame.calls[self.names.index(name)] + 1

    def taps_and_skipped(self) -> tuple[list[TorchTap], list[Skipped]]:
        taps: list[TorchTap] = []
        skipped: dict[str, str] = {}
        for place, sighting in self.frame.sightings.items():
            name = self.names[place[0]]
            try:
                tap = self._describe(place)
                if (
                    name in self.wanted
                    and not sighting.repeated
                    and not (tap.call == EVERY_CALL and place[1])
                ):
                    taps.append(tap)
            except Unwatchable as reason:
                skipped[name + (f"#{place[1]}" if place[1] else "")] = str(reason)
        for slot, name in enumerate(self.names):
            if slot not in self.frame.calls:
                skipped[name] = NEVER_CALLED
            elif (slot, 0, False) not in self.frame.sightings:
                skipped[name] = "its output is not a floating-point tensor"
        return taps, [
            Skipped(name, why) for name, why in skipped.items() if name.split("#")[0] in self.wanted
        ]

    def _describe(self, place: Place) -> TorchTap:
        slot, call, at_input = place
        if not all(place in frame.sightings for frame in self.frames):
            raise Unwatchable("it runs for some inputs only")
        sighting, module = self.frame.sightings[place], self.modules[slot]
        shape = sighting.sketch.shape
        batch_axis = find_batch_axis(
            [f.sightings[place].sketch for f in self.frames], self.tolerance
        )
        channel_axis = self._channels_of(module, shape, batch_axis, at_input)
        channels = (*shape, 1)[channel_axis]
        positions = math.prod(shape) // (3 * channels)
        pooled = len(shape) > 2 or positions > 1
        if pooled and sighting.masks_to_come and positions == self.frame.masked_length:
            raise Unwatchable("it runs before the padding mask is known")

        name = self.names[slot] or "model"
        calls = self.frame.calls[slot] + 1
        if not pooled and (isinstance(module, nn.RNNCellBase) or calls >= RECURRENT_CALLS):
            call, pooled = EVERY_CALL, True
        elif calls > 1:
            name += f"#{call}"
        masked = (
            not sighting.masks
            or positions in sighting.masks
            or positions == 1
            or call == EVERY_CALL
        )
        return TorchTap(
            name + at_input * " (input)", channels, channels, pooled, "hidden",
            self.names[slot], call, at_input, len(shape), batch_axis, channel_axis, masked,
        )  # fmt: skip

    def _channels_of(
        self, module: nn.Module, shape: tuple[int, ...], batch_axis: int, at_input: bool
    ) -> int:
        """The layer's type tells; failing that, the width of the latest layer whose type did."""
        others = [axis for axis in range(len(shape)) if axis != batch_axis]
        if not others:
            return len(shape)
        typed = _channel_axis(module)
        if typed is not None and typed % len(shape) in others:
            if not at_input:
                self.widths.append((shape[typed], typed))
            return typed % len(shape)
        for width, usual in reversed(self.widths):
            fitting = [axis for axis in others if shape[axis] == width]
            if fitting:
                return fitting[-1 if usual == -1 else 0]
        return others[0] if self.widths and self.widths[-1][1] == 1 else others[-1]
