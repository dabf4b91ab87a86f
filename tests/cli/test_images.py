"""Folders of images, files of texts and arrays for an ONNX model, through the commands."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
import timm
import tiny_apps as tiny
import torch
import transformers as hf
from models import exported, mlp, stages
from PIL import ExifTags, Image

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")
SPOT = (100, 20, 124, 44)  # left, top, right, bottom


def tile(spot=False):
    pixels = 120 + 50 * np.sin(np.arange(160) / 4) + 8 * torch.randn(96, 160).numpy()
    image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    if spot:
        image.paste("red", SPOT)
    return image


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.fixture(autouse=True)
def folders(monkeypatch, cli):
    """The hub's default model is stood in for by a small one."""
    model = stages()
    model.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    for index in range(30):
        save(tile(), f"good/line {index % 2}/{index}.png")
    for name in ("good/a.png", "good/b.png", "scratch/a.png", "scratch/a.JPG"):
        save(tile(spot="scratch" in name), f"new/{name}")


def test_two_commands_give_a_table_masks_and_a_report(cli):
    assert "160 × 96 pixels" in cli("fit", "good", "-o", "guard", "--size", 128).out
    said = cli("score", "guard", "new", "-o", "scores.csv", "--masks", "masks", "--fail-on-anomaly", code=3).err
    table = pl.read_csv("scores.csv")
    assert table["is_anomaly"].to_list() == [False, False, True, True] and "2 of 4 images" in said
    assert table["file"][3] == str(Path("new/scratch/a.png")) and table["reasons"][3] == "1 unusual region"
    (box,) = json.loads(table["boxes"][3])
    assert np.all(np.subtract(box, SPOT) * [-1, -1, 1, 1] >= 0) and np.abs(np.subtract(box, SPOT)).max() < 30
    assert len(list(Path("masks").rglob("*.png"))) == 4
    mask = Image.open("masks/scratch/a.png.mask.png")
    assert mask.size == Image.open("masks/scratch/a.png.overlay.png").size == (160, 96) and list(mask.getbbox()) == box
    cli("report", "guard", "new", "-o", "report.html", "--labels", "folder")
    page = Path("report.html").read_text()
    assert page.count("data:image/png") == 8 and "a.JPG" in page and "ROC" in page
    found = json.loads(cli("evaluate", "guard", "new/good", "--anomalies", "new/scratch", "--json").out)
    assert found["anomalies"]["share"] == 1 == found["faults"]["a blank middle"]["share"]
    assert "inside the input folder" in cli("score", "guard", "new", "--masks", "new/masks.v2", code=1).err


def test_the_exported_graph_gives_the_same_maps(cli):
    (guard := rangead.fit_images("good", size=128)).save("guard")
    assert "(value / 255 - [0.5, 0.5, 0.5]) / [0.25, 0.25, 0.25]" in cli("export", "guard", "-o", "guarded.onnx").err
    pixels = (np.asarray(Image.open("new/scratch/a.png"), np.float32).transpose(2, 0, 1)[None] / 255 - 0.5) / 0.25
    (maps,) = onnxruntime.InferenceSession("guarded.onnx").run(["position_score"], {"input": pixels})
    np.testing.assert_allclose(maps, guard.report("new/scratch/a.png").position_score, atol=2e-3)


