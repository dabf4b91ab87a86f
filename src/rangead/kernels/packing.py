"""The one buffer that the kernels fill: making six arrays takes longer than checking a small model."""

from array import array

import numpy as np

type Buffer = array[int]
# A field's type, and where it starts: in bytes for each input, and further ones for each layer.
PACKING = {
    "count": (np.int64, 0, 0),
    "score": (np.float32, 8, 0),
    "p_value": (np.float32, 12, 0),
    "fraction": (np.float32, 16, 0),
    "layer_fraction": (np.float32, 20, 0),
    "is_anomaly": (np.bool_, 20, 4),
}
_ZERO = array("B", [0])


def report_buffer(rows: int, layers: int) -> Buffer:
    """Zeros. Unlike NumPy's arrays, these tell their address at once, by `buffer_info()[0]`."""
    return _ZERO * (rows * (21 + 4 * layers))
