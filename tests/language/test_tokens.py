import pytest
import torch
from models import hooks_on, hugging_face, texts
from torch.nn.functional import pad

import rangead


@pytest.fixture(scope="module")
def monitor():
    torch.manual_seed(0)
    return rangead.fit_tokens(
        hugging_face("gpt2", 64), texts(1500, 30), calibration=texts(5000, 30), false_alarm_rate=0.05
    )


def same(first, second):
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-3, equal_nan=True)


def test_points_to_a_foreign_span(monitor):
    ids = torch.randint(2, 25, (8, 20))
    ids[:, 9:12] = torch.randint(25, 50, (8, 3))
    report = monitor(ids)[1]
    assert report.token_is_anomaly[:, 9:12].float().mean() > 0.6 > 0.2 > report.token_is_anomaly[:, :9].float().mean()
    assert report.p_value.max() < 0.2
    heat = sum(found.tokens for found in monitor.explain(ids))
    assert 9 <= heat.argmax() <= 11


@pytest.mark.parametrize("length", [4, 12, 28])
def test_the_flag_does_not_drift_with_length(monitor, length):
    assert 0.015 < monitor.score(torch.randint(2, 25, (1500, length))).is_anomaly.float().mean() < 0.1


@pytest.mark.parametrize("sides", [(0, 7), (7, 0)])
def test_padding(monitor, sides):
    ids = torch.randint(2, 50, (3, 6))
    alone, padded = (monitor(ids)[1], monitor(pad(ids, sides), attention_mask=pad(torch.ones_like(ids), sides))[1])
    same(padded.token_score, pad(alone.token_score, sides, value=torch.nan))
    same(padded.score, alone.score)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"do_sample": True, "num_return_sequences": 2}, {"eos_token_id": list(range(10, 40))}],
)
def test_generate_scores_tokens_as_a_plain_pass_would(monitor, options):
    batch = {name: value.flip(1) for name, value in texts(4).items()}
    torch.manual_seed(1)
    sequences, report = monitor.generate(**batch, max_new_tokens=6, **options)
    torch.manual_seed(1)
    assert torch.equal(sequences, monitor.model.generate(**batch, max_new_tokens=6, **options))
    scored = ~report.token_score.isnan()
    assert scored[:, :12].any(dim=1).all() and not scored[:, -1].any()
    again = monitor(sequences, attention_mask=scored.long())[1]
    same(report.token_score, again.token_score)
    same(report.score, again.score)


def test_what_cannot_be_supported_is_refused(monitor):
    with pytest.raises(ValueError, match="num_beams"):
        monitor.generate(torch.ones(1, 3, dtype=torch.long), num_beams=2)
    bert = hugging_face("bert").bert
    bert.pooler = None
    with pytest.raises(ValueError, match="not causal"):
        rangead.fit_tokens(bert, texts(100))
    assert hooks_on(bert) == 0


@pytest.mark.parametrize("name", ["opt", "llama"])
def test_other_models_save_and_load(name, method, tmp_path):
    model, batch = hugging_face(name), texts(5, high=50)
    monitor = rangead.fit_tokens(model, texts(200), method=method)
    monitor.save(tmp_path / "guard")
    same(rangead.load(tmp_path / "guard", model)(**batch)[1].token_score, monitor(**batch)[1].token_score)


def test_calibrate_takes_another_rate():
    monitor = rangead.fit_tokens(hugging_face("gpt2"), texts(200))
    monitor.calibrate(texts(600), false_alarm_rate=0.1)
    assert monitor.false_alarm_rate == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(("name", "reader"), [("gpt2", "mlp.c_fc"), ("opt", "fc1"), ("llama", "mlp.gate_proj")])
def test_the_default_watches_the_residual_stream(name, reader):
    monitor = rangead.fit_tokens(hugging_face(name), texts(100))
    assert all(tap.name.endswith(f"{reader} (input)") for tap in monitor.detector.taps)


class StopAt:
    def __init__(self, lengths):
        self.lengths = lengths

    def __call__(self, ids, scores, **_):
        return ids.shape[1] >= self.lengths[ids[:, 0]]


@pytest.mark.parametrize(
    "options",
    [
        {"stopping_criteria": [StopAt(5 + torch.arange(50) % 4)]},
        {"stopping_criteria": [StopAt(5 + torch.arange(50) % 4)], "eos_token_id": 49, "pad_token_id": 49},
        {"eos_token_id": list(range(10, 30))},
        {"cache_implementation": "static"},
    ],
)
def test_a_generated_text_scores_the_same_alone_and_in_a_batch(monitor, options):
    prompts = torch.arange(2, 20).view(6, 3)
    together = monitor.generate(prompts, max_new_tokens=8, **options)[1]
    alone = [monitor.generate(prompt[None], max_new_tokens=8, **options)[1].score for prompt in prompts]
    same(together.score, torch.cat(alone))


def test_a_pass_after_the_last_token_is_not_scored(monitor, monkeypatch):
    prompts, plain = torch.arange(2, 20).view(6, 3), monitor.model.generate
    expected = monitor.generate(prompts, max_new_tokens=4)[1]
    monkeypatch.setattr(monitor.model, "generate", lambda *a, **k: plain(*a, **k | {"max_new_tokens": 5})[:, :-1])
    same(monitor.generate(prompts, max_new_tokens=4)[1].token_score, expected.token_score)


@pytest.mark.parametrize("name", ["past_key_values", "cache", "cache_params"])
def test_a_cache_under_any_name_is_refused(monitor, name):
    with pytest.raises(ValueError, match="cache of your own"):
        monitor(torch.ones(1, 3, dtype=torch.long), **{name: object()})
