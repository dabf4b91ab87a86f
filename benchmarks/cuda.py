"""A monitor over the untouched model on a GPU, in half precision. Weights are random, which changes no time."""

from collections.abc import Callable
from functools import partial

import timm
import torch
import transformers
from torch import Tensor, nn

import rangead
from benchmarks.harness import Run, show
from benchmarks.timing import duration, medians, over, twin

GUARDS = {'`"paper"`': {"method": "paper"}, "default": {}, "`localize=True`": {"localize": True}}
MODES = {"eager": None, "compiled": "default", "compiled, in a CUDA graph": "reduce-overhead"}


def pictures(rows: int) -> Tensor:
    return torch.randn(rows, 3, 224, 224, device="cuda").half()


def token_ids(rows: int) -> Tensor:
    return torch.randint(1000, 9000, (rows, 128), device="cuda")


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Tensor]]] = {
    "Swin-T": (partial(timm.create_model, "swin_tiny_patch4_window7_224"), pictures),
    "DistilBERT": (
        lambda: transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()),
        token_ids,
    ),
    "ResNet-18": (partial(timm.create_model, "resnet18"), pictures),
}


def finished(call: Callable, inputs: Tensor) -> None:
    call(inputs)
    torch.cuda.synchronize()


@torch.no_grad()
def timed(name: str, mode: str) -> list[list]:
    build, inputs = MODELS[name]
    model, rows, eager = build().eval().half().cuda(), [], MODES[mode] is None
    wanted = list(GUARDS.values())[: 3 if eager and inputs is pictures else 2]
    calls = [model, *(rangead.fit(twin(model), inputs(256), **options) for options in wanted)]
    torch.compiler.reset()
    calls = calls if eager else [torch.compile(call, fullgraph=True, mode=MODES[mode]) for call in calls]
    for size in (1, 64, 640) if eager else (64,):
        plain, *guarded = medians(*(partial(finished, call, inputs(size)) for call in calls), seconds=3, least=20)
        rows.append([name, mode, size, duration(plain), *[*(over(taken, plain) for taken in guarded), None][:3]])
    return rows


def main(run: Run) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    tables = (run.cached(("cuda", mode, name), timed, name, mode) for mode in MODES for name in MODELS)
    rows = [row for table in tables for row in table or ()]
    show(torch.cuda.get_device_name(), ["", "", "batch", "untouched", *GUARDS], rows)