def test_photos_as_people_have_them():
    guard, grey, exif = rangead.fit_images("good", size=128), tile(spot=True).convert("L"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(grey.convert("RGB"), "forms/plain.png")
    save(grey, "forms/grey.BMP")
    save(grey.convert("RGBA"), "forms/deep/er/alpha.PNG")
    save(grey.convert("P"), "forms/palette.gif")
    save(grey.convert("CMYK"), "forms/print.tif")
    save(grey.transpose(Image.Transpose.ROTATE_90), "forms/turned.png", exif=exif)
    save(grey.transpose(Image.Transpose.ROTATE_90), "forms/turned.tiff", exif=exif)
    for suffix in ("png", "tiff"):
        save(Image.fromarray(np.asarray(grey, np.uint16) * 257), f"forms/16 bits.{suffix}")
    for stray in ("Thumbs.db", "notes.txt", ".DS_Store", "._plain.png"):
        Path("forms", stray).write_text("no image")
    Path("forms/loop").symlink_to(".")
    with pytest.warns(UserWarning, match="Passed over 2 files that are not images"):
        table = pl.concat(frame for frame, _ in guard.scored("forms", "masks"))
    assert len(table) == 9 and table["boxes"].n_unique() == 1
    assert table["score"].to_list() == pytest.approx([table["score"][0]] * 9, rel=1e-3)
    assert {Image.open(path).size for path in Path("masks").rglob("*.png")} == {(160, 96)}


def test_a_file_that_cannot_be_read_is_flagged_with_the_reason(cli):
    whole = Path("new/good/a.png").read_bytes()
    for folder in ("good", "new"):
        Path(folder, "=cut off.png").write_bytes(whole[: len(whole) // 2])
        Path(folder, "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
        save(Image.new("1", (14_000, 14_000)), f"{folder}/huge.png")
        save(tile(), f"{folder}/pages.tiff", save_all=True, append_images=[tile(spot=True)])
    fitted = cli("fit", "good", "-o", "guard", "--size", 128, "--json")
    assert fitted.err.count("Left out") == 4 and json.loads(fitted.out)["false_alarm_rate"] == pytest.approx(1 / 31)
    cli("score", "guard", "new", "-o", "scores.parquet", "--masks", "masks")
    table = pl.read_parquet("scores.parquet").filter(folder="new")
    reasons = ["truncated", "175 million pixels", "several frames", "format that is not supported"]
    assert (
        table["is_anomaly"].all()
        and all(map(str.__contains__, table["reasons"], reasons, strict=True))
        and len(table) == 4
    )
    cli("report", "guard", "new", "-o", "report.html")
    assert "several frames" in Path("report.html").read_text()
    assert "at least 5 images" in cli("fit", "new/good", "-o", "guard", code=1).err


class Bytes(torch.nn.Module):
    """Takes grey images as they are in a file."""

    def __init__(self):
        super().__init__()
        self.net = stages()

    def forward(self, input):
        return self.net(input.permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 128 - 1)


def hugging_face():
    config = hf.ViTConfig(image_size=64, patch_size=8, **tiny.SIZES | {"intermediate_size": 128})
    return tiny.saved(Path("model"), [hf.ViTForImageClassification(config), hf.ViTImageProcessor()])


OTHER_MODELS = {
    "Hugging Face": hugging_face,
    "ONNX": lambda: exported("model.onnx", stages(), {"input": torch.randn(2, 3, 64, 96)}),
    "ONNX on bytes": lambda: exported("model.onnx", Bytes().eval(), {"input": torch.ones(1, 64, 64, 1).byte()}, True),
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_the_guard_remembers_another_model(name, cli, monkeypatch):
    cli("fit", "good", "-o", "guard", "--model", model := OTHER_MODELS[name]())
    monkeypatch.chdir("new")
    assert rangead.load("../guard").report(".").is_anomaly.tolist() == [False, False, True, True]
    Path("..", model).rename(moved := f"../moved {model}")
    assert "model" in cli("score", "../guard", ".", code=1).err
    assert "2 of 4" in cli("score", "../guard", ".", "--model", moved).err


def test_code_that_comes_with_a_model_is_never_run(cli):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/code.py").write_text("open('ran', 'w').close()")
    assert "Cannot open the model" in cli("fit", "good", "-o", "guard", "--model", "model", code=1).err
    assert not Path("ran").exists()


def test_a_file_of_texts(cli):
    model, new = tiny.saved(Path("model"), tiny.bert(hf.BertModel)), [*tiny.sentences(2), "=1+1 x1 x2 x3 x4 x5 x6"]
    Path("normal.txt").write_text("\ufeff" + "\r\n\r\n".join(tiny.sentences(300)))
    pl.DataFrame({"id": [1, 2, 3], "Text": new, "odd": [0, 0, 1]}).write_csv("new.csv", separator=";")
    Path("new.txt").write_text("\n".join(new))
    assert json.loads(cli("fit", "normal.txt", "--model", model, "-o", "guard", "--json").out)["rows"] == 240
    for name in ("new.csv", "new.txt"):
        cli("score", "guard", name, "-o", "scores.parquet")
        assert pl.read_parquet("scores.parquet")["is_anomaly"].to_list() == [False, False, True]
    assert "'=1+1" in cli("score", "guard", "new.txt").out and "gibberish" in cli("evaluate", "guard", "new.txt").out
    cli("report", "guard", "new.csv", "-o", "report.html", "--labels", "odd")
    assert ">x6<" in Path("report.html").read_text() and rangead.load("guard")(new)[1].is_anomaly[2]
    pl.DataFrame({"id": range(100), "message": tiny.sentences(100)}).write_csv("normal.csv")
    assert "--column" in cli("fit", "normal.csv", "--model", model, "-o", "guard", code=1).err
    cli("fit", "normal.csv", "--model", model, "--column", "message", "-o", "guard")
    Path("blank.txt").write_text("\n")
    assert "it is empty" in cli("score", "guard", "blank.txt", code=1).err
    assert "of 100 texts" in cli("score", "guard", "normal.csv").err


def test_arrays_for_an_onnx_model(cli):
    exported("model.onnx", mlp(), {"input": torch.randn(2, 8)})
    np.save("normal.npy", torch.randn(500, 8).numpy())
    np.save("new.npy", np.float32([[0.1] * 8, [9] * 8]))
    cli("fit", "normal.npy", "--model", "model.onnx", "-o", "guard")
    assert "--model" in cli("score", "guard", "new.npy", code=1).err
    cli("score", "guard", "new.npy", "--model", "model.onnx", "-o", "scores.csv")
    assert pl.read_csv("scores.csv")["input", "is_anomaly"].rows() == [(0, False), (1, True)]
    cli("report", "guard", "new.npy", "--model", "model.onnx", "-o", "report.html")
    assert "input 1" in Path("report.html").read_text()
