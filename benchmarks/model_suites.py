"""Scoring named sets of inputs once, and judging every method from the cached result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import rangead
from benchmarks.harness import Row, Run, mean_of, metrics
from benchmarks.model_methods import feature_peers, in_one_pass, input_peers

Observed = dict[str, Tensor]
VARIANTS: dict[str, dict[str, Any]] = {"rangead": {}, "rangead paper": {"method": "paper"}}


@dataclass(frozen=True)
class Suite:
    normal: str
    test: str
    anomalous: Sequence[str]


@dataclass
class Subject:
    """A model, its sets of inputs, and what the peers need from it.

    `observe` runs a batch through the function it is given, and returns "maps" (the last feature
    map), perhaps "inputs" (for separate detectors), and anything else that is worth caching.
    """

    name: str
    model: nn.Module
    head: nn.Linear
    batches: Callable[[str], Iterable[dict[str, Tensor]]]
    classes: Callable[[str], Tensor]
    observe: Callable[[dict[str, Tensor], Callable[[], Observed]], Observed]
    suites: dict[str, Suite]
    variants: dict[str, dict[str, Any]] = field(default_factory=VARIANTS.copy)
    monitors: dict[str, Any] = field(default_factory=dict)

    def monitor(self, run: Run, normal: str, variant: str) -> Any:
        key = (self.name, normal, variant)
        path = run.path(*key, suffix=".safetensors")
        if f"{normal}/{variant}" not in self.monitors:
            if run.wants(*key):
                with rangead.fit(self.model, self.batches(normal), **self.variants[variant]) as monitor:
                    monitor.save(path)
                run.store(key, {})
            self.monitors[f"{normal}/{variant}"] = rangead.load(path, self.model)
        return self.monitors[f"{normal}/{variant}"]

    def observed(self, run: Run, name: str) -> Observed:
        key = (self.name, "sets", name)
        path = run.path(*key, suffix=".pt")
        if run.wants(*key):
            normals = {suite.normal for suite in self.suites.values() if name in (suite.test, *suite.anomalous)}
            monitors = {f"{n}/{v}": self.monitor(run, n, v) for n in sorted(normals) for v in self.variants}
            parts = [
                self.observe(batch, lambda batch=batch: in_one_pass(self.model, monitors, **batch))
                for batch in self.batches(name)
            ]
            torch.save({part: torch.cat([seen[part] for seen in parts]) for part in parts[0]}, path)
            run.store(key, {})
        return torch.load(path, mmap=True)

    def judge(
        self, run: Run, title: str, select: Callable[[str], Any] = lambda _: slice(None)
    ) -> dict[str, Row | None]:
        """Every method's mean over the suite's anomalous sets. `select` picks a set's rows."""
        suite = self.suites[title]
        normal = self.observed(run, suite.normal)
        sets = [
            {k: v[select(name)] for k, v in self.observed(run, name).items()} for name in (suite.test, *suite.anomalous)
        ]

        def mean(scores: list[Any]) -> Row | None:
            by_set = {name: metrics(scores[0], odd) for name, odd in zip(suite.anomalous, scores[1:], strict=True)}
            return (mean_of(by_set.values()) or {}) | {
                f"auroc {name}": result["auroc"] for name, result in by_set.items()
            }

        def peers() -> dict[str, Row | None]:
            fitted = {"maps": feature_peers(self.head, normal["maps"], self.classes(suite.normal))}
            if "inputs" in normal:
                fitted["inputs"] = input_peers(normal["inputs"])
            return {
                name: mean([peer(seen[part]) for seen in sets])
                for part in fitted
                for name, peer in fitted[part].items()
            }

        prefix = f"{suite.normal}/"
        ours = {
            part.removeprefix(prefix): mean([seen[part] for seen in sets])
            for part in sets[0]
            if part.startswith(prefix)
        }
        return ours | (run.cached((self.name, "peers", title), peers) or {})

    def false_alarms(self, run: Run, normal: str, validation: str, test: str) -> list[float]:
        """The share of unseen normal inputs flagged at 1%, by where the threshold came from."""
        monitor = self.monitor(run, normal, "rangead")
        scores = self.observed(run, test)[f"{normal}/rangead"]

        def rates() -> list[float]:
            with rangead.load(run.path(self.name, normal, "rangead", suffix=".safetensors"), self.model) as other:
                fresh = other.calibrate(self.batches(validation)).threshold
            unseen = scores[1::2] if validation == f"{test} even" else scores
            return [(unseen > cut).float().mean().item() for cut in (monitor.threshold, fresh)]

        return run.cached((self.name, "false alarms"), rates)
