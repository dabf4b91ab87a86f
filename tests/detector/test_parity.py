"""The kernels, the torch expression and the ONNX graph, against one slow oracle."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rangead
from rangead.detector.expression import Expression
from rangead.detector.features import Features
from rangead.detector.report import Report
from rangead.detector.taps import Layout, Tap
from rangead.fitting.addition import fit_more
from rangead.fitting.loop import fit_source
from rangead.fitting.settings import Settings
from rangead.kernels.memory import BFLOAT16, FLOAT32
from rangead.kernels.pool import pool
from rangead.onnx.symbols import Builder
from rangead.source import Source


class Given(Source):
    """Its inputs are features already."""

    taps = ()

    def batches(self, data, action):
        return iter([data])

    def features(self, batch):
        return Features(batch)

    def identities(self, batch):
        return np.arange(len(batch))

    def describe(self):
        return "", []


def oracle(detector, row):
    """The count and the score of one row, in plain Python."""
    low, high = detector.borders.astype(float)
    neurons = detector.layout.neurons
    count = sum(not low[i] <= row[i] <= high[i] for i in range(neurons))
    if not all(map(math.isfinite, row)):
        return count, 1e4 if detector.fused else neurons
    if not detector.fused:
        return count, count
    down, up = detector.scale
    penalties = [np.mean([max(low[i] - x, 0) * down[i] + max(x - high[i], 0) * up[i] for i, x in enumerate(row)])]
    for view in detector.views:
        chosen = np.concatenate([row[start:stop] for start, stop in view.runs]) - (
            view.origin if len(view.origin) else 0
        )
        runs = np.split(chosen, np.diff(view.runs).cumsum()[:-1])
        values = np.concatenate([run / (math.hypot(*run) if view.length_floor else 1) for run in runs])
        values = (curves(values, view.ramps) if view.ramps.size else values) - view.centre
        point = values @ view.matrix[:, : view.mapped] if view.mapped else values
        group = np.argmax(values @ view.matrix[:, view.mapped :] + view.bias)
        bottom, top = view.low[group], view.high[group]
        if max(top.max(), -bottom.min()) < 1e29:  # the group with the highest lead is the nearest one
            squares = np.square(point - (view.low + view.high) / 2).sum(axis=1)
            assert squares[group] <= squares.min() + 0.003 * abs(view.bias).max() + 1e-9
        beyond = [max(a - x, x - b, 0) for x, a, b in zip(point, bottom, top, strict=True)]
        penalties.append(np.mean(np.power(beyond, 1 + view.squared)))
    fusion = detector.fusion
    assert not len(fusion.edges)
    return count, (1 + curves(np.log1p(penalties / fusion.units), fusion.ramps) @ fusion.weights) ** fusion.power - 1


def curves(values, ramps):
    return np.array(
        [
            sum(slope * min(max(value - start, low), high) for start, low, high, slope in pieces)
            for value, pieces in zip(values.tolist(), ramps.T.tolist(), strict=True)
        ]
    )


def by_kernels(detector, rows):
    return detector.judge(Features(rows))


def by_torch(detector, rows):
    return Expression(detector, torch.tensor).report(torch, torch.tensor(rows)).numpy()


def by_onnx(detector, rows):
    model = onnx.helper.make_model(
        onnx.helper.make_graph([], "g", [], []), opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=8
    )
    xp = Builder(model)
    for name, value in vars(
        Expression(detector, xp.constant).report(xp, xp.input("x", np.float32, ["n", rows.shape[1]]))
    ).items():
        xp.output(name, value, None)
    return Report(*onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": rows}))


@pytest.mark.parametrize("backend", [by_kernels, by_torch, by_onnx])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=4),
    st.sampled_from(["auto", "paper"]),
    st.integers(20, 400),
    st.sampled_from([0, 1, 5]),
    st.booleans(),
    st.sampled_from(["hidden", "hidden", "message"]),
    st.booleans(),
)
def test_backends_agree_with_the_oracle(backend, shapes, method, count, outputs, knows, role, extends):
    taps, options = (
        [Tap(str(i), size, size, pooled, role=role) for i, (size, pooled) in enumerate(shapes)],
        Settings(method),
    )
    taps += [Tap("head", outputs, outputs, role="logits")] if outputs else []
    source = Given()
    source.taps = options.method.prepare(taps, None)
    random, size = np.random.default_rng(count), Layout(source.taps).size
    normal = random.normal(1, 1, (count, size)).astype(np.float32)
    normal[:, 0] = normal[:, 0].round()
    known = normal[:5] + 1 if knows and method == "auto" else None
    fitted = fit_source(source, normal, options, known=known)
    detector = (fit_more(fitted, [normal[:50] + 2]) if extends else fitted).detector
    rows = (random.normal(1, 1, (53, size)) * np.linspace(0.8, 3, 53)[:, None]).astype(np.float32)
    rows[:3, 0] = [np.nan, np.inf, -np.inf]
    counts, scores = np.array([oracle(detector, row.astype(float)) for row in rows]).T
    report, reference = backend(detector, rows), detector.threshold.reference
    assert report.count.tolist() == counts.tolist()
    np.testing.assert_allclose(report.layer_fraction @ [tap.width for tap in taps], counts, atol=1e-3)
    np.testing.assert_allclose(report.score, scores, rtol=1e-4, atol=1e-4)
    assert report.is_anomaly.tolist() == [True] * 3 + (report.score[3:] > detector.threshold.cut).tolist()
    np.testing.assert_allclose(
        report.p_value[3:], (1 + (reference >= report.score[3:, None]).sum(axis=1)) / (1 + len(reference)), rtol=1e-6
    )


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float32, FLOAT32), (torch.bfloat16, BFLOAT16)])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_pooling_in_any_layout(dtype, kind, rows, outer, channels, inner, masked):
    random = np.random.default_rng(outer)
    if masked:  # the positions lie on one side of the channels
        outer, inner = (outer, 1) if outer % 2 else (1, inner)
    values = random.normal(size=(rows, outer, channels, inner)).astype(np.float32)
    values.reshape(-1)[random.integers(values.size, size=3)] = [np.nan, np.inf, -np.inf]
    stored = torch.from_numpy(values).to(dtype)
    values = stored.float().numpy()
    mask = random.random((rows, outer, inner)) < (0.7 if masked else 2)
    mask[:, 0, 0], width = True, (channels + 1) // 2
    features = np.zeros((rows, 2 * width), np.float32)
    kept, columns = masked * mask.ctypes.data, (2 * width, width, 0, width)
    pool(kind, stored.data_ptr(), values.shape, kept, features.ctypes.data, columns, lambda: 2)
    for row, channel in np.ndindex(rows, width):
        kept = values[row, :, channel][mask[row]]
        if np.isfinite(kept).all():
            assert features[row, channel] == kept.max()
            assert features[row, width + channel] == pytest.approx(kept.mean(), abs=1e-5)
        else:
            assert np.isnan(features[row, channel])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 400), st.integers(1, 1500))
def test_counting_in_place_agrees_with_the_expression(dtype, rows, width):
    monitor = rangead.fit(torch.nn.Identity().eval(), torch.randn(50, width), method="paper")
    values = torch.randn(rows, width)
    values.view(-1)[torch.randint(values.numel(), (2,))] = torch.tensor([torch.nan, torch.inf])
    values = values.to(dtype)
    report = monitor(values)[1].numpy()
    expected = by_torch(monitor.detector, values.float().numpy())
    for name, values in vars(expected).items():
        np.testing.assert_allclose(getattr(report, name), values, rtol=1e-6)
