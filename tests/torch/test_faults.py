"""Faults that users of similar tools have met."""

import copy
import gc
import io
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import Encoder, Lambda, assert_same_report, cnn, hooks_on, hugging_face, mlp, texts
from torch import nn

import rangead


def test_a_row_scores_the_same_alone_and_among_copies(method):
    monitor, row = (rangead.fit(cnn(), torch.randn(300, 3, 6, 6), method=method), 2 * torch.randn(1, 3, 6, 6))
    assert_same_report(monitor(row.repeat(200, 1, 1, 1))[1], monitor(row)[1][[0] * 200])


def test_training_mode_is_refused_and_statistics_stay():
    model, data = cnn(), torch.randn(100, 3, 6, 6) + 5
    monitor = rangead.fit(model, data)
    model[1].train()
    for attempt in (lambda: rangead.fit(model, data), lambda: monitor(data), lambda: monitor.score(data)):
        with pytest.raises(ValueError, match=r"model\.eval\(\)"):
            attempt()
    assert not model[1].running_mean.any()


def test_fitted_rows_are_inside_their_extremes_whatever_the_batch(method):
    data = torch.randn(500, 50)
    monitor = rangead.fit(mlp(50, 300), [data], method=method, quantile=0, calibration=data)
    assert not any(monitor(row[None])[1].count for row in data)


def test_equal_rows_get_equal_labels_and_the_true_rate(method):
    data = torch.cat([torch.zeros(800, 1), torch.ones(200, 1)])
    monitor = rangead.fit(mlp(1), data, method=method, false_alarm_rate=0.1)
    assert not monitor.score(data).is_anomaly.any()
    assert not monitor(torch.ones(1, 1))[1].is_anomaly
    assert monitor.false_alarm_rate == 1 / 200


def test_identical_rows(method):
    row = torch.randn(1, 8)
    monitor = rangead.fit(mlp(), row.repeat(20, 1), method=method)
    report = monitor(torch.cat([row, row + 0.5]))[1]
    assert report.score.isfinite().all()
    assert report.is_anomaly.tolist() == [False, True]
    assert not monitor(row)[1].is_anomaly


def test_constant_column_and_dead_neuron(method):
    model, data = mlp(), torch.randn(500, 8)
    data[:, 0] = 3
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 0, -1
    monitor = rangead.fit(model, data, method=method)
    same, changed = monitor.score(data), monitor.score(data + 8 * torch.eye(8)[0])
    assert same.score.isfinite().all() and changed.score.isfinite().all()
    assert (changed.score > same.score).float().mean() > 0.95


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("shape", [(8,), (3, 6, 6)])
def test_non_finite_rows_are_flagged_and_poison_nothing(method, bad, shape):
    model, data = mlp() if len(shape) == 1 else cnn(), torch.randn(4000, *shape)
    dirty = torch.cat([data, data[:1]])
    dirty[-1].view(-1)[4] = bad
    with pytest.warns(UserWarning, match="Left out 1 normal rows"):
        monitor = rangead.fit(model, dirty, method=method)
    report = monitor(dirty)[1]
    assert report.is_anomaly[-1] and report.score[-1] == report.score.max()
    assert report.score.isfinite().all()
    assert_same_report(report[:-1], rangead.fit(model, data, method=method).score(data))


def test_odd_batch_shapes(method):
    model = nn.Sequential(nn.Conv2d(2, 5, 3), nn.Flatten(), nn.Linear(5, 1), nn.Linear(1, 2)).eval()
    data = 2 * torch.randn(33, 2, 3, 3)
    monitor = rangead.fit(model, torch.randn(200, 2, 3, 3), method=method)
    whole = monitor(data)[1]
    assert_same_report(monitor.score(data.split(32)), whole)
    for rows in (1, 0):
        for report in (monitor(data[:rows])[1], monitor.score(data[:rows])):
            assert report.score.shape == report.p_value.shape == report.is_anomaly.shape == (rows,)
            assert_same_report(report, whole[:rows])


def test_memory_does_not_grow_with_a_one_shot_generator():
    def peak(batches):
        tracemalloc.start()
        monitor = rangead.fit(model, (torch.randn(500, 8) for _ in range(batches)), method="paper", max_rows=2000)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert f"{batches * 500 - 999:,} rows" in str(monitor)
        return used

    model = mlp(width=128)
    peak(10)
    assert peak(140) < 1.1 * peak(14)  # 18 million values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(method, dtype):
    monitor = rangead.fit(mlp().to(dtype), torch.randn(5000, 8), method=method, false_alarm_rate=0.05)
    output, report = monitor(torch.randn(3000, 8, dtype=dtype))
    assert (output.dtype, report.score.dtype, report.count.dtype) == (dtype, torch.float32, torch.int64)
    assert 0.02 < report.is_anomaly.float().mean() < 0.075


def test_a_change_of_precision_is_refused():
    model, data = mlp(), torch.randn(100, 8)
    monitor = rangead.fit(model, data)
    with torch.autocast("cpu"):
        with pytest.raises(ValueError, match=r"fitted in torch\.float32"):
            monitor(data)
        assert len(rangead.fit(model, data)(data)[1]) == 100


def test_save_and_load_in_a_new_process(method, tmp_path):
    model, data = cnn(), 2 * torch.randn(100, 3, 6, 6)
    monitor = rangead.fit(model, data / 2, method=method)
    monitor.save(tmp_path / "guard")
    torch.save((model, data, monitor.score(data).score), tmp_path / "model")  # with the hooks on
    check = (
        "import rangead, torch; model, data, score = torch.load('model', weights_only=False);"
        "assert torch.equal(rangead.load('guard', model).score(data).score, score)"
    )
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match="other weights"):
        rangead.load(tmp_path / "guard", cnn())


