"""The path that GPUs, torch.compile and torch.export take."""

import shutil

import accelerate
import numba
import pytest
import torch
from models import Lambda, assert_same_report, cnn, hugging_face, mlp, texts
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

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


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.thorough)])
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


TRANSFORMS = {
    "make_fx": lambda flags, x: make_fx(flags)(0 * x)(x),
    "make_fx before dispatch": lambda flags, x: make_fx(flags, pre_dispatch=True)(0 * x)(x),
    "functionalize": lambda flags, x: torch.func.functionalize(flags)(x),
    "vmap": lambda flags, x: torch.func.vmap(flags)(x[None])[0],
    "grad": lambda flags, x: torch.func.grad(lambda x: (x.sum(), flags(x)), has_aux=True)(x)[1],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms_take_the_torch_expression(name, method):
    monitor, x = rangead.fit(mlp(), torch.randn(500, 8), method=method), torch.tensor([[0.1], [90]]).repeat(1, 8)
    assert TRANSFORMS[name](lambda x: monitor(x)[1].is_anomaly, x).tolist() == [False, True]
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert monitor(x)[1].score.shape == (2,)
    assert monitor(x)[1].is_anomaly.tolist() == [False, True]


def test_a_model_that_batches_its_own_layer_is_refused():
    model = Lambda(lambda m, x: torch.vmap(m.layer)(x[None])[0] if x.max() > 50 else m.layer(x), layer=nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match="own vmap"):
        rangead.fit(model, torch.randn(50, 8))(torch.full((2, 8), 99.0))


def test_no_doubles_are_made_of_a_models_tensors():
    """Apple's GPUs have none."""

    class NoDoubles(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) is not torch.float64
            return result

    with NoDoubles():
        monitor = rangead.fit(hugging_face("bert"), texts(100))
        assert len(monitor.explain(**texts(3))) == len(monitor.score(texts(3))) == 3


def test_counts_stay_exact_under_a_bfloat16_default():
    monitor, x = rangead.fit(mlp(width=777), torch.randn(300, 8), method="paper"), 3 * torch.randn(20, 8)
    expected = monitor(x)[1].count
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(torch.func.functionalize(lambda x: monitor(x)[1].count)(x), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_model_on_two_devices():
    model = Lambda(lambda m, x: m.second(m.first(x).to(m.second.weight.device)), first=mlp(), second=nn.Linear(3, 2))
    monitor = rangead.fit(model, torch.randn(100, 8))
    model.second.to("meta")
    assert torch.func.functionalize(lambda x: monitor(x)[1].score)(torch.randn(5, 8)).shape == (5,)


def test_an_offloaded_model(tmp_path):
    model, x = mlp(), torch.randn(300, 8)
    with rangead.fit(model, x) as monitor:
        expected = monitor.score(2 * x)
        monitor.save(tmp_path / "guard")
    accelerate.disk_offload(model, tmp_path / "weights", torch.device("cpu"))
    assert model[0].weight.is_meta
    for monitor in (rangead.load(tmp_path / "guard", model), rangead.fit(model, x)):
        assert_same_report(monitor(2 * x)[1], expected)


def test_numbas_thread_count_is_left_alone(monkeypatch):
    monkeypatch.setattr("rangead.kernels.threads._MOST_THREADS", 2)
    monitor, usual = rangead.fit(mlp(width=300), torch.randn(300, 8)), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        monitor(torch.randn(5000, 8))
        assert numba.get_num_threads() == 1
    finally:
        numba.set_num_threads(usual)
