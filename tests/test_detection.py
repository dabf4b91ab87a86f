"""Each kind of view, and the fusion, catches something at the threshold that the others miss."""

import numpy as np
import polars as pl
import pytest
import torch
from models import Lambda, cnn, exported, hugging_face, mlp, texts
from torch import nn

import rangead
from rangead.detector import FAR, no_ramps
from rangead.methods import auto, fusion
from rangead.methods.views import plain_view

pytestmark = pytest.mark.filterwarnings("ignore")


def on_table(normal, odd):
    return lambda: rangead.RangeAD(random_state=0).fit(normal).report(odd).is_anomaly.mean()


def on_model(model, normal, odd):
    def caught():
        with rangead.fit(model, normal) as monitor:
            return monitor.score(odd).is_anomaly.float().mean().item()

    return caught


def just_past_a_bound(random):
    rows = np.column_stack([random.random(2200), random.standard_t(2, (2200, 7))])
    rows[2000:, 0] = 1.05
    return on_table(rows[:2000], rows[2000:])


def between_whole_numbers(random):
    rows = np.column_stack([random.integers(1, 9, 2200), random.normal(size=(2200, 8))])
    rows[2000:, 0] = 4.1
    return on_table(rows[:2000], rows[2000:])


def between_clusters(random):
    centres = random.random((150, 8))
    return on_table(random.normal(random.choice(centres, 3000), 0.02), random.random((200, 8)))


def a_broken_sum(random):
    rows = random.normal(size=(2200, 12))
    rows[:, 0] = rows[:, 1:6].sum(axis=1) + np.where(np.arange(2200) < 2000, 0, 0.5)
    return on_table(rows[:2000], rows[2000:])


def with_head(weights):
    head = nn.Linear(weights.shape[1], len(weights))
    head.weight.data, head.bias.data = weights, torch.zeros(len(weights))
    return head.eval()


def no_clear_class(_):
    directions = torch.linalg.qr(torch.randn(200, 5))[0].T
    normal, odd = (torch.randn(rows, 200) for rows in (2000, 200))
    normal += 8 * directions[torch.randint(5, (2000,))]
    return on_model(with_head(directions), normal, odd + 3 * directions[0] + 3 * directions[1])


def a_high_prediction(_):
    direction = torch.full((1, 100), 0.1)
    odd = torch.randn(200, 100)
    return on_model(with_head(direction), torch.randn(2000, 100), odd + (3.1 - odd @ direction.T) * direction)


def one_neuron_of_thousands(_):
    odd = torch.randn(200, 3000)
    odd[:, -1] = 1000
    return on_model(nn.Identity().eval(), torch.randn(600, 3000), odd)


def quiet_channels(_):
    """Normal signals differ widely in loudness, so only many channels near their lowest together stand out."""

    def signals(loudness):
        return torch.rand(len(loudness), 256, 4).mul(0.02).add(1) * loudness[:, :, None]

    model = nn.Sequential(nn.Conv1d(256, 8, 1), nn.ReLU(), nn.Conv1d(8, 8, 1)).eval()
    quiet = torch.where(torch.rand(200, 256) < 0.08, 0.008, torch.rand(200, 256))
    return on_model(model, signals(torch.rand(1500, 256)), signals(quiet))


def embedder():
    return Lambda(lambda self, x: x + 0.1 * self.mix(x).tanh(), mix=nn.Linear(32, 32))


def a_new_topic(_):
    topics = torch.randn(350, 1, 32)
    normal, odd = (
        topics[picks] + torch.randn(len(picks), 8, 32) for picks in (torch.arange(3000) % 150, range(150, 350))
    )
    model = Lambda(
        lambda self, x: (x + self.mix(self.first(x).relu())).mean(1), first=nn.Linear(32, 4), mix=nn.Linear(4, 32)
    )
    return on_model(model, normal, odd)


CASES = [
    ("tail_view", just_past_a_bound),
    ("favourite_view", between_whole_numbers),
    ("prototype_view", between_clusters),
    ("prototype_view", a_new_topic),
    ("decorrelated_view", a_broken_sum),
    ("confidence_view", no_clear_class),
    ("prediction_view", a_high_prediction),
    ("count_view", quiet_channels),
]


@pytest.mark.parametrize(("view", "case"), CASES, ids=[case.__name__ for _, case in CASES])
def test_each_kind_of_view_helps(view, case, monkeypatch):
    caught = case(np.random.default_rng(0))
    with_it = caught()
    monkeypatch.setattr(auto, view, lambda *_: plain_view(np.array([[0, 1]]), no_ramps(1), FAR, "fixed"))
    assert with_it >= 0.8 and caught() <= with_it - 0.25


