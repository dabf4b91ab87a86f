"""`rangead demo`: a guarded digit classifier, with no download."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from torch import Tensor, nn

from rangead.api import fit
from rangead.page.page import write_report

UNSEEN_DIGIT = 4


def run_demo(output: Path) -> None:
    console = Console(highlight=False)
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    small, labels = (
        torch.tensor(digits.images / 16, dtype=torch.float32)[order, None],
        torch.tensor(digits.target)[order],
    )
    images = nn.functional.interpolate(small, 24, mode="bilinear")
    known = labels != UNSEEN_DIGIT
    train, validation, test = images[known].tensor_split([900, 1299])

    with console.status(f"Training a small CNN on every digit but {UNSEEN_DIGIT}"):
        model = _train(train, labels[known][:900])
    with console.status("Guarding it (the first run also compiles the kernels)"):
        monitor = fit(model, train, calibration=validation)
    console.print("monitor = rangead.fit(model, train, calibration=validation)\n", style="bold")
    console.print(str(monitor), "", sep="\n", markup=False)

    blotted = test.clone()
    blotted[:, :, 2:8, 17:23] = 1
    trials = {
        "normal digits": test,
        f"the unseen digit {UNSEEN_DIGIT}": images[~known],
        "with an ink blot": blotted,
        "with noise": test + 0.2 * torch.randn_like(test),
        "inverted": 1 - test,
    }
    table = Table("input", "the model's confidence", "flagged")
    with torch.no_grad():
        for name, inputs in trials.items():
            logits, report = monitor(inputs)
            table.add_row(name, f"{logits.softmax(1).amax(1).mean():.0%}", f"{report.is_anomaly.float().mean():.1%}")
        console.print(table)
        plain, guarded = _milliseconds(lambda: model(test), lambda: monitor(test))
    console.print(f"{len(test)} images take {plain:.1f} ms, and {guarded:.1f} ms guarded ({guarded / plain - 1:+.0%}).")

    mixed = torch.cat([test, *(inputs[:6] for inputs in list(trials.values())[1:])])
    write_report(output, monitor, mixed, torch.arange(len(mixed)) >= len(test), title="Guarded digits")
    console.print(f"Wrote {output}, with heat maps of the anomalies.", markup=False)


def _train(images: Tensor, labels: Tensor) -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(64 * 3 * 3, 64), nn.ReLU(), nn.Linear(64, 10)]
    model = nn.Sequential(*block(1, 32, 2), *block(32, 64, 2), *block(64, 64, 2), *head)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(8):
        for rows in torch.randperm(len(images)).split(50):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
    return model.eval()


def _milliseconds(*calls: Callable[[], object]) -> list[float]:
    """Median times, with the calls interleaved so that both meet the same load."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(30):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))
