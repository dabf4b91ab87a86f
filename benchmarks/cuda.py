"""A monitor over the untouched model on a GPU: batch 64, half precision."""

from collections.abc import Callable
from functools import partial

import torch

import rangead
from benchmarks.harness import Run, show
from benchmarks.speed_models import pictures, pretrained, token_ids
from benchmarks.timing import duration, medians, over, twin


def finished(call: Callable, inputs: torch.Tensor) -> None:
    call(inputs)
    torch.cuda.synchronize()


@torch.no_grad()
def main(_: Run) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    rows = []
    for name, inputs in (
        ("Swin-T", lambda size: pictures(size).half()),
        ("DistilBERT", partial(token_ids, length=128)),
    ):
        model, batch = pretrained(name).eval().half().cuda(), inputs(64).cuda()
        subjects = [model, *(rangead.fit(twin(model), inputs(256), method=method) for method in ("paper", "auto"))]
        for mode in ("eager", "default", "reduce-overhead"):  # the last one captures a CUDA graph
            torch.compiler.reset()
            calls = (
                subjects
                if mode == "eager"
                else [torch.compile(subject, fullgraph=True, mode=mode) for subject in subjects]
            )
            plain, *guarded = medians(*(partial(finished, call, batch) for call in calls), seconds=10)
            rows.append(
                [
                    name,
                    mode if mode == "eager" else f"compiled, {mode}",
                    duration(plain),
                    *(over(taken, plain) for taken in guarded),
                ]
            )
    show(torch.cuda.get_device_name(), ["", "", "untouched", '`"paper"`', "default"], rows)
