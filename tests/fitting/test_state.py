import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rangead.fitting.sample import Sample, random_keys
from rangead.fitting.state import FitState


def fitted(rows, shards, max_rows):
    states = [FitState(rows.shape[1], max_rows, 0) for _ in range(shards)]
    for state, part in zip(states, np.array_split(np.arange(len(rows)), shards), strict=True):
        state.add(rows[part], part)
    for state in states[1:]:
        states[0].merge(pickle.loads(pickle.dumps(state)))
    return states[0]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 7), st.sampled_from([0, 0.001, 0.04]), st.sampled_from([50, 5000]))
def test_quantiles_are_exact_within_the_budget_or_the_kept_extremes(count, shards, tail, max_rows):
    rows = np.random.default_rng(count).standard_normal((count, 3), np.float32)
    state = fitted(rows, shards, max_rows)
    state.shuffled()
    np.testing.assert_allclose(state.quantiles(tail), np.quantile(rows, [tail, 1 - tail], axis=0), atol=1e-6)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 2000), st.integers(1, 300), st.integers(1, 5), st.integers(1, 40))
def test_a_sample_has_the_lowest_keys_and_releases_all_others(count, size, shards, batches):
    numbers, released, samples = np.arange(count), [], [Sample(size, 7) for _ in range(shards)]

    def release(part, _):
        released.extend(part)

    for sample, shard in zip(samples, np.array_split(numbers, shards), strict=True):
        for batch in np.array_split(shard, batches):
            sample.add(batch, batch, release)
    for other in samples[1:]:
        samples[0].merge(other, release)
    samples[0].shrink(size, release)
    kept = samples[0].whole(np.concatenate)[0].tolist()
    assert kept == sorted(np.argsort(random_keys(numbers, 7))[:size])
    assert sorted(kept + released) == numbers.tolist()


@pytest.mark.parametrize("shards", [1, 7])
def test_error_past_the_budget_is_the_stated_one(shards):
    rows = np.sort(np.random.default_rng(0).random((40_000, 50), np.float32), axis=0)
    rows = np.column_stack([np.roll(rows[:, i], 800 * i) for i in range(50)])
    state = fitted(rows, shards, 4000)
    state.shuffled()
    error = state.quantiles(0.01) - [[0.01], [0.99]]
    assert np.sqrt((error**2).mean()) < 1.3 * np.sqrt(0.01 * 0.99 / 4000)
