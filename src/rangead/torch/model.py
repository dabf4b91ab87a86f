"""Facts about a PyTorch model."""

import hashlib
import inspect
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def check_model(model: Any) -> nn.Module:
    """Refuse a model whose hooks would not fire, or whose output depends on the batch."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module or the path of an .onnx file; got {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript model runs no hooks. Pass the module it was made from, or an ONNX export.")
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


def fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for value in tree_leaves({name: _loaded(model, name, held) for name, held in model.state_dict().items()}):
        if isinstance(value, Tensor):
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            digest.update(str(tuple(value.shape)).encode())
            digest.update(dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _loaded(model: nn.Module, name: str, value: Any) -> Any:
    """Accelerate leaves an offloaded weight on the meta device, and its values with a module's hook."""
    if not (isinstance(value, Tensor) and value.is_meta):
        return value
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hook = getattr(model.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
        for found in getattr(hook, "hooks", [hook]):
            if getattr(found, "weights_map", None) is not None:
                return found.weights_map[".".join(parts[depth:])]
    raise ValueError(f"The weight {name!r} is on the meta device, so it has no values. Load the model first.")


def positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def float_outputs(output: Any) -> list[np.ndarray]:
    leaves = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return [to_numpy(leaf) for leaf in leaves if leaf.is_floating_point()]
