"""What a guard adds to a model's time."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import timm
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

import rangead
from benchmarks import chat, images, intents, language, text
from benchmarks.harness import Run
from benchmarks.timing import duration, medians, once, over, twin
from rangead.kernels.check import check
from rangead.kernels.memory import FLOAT32
from rangead.kernels.packing import report_buffer

Table = list[list]


def mlp(*widths: int) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def pictures(rows: int) -> Tensor:
    return torch.randn(rows, 3, 224, 224)


def token_ids(rows: int, length: int = 32) -> Tensor:
    return torch.randint(1000, 9000, (rows, length))


def pretrained(name: str) -> nn.Module:
    if name in images.MODELS:
        return timm.create_model(images.MODELS[name], pretrained=True)
    return transformers.AutoModelForSequenceClassification.from_pretrained(text.MODEL)


# name: (model, inputs, batch sizes, seconds to spend on each size)
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor], tuple[int, ...], float]] = {
    "MLP 50-1000-1000": (partial(mlp, 50, 1000, 1000, 10), lambda rows: torch.randn(rows, 50), (1, 256, 4096), 12),
    "ResNet-18": (partial(pretrained, "ResNet-18"), pictures, (1, 32), 60),
    "Swin-T": (partial(pretrained, "Swin-T"), pictures, (1, 32), 100),
    "DistilBERT, 32 tokens": (partial(pretrained, "DistilBERT"), token_ids, (1, 32), 45),
    "MLP 37-333-777, bfloat16": (
        lambda: mlp(37, 333, 777, 3).bfloat16(),
        lambda rows: torch.randn(rows, 37).bfloat16(),
        (1, 100, 1000),
        1.5,
    ),
    "DistilBERT, bfloat16": (lambda: pretrained("DistilBERT").bfloat16(), token_ids, (1, 32), 20),
    "MobileNetV3, channels-last": (
        lambda: timm.create_model("mobilenetv3_large_100").to(memory_format=torch.channels_last),
        lambda rows: pictures(rows).to(memory_format=torch.channels_last),
        (1, 10),
        10,
    ),
    "ViT-Ti": (partial(timm.create_model, "vit_tiny_patch16_224"), pictures, (1, 10), 10),
    "LSTM 256, 100 steps": (
        partial(nn.LSTM, 19, 256, 2, batch_first=True),
        lambda rows: torch.randn(rows, 100, 19),
        (1, 10, 100),
        5,
    ),
}


def flags(monitor: Callable, inputs: Tensor) -> Tensor:
    return monitor(inputs)[1].is_anomaly


@torch.no_grad()
def overhead(run: Run, name: str) -> Table:
    build, inputs, sizes, seconds = MODELS[name]
    model = build().eval()
    # Enough rows, where they are cheap, for the default's views to have their full number of groups.
    normal = inputs(2000 if name.startswith("MLP") else 16)
    monitors = [rangead.fit(twin(model), normal, method=method) for method in ("paper", "auto")]
    rows = []
    for size in sizes[: 1 if run.quick else None]:
        batch = inputs(size)
        plain, *guarded = medians(
            partial(model, batch),
            *(partial(flags, monitor, batch) for monitor in monitors),
            seconds=1 if run.quick else seconds,
            least=3,
        )
        rows.append([name, size, duration(plain), *(over(taken, plain) for taken in guarded)])
    return rows


def range_check(_: Run) -> Table:
    """The kernel alone, which is not public, and a whole `monitor(x)` on a model that does nothing."""
    monitor = rangead.fit(nn.Identity().eval(), torch.randn(500, 2000), method="paper")
    borders, rows = monitor.ranges["model"], []
    low, high = torch.from_numpy(borders)
    for size in (256, 1024, 8192):
        values, report = torch.randn(size, 2000), report_buffer(size, 1)
        kernel = partial(
            check, FLOAT32, values.data_ptr(), size, 2000, borders.ctypes.data, 2000,
            report.buffer_info()[0], 0, 1, torch.get_num_threads,
        )  # fmt: skip
        calls = (kernel, partial(monitor, values), lambda x=values: ((x < low) | (x > high)).sum(1), values.sum)
        ours, whole, expression, read = medians(*calls, seconds=1.5)
        rows.append(
            [size, duration(ours), f"{expression / ours:.0f}×", f"{ours / read:.2f}×", f"{expression / whole:.0f}×"]
        )
    return rows


@torch.no_grad()
def fitting(run: Run) -> Table:
    """Every tenth batch also goes through the untouched model, which gives the time of a plain pass."""
    rows = []
    for name, inputs, count, size in (
        ("ResNet-18", pictures, 2000, 8),
        ("DistilBERT", partial(token_ids, length=16), 5000, 20),
    ):
        model, plain, aside = pretrained(name).eval(), [], []
        batches = count // size // (10 if run.quick else 1)

        def data(model=model, inputs=inputs, size=size, batches=batches, plain=plain, aside=aside) -> Iterator[Tensor]:
            for index in range(batches):
                start, batch = time.perf_counter(), inputs(size)
                plain += [once(model, batch)[0]] if index % 10 == 5 else []
                aside.append(time.perf_counter() - start)
                yield batch

        whole, one_pass = (once(rangead.fit, twin(model), data())[0] - sum(aside), sum(plain) / len(plain) * batches)
        rows.append([f"{name}, {batches * size:,} inputs", duration(one_pass), f"{whole / one_pass:.2f}×"])
    return rows


def _messages(run: Run, count: int) -> list[str]:
    return [row["text"] for row in chat.read(run, "clinc_train")[:count]]


def apps(run: Run) -> Table:
    """Each way of guarding has a twin of its own, since a watch sees every pass of its model."""
    classifier, tokenizer = pretrained("DistilBERT").eval(), transformers.AutoTokenizer.from_pretrained(text.MODEL)
    embedder, texts, rows = SentenceTransformer(intents.MODEL), _messages(run, 3000), []
    makers = {
        "DistilBERT pipeline": lambda: transformers.pipeline(
            "text-classification", twin(classifier), tokenizer=tokenizer
        ),
        "MiniLM `encode`": lambda: twin(embedder),
    }
    for name, make in makers.items():
        given = [make() for _ in range(3)]
        guard, watcher = (rangead.fit(app, texts[: 200 if run.quick else 2000]) for app in given[1:])
        untouched, _, watched = (getattr(app, "encode", app) for app in given)
        with watcher.watch(lambda report: report.is_anomaly):
            for size in (1, 32, 320)[: 1 if run.quick else None]:
                calls = (partial(call, texts[-size:], batch_size=32) for call in (untouched, guard, watched))
                plain, *guarded = medians(*calls, seconds=1 if run.quick else 8 + size / 10)
                rows.append([name, size, duration(plain), *(over(taken, plain) for taken in guarded)])
    return rows


def verdicts(run: Run) -> Table:
    """Up to the first token. The untouched model's time includes its template and tokenizer, as the guard's does."""
    model = transformers.AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=torch.float32).eval()
    tokenizer, texts, rows = transformers.AutoTokenizer.from_pretrained(chat.MODEL), _messages(run, 200), []
    tokenizer.padding_side, guard = "left", rangead.fit_tokens(twin(model), texts[:40], tokenizer)

    def untouched(prompts: list, **options: object) -> object:
        batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        return model.generate(**batch, **options)

    for size, turns, tokens in ((1, 1, 1), (1, 21, 1), (8, 1, 1), (1, 1, 20))[: 1 if run.quick else None]:
        prompts = [chat.chat(*texts[at : at + turns]) for at in range(50, 50 + size)]
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        guarded = partial(guard.generate, prompts, on_verdict=len, on_token=lambda *_: None, **options)
        plain, taken = medians(partial(untouched, prompts, **options), guarded, seconds=2 if run.quick else 25)
        rows.append([size, turns, tokens, duration(plain), over(taken, plain)])
    return rows


def generation(run: Run) -> Table:
    model = transformers.AutoModelForCausalLM.from_pretrained(language.MODEL).eval()
    monitor, rows = (rangead.fit_tokens(twin(model), [{"input_ids": token_ids(100, 24), "logits_to_keep": 1}]), [])
    for size, tokens in ((1, 10), (1, 100), (10, 10))[: 1 if run.quick else None]:
        prompt, options = (token_ids(size, 16), {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0})
        plain, guarded = medians(
            *(partial(subject.generate, prompt, **options) for subject in (model, monitor)),
            seconds=2 if run.quick else 60,
        )
        rows.append([size, tokens, duration(plain), over(guarded, plain)])
    return rows
