"""Guarded ONNX graphs against eager mode and against the plain graph. Needs `images` and `text` to have run."""

import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polars as pl
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoTokenizer

import rangead
from benchmarks import images, text
from benchmarks.harness import Run, show
from benchmarks.model_suites import features_of
from benchmarks.results import metrics
from benchmarks.timing import duration, medians, over

# It fails if anything but NumPy and ONNX Runtime is loaded.
RUNNER = """
import pickle, sys, numpy, onnxruntime
session, results = onnxruntime.InferenceSession(sys.argv[1]), []
while feed := pickle.load(sys.stdin.buffer):
    results.append(numpy.stack(session.run(["score", "is_anomaly"], feed), axis=1))
assert not {"torch", "rangead", "onnx"} & set(sys.modules)
numpy.save(sys.argv[2], numpy.concatenate(results))
"""
SUBJECTS = {
    "ResNet-18": ("imagenet_sample", "imagenette_val", "ood_astronomy"),
    "Swin-T": ("imagenet_sample", "imagenette_val", "ood_astronomy"),
    "DistilBERT": ("sst2_train", "sst2_test", "ood_trec"),
}


def arrays(batch: dict) -> dict[str, np.ndarray]:
    return {name: np.asarray(values) for name, values in batch.items()}


def compare(path: Path, feeds, scores: np.ndarray, threshold: float, normal: int) -> list:
    with subprocess.Popen(
        [sys.executable, "-c", RUNNER, path, path.with_suffix(".npy")], stdin=subprocess.PIPE
    ) as child:
        for feed in feeds:
            pickle.dump(arrays(feed), child.stdin)
        pickle.dump({}, child.stdin)
    theirs, flags = np.load(path.with_suffix(".npy")).T
    areas = [metrics(scored[:normal], scored[normal:])["auroc"] for scored in (scores, theirs)]
    return [len(scores), f"{(flags == (scores > threshold)).mean():.2%}", f"{areas[0]:.4f}", f"{areas[1]:.4f}"]


def subject_of(run: Run, name: str):
    return text.subject(run) if name == "DistilBERT" else images.subject(run, name)


def exported(run: Run, name: str, variant: str = "rangead") -> Path:
    path = run.path("export", f"{name} {variant}", suffix=".onnx")
    if not path.exists():
        subject, normal = subject_of(run, name), SUBJECTS[name][0]
        subject.monitor(run, normal, variant).export_onnx(path, next(subject.batches(normal)))
    return path


def agreement(run: Run, name: str) -> list:
    subject, (normal, *sets) = subject_of(run, name), SUBJECTS[name]
    detector = subject.monitor(run, normal, "rangead").detector
    scores = [detector.judge(features_of(subject.observed(run, subset), "rangead")).score for subset in sets]
    feeds = (batch for subset in sets for batch in subject.batches(subset))
    return compare(exported(run, name), feeds, np.concatenate(scores), detector.threshold.cut, len(scores[0]))


def table_agreement(run: Run) -> list:
    train, test = (
        pl.read_csv(run.data / "csv" / f"nsl_kdd_{part}.csv", infer_schema_length=None) for part in ("train", "test")
    )
    detector = rangead.RangeAD(random_state=0).fit(train.filter(label="normal").drop("label"))
    detector.export_onnx(path := run.path("export", "table", suffix=".onnx"))
    test = test.sort(pl.col("label") != "normal")
    rows = test.drop("label").cast({pl.Int64: pl.Float64})
    return compare(
        path, [rows.to_dict()], detector.report(rows).score, -detector.offset_, (test["label"] == "normal").sum()
    )


def overhead(run: Run, name: str) -> list[list]:
    """The plain graph is the guarded one, cut back to the model's own output."""
    paths = [exported(run, name, variant) for variant in ("rangead paper", "rangead")]
    graph, plain = onnx.load(paths[1]).graph, run.path("export", f"{name} plain", suffix=".onnx")
    onnx.utils.extract_model(paths[1], plain, [given.name for given in graph.input], [graph.output[0].name])
    # Three sessions' threads would otherwise spin against each other.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions, rows = [onnxruntime.InferenceSession(path, options) for path in (plain, *paths)], []
    for size in (1, 32):
        feed = {"x": np.random.default_rng(0).standard_normal((size, 3, 224, 224), np.float32)}
        if name == "DistilBERT":
            feed = {"input_ids": np.full((size, 32), 2000), "attention_mask": np.ones((size, 32), int)}
        untouched, *guarded = medians(
            *(partial(session.run, None, feed) for session in sessions), seconds=2 if run.quick else 50, least=5
        )
        rows.append([name, size, duration(untouched), *(over(each, untouched) for each in guarded)])
    return rows


def foreign_graph(run: Run) -> list[list]:
    """A graph that others exported, in float and dynamically quantised form."""
    tokenizer, rows = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), []
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    quantize_dynamic(path, small := run.path("export", "MiniLM quantised", suffix=".onnx"))

    def batches(name: str, step: int) -> list[dict]:
        texts = [row["text"] for row in text.lines(run, name)][::step]
        return [
            dict(tokenizer(texts[at : at + 16], padding=True, return_tensors="np", return_token_type_ids=True))
            for at in range(0, len(texts), 16)
        ]

    for title, graph_path in (("all-MiniLM-L6-v2", path), ("the same, dynamically quantised", small)):
        monitor = rangead.fit(graph_path, batches("sst2_train", 4))
        normal, odd = (monitor.score(batches("sst2_test", 4)), monitor.score(batches("ood_agnews", 4)))
        rows.append([title, monitor.neurons, metrics(normal.score, odd.score)["auroc"], normal.is_anomaly.mean()])
    return rows


def main(run: Run) -> None:
    rows = {name: run.cached(("export", "agreement", name), agreement, run, name) for name in SUBJECTS}
    rows["NSL-KDD table"] = run.cached(("export", "agreement", "table"), table_agreement, run)
    show(
        "ONNX Runtime alone, against eager mode",
        ["", "inputs", "same flag", "AUROC, eager", "AUROC, ONNX"],
        [[name, *cells] for name, cells in rows.items() if cells],
    )
    show(
        "A foreign graph: SST-2 against AG News",
        ["", "neurons", "AUROC", "false alarms"],
        run.cached(("export", "foreign"), foreign_graph, run) or [],
    )
    tables = [run.cached(("export", "speed", name), overhead, run, name) for name in ("ResNet-18", "DistilBERT")]
    show(
        "A guarded graph over the plain one",
        ["", "batch", "plain", '`"paper"`', "default"],
        [row for table in tables for row in table or ()],
    )
