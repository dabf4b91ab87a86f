"""Padding masks whose names say nothing, and models with more than one sequence."""

import pytest
import torch
import transformers
from models import Reader, Translator, assert_same_report, masked, texts, translations
from torch import nn

import rangead


@pytest.mark.parametrize("marker", [False, True])
@pytest.mark.parametrize("output", ["mean", "last", "steps", "zeroed steps"])
@pytest.mark.parametrize("first_length", [4, 12], ids=["first batch unpadded", "padded"])
def test_padding_does_not_change_the_score(output, marker, first_length):
    data = [masked(texts(100, length), marker) for length in (first_length, 12)]
    monitor, batch = rangead.fit(Reader(output, marker), data), texts(5, high=50)
    assert_same_report(
        monitor(*masked(batch, marker, (0, 40)))[1], monitor(*masked(batch, marker))[1]
    )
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
