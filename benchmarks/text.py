"""SST-2 against other texts, on DistilBERT."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import Run, show
from benchmarks.model_methods import Observed, recording
from benchmarks.model_suites import Subject, Suite, features_of
from benchmarks.results import Results, show_suites

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OTHER_TEXTS = ("ood_trec", "ood_agnews", "clinc_oos_test")
SUITE = Suite("sst2_train", "sst2_test", OTHER_TEXTS)


def lines(run: Run, name: str) -> list[dict]:
    """Lower-cased, and sorted by length so that little time goes on padding."""
    with (run.data / "text" / f"{name}.jsonl").open() as file:
        rows = [json.loads(line) for line in file]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[: 300 if run.quick else None]]
    return sorted((row | {"text": row["text"].lower()} for row in rows), key=lambda row: len(row["text"]))


def text_batches(run: Run, tokenizer: Any, size: int, name: str) -> Iterator[dict[str, Tensor]]:
    texts = [row["text"] for row in lines(run, name)]
    options = {"padding": True, "truncation": True, "return_tensors": "pt", "return_token_type_ids": False}
    return (dict(tokenizer(texts[at : at + size], **options)) for at in range(0, len(texts), size))


def subject(run: Run) -> Subject:
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    def observe(_: str, __: dict[str, Tensor], forward: Callable[[], Observed]) -> Observed:
        with recording({"last": model.dropout}) as outputs:
            return forward() | outputs

    def classes(name: str) -> Tensor:
        return torch.tensor([row["label"] for row in lines(run, name)])

    batches = partial(text_batches, run, AutoTokenizer.from_pretrained(MODEL), 16)
    return Subject("DistilBERT", model, batches, classes, lambda _: model.classifier, observe, "sst2_dev")


def false_alarms(run: Run, tested: Subject, suite: Suite) -> list[float]:
    """On all test texts, then on each fifth of them by length."""
    test = features_of(tested.observed(run, suite.test), "rangead")
    flags = np.mean([tested.detector(run, suite, "rangead", seed).judge(test).is_anomaly for seed in run.seeds], axis=0)
    return [flags.mean(), *(fifth.mean() for fifth in np.array_split(flags[np.argsort(test.lengths)], 5))]


def main(run: Run) -> None:
    tested = subject(run)
    show_suites(run, "DistilBERT", {"text, DistilBERT": tested.judge(run, SUITE, Results())})
    suites = {"the model's training rows": SUITE, "validation rows": replace(SUITE, calibration="sst2_dev")}
    rows = {
        name: run.cached(("text", "rangead false alarms", name), false_alarms, run, tested, suite)
        for name, suite in suites.items()
    }
    header = ["calibrated on", "all", "shortest fifth", "second", "third", "fourth", "longest"]
    show("False alarms on SST-2 at 1%", header, [[name, *rates] for name, rates in rows.items() if rates])
