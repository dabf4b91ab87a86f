"""The programs in examples/, and every example in the README and the docs."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import timm
import tiny_apps as tiny
import torch
from fastapi.testclient import TestClient
from models import hugging_face, mlp, stages, texts
from samples import orders, sensors, stores
from transformers import BertModel, pipeline

import rangead

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The code blocks of released docs, which must keep running unchanged.
RELEASED = ROOT / "tests" / "released" / "0.1.0"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def small_backbone(monkeypatch):
    model = timm.create_model("test_resnet").eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)


def run_page(page, cli):
    """Run a page's Python blocks and its `rangead` commands in order, on what the docs assume a reader has."""
    model, x = mlp(4), torch.randn(3, 4)
    table, new_table = (orders(seed=seed).drop("express") for seed in (0, 1))
    names = {
        "rangead": rangead,
        "model": model,
        "x": x,
        "normal_data": torch.randn(500, 4),
        "validation_data": torch.randn(500, 4),
        "traffic": [x],
        "table": table,
        "new_table": new_table,
        "history": sensors(),
        "readings": sensors(300, seed=1),
        "language_model": hugging_face("gpt2"),
        "normal_texts": texts(200),
        "prompts": {"input_ids": torch.tensor([[3, 4, 5]])},
    }
    if page.name == "apps.md":
        names["chat_model"], names["tokenizer"] = tiny.llama()
        classifier, tokenizer = tiny.bert()
        names["pipe"] = pipeline("text-classification", classifier, tokenizer=tokenizer)
        names["normal_messages"], names["new_messages"] = tiny.sentences(100), tiny.sentences(3)
        # A folder of that name stands in for the hub's model.
        tiny.saved(Path("sentence-transformers/all-MiniLM-L6-v2"), tiny.bert(BertModel))
        Path("normal.txt").write_text("\n".join(names["normal_messages"]))
        Path("new.txt").write_text("\n".join(names["new_messages"]))
    names |= {"image_model": stages(), "good_batch": torch.randn(20, 3, 16, 16), "new_batch": torch.randn(2, 3, 16, 16)}
    for folder in map(Path, ("good_images", "new_images/good")):
        folder.mkdir(parents=True)
        for index, photo in enumerate(tiny.photos(6)):
            photo.save(folder / f"{index}.png")
    orders().write_csv("normal.csv")
    orders(seed=1).with_columns(fraud=pl.col("total") > 2000).write_csv("new.csv")
    sensors().write_csv("history.csv")
    sensors(300, seed=1).write_csv("today.csv")
    stores(9).write_csv("fleet.csv")
    np.save("normal.npy", names["normal_data"].numpy())
    Path("folder").mkdir()
    new_table.write_parquet("folder/0.parquet")
    torch.onnx.export(model, (x,), "model.onnx", input_names=["input"], dynamic_axes={"input": [0]}, dynamo=False)
    ran = 0
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            exec(block, names)
            ran += 1
        for line in re.findall(r"^rangead (?!demo)(.*)", block if language == "sh" else "", re.M):
            cli(*shlex.split(line, comments=True))
            ran += 1
    return ran


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.name != "ray.md"],
    ids=lambda page: page.name,
)
def test_docs(page, cli):
    assert run_page(page, cli)


@pytest.mark.parametrize("page", sorted(RELEASED.glob("*.md")), ids=lambda page: page.name)
def test_the_examples_of_the_first_release(page, cli):
    assert run_page(page, cli)


def test_the_architecture_lists_the_folders_in_the_order_of_their_imports():
    listed = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    assert listed == re.findall(r"\b[a-z]+", " ".join(layers))


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


def test_service():
    client = TestClient(runpy.run_path(ROOT / "examples/service.py")["app"])
    answer = client.post("/predict", json={"rows": [[0, 0, 0, 0], [50, 0, 0, 0]]}).json()
    assert answer["is_anomaly"] == [False, True]
    assert "rangead_flagged_total 1.0" in client.get("/metrics").text


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_node(tmp_path):
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "node")
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
    monitor, rows = rangead.fit(mlp(4), torch.randn(500, 4)), [[0.1, 0.2, 0.3, 0.4], [9, 9, 9, 9]]
    monitor.export_onnx(folder / "guarded.onnx", torch.randn(2, 4))
    answer = json.loads(subprocess.check_output(["node", "score.js", "guarded.onnx", json.dumps(rows)], cwd=folder))
    assert answer["is_anomaly"] == [False, True]
    assert answer["score"] == pytest.approx(monitor(torch.tensor(rows))[1].score.tolist(), abs=1e-3)
