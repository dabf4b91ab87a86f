"""SST-2 against other texts, on DistilBERT."""

import json
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import Run, show, show_suites
from benchmarks.model_methods import recording
from benchmarks.model_suites import Observed, Subject, Suite

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OTHER_TEXTS = ("ood_trec", "ood_agnews", "clinc_oos_test")


def lines(run: Run, name: str) -> list[dict]:
    """Lower-cased, and sorted by length so that little time goes on padding."""
    with (run.data / "text" / f"{name}.jsonl").open() as file:
        rows = [json.loads(line) for line in file]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[: 300 if run.quick else None]]
    return sorted((row | {"text": row["text"].lower()} for row in rows), key=lambda row: len(row["text"]))


def subject(run: Run) -> Subject:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForSequenceClassification.from_pretrained(MODEL).eval(),
    )

    def batches(name: str) -> Iterator[dict[str, Tensor]]:
        texts = [row["text"] for row in lines(run, name)]
        options = {"padding": True, "truncation": True, "return_tensors": "pt", "return_token_type_ids": False}
        return (dict(tokenizer(texts[at : at + 8], **options)) for at in range(0, len(texts), 8))

    def observe(_: dict[str, Tensor], forward: Callable[[], Observed]) -> Observed:
        with recording({"last": model.dropout}) as outputs:
            return forward() | {"maps": outputs["last"][:, :, None, None]}

    def classes(name: str) -> Tensor:
        return torch.tensor([row["label"] for row in lines(run, name)])

    suites = {"text": Suite("sst2_train", "sst2_test", OTHER_TEXTS)}
    return Subject("DistilBERT", model, model.classifier, batches, classes, observe, suites)


def main(run: Run) -> None:
    tested = subject(run)
    results = {"text": tested.judge(run, "text")}
    run.store(("summary", "DistilBERT"), results)
    show_suites("DistilBERT", results)
    rates = tested.false_alarms(run, "sst2_train", "sst2_dev", "sst2_test")
    show("False alarms on SST-2 at 1%", ["calibrated on training rows", "on validation rows"], [rates])