def test_a_watched_model_copies_and_its_copy_is_not_watched():
    model, data = mlp(), torch.randn(100, 8)
    monitor = rangead.fit(model, data)
    twin = copy.deepcopy(model)
    torch.save(model, io.BytesIO())
    expected = monitor(data)[1]
    model.register_forward_pre_hook(lambda _, args: (args[0] + 0 * twin(args[0] * 100)[:, :1],))
    assert_same_report(monitor(data)[1], expected)
    assert_same_report(copy.deepcopy(monitor)(data)[1], expected)


def test_in_place_relu_hides_nothing(method):
    reports = []
    for inplace in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(inplace)).eval()
        monitor = rangead.fit(model, torch.linspace(-1, 1, 200)[:, None], method=method, quantile=0)
        reports.append(monitor(torch.tensor([[-10.0], [10.0]]))[1])
    assert reports[0].count.all()
    assert_same_report(*reports)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_transformer_encoder_with_and_without_gradients(method, padded):
    monitor = rangead.fit(Encoder(), texts(200)["input_ids"], method=method)
    ids = texts(20, high=50)["input_ids"] if padded else torch.randint(1, 50, (20, 9))
    with torch.no_grad():
        without = monitor(ids)[1]
    assert_same_report(monitor(ids)[1], without)
    assert_same_report(monitor(nn.functional.pad(ids, (0, 30)))[1], without)


def test_a_layer_that_is_never_called():
    model = Lambda(
        lambda m, x: m.used(nn.functional.linear(x, m.idle.weight)), idle=nn.Linear(8, 8), used=nn.Linear(8, 4)
    )
    assert "Skipped (never called; a parent may use its weights directly):\n  idle" in str(
        rangead.fit(model, torch.randn(50, 8))
    )
    with pytest.raises(ValueError, match="Cannot watch 'idle': never called"):
        rangead.fit(model, torch.randn(50, 8), layers=["idle", "used"])


@pytest.mark.filterwarnings("ignore")
def test_wrapped_models_are_refused_or_right():
    model, data = mlp(), torch.randn(100, 8)
    compiled = torch.compile(model, backend="eager")
    compiled(data)
    for wrapped, cause in ((compiled, "compiled"), (nn.DataParallel(model), "DataParallel")):
        with pytest.raises(TypeError, match=cause):
            rangead.fit(wrapped, data)
    assert rangead.fit(model, data)(data * 50)[1].is_anomaly.all()


def test_a_tap_that_does_not_fire_raises(method):
    model = Lambda(lambda m, x: m.layer(x) if x.max() < 50 else x, layer=nn.Linear(8, 8))
    monitor = rangead.fit(model, torch.randn(50, 8), method=method)
    with pytest.raises(RuntimeError, match="'layer' ran 0 times"):
        monitor(torch.full((2, 8), 99.0))


def test_each_call_of_a_layer_has_its_own_range(method):
    model = Lambda(lambda m, x: m.layer(x[:, :1]) + m.layer(x[:, 1:]), layer=nn.Linear(1, 4))
    monitor = rangead.fit(model, torch.randn(300, 2) + torch.tensor([0, 100]), method=method)
    report = monitor(torch.tensor([[0.0, 100], [50, 100], [0, 50]]))[1]
    assert (report.count > 0).tolist() == [False, True, True]


def test_threads_each_get_their_own_scores(method):
    monitor = rangead.fit(mlp(width=300), torch.randn(300, 8), method=method)
    batches = [scale * torch.randn(300 + scale, 8) for scale in range(1, 5)] * 10
    with ThreadPoolExecutor(4) as pool:
        for batch, (_, report) in zip(batches, pool.map(monitor, batches), strict=True):
            assert_same_report(report, monitor.score(batch))


def test_two_monitors_an_exception_and_nothing_left_behind():
    model, data = mlp(), torch.randn(100, 8)
    attributes = [set(vars(module)) for module in model.modules()]
    with rangead.fit(model, data) as first:
        expected = first(data)[1]
        second = rangead.fit(model, data + 9, method="paper")
        with pytest.raises(RuntimeError, match="shapes"):
            first(torch.randn(3, 5))
        assert second(data)[1].is_anomaly.all()
        assert_same_report(first(data)[1], expected)
    del second
    gc.collect()
    assert hooks_on(model) == 0
    assert attributes == [set(vars(module)) for module in model.modules()]
    with pytest.raises(RuntimeError, match="closed"):
        first(data)


@pytest.mark.parametrize(
    ("name", "pad"), [("bert", (0, 59)), ("opt", (59, 0)), ("opt", (0, 59)), ("llama", (59, 0)), ("gpt2", (0, 59))]
)
def test_padding_does_not_change_the_score(method, name, pad):
    monitor = rangead.fit(hugging_face(name), texts(150), method=method)
    alone = {"input_ids": torch.randint(2, 50, (3, 5)), "attention_mask": torch.ones(3, 5, dtype=torch.long)}
    padded = {key: nn.functional.pad(value, pad) for key, value in alone.items()}
    assert_same_report(monitor(**padded)[1], monitor(alone["input_ids"])[1])


def test_a_text_that_is_all_padding_is_not_called_normal(method):
    monitor, batch = rangead.fit(hugging_face("bert"), texts(100), method=method), texts(2)
    batch["attention_mask"][1] = 0
    assert monitor(**batch)[1].is_anomaly[1]


def test_a_model_that_cannot_tell_inputs_apart_is_an_error():
    model = mlp()
    nn.init.zeros_(model[0].weight)
    with pytest.raises(ValueError, match="constant although the inputs differ"):
        rangead.fit(model, torch.randn(100, 8), method="paper")
    assert hooks_on(model) == 0
