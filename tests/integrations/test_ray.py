"""On a real local cluster of two nodes."""

import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from models import assert_same_report
from samples import orders, stores
from test_examples import RELEASED, ROOT, run_page
from torch import nn

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        # Loopback only, and no usage reports.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        node = {"num_cpus": 1, "object_store_memory": 300 * 2**20}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        ray.init(cluster.address)
        assert [found["NodeManagerAddress"] for found in ray.nodes()] == ["127.0.0.1"] * 2
        yield ray
        ray.shutdown()
        cluster.shutdown()


def test_shards_merge_into_the_single_process_fit_and_actors_score(ray):
    from rangead.integrations.ray import score

    model, rows = (nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).eval(), torch.randn(2100, 8))
    options = {"method": "paper", "calibration": rows[:200], "max_rows": 500}
    alone = rangead.fit(model, rows, **options)
    for shards in (1, 2, 7):
        dataset = ray.data.from_numpy(np.array_split(rows.numpy(), 7))
        merged = rangead.fit(model, dataset, shards=shards, **options)
        np.testing.assert_allclose(merged.ranges["0"], alone.ranges["0"], atol=1e-5)
    scored = score(merged, dataset, workers=1).take_batch(2100)
    assert scored["score"].tolist() == merged.score(scored["data"]).score.tolist()


def test_a_table_fits_and_a_killed_worker_loses_no_row(ray, tmp_path, monkeypatch):
    from rangead.integrations import ray as bridge

    monkeypatch.setattr("rangead.tables.fitting.SAMPLE_ROWS", 1000)
    table = orders(4000)
    dataset = ray.data.from_arrow([part.to_arrow() for part in table.iter_slices(500)])
    detector = rangead.RangeAD(random_state=0).fit(dataset, "express")
    assert detector.detector.rows == 4000 - 800
    assert detector.report(orders(2000, seed=1).drop("express")).is_anomaly.mean() < 0.03

    class Dying(bridge._TableScorer):
        def __call__(self, batch):
            if batch["order_id"][0].as_py() == 2000 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), 9)
            return super().__call__(batch)

    monkeypatch.setattr(bridge, "_TableScorer", Dying)
    scored = pl.from_pandas(bridge.score(detector, dataset, batch_size=500).to_pandas()).sort("order_id")
    assert (tmp_path / "died").exists()
    assert scored["order_id"].to_list() == list(range(4000))
    assert scored["score"].to_list() == detector.report(table.drop("express")).score.tolist()


def test_the_command_scores_a_folder(ray, cli):
    Path("in[2024]").mkdir()
    for seed in range(3):
        orders(300, seed).write_parquet(f"in[2024]/{seed}.parquet")
    cli("fit", "in[2024]", "-o", "guard")
    assert "of 900 rows" in cli("score", "guard", "in[2024]", "-o", "out", "--ray").err
    cli("score", "guard", "in[2024]", "-o", "single.parquet")
    assert pl.read_parquet("out").sort("order_id").equals(pl.read_parquet("single.parquet"))


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.thorough), {"contamination": 0.1}])
def test_a_table_fits_to_the_same_bits_as_on_one_machine(ray, options):
    table = orders(3000)
    dataset = ray.data.from_arrow([part.to_arrow() for part in table.iter_slices(700)]).map_batches(
        lambda rows: rows, batch_format="pyarrow"
    )
    together = rangead.RangeAD(random_state=0, **options).fit(dataset, "express")
    alone = rangead.RangeAD(random_state=0, **options).fit(table.drop("express"), table["express"])
    assert together.summary() == alone.summary()
    assert_same_report(*(guard.report(table.drop("express")) for guard in (together, alone)), 0)


def test_workers_fit_and_score_under_the_callers_autocast(ray):
    from rangead.integrations.ray import score

    model, rows = (nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).eval(), torch.randn(640, 8))
    dataset = ray.data.from_numpy(np.array_split(rows.numpy(), 5))
    with torch.autocast("cpu"):
        together, alone = rangead.fit(model, dataset, shards=2), rangead.fit(model, rows)
        expected = alone.score(rows)
        assert_same_report(together.score(rows), expected)
    scored = score(together, dataset, workers=1).take_batch(640)
    np.testing.assert_allclose(np.sort(scored["score"]), np.sort(expected.score), atol=1e-3)


@pytest.mark.parametrize(
    "page", [pytest.param(ROOT / "docs" / "ray.md", marks=pytest.mark.thorough), RELEASED / "ray" / "ray.md"]
)
def test_the_docs(page, ray, cli):
    assert run_page(page, cli)


def test_a_fleet_is_spread_over_the_workers(ray):
    from rangead.integrations.ray import score

    log = stores(9, levels=range(50, 60)).with_row_index("row")
    dataset = ray.data.from_arrow(
        [part.to_arrow() for part in log.sample(fraction=1, shuffle=True, seed=0).iter_slices(800)]
    )
    guard = rangead.SeriesDetector("time", by="store", ignore=["row"]).fit(dataset)
    scored = pl.DataFrame(score(guard, dataset).take_all()).sort("row")
    assert scored["score"].to_list() == guard.report(log).score.tolist()
