"""Any model, unmodified."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import timm
import torch
from models import Lambda, assert_same_report, cnn, hugging_face, mlp, texts
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import rangead


def unrolled(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return m.head(state)


def packed(m, x):
    lengths = 2 + (x[:, 0, 0] > 0) + 2 * (x[:, 0, 1] > 0)
    return m.head(m.rnn(pack_padded_sequence(x, lengths, True, False))[1][0])


def experts(m, x):
    hidden = m.embed(x).flatten(0, 1)
    chosen = x.flatten(0, 1)[:, 0] > 0
    hidden = hidden.index_put((chosen,), m.expert(hidden[chosen]))
    return m.head(hidden.view(len(x), -1, 12).mean(1))


SWIN = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "num_classes": 3}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 2, "num_heads": 2, "num_classes": 3}
MODELS = {
    "mlp": (mlp, (8,)),
    "regressor": (lambda: nn.Sequential(mlp(outputs=1), nn.Flatten(0)), (8,)),
    "conv1d": (lambda: cnn(1), (3, 6)),
    "conv2d": (cnn, (3, 6, 6)),
    "conv3d": (lambda: cnn(3), (3, 4, 4, 4)),
    "channels_last": (lambda: cnn().to(memory_format=torch.channels_last), (3, 6, 6)),
    "tcn": (lambda: nn.Sequential(nn.Conv1d(3, 7, 2), nn.ReLU(), nn.Conv1d(7, 7, 2, dilation=2)), (3, 10)),
    "video": (lambda: Lambda(lambda m, x: m.net(x.flatten(0, 1)), net=cnn()), (2, 3, 4, 4)),
    "lstm": (lambda: nn.LSTM(5, 9, batch_first=True), (6, 5)),
    "time_first_gru": (lambda: Lambda(lambda m, x: m.rnn(x.transpose(0, 1)), rnn=nn.GRU(5, 9)), (3, 5)),
    "packed_gru": (lambda: Lambda(packed, rnn=nn.GRU(5, 9), head=nn.Linear(9, 2)), (6, 5)),
    "cell": (lambda: Lambda(unrolled, cell=nn.GRUCell(5, 9), head=nn.Linear(9, 2)), (6, 5)),
    "experts": (
        lambda: Lambda(experts, embed=nn.Linear(5, 12), expert=nn.Linear(12, 12), head=nn.Linear(12, 2)),
        (30, 5),
    ),
    "vit": (lambda: timm.models.VisionTransformer(**VIT), (3, 32, 32)),
    "swin": (lambda: timm.models.SwinTransformer(**SWIN), (3, 32, 32)),
    "swin_v2": (lambda: timm.models.SwinTransformerV2(**SWIN), (3, 32, 32)),
}


def guarded(name, **options):
    make, shape = MODELS[name]
    model = make().eval()
    return model, rangead.fit(model, torch.randn(120, *shape), **options), shape


@pytest.mark.parametrize("name", MODELS)
def test_output_is_untouched_and_garbage_stands_out(name, method):
    model, monitor, shape = guarded(name, method=method)
    x = torch.cat([torch.randn(30, *shape), 9 + 0.1 * torch.randn(3, *shape)])
    output, report = monitor(x)
    assert report.score[30:].min() > report.score[:30].quantile(0.8)
    assert_same_report(monitor(x[-1:])[1], report[-1:])
    monitor.close()
    assert all(map(torch.equal, tree_leaves(output), tree_leaves(model(x)), strict=True))


@pytest.mark.parametrize(
    ("name", "layer", "reason"),
    [
        ("swin_v2", "layers.0.blocks.0.attn.cpb_mlp.0", "no batch axis"),
        ("experts", "expert", "does not follow the batch"),
    ],
)
def test_constant_and_ragged_layers_are_skipped_with_the_reason(name, layer, reason):
    assert reason in str(guarded(name)[1])
    with pytest.raises(ValueError, match=reason):
        guarded(name, layers=layer)


@pytest.mark.parametrize(
    ("name", "layers", "widths"),
    [
        ("swin", nn.GELU, [32, 32, 64]),
        ("swin", "*.attn.qkv", [24, 24, 48]),  # windows are folded into the batch
        ("swin", ["layers.0", "layers.1"], [8, 16]),
        ("conv1d", nn.ReLU, [6, 10]),  # as many channels as time steps
        ("vit", "blocks.?", [12, 12]),
    ],
)
def test_a_neuron_is_a_channel(name, layers, widths):
    assert [borders.shape[1] for borders in guarded(name, layers=layers)[1].ranges.values()] == widths


def test_gpt2_layers_keep_their_channels_last():
    monitor = rangead.fit(hugging_face("gpt2"), texts(50), layers="*.c_fc")
    assert monitor.neurons == 2 * 64


def test_recurrent_cells_take_any_length():
    monitor = guarded("cell")[1]
    longer = torch.randn(2, 20, 5)
    longer[1, 12] = 30
    assert monitor(longer)[1].is_anomaly[1]


def test_samples_that_affect_each_other_are_refused():
    model = nn.Sequential(nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 8)).eval()
    with pytest.raises(ValueError, match="depend on the other inputs"):
        rangead.fit(model, torch.randn(50, 8))


def test_max_neurons_is_a_budget(method):
    _, monitor, shape = guarded("swin", method=method, max_neurons=40)
    assert monitor.neurons == 40
    assert monitor(torch.full((1, *shape), 9.0))[1].is_anomaly


def test_gradients_flow(method):
    model, monitor, shape = guarded("conv2d", method=method)
    x = torch.randn(2, *shape, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (monitor(x)[0], model(x))))


def test_every_form_of_data_gives_the_same_monitor():
    model, x, y = mlp(), torch.randn(120, 8), torch.zeros(120)
    expected = rangead.fit(model, x).score(2 * x)
    dataset = TensorDataset(x, y)
    forms = [
        x.double().numpy(),
        (x, y),
        dataset,
        DataLoader(dataset, 7),
        x.split(1),
        iter(x.split(60)),
        [{"input": x, "labels": y}],
    ]
    for data in forms:
        assert_same_report(rangead.fit(model, data).score(2 * x), expected)


def test_models_with_several_inputs():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, left, right):
            return self.net(torch.cat([left, right], dim=1))

    left, right, y = torch.randn(200, 3), torch.randn(200, 5), np.zeros(200)
    for batch in ((left, right), (left, right, y), ((left, right), y), {"left": left, "right": right}):
        assert rangead.fit(Pair().eval(), [batch])(left, right + 9)[1].is_anomaly.all()


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "no rows"), ("folder", "got str"), ([["text"]], "got str"), (torch.randn(1, 8), "at least 2")],
)
def test_unusable_data_is_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rangead.fit(mlp(), data)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_loader_workers_can_score():
    monitor, x = rangead.fit(mlp(width=200), torch.randn(500, 8)), torch.randn(1000, 8)
    threads, expected = torch.get_num_threads(), monitor(x)[1].score
    loader = DataLoader(
        [x],
        None,
        collate_fn=lambda rows: monitor(rows)[1].score,
        num_workers=1,
        timeout=120,
        multiprocessing_context="fork",
    )
    torch.testing.assert_close(next(iter(loader)), expected, rtol=1e-3, atol=1e-3)
    assert torch.get_num_threads() == threads


def test_a_neuron_that_rarely_fires_does_not_outscore_an_anomaly():
    """In a layer where most neurons are dead, as in a transformer with ReLU."""
    model, normal = mlp(8, 200), torch.randn(1000, 8)
    model[0].bias.data[60:] = -50
    model[0].bias.data[199] = -(normal @ model[0].weight[199]).max().item() - 1e-3
    waking = normal[(normal @ model[0].weight[199]).argmax()] * 1.01
    monitor = rangead.fit(model, normal, layers="1")
    barely, far = monitor(torch.stack([waking, 4 * normal[0]]))[1].score
    assert barely < far


def test_a_vocabulary_of_logits_is_watched_in_part():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 20_000)).eval()
    assert rangead.fit(model, torch.randint(9, (20, 3))).neurons == 4 + 4096


def test_single_inputs_in_a_list_are_explained():
    with pytest.raises((RuntimeError, ValueError), match="must be a batch"):
        rangead.fit(cnn(), list(torch.randn(9, 3, 6, 6)))
    with pytest.raises(TypeError, match="tokenised"):
        rangead.fit(cnn(), ["some", "text"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda field: pickle.loads(pickle.dumps(field))])
def test_a_report_copies_whole_before_any_field_is_read(duplicate, method):
    monitor, x = rangead.fit(mlp(), torch.randn(200, 8), method=method), 2 * torch.randn(5, 8)
    expected = dataclasses.asdict(monitor(x)[1])
    torch.testing.assert_close(dataclasses.asdict(duplicate(monitor(x)[1])), expected)
    assert [field.dtype for field in expected.values()][2:4] == [torch.bool, torch.int64]
