"""VUS-PR, the measure of TSB-AD (Liu and Paparrizos, 2024): average precision, averaged over tolerances in time."""

import numpy as np

THRESHOLDS = 250


def vus_pr(scores: np.ndarray, labels: np.ndarray, widest: int) -> float:
    """A flag near an event earns a share of a hit, and recall is scaled by the share of events that get a flag."""
    order, edges = np.argsort(-scores, kind="stable"), np.diff(labels.astype(int), prepend=0, append=0)
    starts, ends = np.flatnonzero(edges > 0), np.flatnonzero(edges < 0) - 1
    cuts = scores[order][np.linspace(0, len(scores) - 1, THRESHOLDS).astype(int)]
    flagged = np.searchsorted(-scores[order], -cuts, "right")
    hits, areas = labels[order].cumsum()[flagged - 1], []
    for width in range(widest + 1):
        reach = width // 2
        ramp, credit = np.sqrt(1 - np.arange(1, reach + 1) / max(width, 1)), np.zeros(len(scores) + 2 * reach)
        for start, end in zip(starts, ends, strict=True):
            credit[start : start + reach] += ramp[::-1]
            credit[end + reach + 1 : end + 2 * reach + 1] += ramp
        near = (np.minimum(credit[reach : reach + len(scores)], 1) * ~labels)[order].cumsum()[flagged - 1]
        # Events whose tolerances overlap are one.
        apart = np.flatnonzero(starts[1:] - ends[:-1] > 2 * reach)
        events = zip(starts[[0, *apart + 1]], ends[[*apart, -1]], strict=True)
        peaks = np.array([scores[max(0, start - reach) : end + reach + 1].max() for start, end in events])
        recall = np.minimum((hits + near) / (labels.sum() + near / 2), 1) * (peaks >= cuts[:, None]).mean(axis=1)
        areas.append(np.diff(recall, prepend=0) @ ((hits + near) / flagged))
    return float(np.mean(areas))
