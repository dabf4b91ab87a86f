"""Guarding graphs that rangead did not export."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import (
    Pair,
    Reader,
    Translator,
    assert_same_report,
    cnn,
    exported,
    hugging_face,
    masked,
    mlp,
    texts,
    translations,
)
from onnxruntime.quantization import quantize_dynamic
from samples import python

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_guards(path, normal, tmp_path, **options):
    monitor = rangead.fit(path, normal, **options)
    new = np.concatenate([normal[:4], normal[4:7] + 20])
    outputs, report = monitor(new)
    assert report.score[4:].min() > np.quantile(monitor.score(normal).score, 0.9) and len(outputs[0]) == 7
    monitor.export_onnx(tmp_path / "guarded.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guarded.onnx")
    (given,) = session.get_inputs()
    rows = given.shape[0] if isinstance(given.shape[0], int) else 7
    np.testing.assert_allclose(
        session.run(["score"], {given.name: new[:rows]})[0], report.score[:rows], rtol=1e-3, atol=1e-3
    )
    broken = new[:rows].copy()
    broken.reshape(-1)[1] = np.nan
    assert session.run(["is_anomaly"], {given.name: broken})[0][0]
    return monitor


@pytest.mark.parametrize(("rows", "opset"), [(None, 17), (None, 9), (1, 17), (4, 11)])
def test_fixed_batches_and_old_opsets(rows, opset, method, tmp_path):
    normal = torch.randn(201, 3, 6, 6)
    path = exported(tmp_path / "model.onnx", cnn(), {"input": normal[: rows or 2]}, bool(rows), opset)
    assert_guards(path, normal.numpy(), tmp_path, method=method)


def test_external_weights_and_the_fingerprint(tmp_path):
    normal = torch.randn(300, 8).numpy()
    paths = [exported(tmp_path / f"{name}.onnx", mlp(), {"input": torch.randn(2, 8)}) for name in "ab"]
    onnx.save(onnx.load(paths[0]), paths[0], save_as_external_data=True, size_threshold=0)
    monitor = assert_guards(paths[0], normal, tmp_path)
    monitor.save(tmp_path / "guard")
    assert_same_report(rangead.load(tmp_path / "guard", paths[0]).score(normal), monitor.score(normal))
    with pytest.raises(ValueError, match="other weights"):
        rangead.load(tmp_path / "guard", paths[1])


def test_dynamic_quantisation(method, tmp_path):
    quantize_dynamic(exported(tmp_path / "model.onnx", mlp(), {"input": torch.randn(2, 8)}), tmp_path / "small.onnx")
    assert assert_guards(tmp_path / "small.onnx", torch.randn(300, 8).numpy(), tmp_path, method=method).neurons >= 64


def test_a_transformer_agrees_with_its_torch_monitor(method, tmp_path):
    model, normal, new = hugging_face("bert"), texts(200), texts(9, 20, high=50)
    monitor = rangead.fit(exported(tmp_path / "bert.onnx", model, texts(2)), normal, method=method)
    assert_same_report(monitor(**new)[1], rangead.fit(model, normal, method=method).score(new), 0.02)


# As skl2onnx writes a classifier, with a dict of chances for each input.
CLASSIFIER = """
<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
classifier (float[?, 5] X) => (int64[?] label, seq(map(int64, float)) by_class) {
    NODES
    by_class = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (chances)
}"""
SCIKIT_LEARN = {
    "mlp": """x = Cast <to = 1> (X)  p0 = MatMul(x, w0)  s0 = Add(p0, b0)  h0 = Relu(s0)
        p1 = MatMul(h0, w1)  s1 = Add(p1, b1)  h1 = Relu(s1)  p2 = MatMul(h1, w2)  chances = Softmax(p2)
        label = ArgMax <axis = 1, keepdims = 0> (chances)""",
    "tree": """label, chances = ai.onnx.ml.TreeEnsembleClassifier <
        classlabels_int64s = [0, 1], nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
        nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 1],
        class_weights = [1.0, 1.0]> (X)""",
}


def test_scikit_learn_graphs_from_the_command_line_without_torch(tmp_path):
    rows = torch.randn(300, 5).numpy()
    np.save(tmp_path / "normal.npy", rows)
    for name, nodes in SCIKIT_LEARN.items():
        model = onnx.parser.parse_model(CLASSIFIER.replace("NODES", nodes))
        shapes = {"w0": (5, 20), "b0": (1, 20), "w1": (20, 20), "b1": (1, 20), "w2": (20, 2)} if name == "mlp" else {}
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(torch.randn(shape).numpy(), key) for key, shape in shapes.items()
        )
        onnx.save(model, tmp_path / f"{name}.onnx")
    assert assert_guards(tmp_path / "mlp.onnx", rows, tmp_path, method="paper", layers="Relu").neurons == 40
    code = (
        "import sys; from rangead.cli.main import app;"
        "app('fit normal.npy --model mlp.onnx -o out.onnx'.split(), standalone_mode=False);"
        "print('torch' in sys.modules)"
    )
    assert python(code, cwd=tmp_path).endswith("False\n")
    assert [output.name for output in onnx.load(tmp_path / "out.onnx").graph.output][-3:] == [
        "score",
        "p_value",
        "is_anomaly",
    ]
    with pytest.raises(ValueError, match="TreeEnsemble"):
        rangead.fit(tmp_path / "tree.onnx", rows)
    with pytest.raises(ValueError, match="as an ONNX model"):
        rangead.fit(tmp_path / "normal.npy", rows)
    with pytest.raises(ValueError, match=r"takes shape \[None, 5\]"):
        rangead.fit(tmp_path / "mlp.onnx", rows[:, :4])


def test_the_html_report(tmp_path):
    normal = torch.randn(200, 3, 6, 6)
    path = exported(tmp_path / "model.onnx", cnn(), {"input": normal[:2]})
    monitor, new = rangead.fit(path, normal.numpy()), normal[:30].numpy().copy()
    new[17] += 9
    rangead.write_report(tmp_path / "page.html", monitor, new)
    page = (tmp_path / "page.html").read_text()
    assert re.search(r"input (\d+)", page)[1] == "17" and "data:image/png" in page


@pytest.mark.parametrize("marker", [False, True])
def test_a_padding_mask_under_any_name(marker, tmp_path):
    def feed(batch, pad=0):
        return dict(zip(("ids", "extra"), masked(batch, marker, (0, pad)), strict=True))

    model, normal, new = Reader("mean", marker), feed(texts(200)), texts(5, high=50)
    monitor = rangead.fit(exported(tmp_path / "model.onnx", model, normal), normal)
    assert_same_report(monitor(**feed(new, 40))[1], monitor(**feed(new))[1])

    eager = rangead.fit(model, normal)
    eager.export_onnx(tmp_path / "guarded.onnx", normal)
    padded = {name: value.numpy() for name, value in feed(new, 40).items()}
    (scores,) = onnxruntime.InferenceSession(tmp_path / "guarded.onnx").run(["score"], padded)
    np.testing.assert_allclose(scores, eager(**feed(new))[1].score, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("names", [["a", "b", "c"], ["input_ids", "attention_mask", "decoder_input_ids"]])
def test_an_encoders_mask_does_not_hide_the_decoders_positions(names, tmp_path):
    path, batch = tmp_path / "model.onnx", translations(4)
    axes = {name: {0: "rows"} for name in names}
    torch.onnx.export(Translator(), batch, path, input_names=names, dynamic_axes=axes, dynamo=False)
    monitor = rangead.fit(path, [translations(200)])
    before = monitor(*batch)[1].score
    batch[2][:, -1] = 49
    assert (monitor(*batch)[1].score != before).all()


def graph_with(path, shift, form, words=("a", "b")):
    """`Relu((x + shift) @ weights)`, with `shift` stored in one of three ways, and a table of words."""
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    stored = {
        "raw": {"value": onnx.numpy_helper.from_array(np.float32([shift]))},
        "listed": {"value": make.make_tensor("", floats, [1], [shift])},
        "attribute": {"value_floats": [shift]},
    }
    nodes = [
        make.make_node("Constant", [], ["shift"], **stored[form]),
        make.make_node("Add", ["x", "shift"], ["moved"]),
        make.make_node("MatMul", ["moved", "weights"], ["hidden"]),
        make.make_node("Relu", ["hidden"], ["y"]),
    ]
    tensors = {"weights": np.eye(4, dtype=np.float32), "words": np.array(words, object)}
    ends = [[make.make_tensor_value_info(name, floats, ["n", 4])] for name in "xy"]
    graph = make.make_graph(nodes, "g", *ends, [onnx.numpy_helper.from_array(v, k) for k, v in tensors.items()])
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.mark.parametrize("form", ["raw", "listed", "attribute"])
def test_the_fingerprint_is_of_values_however_they_are_stored(form, tmp_path):
    rows, guard, other = torch.randn(50, 4).numpy(), tmp_path / "guard", tmp_path / "other.onnx"
    rangead.fit(graph_with(tmp_path / "model.onnx", 1.0, form), rows).save(guard)
    assert python("import rangead; print(rangead.load('guard', 'model.onnx').neurons)", cwd=tmp_path) == "8\n"
    assert rangead.load(guard, graph_with(other, 1.0, {"raw": "listed", "listed": "raw"}.get(form, form))).neurons == 8
    for changed in ({"shift": 2.0}, {"shift": 1.0, "words": ("a", "c")}):
        with pytest.raises(ValueError, match="other weights"):
            rangead.load(guard, graph_with(other, form=form, **changed))


def test_two_inputs_in_a_tuple_are_one_batch(tmp_path):
    pair = {"a": torch.randn(200, 4), "b": torch.randn(200, 4)}
    monitor = rangead.fit(exported(tmp_path / "model.onnx", Pair(), pair), tuple(pair.values()))
    assert_same_report(monitor.score(tuple(pair.values())), monitor(**pair)[1])


@pytest.mark.parametrize("layers", [1, 2])
def test_a_fixed_batch_keeps_outputs_whose_batch_is_not_first(layers, tmp_path):
    model, x = torch.nn.GRU(3, 5, layers, batch_first=True).eval(), torch.randn(50, 4, 3)
    monitor = rangead.fit(exported(tmp_path / "model.onnx", model, {"input": x[:2]}, fixed=True), x.numpy())
    for got, expected in zip(monitor(x[:7].numpy())[0], model(x[:7]), strict=True):
        np.testing.assert_allclose(got, expected.detach(), atol=1e-5)


def test_known_anomalies_and_evaluate_on_the_command_line(cli):
    exported("model.onnx", mlp(), {"input": torch.randn(2, 8)})
    for name, rows in {
        "normal": torch.randn(600, 8),
        "more": torch.randn(300, 8),
        "bad": torch.randn(30, 8) + 2,
    }.items():
        np.save(f"{name}.npy", rows.numpy())
    cli("fit", "normal.npy", "--model", "model.onnx", "--anomalies", "bad.npy", "-o", "guard")
    found = json.loads(
        cli("evaluate", "guard", "more.npy", "--model", "model.onnx", "--anomalies", "bad.npy", "--json").out
    )
    assert found["anomalies"]["share"] > 0.9 and found["false_alarms"]["total"] == 300 and "a typo" in found["faults"]
    assert "--model" in cli("evaluate", "guard", "more.npy", code=1).err
