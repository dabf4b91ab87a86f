"""The path that GPUs, torch.compile and torch.export take."""

import shutil

import pytest
import torch
from models import assert_same_report, cnn, hugging_face, mlp, texts
from torch._subclasses import FakeTensorMode

import rangead

CASES = {
    "mlp": (mlp, lambda rows: {"input": torch.randn(rows, 8)}),
    "cnn": (cnn, lambda rows: {"input": torch.randn(rows, 3, 6, 6)}),
    "bert": (lambda: hugging_face("bert"), texts),
}


@pytest.fixture(params=CASES)
def guarded(request, method):
    torch.compiler.reset()
    make, data = CASES[request.param]
    return rangead.fit(make(), data(200), method=method), data


def test_compiles_into_one_graph(guarded):
    monitor, data = guarded
    compiled = torch.compile(monitor, fullgraph=True, backend="aot_eager")
    for batch in (data(5), data(9)):
        assert_same_report(compiled(**batch)[1], monitor(**batch)[1])


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_inductor_fuses_the_same_rule():
    monitor, x = rangead.fit(mlp(), torch.randn(500, 8)), 2 * torch.randn(9, 8)
    x[0, 0] = torch.nan
    with torch.no_grad():
        assert_same_report(torch.compile(monitor, fullgraph=True)(x)[1], monitor(x)[1])


@pytest.mark.parametrize("strict", [False, True])
def test_exports(guarded, strict):
    monitor, data = guarded
    program, batch = torch.export.export(monitor, (), data(5), strict=strict), data(5)
    assert_same_report(program.module()(**batch)[1], monitor(**batch)[1])


def test_compiled_code_follows_a_new_threshold():
    monitor, x = rangead.fit(mlp(), torch.randn(500, 8)), 3 * torch.randn(50, 8)
    compiled = torch.compile(monitor, fullgraph=True, backend="eager")
    assert compiled(x)[1].is_anomaly.sum() > 40
    monitor.calibrate(9 * torch.randn(500, 8))
    assert not compiled(x)[1].is_anomaly.any()


def test_never_reads_a_value_back_from_the_device(method):
    """Meta and fake tensors have no values, so a host synchronisation would raise."""
    model = cnn()
    monitor = rangead.fit(model, torch.randn(100, 3, 6, 6), method=method)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert monitor(torch.empty(7, 3, 6, 6))[1].p_value.shape == (7,)
    model.to("meta")
    report = monitor(torch.empty(7, 3, 6, 6, device="meta"))[1]
    assert all(field.is_meta and len(field) == 7 for field in vars(report).values())


@pytest.mark.cuda
def test_cuda_agrees_with_cpu_without_synchronising(method):
    monitor, x = rangead.fit(mlp(), torch.randn(500, 8), method=method), 2 * torch.randn(64, 8)
    expected, on_gpu = monitor(x)[1], x.cuda()
    monitor.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = monitor(on_gpu)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.score.is_cuda
    assert_same_report(report, expected)


@pytest.mark.cuda
def test_cuda_graph_replays_the_guard(method):
    monitor = rangead.fit(mlp().cuda(), torch.randn(500, 8), method=method)
    x, graph = torch.randn(64, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        monitor(x)
        with torch.cuda.graph(graph):
            report = monitor(x)[1]
        x.mul_(3)
        graph.replay()
        assert_same_report(report, monitor(x)[1])
