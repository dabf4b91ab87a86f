"""Maps that say where an image or a signal is odd."""

import numpy as np
import onnxruntime
import pytest
import timm
import tiny_apps as tiny
import torch
import transformers as hf
from models import Lambda, assert_same_report, exported, hugging_face, mlp, stages, texts
from torch import nn

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


def vit():
    sizes = dict(patch_size=4, embed_dim=24, depth=3, num_heads=2, reg_tokens=2)
    return timm.models.VisionTransformer(32, dynamic_img_size=True, num_classes=4, **sizes).eval()


def swin():
    sizes = dict(patch_size=2, embed_dim=12, depths=[1, 1, 1], num_heads=[1, 1, 1], window_size=2)
    return hf.SwinForImageClassification(hf.SwinConfig(image_size=32, **sizes)).eval()


class Padded(nn.Module):
    """Takes `[input, step, channel]` and each input's length."""

    def __init__(self):
        super().__init__()
        self.steps, self.head = (
            nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh()),
            nn.Linear(16, 2),
        )
        self.last = nn.Linear(16, 16)
        self.eval()

    def forward(self, x, lengths):
        real = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        return self.head((self.last(self.steps(x)) * real).sum(1) / lengths[:, None])


def parts(rows, *size):
    """Stripes, under a light that changes a little from one input to the next."""
    stripes = 2 + torch.sin(torch.arange(size[-1]) * 0.8)
    return stripes + 0.2 * torch.randn(rows, 3, *size) + 0.03 * torch.randn(rows, 3, *[1] * len(size))


def scratched(inputs):
    """With a spot past the middle of the first axis and early on any others, and where that is."""
    starts = [int(side * share) for side, share in zip(inputs.shape[2:], (0.7, 0.2, 0.2), strict=False)]
    where = torch.zeros(inputs.shape[2:], dtype=torch.bool)
    where[tuple(slice(start, start + 4) for start in starts)] = True
    return inputs + 5 * where * torch.tensor([1, -1, 1]).view(3, *[1] * where.ndim), where


def assert_found(report, where):
    scores = report.numpy().position_score
    assert scores.shape[1:] == where.shape and report.is_anomaly.all()
    peaks = np.array([np.unravel_index(found.argmax(), found.shape) for found in scores])
    assert np.abs(peaks - where.nonzero().numpy().mean(axis=0)).max() <= 4.5
    marks = report.numpy().position_is_anomaly
    assert marks[:, where].mean() > 0.9 and not marks[:, *[slice(4, 8)] * where.ndim].any()


