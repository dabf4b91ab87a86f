"""A user's own MLP, trained without one class of a table."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from benchmarks.harness import Run
from benchmarks.model_methods import Observed, recording
from benchmarks.model_suites import Subject, Suite
from benchmarks.results import Results, show_suites
from benchmarks.table_tasks import Task, split, tasks

WIDTHS, STEPS, BATCH = (256, 128), 1000, 128
SUITE = Suite("train", "test", ["new class"], "calibration", ["KNN", "LOF", "IForest"])


def trained(run: Run, task: Task) -> tuple[nn.Sequential, dict[str, Tensor], dict[str, Tensor]]:
    """The model, its standardised sets, and their classes. It has not seen the calibration rows."""
    rows = dict(zip(("train", "calibration"), split(np.arange(len(task.train)), 0.8), strict=True))
    scale = StandardScaler().fit(task.train[rows["train"]]).transform
    sets = {name: task.train[chosen] for name, chosen in rows.items()} | {
        "test": task.normal,
        "new class": task.anomalous,
    }
    sets = {name: torch.tensor(scale(values), dtype=torch.float32) for name, values in sets.items()}
    labels = torch.tensor(np.unique(task.target, return_inverse=True)[1])
    classes = {name: labels[chosen] for name, chosen in rows.items()}
    torch.manual_seed(0)
    hidden = [nn.Linear(task.train.shape[1], WIDTHS[0]), nn.ReLU(), nn.Linear(*WIDTHS), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(WIDTHS[1], int(labels.max()) + 1))
    if not (path := run.of_peers.path(f"MLP {task.name}", "weights", suffix=".pt")).exists():
        optimiser = torch.optim.Adam(model.parameters(), 1e-3)
        for batch in torch.randint(len(sets["train"]), (STEPS, BATCH)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(sets["train"][batch]), classes["train"][batch]).backward()
            optimiser.step()
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval(), sets, classes


def subject(run: Run, task: Task) -> Subject:
    model, sets, classes = trained(run, task)

    def observe(_: str, batch: dict[str, Tensor], forward: Callable[[], Observed]) -> Observed:
        with recording({"last": model[-2]}) as outputs:
            return forward() | outputs | {"inputs": batch["input"]}

    def batches(name: str) -> list[dict[str, Tensor]]:
        return [{"input": part} for part in sets[name].split(64)]

    return Subject(f"MLP {task.name}", model, batches, classes.get, lambda _: model[-1], observe, "train")


def main(run: Run) -> None:
    results = Results()
    for task in tasks(run, "new class"):
        subject(run, task).judge(run, SUITE, results, task.half)
    show_suites(run, "A user's own MLP", {"own MLP": results})
