"""PyTorch monitors and table detectors as ONNX graphs."""

from datetime import datetime

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
import timm
import torch
from models import cnn, hugging_face, mlp, texts
from samples import changed, orders

import rangead

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Left out column")


def run(path, feed):
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def assert_agrees(outputs, report):
    report = report.numpy()
    np.testing.assert_allclose(outputs["score"], report.score, rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(outputs["p_value"], report.p_value, atol=0.03)
    assert outputs["is_anomaly"].tolist() == report.is_anomaly.tolist()


def swin():
    return timm.models.SwinTransformer(
        img_size=16, patch_size=2, window_size=4, embed_dim=8, depths=(1,), num_heads=(1,), num_classes=3
    ).eval()


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (mlp, (8,), {}),
        (mlp, (8,), {"method": "paper"}),
        (cnn, (3, 6, 6), {"max_neurons": 24}),
        (cnn, (3, 6, 6), {"method": "paper"}),
        (swin, (3, 16, 16), {"layers": "*.qkv"}),
    ],
)
def test_exported_at_batch_two_runs_any_batch(make, shape, options, tmp_path):
    monitor = rangead.fit(make(), torch.randn(300, *shape), **options)
    monitor.export_onnx(tmp_path / "guarded.onnx", torch.randn(2, *shape))
    assert b"site-packages" not in (tmp_path / "guarded.onnx").read_bytes()
    x = torch.randn(7, *shape)
    x[4] += 30
    x[5].view(-1)[3], x[6].view(-1)[3] = torch.nan, -torch.inf
    for batch in (x, x[:1], x[5:6]):
        outputs, (expected, report) = (
            run(tmp_path / "guarded.onnx", {"x" if make is swin else "input": batch.numpy()}),
            monitor(batch),
        )
        assert list(outputs) == ["output", "score", "p_value", "is_anomaly"]
        sound = batch.flatten(1).isfinite().all(dim=1).numpy()
        np.testing.assert_allclose(outputs["output"][sound], expected.detach().numpy()[sound], atol=1e-4)
        assert_agrees(outputs, report)


def test_any_length_and_padding(method, tmp_path):
    monitor = rangead.fit(hugging_face("bert"), texts(300), method=method)
    monitor.export_onnx(tmp_path / "guarded.onnx", texts(1))
    batch = texts(7, 19, high=30)
    outputs = run(tmp_path / "guarded.onnx", {name: value.numpy() for name, value in batch.items()})
    assert outputs["logits"].shape == (7, 2)
    assert_agrees(outputs, monitor(**batch)[1])


def test_a_table_graph_takes_raw_columns(method, tmp_path):
    table = orders(800)
    detector = rangead.RangeAD(method=method, random_state=0).fit(
        table.drop("express"), table["express"].cast(pl.String)
    )
    with pytest.warns(UserWarning, match="'placed' as seconds since 1970"):
        detector.export_onnx(tmp_path / "table.onnx")
    new = changed(changed(changed(orders(60, seed=1), 0, city="Oslo"), 1, price=None), 2, city="LYON", total=1e9).drop(
        "express"
    )
    new = changed(new, 3, placed=datetime(1900, 1, 3, 10))
    feed = new.with_columns(pl.col("placed").dt.epoch("s")).drop("order_id", "remark").cast({pl.Int64: pl.Float64})
    outputs = run(tmp_path / "table.onnx", {column.name: column.to_numpy() for column in feed})
    assert_agrees(outputs, detector.report(new))
    assert outputs["is_anomaly"][3] and outputs["prediction"][3:].tolist() == detector.predict_target(new)[3:].tolist()


def test_export_command_for_an_array(cli):
    rows = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
    detector = rangead.RangeAD(random_state=0).fit(rows, rows.sum(axis=1))
    detector.save("guard")
    cli("export", "guard", "-o", "guard.onnx")
    outputs = run("guard.onnx", {"input": 2 * rows})
    assert_agrees(outputs, detector.report(2 * rows))
    np.testing.assert_allclose(outputs["prediction"], detector.predict_target(2 * rows), atol=1e-4)
