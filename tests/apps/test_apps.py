"""Pipelines, embedders and entry points of the user's choice."""

import json
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny_apps as tiny
import torch
import transformers as hf
from models import assert_same_report, hooks_on
from scipy.io import wavfile
from tiny_apps import APPS, FOREIGN, clips, embedder, photos, sentences, text_pipeline

import rangead

EXAMPLES = Path(__file__).parents[2] / "examples" / "apps"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", APPS)
def test_each_input_has_its_own_row_and_the_output_is_the_apps(name, tmp_path):
    given, app, normal, (odd, _) = APPS[name](tmp_path)
    guard, inputs = rangead.fit(given, normal(100)), normal(6)
    inputs[2] = odd.resize(inputs[0].size) if name == "detector" else odd
    output, report = guard(inputs, batch_size=4)
    np.testing.assert_equal(output, app(inputs, batch_size=4))
    assert len(report) == 6 and report.score.argmax() == 2 and report.is_anomaly[2]
    assert_same_report(guard(inputs[::-1], batch_size=3)[1], report[[5, 4, 3, 2, 1, 0]])
    for row in (0, 2, 5):
        assert_same_report(guard(inputs[row])[1], report[[row]])
    assert json.loads(json.dumps(report.to_dict()))["is_anomaly"] == report.is_anomaly.tolist()

    guard.save(tmp_path / "guard")
    with rangead.load(tmp_path / "guard", given) as loaded:
        assert_same_report(loaded.report(inputs), report)
    seen = []
    with guard.watch(seen.append):
        np.testing.assert_equal(app(inputs, batch_size=4), output)
    np.testing.assert_allclose(np.sort(torch.cat([r.score for r in seen])), np.sort(report.score), rtol=1e-3, atol=1e-3)
    guard.close()
    assert not hooks_on(guard.model) and not any("forward" in vars(part) for part in guard.model.modules())


def test_equal_texts_and_generators(tmp_path):
    model, *_ = embedder(tmp_path)
    guard, (a, b) = rangead.fit(model, iter(sentences(100))), sentences(2)
    score = guard([a, b, a, "x1 x2 x3", b])[1].score
    assert score[[0, 1]].tolist() == pytest.approx(score[[2, 4]].tolist(), abs=1e-3) and score.argmax() == 3
    pipe, *_ = APPS["classifier"](tmp_path)
    answers, report = rangead.fit(pipe, sentences(100))(text for text in (a, b))
    assert len(answers) == len(report) == 2


def test_a_long_input_is_looked_at_to_its_end(tmp_path):
    pipe, *_ = text_pipeline("token-classification", tiny.bert(hf.BertForTokenClassification))
    pipe.tokenizer.model_max_length, options = 16, {"stride": 2, "aggregation_strategy": "simple"}

    def long():
        return " ".join(sentences(5))

    guard = rangead.fit(pipe, [long() for _ in range(100)], call=partial(pipe, **options))
    report = guard([long(), f"{long()} {' '.join(FOREIGN)}", long()], batch_size=2)[1]
    assert len(report) == 3 and report.score.argmax() == 1 and report.is_anomaly[1]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generate_of_an_encoder_decoder(options, tmp_path):
    model, tokenizer = tiny.t5()
    tokens = partial(tokenizer, padding=True, return_tensors="pt", return_token_type_ids=False)
    guard = rangead.fit(model, [dict(tokens(sentences(25))) for _ in range(4)], call=model.generate)
    texts = [*sentences(3), *sentences(1, FOREIGN)]
    output, report = guard(**tokens(texts), max_new_tokens=4, **options)
    assert torch.equal(output, model.generate(**tokens(texts), max_new_tokens=4, **options))
    assert len(report) == 4 and report.is_anomaly[3]
    guard.save(tmp_path / "guard")
    assert_same_report(rangead.load(tmp_path / "guard", model)(**tokens(texts[1:2]))[1], report[[1]])


