"""The guard takes what the model takes: lists of images, dataclasses, named tuples and nested dicts."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import tiny_apps as tiny
import torch
from models import Lambda, assert_same_report, cnn, mlp
from torch import nn
from torch.utils.data import Dataset
from torchvision.models import detection

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")
Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Sample:
    first: torch.Tensor
    second: torch.Tensor
    note: str = "no tensor"


class Items(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


FORMS = {
    "dataclass": (Sample, lambda x: x.first + x.second),
    "named tuple": (Pair, lambda x: x.first + x.second),
    "nested dict": (lambda a, b: {"a": a, "more": {"b": b}}, lambda x: x["a"] + x["more"]["b"]),
}


@pytest.mark.parametrize("given_as", ["whole", "batches", "dataset"])
@pytest.mark.parametrize("form", FORMS)
def test_containers(form, given_as):
    (pack, read), first, second = FORMS[form], torch.randn(300, 8), torch.randn(300, 8)
    model = Lambda(lambda self, x: self.net(read(x)), net=mlp())
    data = {
        "whole": pack(first, second),
        "batches": list(map(pack, first.split(50), second.split(50), strict=True)),
        "dataset": Items(list(map(pack, first, second, strict=True))),
    }
    guard, x = rangead.fit(model, data[given_as]), pack(first[:3], second[:3] + torch.tensor([[0], [20], [0]]))
    output, report = guard(x)
    assert guard.detector.rows == 240 and torch.equal(output, model(x)) and report.is_anomaly.tolist() == [0, 1, 0]
    assert_same_report(guard.report(x), report)


def images(count, brightest=0.5):
    return [brightest * torch.rand(3, *torch.randint(40, 64, (2,)).tolist()) for _ in range(count)]


def test_a_dataset_of_mixed_sizes_for_a_model_that_takes_one_tensor():
    guard, odd = rangead.fit(cnn(), Items([(image, 0) for image in images(100)])), images(2, 5)
    report = guard.report(Items([*images(3), *odd]))
    assert report.is_anomaly[3:].all()
    assert_same_report(guard(odd[1][None])[1], report[4:])


def detector(kind):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU(), nn.Conv2d(8, 32, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 32
    # All images are brought to one size, so that the model's own output does not depend on the batch.
    options = {"num_classes": 3, "fixed_size": (64, 64)}
    if kind == "RetinaNet":
        anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
        return detection.RetinaNet(backbone, anchor_generator=anchors, **options).eval()
    parts = detection.faster_rcnn
    options |= {
        "rpn_anchor_generator": parts.AnchorGenerator(((16,),), ((1.0,),)),
        "box_roi_pool": parts.MultiScaleRoIAlign(["0"], 2, 1),
        "box_head": parts.TwoMLPHead(128, 16),
        "box_predictor": parts.FastRCNNPredictor(16, options.pop("num_classes")),
        "rpn_post_nms_top_n_test": 4,  # every normal image reaches this cap
    }
    return detection.FasterRCNN(backbone, **options).eval()


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
@pytest.mark.parametrize("given_as", ["lists of two", "lists of three", "single images", "dataset"])
def test_a_detectors_list_of_images(kind, given_as):
    model, normal = detector(kind), images(60)
    data = {
        "lists of two": [normal[at : at + 2] for at in range(0, 60, 2)],
        "lists of three": [normal[at : at + 3] for at in range(0, 60, 3)],
        "single images": normal,
        "dataset": Items([(image, {"boxes": torch.rand(at % 3, 4)}) for at, image in enumerate(normal)]),
    }
    guard, new = rangead.fit(model, data[given_as]), [*images(3), *images(1, 4)]
    output, report = guard(new)
    torch.testing.assert_close(output, model(new), rtol=0, atol=0)
    assert guard.detector.rows == 48 and len(report) == 4 and report.is_anomaly[3] and report.score.argmax() == 3
    assert not any("roi_heads" in name for name in guard.layers)
    for count in (1, 2, 3):
        assert_same_report(guard(new[-count:])[1], report[-count:])
    assert [found.is_anomaly for found in guard.explain(new)] == report.is_anomaly.tolist()


def test_rows_that_are_chosen_by_value_are_never_watched():
    def forward(self, x):
        hidden = self.encode(x)
        return hidden, self.refine(hidden[x[:, :, 0] < 9])  # no normal row is ever dropped

    model = Lambda(forward, encode=nn.Linear(4, 8), refine=nn.Linear(8, 8))
    guard, x = rangead.fit(model, torch.randn(200, 6, 4)), torch.randn(2, 6, 4)
    x[0, :2, 0] = 10
    assert "chosen by their values" in guard.summary()
    assert_same_report(guard(x)[1][1:], guard(x[1:])[1])


def test_the_margin_of_a_padded_image_raises_no_alarm():
    model, processor = tiny.detr()
    guard = rangead.fit(model, [dict(processor(photo, return_tensors="pt")) for photo in tiny.photos(100)])
    small, (odd,) = tiny.photos(8), tiny.photos(1, 255)
    with torch.no_grad():
        report = guard(**processor([*small, odd.resize((128, 128), 0)], return_tensors="pt"))[1]
        alone = guard(processor(small[0], return_tensors="pt").pixel_values)[1]
    assert "Padding of" in guard.summary() and report.is_anomaly[8] and not alone.is_anomaly
    assert report.score[:8].max() < report.score[8]
