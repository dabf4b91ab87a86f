"""Frames that hand activations, by address, to the fused CPU kernels."""

import numpy as np
import torch
from torch import _C, Tensor, float32, from_numpy, get_num_threads
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rangead.detector import Packed, Report
from rangead.kernels.check import check
from rangead.kernels.judge import conclude_counts
from rangead.kernels.memory import BFLOAT16, FLOAT32, address_of
from rangead.kernels.packing import report_buffer
from rangead.kernels.pool import pool
from rangead.models.plan import ModelTap
from rangead.torch.frames import TapFrame, Wiring, moved

_KINDS: dict[torch.dtype, np.generic] = {float32: FLOAT32, torch.bfloat16: BFLOAT16}


def is_transformed() -> bool:
    """Whether torch is tracing, faking or transforming operations, and so must see ours too."""
    return bool(
        is_compiling()
        or _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or (_C._len_torch_function_stack() and get_proxy_mode())
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a pass from this input leaves its activations in this process's memory."""
    return tensor.is_cpu and type(tensor) is Tensor and not is_transformed()


class PoolingFrame(TapFrame):
    def __init__(self, wiring: Wiring, rows: int) -> None:
        TapFrame.__init__(self, wiring, rows)
        self.values = np.empty((rows, wiring.layout.size), np.float32)
        self.address = address_of(self.values)

    def take(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
        rows, channels, sizes = self.rows, tap.channels, value.shape
        positions = sizes.numel() // (rows * channels)
        if (
            tap.channel_axis == 1
            and not tap.batch_axis
            and (mask is None or sizes[0] == rows)
            and value.is_contiguous()
        ):
            outer = sizes[0] // rows
            value, shape = _readable(value), (rows, outer, channels, positions // (outer or 1))
        else:  # no copy when the channels are adjacent in memory, as in a transformer
            if tap.batch_axis or tap.channel_axis != len(sizes) - 1:
                value = moved(tap, value)
            value, shape = _readable(value), (rows, positions, channels, 1)
        kept = 0
        if mask is not None:
            if not (mask.is_cpu and mask.shape == (rows, positions) and mask.is_contiguous()):
                mask = mask.cpu().expand(rows, positions).contiguous()
            kept = mask.data_ptr()
        kind, columns = _KINDS[value.dtype], self.wiring.columns[index]
        pool(kind, value.data_ptr(), shape, kept, self.address, columns, get_num_threads)

    def report(self, packed: Packed) -> Report[Tensor]:
        return packed.judge(
            self.values, get_num_threads, from_numpy, self.lengths().numpy() if packed.by_length else None
        )


class CountingFrame(TapFrame):
    """For a count with nothing to pool: each layer is checked where it lies."""

    def __init__(self, wiring: Wiring, rows: int, packed: Packed) -> None:
        TapFrame.__init__(self, wiring, rows)
        self.packed, self.buffer = packed, report_buffer(rows, packed.layers)
        self.address = self.buffer.buffer_info()[0]

    def take(self, index: int, tap: ModelTap, value: Tensor, mask: Tensor | None) -> None:
        value, packed = _readable(moved(tap, value) if tap.batch_axis else value), self.packed
        if value.numel() != self.rows * tap.channels:
            raise RuntimeError(f"{tap.name} gave shape {tuple(value.shape)}, with positions that it had not at fit.")
        check(
            _KINDS[value.dtype], value.data_ptr(), self.rows, tap.channels, packed.borders[index],
            tap.width, self.address, index, packed.layers, get_num_threads,
        )  # fmt: skip

    def report(self, packed: Packed) -> Report[Tensor]:
        conclude_counts(self.address, self.rows, packed.layers, *packed.for_counts)
        return Report.packed(self.buffer, self.rows, packed.layers, from_numpy)


def _readable(value: Tensor) -> Tensor:
    """Plain, contiguous, of a known kind and in this process's memory, as a kernel assumes."""
    if _C._are_functorch_transforms_active():
        raise RuntimeError("A watched layer ran inside the model's own vmap or grad. Name other layers in layers=.")
    if type(value) is Tensor and value.dtype in _KINDS and value.is_cpu and value.is_contiguous() and value.data_ptr():
        return value
    return torch.empty(value.shape, dtype=float32, device="cpu").copy_(value.detach())
