"""PEFT models, as their merged form would be. An adapter and the layer that it wraps count as one layer."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

PREFIX = "base_model.model"  # what a PeftModel puts before the names of the model that it wraps
_CLASSES = {"BaseTunerLayer", "AuxiliaryTrainingWrapper"}
_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def is_adapter(module: nn.Module) -> bool:
    return any(cls.__name__ in _CLASSES for cls in type(module).__mro__)


def adapters_of(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost ones, by name."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_adapter(module) and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    return found


def wrapped(module: Any) -> nn.Module:
    """The layer under any adapters."""
    while is_adapter(module):
        module = module.base_layer if "base_layer" in module._modules else module.original_module
    return module


def innermost(model: Any) -> Any:
    """The model inside a PeftModel, which gets the same inputs, and is all that `generate` calls."""
    is_peft = any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)
    return model.get_base_model() if is_peft and not model.active_peft_config.is_prompt_learning else model


def forward_of(model: nn.Module) -> Callable[..., Any]:
    """The function whose signature names the model's arguments."""
    return (innermost(model) if type(model).__name__ == "PeftModel" else model).forward


def layer_at(model: nn.Module, name: str) -> nn.Module:
    """By its name with or without the PeftModel around it, which passes unknown names on by itself."""
    return model.get_submodule(name if "base_model" in model._modules else name.removeprefix(PREFIX).lstrip("."))


def switches(adapter: nn.Module) -> dict[str, Any]:
    """What changes an adapter's function without touching a weight."""
    return {name: copy.copy(value) for name, value in vars(adapter).items() if name in _SWITCHES}


def merged(layer: Any) -> nn.Module:
    """A plain layer with the same function. An adapter that cannot be merged stays as it is."""
    if not is_adapter(layer):
        return layer
    twin = copy.deepcopy(layer)
    try:
        with warnings.catch_warnings(action="ignore"):
            if hasattr(twin, "unload_and_optionally_merge_module"):
                return twin.unload_and_optionally_merge_module(not twin.disable_adapters, False, None)
            # As in its forward pass, adapters that were merged stand in for the active ones.
            if twin.disable_adapters:
                twin.unmerge()
            elif not twin.merged:
                twin.merge()
    except NotImplementedError, TypeError, ValueError:
        return layer
    return twin.get_base_layer()