def test_one_tower_of_two():
    text = hf.CLIPTextConfig(**tiny.SIZES, **tiny.IDS).to_dict()
    vision = hf.CLIPVisionConfig(**tiny.SIZES, image_size=8, patch_size=4).to_dict()
    clip, images = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision)).eval(), torch.rand(3, 3, 8, 8)
    guard = rangead.fit(clip, torch.rand(200, 3, 8, 8), call=clip.get_image_features)
    images[1] *= -1
    output, report = guard(images)
    torch.testing.assert_close(output, clip.get_image_features(images), rtol=0, atol=0)
    assert report.is_anomaly[1] and report.score.argmax() == 1 and not any("text" in name for name in guard.layers)
    assert_same_report(guard(pixel_values=images[2:])[1], report[2:])


def test_a_function_that_sorts_its_inputs_is_never_given_the_wrong_scores(tmp_path):
    model, tokenizer = tiny.bert()

    def app(texts):
        return model(**tokenizer(sorted(texts, key=len), padding=True, return_tensors="pt")).logits

    guard = rangead.fit(model, sentences(100), call=app)
    texts = ["x1 x2 x3 x4 x5 x6 x7 x0 x1 x2 x3 x4", "w1 w2 w3 w4 w5 w6 w7"]
    assert guard.report(texts).is_anomaly.tolist() == [True, False] and guard(texts[:1])[1].is_anomaly
    with pytest.raises(RuntimeError, match="one input at a time"):
        guard(texts)
    guard.save(tmp_path / "guard")
    with pytest.raises(ValueError, match="Pass it again"):
        rangead.load(tmp_path / "guard", model)
    assert_same_report(rangead.load(tmp_path / "guard", model, call=app).report(texts), guard.report(texts))


def test_an_answer_from_a_cache_is_not_called_normal():
    (model, tokenizer), cache = tiny.bert(), {}

    def app(texts):
        if fresh := [text for text in texts if text not in cache]:
            return model(**tokenizer(fresh, padding=True, return_tensors="pt")).logits
        return None

    guard = rangead.fit(model, sentences(100), call=app)
    cache["w1 w2"] = None
    with pytest.raises(RuntimeError, match="cannot be matched"):
        guard(["w1 w2", "w3 w4", "w5 w6"])
    with pytest.raises(RuntimeError, match="not looked at"):
        guard(["w1 w2"])


def test_what_is_no_app():
    model, _ = tiny.bert()
    with pytest.raises(ValueError, match="ran no PyTorch layer"):
        rangead.fit(model, sentences(20), call=len)
    with pytest.raises(TypeError, match="call must be a function"):
        rangead.fit(model, sentences(20), call="generate")
    with pytest.raises(TypeError, match="tokeni"):
        rangead.fit(model, sentences(20))


def lines(path, normal, odd):
    path.write_text("\n".join(sentences(normal) + sentences(odd, FOREIGN)))


def pictures(path, normal, odd):
    path.mkdir()
    for number, photo in enumerate(photos(normal) + photos(odd, 255)):
        photo.save(path / f"{number:03}.png")


def sounds(path, normal, odd):
    path.mkdir()
    for number, clip in enumerate(clips(normal) + clips(odd, 0.2)):
        wavfile.write(path / f"{number:03}.wav", 16_000, (clip * 2**14).astype(np.int16))


@pytest.mark.parametrize(
    ("name", "parts", "write"),
    [
        ("text_pipeline", tiny.bert, lines),
        ("retrieval", partial(tiny.bert, hf.BertModel), lines),
        ("object_detector", tiny.detr, pictures),
        ("whisper", tiny.whisper, sounds),
        ("chat", tiny.llama, lines),
    ],
)
def test_examples(name, parts, write, tmp_path, capsys):
    write(tmp_path / "normal", 100, 0)
    write(tmp_path / "new", 2, 1)
    runpy.run_path(EXAMPLES / f"{name}.py")["main"](
        tmp_path / "normal", tmp_path / "new", tiny.saved(tmp_path, parts())
    )
    assert [line.startswith("UNUSUAL") for line in capsys.readouterr().out.splitlines()] == [False, False, True]
