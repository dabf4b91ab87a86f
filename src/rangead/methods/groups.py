"""Splitting normal rows into groups of near neighbours, by a few steps of k-means."""

import numpy as np

# A row that comes this often is no one's own. Rarer ones count once, so no group is one row's copies.
FREQUENT_COUNT = 20
FEWEST_STEPS, GROUPS_PER_STEP = 3, 80  # more groups take longer to settle


def find_groups(values: np.ndarray, most: int, fewest_rows: int, random: np.random.Generator) -> np.ndarray:
    """Each row's group. A smaller one would be a stored row, or a nest of anomalies, so it goes."""
    weights = weights_of(values, random)
    means = _starts(values, int(np.clip(weights.sum() / (1.5 * fewest_rows), 1, most)), random)
    for left in reversed(range(max(FEWEST_STEPS, most // GROUPS_PER_STEP))):
        closeness = values @ means.T
        closeness += bias_of(means)
        groups = closeness.argmax(axis=1)
        if not left:
            sizes = np.bincount(groups, weights, len(means)).round()
            large = np.flatnonzero(sizes >= min(fewest_rows, sizes.max()))
            homeless = np.flatnonzero(~np.isin(groups, large))
            groups[homeless] = large[closeness[np.ix_(homeless, large)].argmax(axis=1)]
        groups = np.unique(groups, return_inverse=True)[1]
        means = group_means(values, groups)
    return groups


def weights_of(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Copies of a row share one unit, unless it is frequent."""
    marks = values @ random.standard_normal(values.shape[1], np.float32)
    _, rows, copies = np.unique(marks, return_inverse=True, return_counts=True)
    return np.where(copies < FREQUENT_COUNT, 1 / copies, 1)[rows]


def _starts(values: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """k-means++, several at a time. Far rows are likelier, since rare normal kinds need groups of their own."""
    squares, distances = np.einsum("ij,ij->i", values, values), np.full(len(values), np.inf)
    chosen = new = random.integers(len(values), size=1)
    while len(chosen) < count:
        nearest = (squares[new, None] - 2 * values[new] @ values.T).min(axis=0)
        distances = np.minimum(distances, np.maximum(squares + nearest, 1e-20))
        wanted = min(count - len(chosen), 1 + len(chosen) // 3)
        # The first to finish a race with exponential times are a weighted sample.
        new = np.argpartition(random.exponential(size=len(values)) / distances, wanted - 1)[:wanted]
        chosen = np.append(chosen, new)
    return values[chosen]


def bias_of(means: np.ndarray) -> np.ndarray:
    """With this added, the nearest mean has the highest product."""
    return np.asarray(-0.5 * (means * means).sum(axis=1), np.float32)


def group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    from scipy.sparse import csc_array

    weights = (1 / np.bincount(groups)[groups]).astype(np.float32)
    return np.asarray(csc_array((weights, groups, np.arange(1 + len(groups)))) @ values)
