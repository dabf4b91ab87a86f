"""Files that users saved with a release open, whole, in every later one. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from models import Encoder, Reader, cnn
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch import nn

import rangead
from rangead.format.archive import digest

FOLDER = Path(__file__).parent / "saved" / "version1"


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(20, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))

    def forward(self, input_ids):
        return self.layers(input_ids)


def pattern(*shape):
    """Values that no library's random stream can change."""
    return (torch.arange(np.prod(shape)) ** 2 * 37 % 101 / 64 - 0.75).view(shape)


def fixed(model):
    for weight in model.parameters():
        weight.data = pattern(*weight.shape)
    return model.eval()


IMAGES = pattern(3, 3, 5, 5) * torch.tensor([1, 2, 4]).view(3, 1, 1, 1)
ROWS = pl.DataFrame({"time": ["2024-03-01 10:00", "2024-03-01 10:01"], "size": [0.5, 7.0], "kind": ["a", "c"]})
IDS = (torch.arange(24).view(3, 8) % 19 + 2) * (torch.arange(8) < torch.tensor([[3], [8], [5]]))
USES = {
    "torch": lambda path: rangead.load(path, fixed(cnn())).score(IMAGES).score,
    "tokens": lambda path: rangead.load(path, fixed(Words())).score(torch.arange(20).view(4, 5)).score,
    "onnx": lambda path: rangead.load(path, FOLDER / "model.onnx").score(IMAGES).score,
    "table": lambda path: rangead.load(path).score_samples(ROWS),
    "series": lambda path: rangead.load(path).report(ROWS).score,
    "drift": lambda path: np.array([rangead.load(path).evidence]),
}
# Version 1 did not record which layer had which mask.
MASKED = {
    "mask-argument": (lambda: fixed(Reader("mean", True)), (IDS, IDS == 0)),
    "mask-inside": (lambda: fixed(Encoder()), (IDS,)),
    "mask-graph": (lambda: FOLDER / "masked.onnx", (IDS, IDS == 0)),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", MASKED)
def test_version_one_keeps_its_masks_and_is_saved_again_whole(name, tmp_path):
    model, inputs = MASKED[name][0](), MASKED[name][1]
    expected = json.loads((FOLDER / "expected-masked.json").read_text())[name]
    rangead.load(FOLDER / f"{name}.safetensors", model).save(tmp_path / "again")
    for path in (FOLDER / f"{name}.safetensors", tmp_path / "again"):
        assert rangead.load(path, model)(*inputs)[1].score.tolist() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["table", "series", "drift"])
def test_a_migrated_file_is_saved_in_todays_format(kind, tmp_path):
    old, new = FOLDER / f"{kind}.safetensors", tmp_path / "again"
    rangead.load(old).save(new)
    assert USES[kind](new).tolist() == USES[kind](old).tolist()
    metadata = safe_open(new, "numpy").metadata()
    assert (metadata["version"], metadata["writer"]) == ("2", rangead.__version__)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["torch", "table"])
def test_a_migrated_guard_takes_more_data(kind):
    def inputs(rows):
        if kind == "torch":
            return IMAGES[2] + 0.3 * torch.randn(rows, 3, 5, 5)
        return ROWS[[0] * rows].with_columns(size=7 + 0.1 * torch.randn(rows).numpy())

    guard, fresh = rangead.load(FOLDER / f"{kind}.safetensors", fixed(cnn()) if kind == "torch" else None), inputs(500)
    assert guard.report(fresh).numpy().is_anomaly.mean() > 0.9
    assert guard.partial_fit(inputs(300)).report(fresh).numpy().is_anomaly.mean() < 0.1


def test_a_version_one_graph_guard_refuses_another_graph():
    with pytest.raises(ValueError, match="other weights"):
        rangead.load(FOLDER / "onnx.safetensors", FOLDER / "masked.onnx")


@pytest.mark.parametrize(
    ("kind", "constant", "changed"),
    [
        ("table", '"linear_reach": 3.0', '"linear_reach": 0.5'),
        ("table", '"prior_count": 0.5', '"prior_count": 0.1'),
        ("table", '"#n/a"', '"a"'),
        ("series", "[8, 32, 96]", "[1, 32, 96]"),
        ("drift", '"pace": 100.0', '"pace": 10.0'),
    ],
)
def test_scores_follow_the_constants_in_the_file_not_those_in_the_code(kind, constant, changed, tmp_path):
    old, path = FOLDER / f"{kind}.safetensors", tmp_path / "edited"
    rangead.load(old).save(path)
    arrays, metadata = load_file(path), safe_open(path, "numpy").metadata()
    metadata["content"] = metadata["content"].replace(constant, changed)
    save_file(arrays, path, metadata | {"sha256": digest(metadata, arrays)})
    assert USES[kind](path).tolist() != USES[kind](old).tolist()


@pytest.mark.parametrize("kind", USES)
def test_version_one(kind, cli):
    path = FOLDER / f"{kind}.safetensors"
    assert USES[kind](path).tolist() == pytest.approx(
        json.loads((FOLDER / "expected.json").read_text())[kind], rel=1e-3
    )
    assert json.loads(cli("inspect", path, "--json").out)["kind"] == kind
