"""Choosing which layers of a model to watch."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from rangead.detector import Skipped
from rangead.fitting import Settings
from rangead.methods import Method
from rangead.models.axes import LOOSE, SELECTED, TIGHT, Unwatchable, find_batch_axis
from rangead.models.batch import LABELS, Batch, find_array
from rangead.models.patches import plan_patches
from rangead.models.plan import EVERY_CALL, ModelTap, Plan, candidates, default_taps, embedding_among, left_out, tap_of
from rangead.torch.adapters import adapters_of, wrapped
from rangead.torch.model import leading_weight, precision
from rangead.torch.probe import Place, Probe
from rangead.torch.weights import adapted_layers, fingerprint

Layers = str | type[nn.Module] | Sequence[str | type[nn.Module]] | None

# A module that runs this often on flat values is stepping through time.
RECURRENT_CALLS = 8


def discover(
    model: nn.Module,
    batch: Batch,
    layers: Layers,
    settings: Settings,
    choose: Callable[[Sequence[ModelTap], Method], list[ModelTap]] = default_taps,
    without: Any = None,
) -> tuple[Plan, bool]:
    """The plan for watching `model`, and whether the batch had different samples."""
    modules = dict(model.named_modules())
    inside = tuple(f"{name}." for name in adapters_of(model))  # merging takes these layers away
    weighted = [n for n, m in modules.items() if _is_weighted(m) and m is not without and not n.startswith(inside)]
    requests = _match(modules, layers)
    names = list(dict.fromkeys(n for found in requests.values() for n in found)) or weighted or [""]
    survey = _Survey(model, modules, set(names), layers is None and settings.method.watches_inputs, batch)
    taps, skipped = survey.taps_and_skipped()
    for request, found in requests.items():
        if not any(tap.place in found for tap in taps):
            reasons = dict.fromkeys(item.reason for item in skipped if item.name.split("#")[0] in found)
            raise ValueError(f"Cannot watch {request!r}: {'; '.join(reasons)}.")
    found_taps = taps
    if layers is None and (possible := candidates(taps, settings.method)):
        taps = choose(possible, settings.method)
        skipped += left_out(possible, taps)
    if not taps:
        problems = "".join(f"\n  {item.name}: {item.reason}" for item in skipped[:20])
        raise ValueError(f"No layer of this model can be watched. Inputs must have the batch first.{problems}")
    given = [name for name, value in batch.arguments.items() if find_array([value]) is not None]
    adapted, patches = adapted_layers(model), None
    if settings.localize:
        if batch.is_ragged:
            raise ValueError("localize=True needs a batch as one tensor. A model that takes a list resizes it unseen.")
        possible = found_taps if layers else candidates(found_taps, settings.method)
        patches = plan_patches(possible, survey.positions, batch.first.shape, layers is not None)
    plan = Plan(
        settings.method.prepare(taps, settings.max_neurons),
        tuple(skipped),
        fingerprint(model, adapted),
        str(precision(leading_weight(model))),
        tuple(name for name in given if name not in LABELS),
        batch.first.ndim,
        adapted,
        patches,
    )
    return plan, survey.probe.inputs_vary


def _is_weighted(module: nn.Module) -> bool:
    return _channel_axis(module) is not None and not isinstance(wrapped(module), nn.Embedding)


def _channel_axis(module: nn.Module) -> int | None:
    """Where a layer of a known type keeps its channels, on both sides."""
    module = wrapped(module)
    if isinstance(module, nn.modules.conv._ConvNd):
        return 1
    linear = hasattr(module, "out_features") or hasattr(module, "nf")  # GPT-2's Conv1D has `nf`
    if linear and (hasattr(module, "weight") or hasattr(module, "qweight")):
        return -1
    channels_last = nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention | nn.Embedding
    return -1 if isinstance(module, channels_last) else None


def _match(modules: dict[str, nn.Module], layers: Layers) -> dict[Any, list[str]]:
    """For each name, pattern or type asked for, the modules that it stands for."""
    if layers is None:
        return {}
    requests: dict[Any, list[str]] = {}
    for request in [layers] if isinstance(layers, str | type) else layers:
        if isinstance(request, type):
            found = [name for name, module in modules.items() if isinstance(module, request)]
        elif isinstance(request, str):
            matching = [name for name in modules if name and fnmatchcase(name, request)]
            found = [request] if request in modules else matching
        else:
            raise TypeError(f"layers takes names, glob patterns and module types; got {type(request).__name__}.")
        if not found:
            near = difflib.get_close_matches(str(request), modules) or list(modules)[1:6]
            raise ValueError(f"No layer matches {request!r}. The model has, for example: {', '.join(near)}.")
        requests[request] = found
    if not requests:
        raise ValueError("layers is empty. Leave it out to have the layers chosen.")
    return requests


class _Survey:
    """The candidate taps of some modules, as three probing runs show them."""

    def __init__(
        self, model: nn.Module, modules: dict[str, nn.Module], wanted: set[str], by_input: bool, batch: Batch
    ) -> None:
        self.modules, self.wanted = modules, wanted
        # The model's own output is looked at too, in case it is an embedding.
        self.ends = by_input and "" in modules.keys() - wanted
        looked_at = wanted | {""} if self.ends else wanted
        self.names = [name for name, m in modules.items() if name in looked_at or _channel_axis(m) is not None]
        self.probe = Probe(model, modules, self.names, wanted if by_input else set(), batch)
        self.frame = self.probe.frames[1]
        self.tolerance = TIGHT if precision(leading_weight(model)).itemsize > 2 else LOOSE
        # Channels and their axis, of the typed layers so far.
        self.widths: list[tuple[int, int]] = []

    def taps_and_skipped(self) -> tuple[list[ModelTap], list[Skipped]]:
        found: dict[Place, tuple[ModelTap, int]] = {}
        skipped: dict[str, str] = {}

        def skip(place: Place, reason: str) -> None:
            skipped[place.module + (f"#{place.call}" if place.call else "")] = reason

        for place, sighting in self.frame.sightings.items():
            try:
                tap, positions = self._describe(place)
                later_step = tap.call == EVERY_CALL and place.call
                if place.module in self.wanted and not sighting.repeated and not later_step:
                    found[place] = tap, positions
                elif self.ends and not place.module and found:
                    known = sighting.sketch.equals(self.frame.sightings[list(found)[-1]].sketch)
                    ends = embedding_among(tap, [tap for tap, _ in found.values()], known)
                    for end in [replace(tap, name="output", role="embedding")] if sighting.is_embedding else ends:
                        found[place] = end, positions
            except Unwatchable as reason:
                skip(place, str(reason))
        self.positions = {tap.name: positions for tap, positions in found.values()}
        masks, taps = self.probe.masks([pair for pair in found.values() if pair[0].pooled]), []
        for place, (tap, _) in found.items():
            mask = masks.get(tap.name)
            if mask and tap.call != EVERY_CALL and mask.module not in self.frame.sightings[place].entered:
                skip(place, "it runs before its padding mask is known")
            else:
                taps.append(replace(tap, mask=mask))
        for name in self.names:
            if name not in self.frame.calls:
                skipped[name] = "never called; a parent may use its weights directly"
            elif Place(name, 0, False) not in self.frame.sightings:
                skipped[name] = "its output is not a floating-point tensor"
        return taps, [Skipped(name, why) for name, why in skipped.items() if name.split("#")[0] in self.wanted]

    def _describe(self, place: Place) -> tuple[ModelTap, int]:
        if not all(place in frame.sightings for frame in self.probe.frames):
            raise Unwatchable("it runs for some inputs only")
        sketches = [frame.sightings[place].sketch for frame in self.probe.frames]
        module, shape, calls = (self.modules[place.module], sketches[1].shape, self.frame.calls[place.module])
        batch_axis = find_batch_axis(sketches, self.tolerance)
        channel_axis = self._channels_of(module, shape, batch_axis, place.at_input)
        tap, positions = tap_of(place.module or "model", place.module, shape, 3, batch_axis, channel_axis)
        if self.probe.is_selected(place, tap.folded):
            raise Unwatchable(SELECTED)
        if not tap.pooled and (isinstance(module, nn.RNNCellBase) or calls >= RECURRENT_CALLS):
            tap, positions = replace(tap, call=EVERY_CALL, pooled=True), calls
        elif calls > 1:
            tap = replace(tap, name=f"{tap.name}#{place.call}", call=place.call)
        name = tap.name + " (input)" * place.at_input
        return replace(tap, name=name, at_input=place.at_input, calls=calls), positions

    def _channels_of(self, module: nn.Module, shape: tuple[int, ...], batch_axis: int, at_input: bool) -> int:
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
