"""The margin of zeros that brings images of several sizes to one size, below and to the right of each."""

import math

import torch
from torch import Tensor

STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)


def image_sizes(images: Tensor) -> Tensor:
    """`[input, height or width]`, from `[input, channel, row, column]`."""
    used = (images != 0).any(dim=1)
    lines = (used.any(dim=axis) for axis in (2, 1))
    return torch.stack([(line * torch.arange(1, 1 + line.shape[1], device=line.device)).amax(1) for line in lines], 1)


def grid_of(padded: tuple[int, ...], positions: int) -> tuple[int, int, int] | None:
    """The stride, rows and columns of a layer with so many positions, for images of the `padded` size."""
    for stride in STRIDES:
        for rounded in (math.ceil, math.floor):
            rows, columns = (rounded(side / stride) for side in padded)
            if rows * columns == positions:
                return stride, rows, columns
    return None


def within(sizes: Tensor, padded: tuple[int, ...], positions: int) -> Tensor | None:
    """`[input, position]`: those that start inside the image."""
    if (grid := grid_of(padded, positions)) is None:
        return None
    rows, columns = (grid[0] * torch.arange(grid[1 + i], device=sizes.device) < sizes[:, i, None] for i in range(2))
    return (rows[:, :, None] & columns[:, None]).flatten(1)
