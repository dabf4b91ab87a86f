"""Making room in a fitted Detector for more normal rows, without the rows that it learnt from.

Intervals only ever widen and groups only come, so the earlier rows score as they did, or a little lower.
"""

from dataclasses import replace

import numpy as np

from rangead.detector import Detector, View
from rangead.kernels.penalties import bent
from rangead.methods.auto import PROTOTYPES
from rangead.methods.columns import with_counts_of, with_favourites_of, with_tails_of
from rangead.methods.groups import bias_of, find_groups, group_means, weights_of
from rangead.methods.views import (
    FEWEST_GROUP_ROWS,
    FEWEST_PROTOTYPE_ROWS,
    HALF_WIDTH,
    MOST_GROUPS,
    PRIOR_ROWS,
    gather,
    group_intervals,
)

GAIN = 0.9  # new rows get a group if it would cut a further one's squared distance to under this share
# However often a guard is extended, a view keeps at most so many groups: decorrelated ones, and any others.
MOST_MAPPED, MOST_PLAIN = 2 * MOST_GROUPS, 3 * PROTOTYPES
_BY_COLUMN = dict(tails=with_tails_of, favourites=with_favourites_of, counts=with_counts_of)


def extended(
    detector: Detector,
    rows: np.ndarray,
    unusual: np.ndarray,
    share: float,
    borders: np.ndarray,
    random: np.random.Generator,
) -> Detector:
    """The `rows` are this `share` of the normal data from now on, and ask for these `borders`.

    Only those that are `unusual` get groups. Groups for the others would lower the earlier rows' scores unseen.
    """
    low, high = detector.borders
    wider = np.array([np.minimum(low, borders[0]), np.maximum(high, borders[1])], np.float32)
    scale = 1 / (1 / detector.scale + np.abs(wider - detector.borders)) if detector.fused else detector.scale
    views = tuple(_extended_view(view, rows, unusual, share, random) for view in detector.views)
    return replace(detector, borders=wider, scale=scale, views=views)


def _extended_view(
    view: View, rows: np.ndarray, unusual: np.ndarray, share: float, random: np.random.Generator
) -> View:
    rows = rows if view.kind in _BY_COLUMN else rows[unusual]
    if view.kind == "fixed" or not len(rows):  # the fusion sees to it
        return view
    values = gather(rows, view.runs, bool(view.length_floor), view.origin)
    if view.kind in _BY_COLUMN:
        return _BY_COLUMN[view.kind](view, np.sort(values, axis=0), share)
    values = (bent(values, view.ramps) if view.ramps.size else values) - view.centre
    return _with_groups(view, values @ view.matrix[:, : view.mapped] if view.mapped else values, random)


def _with_groups(view: View, points: np.ndarray, random: np.random.Generator) -> View:
    means, reach, mapping = (view.low + view.high) / 2, (view.high - view.low) / 2, view.matrix[:, : view.mapped]
    offsets = points - means[(points @ means.T + view.bias).argmax(axis=1)]
    are_few = view.mapped and view.kind == "groups"
    limits = (MOST_GROUPS, FEWEST_GROUP_ROWS) if are_few else (PROTOTYPES, FEWEST_PROTOTYPE_ROWS)
    groups = find_groups(points, *limits, random)
    sizes = np.bincount(groups, weights_of(points, random)).round()
    within = points - group_means(points, groups)[groups]
    after, before = (np.bincount(groups, np.einsum("ij,ij->i", part, part)) for part in (within, offsets))
    novel = ((sizes >= FEWEST_PROTOTYPE_ROWS) & (after * (sizes + 1) < GAIN * before * (sizes - 1)))[groups]
    if not novel.any():
        return view
    points, groups = points[novel], np.unique(groups[novel], return_inverse=True)[1]
    ties = view.bias - bias_of(means)
    width = HALF_WIDTH if view.squared else 2 * HALF_WIDTH
    middles, _, _, tops = group_intervals(points, groups, width, PRIOR_ROWS, random)
    means, reach = np.vstack([means, middles]), np.vstack([reach, tops - middles + reach.min()], dtype=np.float32)
    low, high = _fewer(means - reach, means + reach, MOST_MAPPED if are_few else MOST_PLAIN)
    means = (low + high) / 2
    matrix = np.hstack([mapping, mapping @ means.T]) if view.mapped else np.ascontiguousarray(means.T)
    return replace(view, matrix=matrix, bias=bias_of(means) + np.resize(ties, len(means)), low=low, high=high)


def _fewer(low: np.ndarray, high: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The two nearest groups become one that covers both, until `most` are left."""
    while len(low) > most:
        means = (low + high) / 2
        closeness = means @ means.T + bias_of(means) + bias_of(means)[:, None]
        np.fill_diagonal(closeness, -np.inf)
        pair = list(np.unravel_index(closeness.argmax(), closeness.shape))
        low[pair[0]], high[pair[0]] = low[pair].min(axis=0), high[pair].max(axis=0)
        low, high = np.delete(low, pair[1], axis=0), np.delete(high, pair[1], axis=0)
    return low, high
