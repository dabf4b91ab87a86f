"""Padding masks whose names say nothing, and models with more than one sequence."""

import onnxruntime
import pytest
import torch
import transformers
from models import Reader, Translator, assert_same_report, hugging_face, masked, texts, translations
from torch import nn

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("marker", [False, True])
@pytest.mark.parametrize("output", ["mean", "last", "steps", "zeroed steps"])
@pytest.mark.parametrize("first_length", [4, 12], ids=["first batch unpadded", "padded"])
def test_padding_does_not_change_the_score(output, marker, first_length):
    data = [masked(texts(100, length), marker) for length in (first_length, 12)]
    monitor, batch = rangead.fit(Reader(output, marker), data), texts(5, high=50)
    assert_same_report(monitor(*masked(batch, marker, (0, 40)))[1], monitor(*masked(batch, marker))[1])
    ids, mask = masked(batch, marker)
    before = monitor(ids, mask)[1].score
    ids[:, 1] = 1
    assert (monitor(ids, extra=mask)[1].score != before).all()


def test_the_mask_is_saved(method, tmp_path):
    model, batch = Reader("mean", True), texts(5, high=50)
    fitted = rangead.fit(model, [masked(texts(200), True)], method=method)
    fitted.save(tmp_path / "guard.safetensors")
    loaded = rangead.load(tmp_path / "guard.safetensors", model)
    assert_same_report(loaded(*masked(batch, True, (9, 0)))[1], fitted(*masked(batch, True))[1])


@pytest.mark.parametrize("marker", [False, True])
@pytest.mark.parametrize("output", ["causal steps", "span"])
def test_a_mask_that_hides_nothing_leaves_every_position_watched(output, marker):
    monitor = rangead.fit(Reader(output, marker), [masked(texts(200), marker)])
    ids, mask = masked(texts(5), marker, (0, 1))
    before = monitor(ids, mask)[1].score
    ids[:, -1] = 49
    assert (monitor(ids, mask)[1].score != before).all()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_decoder_as_long_as_its_encoder_gets_its_own_mask():
    def inputs(rows):
        return {
            "src": torch.randn(rows, 6, 8),
            "tgt": torch.randn(rows, 6, 8),
            "src_key_padding_mask": (torch.arange(6) >= 3).repeat(rows, 1),
            "tgt_key_padding_mask": (torch.arange(6) >= 5).repeat(rows, 1),
        }

    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    causal = {"tgt_mask": torch.ones(6, 6, dtype=torch.bool).triu(1)}
    monitor = rangead.fit(model, [inputs(300) | causal], layers="decoder.layers.0.linear1")
    batch = inputs(4) | causal
    before = monitor(**batch)[1]
    batch["tgt"][:, 5] *= -9
    assert_same_report(monitor(**batch)[1], before)
    batch["tgt"][:, 4] *= -9
    assert (monitor(**batch)[1].score != before.score).all()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_decoder_without_a_mask_does_not_get_its_encoders(family):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_decoder_layers=1, decoder_layers=1, decoder_attention_heads=2
    )
    model = transformers.AutoModel.from_config(config).eval()

    def pairs(rows):
        return texts(rows) | {"decoder_input_ids": torch.randint(2, 25, (rows, 12))}

    monitor, batch = rangead.fit(model, pairs(200)), pairs(4)
    batch["attention_mask"][:, -1] = 0
    before = monitor(**batch)[1].score
    batch["decoder_input_ids"][:, -1] = 49
    assert (monitor(**batch)[1].score != before).all()


def test_a_mask_for_one_of_two_sequences_does_not_hide_the_other():
    monitor, batch = rangead.fit(Translator(), [translations(200)]), translations(4)
    before = monitor(*batch)[1].score
    batch[2][:, -1] = 49
    assert (monitor(*batch)[1].score != before).all()


