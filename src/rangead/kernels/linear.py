"""Matrix products for use inside kernels.

Unlike BLAS, this skips the zero half of a triangular map, starts no threads of its own, and
gives a row the same bits whatever batch it comes in.
"""

from collections.abc import Sequence

import numpy as np

from rangead.kernels.intrinsics import LANES, STRIP_PANELS, TILE_ROWS, multiply_strip, multiply_tile
from rangead.kernels.threads import kernel

# Rows handled together, so that their values stay in cache from one step to the next.
BLOCK_ROWS = 8 * TILE_ROWS


def stack_padded(arrays: Sequence[np.ndarray], dtype: type, rank: int) -> np.ndarray:
    """Arrays of different shapes as one, padded with zeros, so that a kernel compiles once."""
    shape = np.max([(0,) * rank, *(array.shape for array in arrays)], axis=0)
    size = len(arrays) * int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64  # so that no vector straddles two cache lines
    stacked: np.ndarray = memory[start : start + size].view(dtype).reshape(len(arrays), *shape)
    for slot, array in zip(stacked, arrays, strict=True):
        slot[tuple(map(slice, array.shape))] = array
    return stacked


def pack(matrices: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Cut each matrix into panels of 16 columns, and find each panel's span of non-zero rows."""
    panels, spans = [], []
    for matrix in matrices:
        padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % (STRIP_PANELS * LANES))))
        panels.append(padded.reshape(len(matrix), -1, LANES).transpose(1, 0, 2))
        used = np.count_nonzero(panels[-1], axis=2) > 0
        ends = [used.argmax(axis=1), len(matrix) - used[:, ::-1].argmax(axis=1)]
        spans.append(np.where(used.any(axis=1), ends, [[len(matrix)], [0]]).T)
    return stack_padded(panels, np.float32, 3), stack_padded(spans, np.intp, 2)


@kernel
def scratch(rows: int, columns: int) -> np.ndarray:
    """Room for one block, rounded up to whole tiles."""
    tiles = (min(rows, BLOCK_ROWS) + TILE_ROWS - 1) // TILE_ROWS
    return np.zeros((tiles * TILE_ROWS, columns + STRIP_PANELS * LANES), np.float32)


@kernel
def multiply(
    block: np.ndarray, rows: int, panels: np.ndarray, spans: np.ndarray, columns: int, out: np.ndarray
) -> None:
    """out[:rows, :columns] = block[:rows] @ matrix, for `scratch` arrays and a packed matrix."""
    count = (columns + LANES - 1) // LANES
    if rows == 1:
        for index in range(0, count, STRIP_PANELS):
            first, last = spans[index, 0], spans[index, 1]
            for other in range(index + 1, index + STRIP_PANELS):
                first, last = min(first, spans[other, 0]), max(last, spans[other, 1])
            multiply_strip(block, (0, index), panels, (first, last), out)
        return
    for index in range(count):
        for row in range(0, rows, TILE_ROWS):
            multiply_tile(block, (row, index), panels, (spans[index, 0], spans[index, 1]), out)