def test_the_raw_ranges_cover_the_neurons_that_no_view_reads():
    assert one_neuron_of_thousands(None)() == 1


@pytest.mark.parametrize("seed", range(5))
def test_one_gross_value_is_flagged_after_few_rows(seed):
    """Most views are scaled to unit length and see little of it, so the raw ranges must decide alone."""
    torch.manual_seed(seed)
    images = torch.randn(120, 3, 6, 6)
    images[100:, 1, 2, 2] = 100
    assert rangead.fit(cnn(), images[:100], seed=seed).score(images[100:]).is_anomaly.all()


def test_fusing_by_rarity_keeps_a_long_tail_from_owning_the_threshold(monkeypatch):
    random = np.random.default_rng(0)
    rows = random.normal(size=(2200, 12))
    rows[:, 0] = rows[:, 1:6].sum(axis=1) + np.where(np.arange(2200) < 2000, 0, 0.3)
    rows[:, 11] = random.pareto(0.7, 2200) * (random.random(2200) < 0.1)
    caught = on_table(rows[:2000], rows[2000:])
    by_rarity = caught()
    monkeypatch.setattr(fusion, "_curve", lambda *_: np.array([[0, 1, 100], [0, 1, 100]]))
    assert by_rarity >= 0.8 and caught() <= by_rarity - 0.25


@pytest.mark.parametrize("seed", [0, 1])
def test_no_column_blinds_another(seed):
    random = np.random.default_rng(seed)
    quantity, price = random.integers(1, 6, 3200), random.lognormal(3, 0.4, 3200).round(2)
    table = pl.DataFrame(
        {
            "quantity": quantity,
            "price": price,
            "total": (quantity * price).round(2),
            "payment": random.choice(["card", "cash"], 3200),
            "customer": [f"C{number:04}" for number in random.integers(1000, size=3200)],
        }
    )
    guard = rangead.RangeAD(random_state=seed).fit(table[:3000])
    assert not guard.left_out_ and guard.report(table[3000:]).is_anomaly.mean() < 0.04
    for cell in ("crad", None):
        found = guard.explain(table[3000:].with_columns(payment=pl.lit(cell, pl.String)))
        assert all(each.is_anomaly and each.columns[0].column == "payment" for each in found)


def test_an_encoders_own_output_is_watched_and_a_classifiers_is_not_twice(tmp_path):
    encoder, batch = hugging_face("bert", 32).bert, texts(200)
    wrapped = Lambda(lambda self, x: self.net(x).softmax(1), net=mlp(8, 32, 3))
    assert rangead.fit(encoder, [batch]).layers[-1] == "output"
    assert (
        "output"
        not in rangead.fit(wrapped, torch.randn(200, 8)).layers + rangead.fit(cnn(), torch.randn(50, 3, 6, 6)).layers
    )
    model, normal = embedder(), torch.randn(300, 5, 32)
    graph = rangead.fit(exported(tmp_path / "model.onnx", model, {"x": normal}), normal.numpy())
    monitor = rangead.fit(model, normal)
    assert graph.layers[-1] == monitor.layers[-1] == "output"
    np.testing.assert_allclose(graph.score(normal.numpy()).score, monitor.score(normal).score, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("copies", [1, 8])
def test_no_group_is_a_single_row(copies):
    rows = torch.randn(300, 6) * torch.rand(300, 1).pow(-1)
    detector = rangead.fit(nn.Identity().eval(), rows.repeat(copies, 1), calibration=torch.randn(200, 6)).detector
    view = next(view for view in detector.views if view.ramps.shape[1] == 1)
    start, _, _, slope = view.ramps[:, 0]
    centres = ((view.low + view.high) / 2 + view.centre) / slope + start
    assert len(centres) > 5 and torch.cdist(torch.tensor(centres), rows).min() > 0.01


def test_ten_known_anomalies_help_on_their_kind_and_blind_to_no_other():
    random = np.random.default_rng(0)
    normal, fresh, shift = random.normal(size=(3000, 30)), random.normal(size=(5000, 30)), np.arange(30) < 9
    its_kind, other = random.normal(size=(310, 30)) + 1.4 * shift, random.normal(size=(300, 30))
    other[:, -1] = 7
    plain, told = (rangead.RangeAD(random_state=0).fit(normal, anomalies=known) for known in (None, its_kind[:10]))
    assert plain.report(its_kind[10:]).is_anomaly.mean() < 0.5 and told.report(its_kind[10:]).is_anomaly.mean() > 0.8
    assert told.report(other).is_anomaly.mean() > 0.95
    assert told.false_alarm_rate_ == plain.false_alarm_rate_ and 0.005 < told.report(fresh).is_anomaly.mean() < 0.015
