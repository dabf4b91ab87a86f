"""Whether a model still has the weights that a guard was fitted on."""

import hashlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rangead.fitting.sample import random_keys
from rangead.kernels.memory import checksum
from rangead.models.plan import Adapted, Plan
from rangead.torch.adapters import adapters_of, layer_at, merged, switches

# Merging rounds a weight, so an adapted layer is compared by so many random sums of its entries.
SUMS, LEAST_ROUNDING = 16, 2e-6
SPOTS = np.array([0, 0.37, 0.71, 1])  # where each weight is read on every call, as shares of its size
_VERSION = attrgetter("_version")


class NoValuesError(ValueError):
    """A weight is on the meta device."""


def fingerprint(model: nn.Module, adapted: Sequence[Adapted] | None = None) -> str:
    """Of all but the `adapted` layers, with any other adapters merged. With None, of the weights as they are stored."""
    digest = hashlib.sha256()
    for value in _weights(model, adapted):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        digest.update(str(tuple(value.shape)).encode())
        digest.update(dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def adapted_layers(model: nn.Module) -> tuple[Adapted, ...]:
    return tuple(Adapted(name, *_sums(layer)) for name, layer in adapters_of(model).items())


def has_weights(model: nn.Module, plan: Plan) -> bool:
    try:
        found = [(known, _sums(layer_at(model, known.name))[0]) for known in plan.adapted or ()]
    except AttributeError:  # it has no such layer
        return False
    alike = all(len(sums) == len(known.sums) and (sums - known.sums).std() <= known.rounding for known, sums in found)
    return alike and fingerprint(model, plan.adapted) == plan.weights


class Tripwire:
    """Tells in microseconds that a model may have changed. Comparing its weights takes far longer."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # Accelerate swaps an offloaded weight in and out on every pass.
        held: list[Any] = [m._parameters for m in modules if not any(map(_is_meta, m._parameters.values()))]
        held += [module._buffers for module in modules if isinstance(module, nn.modules.batchnorm._NormBase)]
        self.tables: list[dict[str, Any]] = [*filter(None, (*held, *(module._modules for module in modules)))]
        self.copies = list(map(dict, self.tables))
        self.adapters = [(vars(layer).items(), switches(layer).items()) for layer in adapters_of(model).values()]
        tensors = [value for table in held for value in table.values() if value is not None]
        # torch counts the in-place changes of each tensor, except those through `.data`.
        self.counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self.changes = sum(map(_VERSION, self.counted))
        self.plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided]
        self.addresses = list(map(Tensor.data_ptr, self.plain))
        # Those are seen in a few values of each weight. Reading them from a GPU would wait for it.
        readable = [t.untyped_storage() for t in self.plain if t.is_cpu and t.untyped_storage().nbytes() >= 4]
        spots = [memory.data_ptr() + 4 * (SPOTS * (memory.nbytes() // 4 - 1)).astype(int) for memory in readable]
        self.memories, self.spots = readable, np.array(spots, np.int64).ravel()
        self.checksum = checksum(self.spots)

    def is_intact(self) -> bool:
        try:
            same = self.tables == self.copies
        except RuntimeError:  # a tensor was swapped, and comparing the two gave no single answer
            return False
        return (
            same
            and sum(map(_VERSION, self.counted)) == self.changes
            and list(map(Tensor.data_ptr, self.plain)) == self.addresses
            and checksum(self.spots) == self.checksum
            and (not self.adapters or all(now >= then for now, then in self.adapters))
        )


def _is_meta(weight: Tensor | None) -> bool:
    return weight is not None and weight.is_meta


def _weights(model: nn.Module, adapted: Sequence[Adapted] | None) -> Iterator[Tensor]:
    apart = {id(layer_at(model, known.name)) for known in adapted or ()}
    replaced: dict[str, Any] = {} if adapted is None else adapters_of(model)
    replaced |= {name: None for name, module in model.named_modules(remove_duplicate=False) if id(module) in apart}
    for name, value in model.state_dict().items():
        parts = name.split(".")
        owners = (".".join(parts[:depth]) for depth in range(1, len(parts))) if replaced else ()
        if (owner := next((owner for owner in owners if owner in replaced), None)) is None:
            value = _loaded(model, name, value)
        else:  # its merged weights stand in the place of its first one
            layer, replaced[owner] = replaced[owner], None
            value = None if layer is None else merged(layer).state_dict()
        yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def _sums(layer: nn.Module) -> tuple[np.ndarray, float]:
    """Sums with fixed random signs, and how far rounding can move them."""
    sums, rounding = np.zeros(SUMS), 0.0
    for index, weight in enumerate(_weights(merged(layer), None)):
        values = weight.detach().cpu().double().reshape(len(weight) if weight.ndim else 1, -1).numpy()
        keys = (random_keys(np.arange(size * SUMS), index + side) for side, size in enumerate(values.shape))
        rows, columns = (np.where(part >> np.uint64(63), 1.0, -1.0).reshape(-1, SUMS) for part in keys)
        sums += (rows * (values @ columns)).sum(axis=0)
        precision = torch.finfo(weight.dtype).eps if weight.is_floating_point() else 0
        rounding += max(0.75 * precision, LEAST_ROUNDING) * float(np.linalg.norm(values))
    return sums, rounding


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
    raise NoValuesError(f"The weight {name!r} is on the meta device, so it has no values. Load the model first.")
