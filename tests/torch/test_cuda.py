"""Every kind of model guard on a GPU, against the same guard on the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnxruntime
import peft
import pytest
import timm
import tiny_apps as tiny
import torch
import torchvision
import transformers as hf
from models import Encoder, assert_same_report, cnn, hugging_face, mlp, stages, texts
from torch import nn

import rangead

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
GPU = "cuda"


def noise(*shape, name="input"):
    return lambda rows: {name: torch.randn(rows, *shape)}


CASES = {
    "mlp": (mlp, noise(8), {}),
    "cnn": (cnn, noise(3, 6, 6), {}),
    "lstm": (lambda: nn.LSTM(5, 16, batch_first=True).eval(), noise(9, 5), {}),
    "bert": (lambda: hugging_face("bert"), texts, {}),
    "encoder": (Encoder, lambda rows: {"ids": texts(rows)["input_ids"]}, {}),
    "maps": (stages, noise(3, 32, 32), {"localize": True}),
}


def on_gpu(batch, dtype=torch.float32):
    return {name: x.to(GPU, dtype if x.is_floating_point() else x.dtype) for name, x in batch.items()}


@pytest.fixture
def exact(monkeypatch):
    """By default a GPU's convolutions keep ten bits of each factor."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_guard_moves_either_way(name, method, tmp_path, exact):
    build, data, options = CASES[name]
    model, normal = build(), data(300)
    guard = rangead.fit(copy.deepcopy(model).to(GPU), normal, method=method, **options)
    guard.save(tmp_path / "guard")
    on_cpu = rangead.load(tmp_path / "guard", model)
    assert on_cpu.source.plan.taps == rangead.fit(model, normal, method=method, **options).source.plan.taps
    batches, tolerance = [data(rows) for rows in (1, 7, 7, 7, 5, 70, 7)], 2e-3 if method == "auto" else 0.2
    reports = [guard(**on_gpu(batch))[1] for batch in batches]
    for batch, report in zip(batches, reports, strict=True):
        expected = on_cpu(**batch)[1]
        assert report.score.device.type == GPU
        torch.testing.assert_close(report.score.cpu(), expected.score, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(report.layer_fraction.cpu(), expected.layer_fraction, rtol=0, atol=0.07)
        assert_same_report(guard.score(batch), report)
        if options and method == "auto":
            torch.testing.assert_close(report.position_score.cpu(), expected.position_score, rtol=0, atol=5e-3)
    assert_same_report(on_cpu.to(GPU)(**on_gpu(batch))[1], report)


def test_cuda_agrees_with_cpu_without_synchronising(method):
    monitor, x = rangead.fit(mlp(), torch.randn(500, 8), method=method), 2 * torch.randn(64, 8)
    expected, moved = monitor(x)[1], x.cuda()
    monitor.cuda()
    with never_waiting():
        report = monitor(moved)[1]
    assert report.score.is_cuda
    assert_same_report(report, expected)


@pytest.mark.parametrize("name", ["mlp", "cnn", "maps"])
def test_the_host_never_waits(name, method):
    build, data, options = CASES[name]
    guard = rangead.fit(build().to(GPU), data(300), method=method, **options)
    batches = [on_gpu(data(rows)) for rows in (8, 8, 8, 8, 3, 100)]
    batches[-1]["input"][2] = torch.nan
    with never_waiting():
        reports = [guard(**batch)[1] for batch in batches]
    assert reports[-1].is_anomaly[2] and reports[-1].is_anomaly.sum() < 10


@torch.no_grad()
def test_a_cuda_graph_of_the_users_replays_the_guard(method):
    guard = rangead.fit(cnn().to(GPU), torch.randn(500, 3, 6, 6), method=method)
    x, graph = torch.randn(64, 3, 6, 6, device=GPU), torch.cuda.CUDAGraph()
    guard(x)
    with torch.cuda.graph(graph):
        report = guard(x)[1]
    x.mul_(3)
    graph.replay()
    assert_same_report(report, guard(x)[1])


def test_threads_and_streams_get_their_own_verdicts():
    guard = rangead.fit(cnn().to(GPU), torch.randn(500, 3, 6, 6))
    batches = [scale * torch.randn(16, 3, 6, 6, device=GPU) for scale in range(1, 7)]
    expected = [guard.score(batch) for batch in batches]

    def scored(at):
        with torch.cuda.stream(torch.cuda.Stream() if at % 2 else None), torch.inference_mode(at > 2):
            for report in [guard(batches[at])[1] for _ in range(40)]:
                assert_same_report(report, expected[at])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(scored, range(6)))


