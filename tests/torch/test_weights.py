"""A guard is valid for the function that it was fitted on, and for no other."""

import copy

import peft
import pytest
import tiny_apps as tiny
import torch
from models import assert_same_report, cnn, hugging_face, texts
from torch import nn

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


def trained(model):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(4, 3, 6, 6)).sum().backward()
    optimiser.step()


def with_new_statistics(model):
    model.train()(torch.randn(4, 3, 6, 6))
    model.eval()


CHANGES = {
    "an optimiser": trained,
    "a write through data": lambda model: model[3].weight.data.mul_(1.1),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight.data * 2),
    "a new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(6))),
    "a new head": lambda model: model.__setitem__(7, nn.Linear(10, 4).eval()),
    "batch norm's statistics": with_new_statistics,
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_an_error_until_they_are_restored(change):
    model, x = cnn(), torch.randn(3, 3, 6, 6)
    guard, weights = rangead.fit(model, torch.randn(200, 3, 6, 6)), copy.deepcopy(model.state_dict())
    before = guard(x)[1]
    CHANGES[change](model)
    for use in (guard, guard, guard.report, guard.explain, guard.partial_fit):
        with pytest.raises(ValueError, match=r"weights have changed.*Fit it again"):
            use(x)
    model.load_state_dict(weights)
    assert_same_report(guard(x)[1], before, 0)


def lora(**options):
    return peft.LoraConfig(**{"target_modules": ["query", "value", "dense"], "init_lora_weights": False} | options)


def test_an_adapter_that_is_added_is_an_error_unless_it_is_switched_off():
    base, batch = hugging_face("bert"), texts(4)
    guard = rangead.fit(base, texts(200))
    before, model = guard(**batch)[1], peft.get_peft_model(base, lora()).eval()
    with pytest.raises(ValueError, match="adapter was added"):
        guard(**batch)
    with model.disable_adapter():
        assert_same_report(guard(**batch)[1], before)
    model.unload()
    assert_same_report(guard(**batch)[1], before)


@pytest.mark.parametrize("options", [{}, {"task_type": "SEQ_CLS"}, {"use_dora": True}])
def test_merging_keeps_the_guard_and_switching_does_not(options, method, tmp_path):
    model, batch = peft.get_peft_model(hugging_face("bert"), lora(**options)).eval(), texts(4)
    guard = rangead.fit(model, texts(200), method=method)
    before = guard(**batch)[1]
    guard.save(tmp_path / "guard")
    model.add_adapter("other", lora(**options))
    assert_same_report(guard.eval()(**batch)[1], before)
    model.set_adapter("other")
    with pytest.raises(ValueError, match="adapter was added or switched"):
        guard(**batch)
    model.set_adapter("default")
    for step in (model.merge_adapter, model.unmerge_adapter):
        step()
        assert_same_report(guard(**batch)[1], before, 0.01)
    plain = model.merge_and_unload()
    assert_same_report(guard(**batch)[1], before, 0.01)
    assert_same_report(rangead.load(tmp_path / "guard", copy.deepcopy(plain))(**batch)[1], before, 0.01)
    with pytest.raises(ValueError, match="other weights"):
        rangead.load(tmp_path / "guard", hugging_face("bert"))


def test_a_chat_model_with_an_adapter():
    base, tokenizer = tiny.llama()
    model, reports = peft.get_peft_model(base, lora(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")), []
    guard, prompts = rangead.fit_tokens(model.eval(), tiny.sentences(100), tokenizer), tiny.sentences(2, tiny.FOREIGN)
    before = guard.generate(prompts, max_new_tokens=2)[1]
    with guard.watch(reports.append):
        model.generate(tokenizer(prompts[0], return_tensors="pt").input_ids, max_new_tokens=3)
    model.merge_and_unload()
    assert_same_report(guard.generate(prompts, max_new_tokens=2)[1], before, 0.01)
    assert before.is_anomaly.all() and len(reports) == 1
