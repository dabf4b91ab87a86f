"""More normal data, without the earlier data."""

import numpy as np
import polars as pl
import pytest
import tiny_apps as tiny
import torch
from models import assert_same_report, cnn, exported, hugging_face, mlp, texts
from samples import orders, sensors

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


def flagged(guard, data):
    return guard.report(data).numpy().is_anomaly.mean()


def kinds(*shape):
    """Makers of so many inputs of the earlier kind, of a new kind, and of a kind that stays an anomaly."""
    pattern = torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1))
    return [
        lambda rows, by=by: (torch.randn(rows, *shape) + by).numpy() for by in (0, 6 * (pattern % 2), pattern % 3 * -4)
    ]


def of_model(model, *shape, **options):
    return lambda rows: rangead.fit(model, rows, **options), *kinds(*shape), model


GUARDS = {
    "torch": lambda _: of_model(mlp(), 8),
    "paper": lambda _: of_model(mlp(width=256), 8, method="paper"),
    "pooled": lambda _: of_model(cnn(), 3, 6, 6),
    "onnx": lambda folder: of_model(exported(folder / "model.onnx", mlp(), {"input": torch.randn(2, 8)}), 8),
    "table": lambda _: (lambda rows: rangead.RangeAD(random_state=0).fit(rows), *kinds(8), None),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_new_class_fares_as_after_a_full_refit(name, tmp_path):
    fit, earlier, new, odd, model = GUARDS[name](tmp_path)
    shares = []
    for _ in range(3):
        normal, added, tests = earlier(1500), new(100), (earlier(3000), new(1000), odd(1000))
        fit(normal).save(tmp_path / "guard")
        guard, refit = (
            rangead.load(tmp_path / "guard", model),
            fit(np.random.default_rng(0).permutation([*normal, *added])),
        )
        assert flagged(guard, added) > 0.9 and guard.partial_fit(added) is guard
        shares.append([[flagged(each, data) for data in tests] for each in (guard, refit)])
    ours, theirs = np.mean(shares, axis=0)
    assert ours[1] < theirs[1] + 0.02 and ours[2] > theirs[2] - 0.02
    assert (15 * ours[0] + ours[1]) / 16 < 0.016 and guard.false_alarm_rate_ == pytest.approx(0.01, abs=0.002)
    guard.save(tmp_path / "guard")
    assert_same_report(rangead.load(tmp_path / "guard", model).report(tests[1]), guard.report(tests[1]), 0)


def test_cleared_false_alarms_do_not_blunt_the_alarm():
    fit, earlier, *_ = of_model(mlp(), 8)
    guard, traffic, faint = fit(earlier(3000)), earlier(12_000), 1.8 * earlier(3000)
    before = flagged(guard, faint)
    guard.partial_fit(traffic[guard.report(traffic).is_anomaly])
    assert flagged(guard, faint) > 0.8 * before and 0.004 < flagged(guard, earlier(12_000)) < 0.014


@pytest.mark.parametrize(("rows", "calls"), [(1, 30), (50, 60), (20_000, 1)])
def test_the_rate_holds_however_the_data_comes(rows, calls, method):
    fit, earlier, _, odd, _ = of_model(mlp(width=128), 8, method=method, false_alarm_rate=0.05)
    guard = fit(earlier(2000))
    for _ in range(calls):
        guard.partial_fit(earlier(rows))
    assert 0.025 < flagged(guard, earlier(10_000)) < 0.065 and flagged(guard, odd(500)) > 0.95


def test_a_guard_stops_growing():
    guard, sizes = rangead.RangeAD(random_state=0).fit(torch.randn(500, 3).numpy()), []
    centres = 20 * torch.randn(60, 3)
    for turn, centre in enumerate(centres):
        guard.partial_fit((torch.randn(120, 3) + centre).numpy())
        sizes += [max(len(view.bias) for view in guard.detector.views if view.mapped)] * (turn in (40, 59))
    everything = torch.cat([torch.zeros(500, 3), centres.repeat(120, 1)])
    assert sizes == [128, 128] and flagged(guard, (everything + torch.randn_like(everything)).numpy()) < 0.02


@pytest.mark.parametrize(("copies", "value"), [(1, 30.0), (8, 6.0), (15, 30.0)])
def test_one_odd_input_is_not_stored_and_does_not_blind_the_guard(copies, value):
    guard, faint = rangead.RangeAD(random_state=0).fit(torch.randn(1000, 4).numpy()), 2 * torch.randn(2000, 4).numpy()
    before, groups = flagged(guard, faint), [len(view.bias) for view in guard.detector.views]
    with pytest.warns(UserWarning, match="1 of 1 new inputs are still flagged"):
        guard.partial_fit(np.full((copies, 4), value))
    assert [len(view.bias) for view in guard.detector.views] == groups and flagged(guard, faint) > 0.85 * before


def test_scattered_gross_inputs_count_as_false_alarms_and_do_not_blind_the_guard():
    guard = rangead.RangeAD(random_state=0).fit(torch.randn(1000, 4).numpy())
    guard.partial_fit(30 * torch.randn(30, 4).numpy())
    assert flagged(guard, torch.randn(500, 4).numpy() - 5) > 0.95 and 0.02 < guard.false_alarm_rate_ < 0.04


@pytest.mark.parametrize(
    "change",
    [{"city": pl.lit("Oslo")}, {"price": pl.lit(None, pl.Float64)}, {"order_id": -pl.col("order_id") - 1}],
    ids=lambda change: next(iter(change)),
)
def test_a_tables_new_categories_gaps_and_identifiers(change):
    guard, fresh = rangead.RangeAD(random_state=0).fit(orders(2000)), orders(300, 2).with_columns(**change)
    assert flagged(guard, fresh) > 0.9
    guard.partial_fit(orders(100, 1).with_columns(**change))
    assert flagged(guard, fresh) < 0.12 and flagged(guard, orders(1000, 3)) < 0.02
    assert flagged(guard, orders(300, 2).with_columns(city=pl.lit("Olso"))) > 0.9


def test_reasons_follow_the_new_rows():
    guard = rangead.RangeAD(random_state=0).fit(orders(1000))
    guard.partial_fit(orders(200, 1).with_columns(discount=pl.lit(40.0)))
    assert "to 40" in str(guard.explain(orders(20, 2).with_columns(discount=pl.lit(900.0)))[0].columns[0])


def test_a_series_takes_a_new_level():
    def raised(steps, seed):
        return sensors(steps, seed).with_columns(pl.col("flow") + 8)

    guard = rangead.SeriesDetector("time").fit(sensors(4000))
    assert flagged(guard, raised(1000, 2)) > 0.9
    guard.partial_fit(raised(1000, 1))
    assert flagged(guard, raised(2000, 2)) < 0.05 and flagged(guard, sensors(2000, 3)) < 0.03
    assert flagged(guard, sensors(500, 2).with_columns(pl.col("flow") - 8)) > 0.9


def test_tokens_take_new_words():
    guard = rangead.fit_tokens(hugging_face("gpt2", 64), texts(2000))
    new, odd = texts(500, low=25, high=36), texts(500, low=38, high=50)
    before = [flagged(guard, new), guard(**new)[1].token_is_anomaly.sum()]
    guard.partial_fit(texts(200, low=25, high=36))
    assert before[0] > 0.9 and flagged(guard, new) < 0.12 and flagged(guard, texts(2000)) < 0.02
    assert guard(**new)[1].token_is_anomaly.sum() < 0.3 * before[1] and flagged(guard, odd) > 0.8


def test_a_chat_takes_a_new_topic():
    (model, tokenizer), new = tiny.llama(), tiny.sentences(200, tiny.FOREIGN)
    guard = rangead.fit_tokens(model, tiny.sentences(1000), tokenizer)
    before = guard(new)[1]
    after = guard.partial_fit(iter(tiny.sentences(100, tiny.FOREIGN)))(new)[1]
    assert before.is_anomaly.all() and after.is_anomaly.float().mean() < 0.1
    assert after.token_is_anomaly.sum() < 0.3 * before.token_is_anomaly.sum()
    assert flagged(guard, tiny.sentences(1000)) < 0.02