REAL = {
    "ResNet-18": (lambda: timm.create_model("resnet18"), noise(3, 64, 64, name="x")),
    "Swin": (lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=112), noise(3, 112, 112, name="x")),
    "ViT": (lambda: timm.create_model("vit_tiny_patch16_224", img_size=64), noise(3, 64, 64, name="x")),
    "DistilBERT": (lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig()), texts),
}


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", REAL)
@torch.no_grad()
def test_the_rate_holds_in_each_precision_and_batch_size(name, precision):
    (build, data), dtype = REAL[name], getattr(torch, precision, torch.float32)
    model = build().eval()
    with rangead.fit(model, data(30)) as on_cpu:
        taps = on_cpu.source.plan.taps
    with torch.autocast(GPU, enabled=precision == "autocast"):
        guard = rangead.fit(model.to(GPU, dtype), data(1500), false_alarm_rate=0.05)
        assert guard.source.plan.taps == taps
        for rows, calls in ((1, 400), (200, 3)):
            flags = torch.cat([guard(**on_gpu(data(rows), dtype))[1].is_anomaly for _ in range(calls)])
            assert 0.01 < flags.float().mean() < 0.1
        odd = texts(20, low=30, high=50) if data is texts else {"x": 3 * data(20)["x"]}
        assert guard(**on_gpu(odd, dtype))[1].is_anomaly.all()


def test_the_rest_of_a_guards_life(tmp_path, exact):
    model, x = stages().to(GPU), torch.randn(400, 3, 16, 16, device=GPU)
    guard, reports, odd = rangead.fit(model, x, anomalies=-4 * x[:10].abs()), [], x[:50] + 3
    alarm = rangead.DriftAlarm(guard)
    with guard.watch(reports.append, alarm.update):
        for _ in range(4):
            model(odd)
    assert reports[-1].is_anomaly.all() and alarm.drifted and reports[0].to_dict()["is_anomaly"][0]
    assert guard.explain(odd[:2])[0].heatmap.shape == (16, 16) and guard.evaluate(x[:100].flip(3), odd).to_dict()
    guard.export_onnx(tmp_path / "guarded.onnx", x[:2])
    (scores,) = onnxruntime.InferenceSession(tmp_path / "guarded.onnx").run(["score"], {"input": odd.cpu().numpy()})
    np.testing.assert_allclose(scores, reports[0].numpy().score, rtol=2e-3)
    assert guard.partial_fit(x[200:] + 3)(odd)[1].is_anomaly.sum() < 10
    assert_same_report(copy.deepcopy(guard)(odd)[1], guard(odd)[1])
    with torch.no_grad():
        model[0].weight.mul_(2)
    with pytest.raises(ValueError, match="weights have changed"):
        guard(x)


def test_an_adapter_may_be_merged():
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(hugging_face("bert"), config).to(GPU).eval()
    guard, batch = rangead.fit(model, texts(300)), on_gpu(texts(9))
    before = guard(**batch)[1]
    model.merge_adapter()
    assert_same_report(guard(**batch)[1], before)


@torch.no_grad()
def test_compiled_code_gives_the_same_verdict():
    guard, x = rangead.fit(cnn().to(GPU), torch.randn(500, 3, 6, 6)), 2 * torch.randn(9, 3, 6, 6, device=GPU)
    assert_same_report(torch.compile(guard, fullgraph=True)(x)[1], guard(x)[1], 2e-2)


@pytest.mark.parametrize("name", ["classifier", "embedder", "detector", "transcriber"])
def test_an_app(name, tmp_path):
    (given, app, normal, odd), reports = tiny.APPS[name](tmp_path), []
    guard, inputs = rangead.fit(given, normal(100)), normal(4) + odd[:1]
    assert guard.model.device.type == GPU  # both libraries take a GPU if there is one
    report = guard(inputs)[1]
    with guard.watch(reports.append):
        app(inputs[-1:])
    assert report.score.argmax() == 4 and report.is_anomaly[4] and len(guard.explain(inputs)) == 5
    assert_same_report(reports[0], report[[4]], 1e-2)


def test_a_detector_of_lists():
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None).eval().to(GPU)
    guard = rangead.fit(model, [torch.rand(3, 60 + at % 7, 80) for at in range(40)])
    images = [torch.rand(3, 60, 80, device=GPU), 9 * torch.rand(3, 66, 80, device=GPU)]
    assert guard(images)[1].is_anomaly[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chat(dtype):
    (model, tokenizer), streamed = tiny.llama(), []
    guard = rangead.fit_tokens(model.to(GPU, dtype), tiny.sentences(600), tokenizer)
    prompts, options = [*tiny.sentences(3), *tiny.sentences(1, tiny.FOREIGN)], {"max_new_tokens": 5, "refuse": True}
    tokens, report = guard.generate(prompts, on_token=lambda *newest: streamed.append(newest), **options)
    assert report.is_anomaly[3] and not tokens[3, -1] and streamed
    assert_same_report(report, guard(prompts)[1], 1e-3 if dtype is torch.float32 else 0.1)


def test_tokens(tmp_path):
    model, batch = hugging_face("gpt2"), texts(6)
    guard = rangead.fit_tokens(copy.deepcopy(model).to(GPU), texts(300))
    guard.save(tmp_path / "guard")
    found, expected = guard(**on_gpu(batch))[1], rangead.load(tmp_path / "guard", model)(**batch)[1]
    np.testing.assert_allclose(found.numpy().token_score, expected.token_score, atol=2e-3)
    tokens, report = guard.generate(batch["input_ids"][:, :4].to(GPU), max_new_tokens=4)
    assert report.token_score.shape == tokens.shape