class Block(nn.Module):
    """Attention by hand, since torch's own fixes the length when it is exported."""

    def __init__(self, causal=False):
        super().__init__()
        self.embed, self.causal = nn.Embedding(50, 16), causal
        self.query, self.mix = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, ids, addend, zeroed=1):
        x = self.embed(ids) * zeroed
        scores = self.query(x) @ x.transpose(1, 2) / 4 + addend[:, None]
        if self.causal:
            scores = scores + torch.full_like(scores, -1e9).triu(1)
        return self.mix(x + scores.softmax(-1) @ x).relu()


def addend(real, low=-1e9):
    return torch.where(real, 0.0, low)


def steps(ids):
    return torch.ones_like(ids).cumsum(1)


# How the model is told of padding, and what it makes of that.
FORMS = {
    "true is real": (lambda real: real, lambda ids, given: addend(given)),
    "true is padding": (lambda real: ~real, lambda ids, given: addend(~given)),
    "ones": (lambda real: real.float(), lambda ids, given: (given - 1) * 1e9),
    "additive": (lambda real: addend(real, torch.finfo().min), lambda ids, given: given),
    "additive infinity": (lambda real: addend(real, -torch.inf), lambda ids, given: given),
    "broadcast": (lambda real: real[:, None, None], lambda ids, given: addend(given[:, 0, 0])),
    "lengths": (lambda real: real.sum(1), lambda ids, given: addend(steps(ids) <= given[:, None])),
    "zeroing": (lambda real: real, lambda ids, given: addend(given)),
    "ids": (None, lambda ids, _: addend(ids != 0)),
    "ids of 30": (None, lambda ids, _: addend(ids != 30)),
    "causal ids": (None, lambda ids, _: addend(ids != 0)),
}


