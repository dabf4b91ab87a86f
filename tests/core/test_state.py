import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rangead.core.settings import Settings
from rangead.core.state import FitState


def fitted(rows, shards, max_rows):
    states = [
        FitState(rows.shape[1], Settings(max_rows=max_rows), shard) for shard in range(shards)
    ]
    for state, part in zip(states, np.array_split(rows, shards), strict=True):
        state.add(part)
    for state in states[1:]:
        states[0].merge(pickle.loads(pickle.dumps(state)))
    return states[0]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(1, 3000),
    st.integers(1, 7),
    st.sampled_from([0, 0.001, 0.04]),
    st.sampled_from([50, 5000]),
)
def test_quantiles_are_exact_within_the_budget_or_the_kept_extremes(count, shards, tail, max_rows):
    rows = np.random.default_rng(count).standard_normal((count, 3), np.float32)
    state = fitted(rows, shards, max_rows)
    held = state.shuffled()[: min(count - 1, 10)].copy()
    rest = rows[~np.isin(rows[:, 0], held[:, 0])]
    np.testing.assert_allclose(
        state.quantiles(tail, len(held)), np.quantile(rest, [tail, 1 - tail], axis=0), atol=1e-6
    )


@pytest.mark.parametrize("shards", [1, 7])
def test_error_past_the_budget_is_the_stated_one(shards):
    rows = np.sort(np.random.default_rng(0).random((40_000, 50), np.float32), axis=0)
    rows = np.column_stack([np.roll(rows[:, i], 800 * i) for i in range(50)])
    state = fitted(rows, shards, 4000)
    state.shuffled()
    error = state.quantiles(0.01) - [[0.01], [0.99]]
    assert np.sqrt((error**2).mean()) < 1.3 * np.sqrt(0.01 * 0.99 / 4000)
