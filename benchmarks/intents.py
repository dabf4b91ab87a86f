"""Queries that are off topic, or near it, on a sentence embedder."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from benchmarks.harness import Run
from benchmarks.model_methods import Observed, recording
from benchmarks.model_suites import Subject, Suite
from benchmarks.results import Results, show_suites
from benchmarks.text import lines, text_batches

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BANKING = [f"banking77/{part}" for part in ("train", "test", "val")]
# In sorted order, which gives each its half.
SUITES = {
    "Banking77 far": Suite(*BANKING[:2], ["banking77/far_test"], BANKING[2]),
    "Banking77 near": Suite(*BANKING[:2], ["banking77/near_test"], BANKING[2]),
    "CLINC": Suite("clinc_train", "clinc_test", ["clinc_oos_test"], "clinc_val"),
}


def subject(run: Run) -> Subject:
    model = AutoModel.from_pretrained(MODEL).eval()

    def observe(_: str, batch: dict[str, Tensor], forward: Callable[[], Observed]) -> Observed:
        with recording({"model": model}) as outputs:
            found, real = forward(), batch["attention_mask"][:, :, None]
        return found | {"last": (outputs["model"].last_hidden_state * real).sum(dim=1) / real.sum(dim=1)}

    def classes(name: str) -> Tensor:
        """An embedder has none."""
        return torch.zeros(len(lines(run, name)), dtype=torch.int64)

    batches = partial(text_batches, run, AutoTokenizer.from_pretrained(MODEL), 32)
    return Subject("MiniLM", model, batches, classes, lambda _: None, observe, "clinc_val")


def main(run: Run) -> None:
    tested = subject(run)
    found = {f"intents, {name}": tested.judge(run, SUITES[name], Results(), half) for half, name in run.halved(SUITES)}
    show_suites(run, "Intents", found)
