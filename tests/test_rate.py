"""The stated rate is a promise about fresh normal data, whatever that data does."""

import numpy as np
import polars as pl
import pytest
import torch
from models import assert_same_report, cnn, exported, mlp
from torch import nn

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")
FITS, TABLE_FITS = 50, 30


def assert_holds(rates):
    """For a stated 1%, on the mean over fits."""
    assert ((np.mean(rates, axis=0) >= 0.005) & (np.mean(rates, axis=0) <= 0.013)).all(), np.mean(rates, axis=0)


def clumps(random, rows):
    centres = np.random.default_rng(0).normal(0, 2, (12, 10))
    return centres[random.integers(12, size=rows)] + random.standard_t(5, (rows, 10))


def gaps(random, rows):
    return np.where(random.random((rows, 100)) < 0.002, np.nan, random.normal(size=(rows, 100)))


def with_text(word):
    def make(random, rows):
        lead = np.where(
            random.random(rows) < 0.07, word(random, rows), random.lognormal(size=rows).round(2).astype(str)
        )
        return pl.DataFrame({"a": random.normal(size=rows), "lead": lead})

    return make


def customers(random, rows):
    chances = 1 / np.arange(10, 1010)
    names = random.choice(1000, rows, p=chances / chances.sum()).astype(str)
    return pl.DataFrame({"customer": np.char.add("c", names), "a": random.normal(size=rows)})


def half_one_row(random, rows):
    return clumps(random, rows) * (random.random((rows, 1)) < 0.5)


TABLES = {
    "gaps": (gaps, 1000, 1),
    "censored cells": (with_text(lambda *_: "<0.1"), 1500, 1),
    "a word in a number column": (with_text(lambda *_: "pending"), 1500, 1),
    "typos": (with_text(lambda random, rows: np.char.add("x", random.random(rows).astype(str))), 1500, 1),
    "a thousand categories": (customers, 4000, 1),
    "rows twice": (clumps, 1500, 2),
    "rows ten times": (clumps, 1500, 10),
    "a frequent row": (half_one_row, 1500, 1),
    "a frequent row among copies": (half_one_row, 4000, 5),
}


VARIANTS = ("a word in a number column", "rows ten times", "a frequent row among copies")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.thorough) if name in VARIANTS else name for name in TABLES]
)
def test_tables(name):
    make, rows, copies = TABLES[name]
    rates = []
    for seed in range(TABLE_FITS):
        random = np.random.default_rng(seed)
        guard = rangead.RangeAD(random_state=seed, max_neurons=120).fit(
            make(random, rows)[np.arange(rows).repeat(copies)]
        )
        rates.append(guard.report(make(random, 3000)).is_anomaly.mean())
    assert_holds(rates)


@pytest.mark.parametrize("rows", [50, 150, pytest.param(600, marks=pytest.mark.thorough)])
def test_with_few_rows_all_of_them_set_the_threshold(rows):
    """One hold-out of a fifth would leave the real rate several times as unsure."""
    rates, stated = [], []
    for seed in range(FITS):
        random = np.random.default_rng(seed)
        guard = rangead.RangeAD(random_state=seed, max_neurons=60).fit(clumps(random, rows))
        rates.append(guard.report(clumps(random, 3000)).is_anomaly.mean())
        stated.append(guard.false_alarm_rate_)
    rate = {50: 1 / 51, 150: 0.01, 600: 0.01}[rows]
    assert set(stated) == {rate} and 0.5 * rate < np.mean(rates) < 1.3 * rate
    assert np.std(rates) < 1.3 * np.sqrt(rate / (rows if rows != 150 else 99))


def test_a_frequent_row_is_never_flagged_for_the_luck_of_a_turn():
    for seed in range(FITS):
        rows = np.random.default_rng(seed).choice(6, (2000, 1), p=[0.5, 0.2, 0.1, 0.1, 0.06, 0.04]).astype(float)
        assert (rangead.RangeAD(random_state=seed).fit(rows).predict(rows) == 1).all()


def test_rows_that_differ_in_an_identifier_only_are_copies():
    table = pl.DataFrame(clumps(np.random.default_rng(0), 500).repeat(10, axis=0)).with_row_index("line_id")
    assert "ranges from 400 rows" in rangead.RangeAD().fit(table).summary()


def test_every_value_of_a_small_set_is_learnt():
    cities = pl.DataFrame({"city": [f"city {chr(97 + i % 26)}{i}" for i in range(30)] * 10})
    guard = rangead.RangeAD(keep=["city"], random_state=0).fit(cities)
    assert guard.predict(pl.DataFrame({"city": ["Oslo"]})).tolist() == [-1]


