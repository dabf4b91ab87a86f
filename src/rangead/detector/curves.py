"""A curve for each of several values, made of straight pieces."""

import numpy as np

FAR = 1e30  # the open end of a ramp or an interval


def ramps_through(knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """`[start, low, high or slope; ramp; value]`, for `rule.ramp`, from `[knot, value]` arrays.

    The ramps add up to a curve that is 0 at the first knot and flat past both ends. The knots may
    descend, so a curve can grow outward from its middle, where its precision matters most.
    """
    reach, rise = (np.diff(np.asarray(part, np.float64), axis=0) for part in (knots, heights))
    slope = np.divide(rise, reach, out=np.zeros_like(reach), where=np.abs(reach) > 1e-20)
    return np.array([knots[:-1], reach.clip(-FAR, 0), reach.clip(0, FAR), slope], np.float32)


def no_ramps(size: int) -> np.ndarray:
    return np.zeros((4, 0, size), np.float32)
