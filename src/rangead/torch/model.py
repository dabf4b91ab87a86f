"""Facts about a PyTorch model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rangead.models.batch import Ragged, parts_of
from rangead.support.signatures import parameters_of
from rangead.torch.adapters import forward_of

_unwatched = ContextVar("unwatched", default=False)
is_unwatched = _unwatched.get


@contextmanager
def unwatched() -> Iterator[None]:
    """For passes that a guard makes for itself, which no watch must take for the app's."""
    token = _unwatched.set(True)
    try:
        yield
    finally:
        _unwatched.reset(token)


@contextmanager
def trial() -> Iterator[None]:
    with unwatched(), torch.no_grad():
        yield


def is_cache(value: Any, filled: bool = False) -> bool:
    """Whether it is a language model's memory of earlier tokens."""
    return hasattr(value, "get_seq_length") and not (filled and not value.get_seq_length())


def check_model(model: Any) -> nn.Module:
    """Refuse a model whose hooks would not fire, or whose output depends on the batch."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, a pipeline or the path of an .onnx file; got {type(model).__name__}."
        )
    for name, module in model.named_modules():
        where = f"Module {name!r}" if name else "The model"
        if isinstance(module, nn.DataParallel):
            raise TypeError(f"{where} is a DataParallel, which runs copies of its layers. Use its .module.")
        if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
            raise TypeError(
                f"{where} is compiled, and compiled code skips new hooks. Fit on the plain module, "
                "then call torch.compile(monitor)."
            )
        if module.training:
            raise ValueError(f"{where} is in training mode. Call model.eval() first.")
    return model


def leading_weight(model: nn.Module) -> Tensor:
    """A tensor that follows the model's device and type."""
    weights = chain(model.parameters(), model.buffers())
    return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))


def precision(weight: Tensor) -> torch.dtype:
    """The type that the model computes in right now."""
    device = "cpu" if weight.is_cpu else weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


def positional_names(module: nn.Module) -> list[str]:
    parameters = parameters_of(forward_of(module)).values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def to_numpy(tensor: Tensor | Ragged) -> np.ndarray:
    """Inputs of several sizes are cut to the smallest."""
    if isinstance(tensor, Ragged):
        common = tuple(map(slice, np.min([item.shape for item in tensor.items], axis=0)))
        tensor = torch.stack([item[common] for item in tensor.items])
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def from_numpy(values: np.ndarray, like: Tensor | Ragged) -> Any:
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return Ragged(tensor.to(like.items[0])) if isinstance(like, Ragged) else tensor.to(like)


def float_outputs(output: Any) -> list[np.ndarray]:
    if isinstance(output, Tensor):
        return [to_numpy(output)] if output.is_floating_point() else []
    return [found for part in (parts_of(output) or {}).values() for found in float_outputs(part)]