def test_tolerated_gaps_still_flag_an_emptied_row():
    guard = rangead.RangeAD(random_state=0).fit(gaps(np.random.default_rng(0), 500))
    assert guard.predict(np.where(np.arange(100) < [[1], [100]], np.nan, 0)).tolist() == [1, -1]


def test_outright_alarms_on_normal_data_are_in_the_stated_rate():
    rows = torch.randn(5000, 8)
    rows[::25, 0] = torch.nan
    for options in ({}, {"calibration": rows}):
        monitor = rangead.fit(mlp(), rows, **options)
        assert monitor.false_alarm_rate == pytest.approx(0.04, abs=0.002)
        assert monitor(torch.full((1, 8), 9.0))[1].is_anomaly


@pytest.mark.parametrize("copies", [2, pytest.param(10, marks=pytest.mark.thorough)])
def test_copies_in_a_models_data(copies):
    model, rates = mlp(10, 64), []
    for seed in range(FITS):
        random = np.random.default_rng(seed)
        with rangead.fit(model, clumps(random, 1500).repeat(copies, axis=0), seed=seed) as monitor:
            rates.append(monitor.score(clumps(random, 3000)).is_anomaly.float().mean())
    assert_holds(rates)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.words, self.head = nn.Embedding(500, 16), nn.Linear(16, 24), nn.Linear(24, 2)
        self.eval()

    def forward(self, ids, mask):
        return self.head((self.words(self.embed(ids)).relu() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def sentences(rows, pad=0):
    mask = torch.arange(40 + pad) < torch.randn(rows, 1).mul(0.8).add(2.2).exp().clamp(1, 40)
    return {"ids": torch.randint(1, 500, mask.shape) * mask, "mask": mask}


@pytest.mark.parametrize("rows", [1500, pytest.param(6000, marks=pytest.mark.thorough)])
def test_each_fifth_of_text_lengths(rows):
    model, rates, new = Bag(), [], sentences(10_000)
    fifths = new["mask"].sum(1).argsort().chunk(5)
    for seed in range(FITS):
        with rangead.fit(model, [sentences(rows)], seed=seed) as monitor:
            flags = monitor.score([new]).is_anomaly.float()
        rates.append([flags[fifth].mean() for fifth in fifths])
    assert_holds(rates)


def test_one_gross_calibration_input_does_not_blind_its_length():
    model, normal, calibration, odd = Bag(), sentences(2000), sentences(700), sentences(2000)
    further = [4 * torch.randn(50, 16), 1e3 * torch.randn(1, 16)]
    model.embed = nn.Embedding.from_pretrained(torch.cat([model.embed.weight, *further])).eval()
    odd["ids"], lengths = torch.randint(500, 550, odd["ids"].shape), odd["mask"].sum(1)
    calibration["ids"][calibration["mask"].sum(1).argmax(), 0] = 550
    flags = rangead.fit(model, [normal], calibration=[calibration]).score([odd]).is_anomaly.float()
    assert flags[(lengths > 7) & (lengths < 20)].mean() > 0.95 and flags[lengths >= 20].mean() > 0.5


def test_each_size_of_image():
    model, sizes, rates = cnn(), (3, 5, 8, 12, 16), []
    for seed in range(FITS):
        with rangead.fit(model, [torch.randn(1000, 3, size, size) for size in sizes], seed=seed) as monitor:
            rates.append([monitor.score(torch.randn(1000, 3, size, size)).is_anomaly.float().mean() for size in sizes])
    assert_holds(rates)


def test_copies_are_found_whatever_their_padding():
    batch = sentences(500)
    batch["ids"][:, 0] = torch.arange(500)
    padded = {name: nn.functional.pad(values, (0, 9)) for name, values in batch.items()}
    assert "ranges from 400 rows" in str(rangead.fit(Bag(), [batch, padded]))


def test_every_path_allows_for_length_alike(tmp_path):
    import onnxruntime

    model, normal, new = Bag(), sentences(3000), sentences(50, 5)
    monitor = rangead.fit(model, normal)
    expected = monitor(**new)[1]
    monitor.save(tmp_path / "guard")
    graph = rangead.fit(exported(tmp_path / "model.onnx", model, normal), normal)
    compiled = torch.compile(monitor, fullgraph=True, backend="aot_eager")
    for report in (rangead.load(tmp_path / "guard", model).score(new), compiled(**new)[1], graph(**new)[1]):
        assert_same_report(report, expected)
    assert [found.score for found in monitor.explain(**new)] == pytest.approx(expected.score.tolist(), abs=1e-3)
    for guard in (monitor, graph):
        guard.export_onnx(tmp_path / "guarded.onnx", normal)
        session = onnxruntime.InferenceSession(tmp_path / "guarded.onnx")
        (scores,) = session.run(["score"], {name: values.numpy() for name, values in new.items()})
        np.testing.assert_allclose(scores, expected.score, rtol=1e-3, atol=1e-3)