class Told(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.block, self.head = form, Block("causal" in form), nn.Linear(16, 3)
        self.eval()

    def forward(self, ids, attention_mask=None):
        zeroed = attention_mask[..., None] if self.form == "zeroing" else 1
        return self.head(self.block(ids, FORMS[self.form][1](ids, attention_mask), zeroed))

    def inputs(self, batch, pad=0):
        ids, real = masked(batch, False, (0, pad))
        write = FORMS[self.form][0]
        ids = torch.where(real, ids, 30 * ("30" in self.form))
        return {"ids": ids} | ({"attention_mask": write(real)} if write else {})


@pytest.fixture(params=["torch", "onnx"])
def guard(request, tmp_path):
    """Fits a model as it is, or as a graph."""

    def fit(model, normal, **options):
        if request.param == "torch":
            return rangead.fit(model, normal, **options)
        axes = {name: {0: "rows", x.ndim - 1: f"{name} length"} if x.ndim > 1 else [0] for name, x in normal.items()}
        torch.onnx.export(
            model, (), tmp_path / "model.onnx", kwargs=normal, input_names=list(normal), dynamic_axes=axes, dynamo=False
        )
        return rangead.fit(tmp_path / "model.onnx", normal, **options)

    return fit


def assert_checks(monitor, inputs, name, position):
    changed = inputs | {name: inputs[name].clone()}
    changed[name][:, position] = 49
    assert (monitor(**changed)[1].score != monitor(**inputs)[1].score).all()


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_mask_under_any_name(guard, form, method):
    model, new = Told(form), texts(6, high=29)
    monitor = guard(model, model.inputs(texts(200)), method=method)
    assert_same_report(monitor(**model.inputs(new, 30))[1], monitor(**model.inputs(new))[1])
    assert monitor(**model.inputs(texts(300)))[1].is_anomaly.sum() < 30
    assert all(tap.mask for tap in monitor.source.taps)
    if method == "auto":
        assert_checks(monitor, model.inputs(new), "ids", 3)


@pytest.mark.parametrize("form", ["additive", "lengths", "causal ids"])
def test_an_export_keeps_the_mask(form, tmp_path):
    model = Told(form)
    monitor, new = rangead.fit(model, model.inputs(texts(200))), model.inputs(texts(6), 9)
    monitor.export_onnx(tmp_path / "guarded.onnx", model.inputs(texts(2)))
    session = onnxruntime.InferenceSession(tmp_path / "guarded.onnx")
    (scores,) = session.run(["score"], {name: values.numpy() for name, values in new.items()})
    torch.testing.assert_close(torch.tensor(scores), monitor(**new)[1].score, rtol=1e-3, atol=1e-3)


class Towers(nn.Module):
    """Two sequences. The second has a mask of its own, or none and is read in order."""

    def __init__(self, causal):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(causal), nn.Linear(16, 3)
        self.eval()

    def forward(self, a, attention_mask, b, other=None):
        summary = self.first(a, addend(attention_mask))[:, :1]
        return self.head(summary + self.second(b, 0.0 * b if other is None else addend(~other)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("second_mask", [False, True])
def test_two_sequences_of_one_length_keep_their_own_masks(guard, causal, second_mask):
    def inputs(first, second, pads=(0, 0)):
        given = dict(zip(("a", "attention_mask"), masked(first, False, (0, pads[0])), strict=True))
        b, other = masked(second, True, (0, pads[1]))
        return given | ({"b": b, "other": other} if second_mask else {"b": b.clamp(min=2)})

    monitor, new = (guard(Towers(causal), inputs(texts(200), texts(200))), (texts(5, 4), texts(5, 12)))
    new[1]["attention_mask"][:] = 1
    longer = inputs(*new, (20, 7 * second_mask))
    assert_same_report(monitor(**longer)[1], monitor(**inputs(*new))[1])
    assert_checks(monitor, inputs(*new, (8, 0)), "b", 11)


def test_a_mask_inside_a_dict():
    class Nested(Reader):
        def forward(self, batch):
            return super().forward(batch["text"]["ids"], batch["text"]["gaps"])

    def nested(batch, pad=0):
        return {"text": dict(zip(("ids", "gaps"), masked(batch, True, (0, pad)), strict=True))}

    monitor, new = rangead.fit(Nested("mean", True), [nested(texts(200))]), texts(5, high=50)
    assert_same_report(monitor(nested(new, 30))[1], monitor(nested(new))[1])


def test_a_mask_that_the_model_works_out_for_its_encoder():
    class WithClassToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
            self.head = nn.Linear(8, 2)

        def forward(self, x):
            x = nn.functional.pad(x, (0, 0, 1, 0), value=1)
            return self.head(self.encoder(x, src_key_padding_mask=(x == 0).all(2)))[:, 0]

    def signals(rows):
        return torch.randn(rows, 12, 8) * texts(rows)["attention_mask"][..., None]

    monitor, new = rangead.fit(WithClassToken().eval(), signals(200)), 2 * signals(5)
    assert_same_report(monitor(nn.functional.pad(new, (0, 0, 0, 20)))[1], monitor(new)[1])
    assert_same_report(monitor.score(nn.functional.pad(new, (0, 0, 0, 20))), monitor(new)[1])


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_mask_that_the_normal_data_did_not_need(name):
    monitor, ids = (rangead.fit(hugging_face(name), torch.randint(2, 25, (200, 9))), torch.randint(2, 50, (3, 5)))
    padded = (nn.functional.pad(values, (0, 30)) for values in (ids, torch.ones_like(ids)))
    assert_same_report(monitor(next(padded), attention_mask=next(padded))[1], monitor(ids)[1])


def test_token_scores_find_the_masks_polarity_too():
    class Causal(Told):
        def forward(self, input_ids, attention_mask=None):
            hidden = 0.0 * input_ids if attention_mask is None else addend(~attention_mask, -1e4)
            return self.head(self.block(input_ids, hidden))

    ids, padding = masked(texts(300), True)
    monitor = rangead.fit_tokens(Causal("causal"), {"input_ids": ids, "attention_mask": padding})
    assert torch.equal(monitor(ids, padding)[1].token_score.isnan(), padding)
