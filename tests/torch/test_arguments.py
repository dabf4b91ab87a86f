"""Fit, score and a live call give the model the same tensors."""

from typing import TYPE_CHECKING

import pytest
import torch
from models import Lambda, Pair, assert_same_report, hugging_face, mlp, texts
from torch import nn
from torch.utils.data import TensorDataset

import rangead
from rangead.torch.batches import Feeder

if TYPE_CHECKING:
    from torch import Tensor


def pairs(rows):
    return torch.randn(rows, 4), torch.randn(rows, 4)


@pytest.mark.parametrize("form", [TensorDataset, lambda *pair: pair, lambda *pair: [pair]])
def test_an_optional_second_input_is_used(form):
    monitor, new = rangead.fit(Pair(), form(*pairs(600))), pairs(300)
    assert monitor(*new)[1].is_anomaly.sum() < 15
    assert_same_report(monitor.score(form(*new)), monitor(new[0], b=new[1])[1])


def test_annotations_may_be_for_a_type_checker_alone():
    class Annotated(Pair):
        def forward(self, a: Tensor, b: Tensor | None = None) -> Tensor:
            return super().forward(a, b)

    assert rangead.fit(Annotated(), pairs(200))(torch.full((1, 4), 99.0), torch.zeros(1, 4))[1].is_anomaly.all()


def test_one_number_for_each_input_may_be_a_label_or_not():
    a, b = torch.randn(100, 4), torch.randn(100)
    with pytest.raises(ValueError, match="label or the model's argument 'b'"):
        rangead.fit(Pair(), TensorDataset(a, b))
    assert len(rangead.fit(Pair(), {"a": a, "b": b}).score((a, b))) == 100


def test_a_label_is_not_taken_for_an_optional_argument():
    ids, model = texts(100)["input_ids"], hugging_face("bert")
    monitor = rangead.fit(model, TensorDataset(ids, torch.randint(2, (100,))))
    assert_same_report(monitor(ids)[1], rangead.fit(model, ids).score(ids.split(50)))


def test_other_arguments_than_at_fit_are_an_error(tmp_path):
    model, (a, b) = Pair(), pairs(100)
    rangead.fit(model, a).save(tmp_path / "guard")
    with_b, without = rangead.fit(model, (a, b)), rangead.load(tmp_path / "guard", model)
    for call in (
        lambda: with_b(a),
        lambda: with_b(a, None),
        lambda: with_b.score(a),
        lambda: with_b.explain(a),
        lambda: without(a, b),
        lambda: without.calibrate({"a": a, "b": b}),
    ):
        with pytest.raises(ValueError, match="fitted with the arguments"):
            call()
    assert len(without(a=a, b=None)[1]) == 100


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_that_casts_its_own_input_gets_it_uncast(dtype):
    model = Lambda(lambda m, x: m.net((x - 3000).to(dtype)), net=mlp().to(dtype))
    monitor, new = rangead.fit(model, 3000 + torch.randn(1000, 8)), 3000 + torch.randn(300, 8)
    assert monitor(new)[1].is_anomaly.sum() < 15
    assert_same_report(monitor.score(new), monitor(new)[1])


def test_lengths_stay_on_the_cpu_when_the_rest_moves():
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4, device="meta")

        def forward(self, x, lengths):
            assert x.is_meta and lengths.is_cpu
            return self.layer(x)

    (batch,) = Feeder(Packing(), None).batches((torch.randn(5, 3, 4), torch.full((5,), 3)), "")
    assert [values.device.type for values in batch.arrays().values()] == ["meta", "cpu"]
