"""Moving values from one grid of positions to another, for NumPy arrays, torch tensors and ONNX symbols."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

REACH = 2.6  # in standard deviations; past it a weight is under 4% of the middle one


class Grids:
    """`xp` is the array namespace, and `steps(n)` counts to n in floats. A size may be a symbol."""

    def __init__(self, xp: Any, steps: Callable[[Any], Any]) -> None:
        self.xp, self.steps = xp, steps

    def resampled(
        self, values: Any, old: Sequence[Any], new: Sequence[Any], channels: int, blur: float, fades: bool = False
    ) -> Any:
        """`[input, position, channel]` as Gaussian means, whose deviation is `blur` of the old steps.

        If it `fades`, zeros lie past the edges. Otherwise a mean there is over fewer values.
        """
        for axis in reversed(range(len(old))):
            near, weights = self.window(old[axis], new[axis], blur, fades)
            lines = self.xp.reshape(values, [-1, old[axis], math.prod(new[axis + 1 :]) * channels])
            values = weights @ lines[:, near]
        return self.xp.reshape(values, [-1, math.prod(new), channels])

    def window(self, old: Any, new: Any, blur: float, fades: bool) -> tuple[Any, Any]:
        """For each new step, the old ones near it and their weights. A full matrix would grow with the square."""
        xp, reach = self.xp, math.ceil(REACH * blur)
        centres = ((self.steps(new) + 0.5) * old / new - 0.5)[:, None]
        near = centres // 1 + (self.steps(2 * reach) - (reach - 1))
        inside, apart = (near >= 0) & (near < old), (near - centres) / blur
        bell = xp.exp(-0.5 * apart * apart)
        weights = xp.where(inside, bell, 0.0)
        weights = weights / xp.sum(bell if fades else weights, axis=1)[:, None]
        return xp.asarray(xp.where(inside, near, 0.0), dtype=xp.int64), weights[:, None]


NUMPY_GRIDS = Grids(np, partial(np.arange, dtype=np.float32))
NUMPY_GRIDS.window = lru_cache(64)(NUMPY_GRIDS.window)  # type: ignore[method-assign]
