"""UrbanSound with gunshots held out, on a temporal convolutional network."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from benchmarks.harness import Run, show
from benchmarks.model_methods import Observed, fit_gram, recording
from benchmarks.model_suites import Subject, Suite
from benchmarks.results import Results, show_suites
from benchmarks.table_tasks import split

SUITE = Suite("train", "test", ["odd"], input_peers=("IForest", "KNN"))


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        causal = nn.ConstantPad1d((2 * dilation, 0), 0)
        self.layers = nn.Sequential(
            causal, nn.Conv1d(width, width, 3, dilation=dilation), nn.BatchNorm1d(width), nn.ReLU()
        )

    def forward(self, values: Tensor) -> Tensor:
        return values + self.layers(values)


def tcn(channels: int, classes: int, kernel: int, stride: int, width: int = 64) -> nn.Sequential:
    stem = nn.Sequential(nn.Conv1d(channels, width, kernel, stride), nn.BatchNorm1d(width), nn.ReLU())
    hidden = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, width), nn.ReLU())
    return nn.Sequential(stem, *(Block(width, 2**level) for level in range(5)), hidden, nn.Linear(width, classes))


def trained_subject(
    run: Run, name: str, model: nn.Sequential, sets: dict[str, Tensor], labels: np.ndarray, epochs: int
) -> Subject:
    """Train on `sets["train"]`, or load the weights from the cache."""
    classes, path = (
        torch.tensor(np.unique(labels, return_inverse=True)[1]),
        run.of_peers.path(name, "weights", suffix=".pt"),
    )
    if not path.exists():
        optimiser = torch.optim.Adam(model.parameters(), 2e-3)
        for _ in range(epochs):
            for rows in torch.randperm(len(classes)).split(32):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(sets["train"][rows]), classes[rows]).backward()
                optimiser.step()
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    model.eval()
    stages = {str(index): stage for index, stage in enumerate(model[:-2])}
    fitted = []

    def batches(subset: str) -> Iterator[dict[str, Tensor]]:
        return ({"input": part} for part in sets[subset].split(64))

    def observe(_: str, batch: dict[str, Tensor], forward: Callable[[], Observed]) -> Observed:
        if not fitted:
            labelled = zip(sets["train"].split(64), classes.split(64), strict=True)
            fitted.append(fit_gram(list(stages.values()), model[-2:], model[-1].out_features, labelled))
        with recording(stages | {"hidden": model[-2], "logits": model[-1]}) as outputs:
            found = forward()
        gram = fitted[0].predict_structured(outputs["logits"], [outputs[stage] for stage in stages])
        return found | {"train/Gram": gram, "last": outputs["hidden"], "inputs": batch["input"]}

    return Subject(name, model, batches, lambda _: classes, lambda _: model[-1], observe, "train")


def subject(run: Run, by_fold: bool) -> Subject:
    clips = np.load(run.data / "audio" / "urbansound8k.npz")
    sounds, labels = torch.tensor(clips["X"] / 32768, dtype=torch.float32)[:, None], clips["y"]
    gunshot = np.array(["gun" in name for name in clips["class_names"]])[labels]
    train, test = split(np.flatnonzero(~gunshot), 0.8)
    if by_fold:
        train, test = (np.flatnonzero(~gunshot & ((clips["fold"] == 10) == side)) for side in (False, True))
    torch.manual_seed(0)
    sets = {"train": sounds[train], "test": sounds[test], "odd": sounds[gunshot]}
    made = trained_subject(run, f"TCN {by_fold}", tcn(1, 9, 64, 32), sets, labels[train], 2 if run.quick else 20)
    made.variants["rangead paper, σ = 0.001"] = {"method": "paper", "quantile": 0.001}
    return made


@torch.no_grad()
def countings(run: Run, by_fold: bool) -> list[list]:
    """The AUROC of the paper's count on the outputs of the convolutions, for each way to treat time."""
    made, rows = subject(run, by_fold), []
    train, test, odd = (
        torch.cat([batch["input"] for batch in made.batches(name)]) for name in ("train", "test", "odd")
    )
    clips, is_odd = torch.cat([test, odd]), np.arange(len(test) + len(odd)) >= len(test)
    for title, model in (("trained", made.model), ("untrained", tcn(1, 9, 64, 32).eval())):
        counts = np.zeros((2, 2, len(clips)))
        for layer in (module for module in model.modules() if isinstance(module, nn.Conv1d)):
            seen: list[np.ndarray] = []
            with layer.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output.numpy().copy())):
                model(train), model(clips)
            for at, (known, new) in enumerate(([values.max(2, keepdims=True) for values in seen], seen)):
                low, high = np.quantile(known, [[0.01, 0.001], [0.99, 0.999]], axis=(0, 2))[:, :, None, :, None]
                counts[at] += ((new < low) | (new > high)).sum((2, 3))
        rows.append([title, *(roc_auc_score(is_odd, count) for count in counts.reshape(4, -1))])
    return [*rows, ["the loudest sample alone", roc_auc_score(is_odd, clips.abs().amax((1, 2))), None, None, None]]


def main(run: Run) -> None:
    found = {
        f"audio, {title}": subject(run, title == "split by fold").judge(run, SUITE, Results(), half)
        for half, title in run.halved(["random split", "split by fold"])
    }
    show_suites(run, "UrbanSound", found)
    header = [f"{way}, σ = {tail}" for way in ("maximum over time", "each step") for tail in (0.01, 0.001)]
    for _, by_fold in run.halved([False, True]):
        if rows := run.cached(("audio countings", by_fold), countings, run, by_fold):
            show(f"The paper's count, {'split by fold' if by_fold else 'random split'}", ["", *header], rows)
