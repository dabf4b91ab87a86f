"""What `evaluate` finds, and what it says of it."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from models import cnn, exported, hugging_face, mlp, texts
from samples import orders, sensors
from scipy.stats import binomtest

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_table():
    guard, normal = rangead.RangeAD(random_state=0).fit(orders(2500)), orders(1500, 1)
    bad = normal[:40].with_columns(pl.col("price") * 100)
    found, flagged = guard.evaluate(normal, bad), int(guard.report(normal).is_anomaly.sum())
    alarms = found.false_alarms
    assert (alarms.flagged, alarms.total, found.anomalies.share) == (flagged, 1500, 1)
    assert (alarms.low, alarms.high) == pytest.approx(tuple(binomtest(flagged, 1500).proportion_ci()))
    assert found.faults["swapped columns"].share > 0.9
    # A city says nothing of the other columns, so another one cannot be seen. A misspelt one can.
    assert "city" in found.missed["a value from another row"] and "city" not in found.missed.get("a typo", [])
    text = " ".join(str(found).split())
    assert "'order_id', 'remark'" in text and "calibration data" not in text and "made up" not in text
    assert json.loads(json.dumps(found.to_dict()))["false_alarms"]["flagged"] == flagged


def test_it_says_when_the_threshold_is_unsure_or_does_not_fit():
    guard = rangead.fit(mlp(), torch.randn(200, 8))
    assert any("More calibration data would help" in line for line in guard.evaluate(torch.randn(200, 8)).advice)
    guard.calibrate(torch.randn(5000, 8))
    for scale, words in ((1, "made up"), (1.5, "flags more"), (0.3, "flags fewer")):
        advice = guard.evaluate(torch.randn(2000, 8) * scale).advice
        assert words in advice[-1] and not any("More calibration" in line for line in advice)
    assert "misses most of your anomalies" in guard.evaluate(torch.randn(99, 8), torch.randn(30, 8)).advice[-1]


@pytest.mark.parametrize("form", ["torch", "onnx", "channels last"])
def test_images(form, tmp_path):
    def photos(rows):
        """Normalised, mostly red, and with a fine grain that both blur and noise disturb."""
        grain = torch.arange(12) % 2 + 0.05 * torch.randn(rows, 3, 12, 12)
        images = grain + torch.tensor([1.0, 0, -1.5])[:, None, None]
        return (images.movedim(1, -1) if form == "channels last" else images).numpy()

    model = cnn()
    if form == "channels last":
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].movedim(-1, 1))
    elif form == "onnx":
        model = exported(tmp_path / "model.onnx", model, {"input": torch.tensor(photos(2))})
    normal = photos(300)
    before = normal.copy()
    found = rangead.fit(model, photos(600)).evaluate(normal)
    assert list(found.faults)[:4] == ["channels in reverse order (BGR)", "missing normalisation", "blur", "noise"]
    assert all(share.total == 200 and share.share > 0.7 for share in found.faults.values()), str(found)
    np.testing.assert_array_equal(normal, before)


@pytest.mark.parametrize("fit, name", [(rangead.fit, "bert"), (rangead.fit_tokens, "gpt2")])
def test_texts_keep_their_padding_and_their_ends(fit, name):
    model, seen, normal = hugging_face(name), [], texts(150)
    normal["input_ids"][:, 0] = 1
    guard = fit(model, [normal])
    guard.report([normal])  # the first data after a fit is tried out on the model
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    assert "one word repeated" in guard.evaluate([normal]).faults and len(seen) == 5
    for given in seen[1:]:
        assert (
            torch.equal(given["input_ids"] != 0, given["attention_mask"] == 1) and (given["input_ids"][:, 0] == 1).all()
        )


def test_a_series_counts_events_and_widens_the_interval_for_runs():
    guard, normal = rangead.SeriesDetector("time").fit(sensors(3000)), sensors(2000, 1)
    assert all(share.share > 0.9 and share.total <= 200 for share in guard.evaluate(normal).faults.values())
    shifted = normal.with_columns(pl.col("flow") + 9 * (pl.int_range(2000) >= 1900))
    alarms = guard.evaluate(shifted).false_alarms
    assert alarms.high > 2 * binomtest(alarms.flagged, 2000).proportion_ci().high
    assert guard.evaluate(normal.reverse()).false_alarms == guard.evaluate(normal).false_alarms


def test_nothing_unflagged_leaves_nothing_to_make_faults_from():
    found = rangead.fit(mlp(), torch.randn(200, 8)).evaluate(torch.full((20, 8), torch.nan))
    assert found.false_alarms.share == 1 and not found.faults and "flags more" in str(found)
