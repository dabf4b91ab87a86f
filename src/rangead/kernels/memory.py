"""Arrays by address, for the kernels that hooks call.

A hook runs with cold caches, where handing Numba an array takes longer than checking it. The
caller vouches that the memory is contiguous, of the right type and size, and alive for the call.
"""

from typing import Any

import numpy as np
from numba.np.numpy_support import carray

from rangead.kernels.intrinsics import pointer
from rangead.kernels.packing import PACKING
from rangead.kernels.threads import inline_kernel, kernel

_COUNT, _SCORE, _P_VALUE, _FRACTION, _LAYERS, _FLAGS = (start for _, start, _ in PACKING.values())
# How an activation is stored. Numba compiles a kernel for each type that it is handed.
FLOAT32, BFLOAT16 = np.float32(0), np.uint16(0)


@kernel
def address_of(array: np.ndarray) -> int:
    """Several times quicker than `array.ctypes` outside a kernel."""
    return array.ctypes.data


@inline_kernel
def floats(address: int, shape: Any) -> Any:
    return carray(pointer(address), shape, np.float32)


@inline_kernel
def activations(address: int, shape: Any, kind: Any) -> Any:
    """Their elements are read with `number`."""
    return carray(pointer(address), shape, type(kind))


@inline_kernel
def integers(address: int, shape: Any) -> Any:
    return carray(pointer(address), shape, np.int64)


@inline_kernel
def flags(address: int, shape: Any) -> Any:
    return carray(pointer(address), shape, np.bool_)


@kernel
def checksum(addresses: np.ndarray) -> int:
    """Of the four bytes at each."""
    total = 0
    for address in addresses:
        total = 31 * total + carray(pointer(address), 1, np.int32)[0]
    return total


@inline_kernel
def report_fields(address: int, rows: int, layers: int) -> Any:
    """The fields in a `report_buffer`, in a Report's order."""
    return (
        floats(address + _SCORE * rows, rows),
        floats(address + _P_VALUE * rows, rows),
        flags(address + (_FLAGS + 4 * layers) * rows, rows),
        integers(address + _COUNT * rows, rows),
        floats(address + _FRACTION * rows, rows),
        floats(address + _LAYERS * rows, (rows, layers)),
    )