MODELS = {
    "convolutions": (stages, (32, 32), (41, 50)),
    "vit": (vit, (32, 32), (48, 24)),
    "swin": (swin, (32, 32), (48, 40)),
    "signal": (lambda: stages(1), (120,), (333,)),
    "volume": (lambda: stages(3), (24, 16, 16), (28, 16, 20)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_map_finds_a_spot_at_any_size(name):
    build, *sizes = MODELS[name]
    guard = rangead.fit(model := build(), parts(60, *sizes[0]), localize=True)
    for size in sizes:
        inputs, where = scratched(parts(6, *size))
        with torch.no_grad():
            output, report = guard(inputs)
            assert torch.equal(getattr(output, "logits", output), getattr(model(inputs), "logits", model(inputs)))
        assert_found(report, where)
        torch.testing.assert_close(guard(inputs[2:3])[1].position_score[0], report.position_score[2], rtol=0, atol=1e-3)
        assert torch.equal(report.position_is_anomaly, report.position_score > guard.position_threshold)


def test_it_catches_a_spot_that_pooling_hides():
    """The same values are normal elsewhere, but not beside each other."""
    model, normal, odd = stages(), parts(300, 48, 48) - 2, parts(200, 48, 48) - 2
    odd[:, :, 20:28, 20:28] = odd[:, :, 20:28, 20:28].transpose(2, 3).clone()
    pooled, local = (rangead.fit(model, normal, localize=wanted).score(odd).is_anomaly for wanted in (False, True))
    assert local.float().mean() > max(0.8, pooled.float().mean() + 0.3)


@pytest.mark.parametrize(("rows", "fits"), [(10, 25), (50, 16), (2000, 2)])
def test_the_stated_rate_holds_for_inputs_and_for_maps(rows, fits):
    model, found = stages(), []
    for seed in range(fits):
        guard = rangead.fit(model, parts(rows, 16, 16), localize=True, seed=seed, max_rows=2000)
        report = guard.score(parts(4000 // fits, 16, 16)).numpy()
        found.append([guard.false_alarm_rate_, report.is_anomaly.mean(), report.position_is_anomaly.any((1, 2)).mean()])
    stated, *real = np.mean(found, axis=0)
    assert stated == pytest.approx(max(0.01, 1 / (rows + 1)), rel=0.1)
    assert all(0.3 * stated < rate < 1.6 * stated for rate in real)


@pytest.mark.parametrize("name", ["convolutions", "vit", "signal"])
def test_every_back_end_gives_the_same_map(name, method, tmp_path):
    build, size, _ = MODELS[name]
    guard = rangead.fit(model := build(), parts(40, *size), localize=True, method=method)
    inputs, tolerance = scratched(parts(3, *size))[0], 2e-3 if method == "auto" else 0.5
    inputs[1, 0, 0] = torch.nan
    expected = guard(inputs)[1]
    guard.save(tmp_path / "guard")
    guard.export_onnx(tmp_path / "guarded.onnx", parts(2, *size))
    session = onnxruntime.InferenceSession(tmp_path / "guarded.onnx")
    wanted = ["score", "position_score", "position_is_anomaly"]
    score, maps, marks = session.run(wanted, {session.get_inputs()[0].name: inputs.numpy()})
    traced = torch.export.export(guard, (inputs,)).module()(inputs)[1]
    loaded = rangead.load(tmp_path / "guard", model).score(inputs)
    assert expected.is_anomaly[1] and marks.dtype == bool and marks.shape == maps.shape
    for found in ((score, maps), (traced.score, traced.position_score), (loaded.score, loaded.position_score)):
        np.testing.assert_allclose(found[0], expected.score, tolerance, tolerance)
        np.testing.assert_allclose(found[1][::2], expected.position_score[::2], tolerance, tolerance)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_model_that_exists_only_as_onnx(fixed, tmp_path):
    path = exported(tmp_path / "model.onnx", stages(), {"input": parts(4, 32, 32)}, fixed)
    guard, (inputs, where) = rangead.fit(path, parts(60, 32, 32).numpy(), localize=True), scratched(parts(4, 32, 32))
    assert_found(report := guard.score(inputs[:3].numpy()), where)
    guard.export_onnx(tmp_path / "guarded.onnx")
    (maps,) = onnxruntime.InferenceSession(tmp_path / "guarded.onnx").run(["position_score"], {"input": inputs.numpy()})
    np.testing.assert_allclose(maps[:3], report.position_score, atol=2e-3)


def test_padding_changes_no_score_and_is_never_marked(tmp_path):
    normal = {"x": parts(200, 40).mT, "lengths": torch.randint(20, 41, (200,))}
    guard, (inputs, where) = rangead.fit(Padded(), normal, localize=True), scratched(parts(3, 30))
    longer, lengths = nn.functional.pad(inputs, (0, 20), value=99.0).mT, torch.tensor([30] * 3)
    plain, padded = (guard(x, lengths)[1] for x in (inputs.mT, longer))
    assert_found(plain, where)
    assert_same_report(padded, plain)
    assert not padded.position_is_anomaly[:, 31:].any()
    guard.export_onnx(tmp_path / "guarded.onnx", {"x": longer, "lengths": lengths})
    session = onnxruntime.InferenceSession(tmp_path / "guarded.onnx")
    (maps,) = session.run(["position_score"], {"x": longer.numpy(), "lengths": lengths.numpy()})
    np.testing.assert_allclose(maps, padded.position_score, atol=2e-3)


def test_a_report_of_several_sizes_and_its_explanations():
    guard = rangead.fit(stages(), parts(60, 32, 32), localize=True)
    report = guard.score([parts(2, 32, 24), inputs := scratched(parts(1, 40, 32))[0]])
    assert report.position_score.shape == (3, 40, 32) and report.position_score[0].isfinite().sum() == 32 * 24
    (explanation,) = guard.explain(inputs)
    np.testing.assert_allclose(explanation.heatmap, report.position_score[2])
    assert explanation.marked.tolist() == report.to_dict()["position_is_anomaly"][2]


def test_calibrating_and_adding_data_move_the_map_too():
    guard, fresh = rangead.fit(stages(), parts(400, 24, 24), localize=True), parts(500, 24, 24)

    def marked(inputs):
        return guard.score(inputs).position_is_anomaly.flatten(1).any(1).float().mean()

    guard.calibrate(false_alarm_rate=0.2)
    assert 0.12 < marked(fresh) < 0.28
    guard.calibrate(parts(600, 24, 24), false_alarm_rate=0.02)
    assert marked(fresh) < 0.05 < 0.9 < marked(fresh.mT)
    guard.partial_fit(parts(100, 24, 24).mT)
    assert marked(fresh.mT) < 0.15 and marked(fresh) < 0.05 < 0.9 < marked(scratched(fresh)[0])


def test_a_pipeline_and_a_watch():
    processor, reports = hf.ViTImageProcessor(size={"height": 32, "width": 32}), []
    pipe = hf.pipeline("image-classification", swin(), image_processor=processor)
    guard, odd = rangead.fit(pipe, tiny.photos(40), localize=True), tiny.photos(2, 255)
    with guard.watch(reports.append):
        pipe(odd)
    assert guard(odd)[1].position_is_anomaly.shape == (2, 32, 32) and reports[1].position_is_anomaly.any()


def test_what_has_no_positions_is_refused():
    with pytest.raises(ValueError, match="positions lie over those"):
        rangead.fit(mlp(), torch.randn(100, 8), localize=True)
    with pytest.raises(ValueError, match="positions lie over those"):
        rangead.fit(Lambda(lambda self, x: self.net(x.flatten(1)), net=mlp(48)), parts(100, 4, 4), localize=True)
    with pytest.raises(ValueError, match="scores each token already"):
        rangead.fit_tokens(hugging_face("gpt2"), texts(100), localize=True)
