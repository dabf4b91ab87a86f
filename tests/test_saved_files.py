"""Files that users saved with a release open, whole, in every later one. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from models import cnn
from torch import nn

import rangead

FOLDER = Path(__file__).parent / "saved" / "version1"


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(20, 6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)
        )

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
ROWS = pl.DataFrame(
    {"time": ["2024-03-01 10:00", "2024-03-01 10:01"], "size": [0.5, 7.0], "kind": ["a", "c"]}
)
USES = {
    "torch": lambda path: rangead.load(path, fixed(cnn())).score(IMAGES).score,
    "tokens": lambda path: (
        rangead.load(path, fixed(Words())).score(torch.arange(20).view(4, 5)).score
    ),
    "onnx": lambda path: rangead.load(path, FOLDER / "model.onnx").score(IMAGES).score,
    "table": lambda path: rangead.load(path).score_samples(ROWS),
    "series": lambda path: rangead.load(path).report(ROWS).score,
    "drift": lambda path: np.array([rangead.load(path).evidence]),
}


@pytest.mark.parametrize("kind", USES)
def test_version_one(kind, cli):
    path = FOLDER / f"{kind}.safetensors"
    assert USES[kind](path).tolist() == pytest.approx(
        json.loads((FOLDER / "expected.json").read_text())[kind], rel=1e-3
    )
    assert json.loads(cli("inspect", path, "--json").out)["kind"] == kind
