"""Tiny models, one for each way in which real ones lay out their activations."""

import torch
from torch import nn


def mlp(inputs=8, width=32, outputs=3, inplace=False):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(inplace), nn.Linear(width, width), nn.ReLU(inplace), nn.Linear(width, outputs)
    ).eval()


def cnn(dims=2):
    conv, norm, pool = (getattr(nn, f"{name}{dims}d") for name in ("Conv", "BatchNorm", "AdaptiveAvgPool"))
    layers = [conv(3, 6, 3, padding=1), norm(6), nn.ReLU(True), conv(6, 10, 3, padding=1), nn.ReLU(True)]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(10, 4)).eval()


def stages(dims=2):
    conv, pool = getattr(nn, f"Conv{dims}d"), getattr(nn, f"AdaptiveAvgPool{dims}d")
    layers = [
        layer
        for inputs, outputs, stride in ((3, 8, 2), (8, 16, 2), (16, 24, 2), (24, 24, 1))
        for layer in (conv(inputs, outputs, 3, stride, 1), nn.ReLU(True))
    ]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(24, 4)).eval()


class Lambda(nn.Module):
    """A model from named layers and a function of (self, x)."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


class Pair(nn.Module):
    """Its second input is optional."""

    def __init__(self):
        super().__init__()
        self.net = mlp(4)
        self.eval()

    def forward(self, a, b=None):
        return self.net(a if b is None else a + 5 * b.view(a.shape[0], -1))


class Encoder(nn.Module):
    """Works out its padding mask inside, from the token ids."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.project = nn.Linear(16, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)
        self.head = nn.Linear(16, 2)
        self.eval()

    def forward(self, ids):
        hidden = self.encoder(self.project(self.embed(ids)), src_key_padding_mask=ids == 0)
        return self.head(hidden[:, 0])


class Reader(nn.Module):
    """Attention written out by hand. `extra` is a mask, with the value `marker` where it marks."""

    def __init__(self, output, marker):
        super().__init__()
        self.output, self.marker = output, marker
        self.embed = nn.Embedding(50, 16)
        self.query, self.mix, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        self.eval()

    def forward(self, ids, extra):
        x, kept = self.embed(ids), ~extra if self.marker else extra
        scores = self.query(x) @ x.transpose(1, 2) / 4
        if self.output in ("last", "causal steps"):
            scores = scores + torch.full_like(scores, -1e9).triu(1)
        elif self.output != "span":
            scores = scores.masked_fill(~kept[:, None], -1e9)
        x = self.mix(x + scores.softmax(-1) @ x).relu()
        if self.output == "last":
            return self.head(x[torch.arange(len(x)), kept.sum(1) - 1])
        if self.output in ("mean", "span"):
            return self.head((x * kept[..., None]).sum(1) / kept.sum(1, keepdim=True))
        return self.head(x) * kept[..., None] if self.output == "zeroed steps" else self.head(x)


class Translator(nn.Module):
    """A `Reader`, then a causal decoder that has no mask of its own."""

    def __init__(self):
        super().__init__()
        self.reader, self.embed = Reader("mean", False), nn.Embedding(50, 3)
        self.decode = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4))
        self.eval()

    def forward(self, source, mask, target):
        return self.decode(self.embed(target).cumsum(1) + self.reader(source, mask)[:, None])


def translations(rows):
    """The sources end in padding, and the targets, of the same length, do not."""
    source, mask = masked(texts(rows), False, (0, 1))
    return source, mask, torch.randint(2, 25, source.shape)


def hugging_face(name, width=16):
    import transformers as hf

    sizes = {"vocab_size": 50, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    makers = {
        "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**sizes, intermediate_size=24)),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=1, eos_token_id=None, pad_token_id=0)),
        "opt": lambda: hf.OPTModel(hf.OPTConfig(**sizes, ffn_dim=24, word_embed_proj_dim=16)),
        "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**sizes, intermediate_size=24)),
    }
    return makers[name]().eval()


def texts(rows, length=12, low=2, high=25):
    """Token ids, padded on the right with 0."""
    mask = torch.arange(length) < torch.randint(4, length + 1, (rows, 1))
    return {"input_ids": torch.randint(low, high, (rows, length)) * mask, "attention_mask": mask.long()}


def masked(batch, marker, pad=(0, 0)):
    """`texts` as the arguments of a `Reader`, with more padding."""
    ids, mask = (nn.functional.pad(value, pad) for value in batch.values())
    return ids, mask != marker


def assert_same_report(got, expected, tolerance=1e-3):
    got, expected = got.numpy(), expected.numpy()
    torch.testing.assert_close(got.score, expected.score, rtol=tolerance, atol=tolerance)
    assert got.is_anomaly.tolist() == expected.is_anomaly.tolist()


def hooks_on(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def exported(path, model, example, fixed=False, opset=17):
    axes = {name: {0: "rows"} | ({1: "length"} if len(example) > 1 else {}) for name in example}
    torch.onnx.export(
        model,
        (),
        path,
        kwargs=example,
        input_names=list(example),
        dynamic_axes=None if fixed else axes,
        opset_version=opset,
        dynamo=False,
    )
    return path
