"""Which values of a model are watched, and how to read them."""

import hashlib
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rangead.core.files import PathLike
from rangead.core.padding import Padding
from rangead.core.taps import Skipped, Tap

EVERY_CALL = -1


@dataclass(frozen=True)
class TorchTap(Tap):
    module: str = ""
    call: int = 0  # which call of the module; EVERY_CALL treats its calls as positions
    at_input: bool = False
    rank: int = 2
    batch_axis: int = 0
    channel_axis: int = 1  # equal to `rank` for a tensor with a single value per position
    masked: bool = True  # false when its positions are known not to be the padded tokens


@dataclass(frozen=True)
class Plan:
    taps: tuple[TorchTap, ...]
    calls: tuple[int, ...]  # for each tap, how often its module runs in a forward pass
    skipped: tuple[Skipped, ...]
    precision: str
    weights: str
    padding: Padding | None = None  # a mask whose name is not a known one

    def check_weights(self, model: nn.Module, path: PathLike) -> None:
        check_model(model)
        if fingerprint(model) != self.weights:
            raise ValueError(
                f"{path} was fitted on other weights than this model's (fingerprint mismatch; it ran in "
                f"{self.precision}). Load the same checkpoint in the same precision, or fit again."
            )


def check_model(model: Any) -> None:
    """Refuse a model whose hooks would not fire, or whose output depends on the batch."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module or the path of an .onnx file; got {type(model).__name__}."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "A TorchScript model runs no hooks. Pass the module it was made from, or an ONNX export."
        )
    for name, module in model.named_modules():
        where = f"Module {name!r}" if name else "The model"
        if isinstance(module, nn.DataParallel):
            raise TypeError(
                f"{where} is a DataParallel, which runs copies of its layers. Use its .module."
            )
        if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
            raise TypeError(
                f"{where} is compiled, and compiled code skips new hooks. Fit on the plain module, "
                "then call torch.compile(monitor)."
            )
        if module.training:
            raise ValueError(f"{where} is in training mode. Call model.eval() first.")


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


def fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for value in tree_leaves(dict(model.state_dict())):
        if isinstance(value, Tensor):
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            digest.update(str(tuple(value.shape)).encode())
            digest.update(dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
