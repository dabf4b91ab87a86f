"""Sharing a budget of neurons or columns among taps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rangead.detector import Tap


def share_out(sizes: Sequence[int], budget: int) -> list[int]:
    """Split a budget evenly; what a small claimant cannot use goes to the larger ones."""
    shares = [0] * len(sizes)
    for done, index in enumerate(np.argsort(sizes, kind="stable")):
        shares[index] = min(sizes[index], budget // (len(sizes) - done))
        budget -= shares[index]
    return shares


def prune[AnyTap: Tap](taps: Sequence[AnyTap], max_neurons: int | None) -> list[AnyTap]:
    """Keep each tap's leading channels.

    Training does not order channels, so these are a fair sample, and the rest is never read.
    """
    if max_neurons is None:
        return list(taps)
    sizes = [tap.width for tap in taps]
    # The last hidden layer is where a new class shows, so it is served first.
    last = max((i for i, tap in enumerate(taps) if tap.role == "hidden"), default=0)
    first_share = min(sizes[last], max_neurons // 3)
    sizes[last] -= first_share
    widths = share_out(sizes, max_neurons - first_share)
    widths[last] += first_share
    return [replace(tap, width=width) for tap, width in zip(taps, widths, strict=True) if width]
