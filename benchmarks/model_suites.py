"""Running a model on named sets of inputs once, and judging every method from that record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

import rangead
from benchmarks.harness import HALVES, Run, digest
from benchmarks.model_methods import Observed, Recorded, feature_peers, in_one_pass, input_peers, layer_peer
from benchmarks.results import Results, Row, metrics
from rangead.detector import Detector, Features
from rangead.fitting import Settings, fit_source

VARIANTS: dict[str, dict[str, Any]] = {"rangead": {}, "rangead paper": {"method": "paper"}}


@dataclass(frozen=True)
class Suite:
    """The names of sets. Each anomalous set is a task."""

    normal: str
    test: str
    anomalous: Sequence[str]
    calibration: str | None = None
    input_peers: Sequence[str] = ()


@dataclass
class Subject:
    """A model, its sets of inputs, and what the peers need from it.

    `observe` runs a set's batch through the function it is given, and adds "last" (the last hidden
    layer), perhaps "inputs", and under "NORMAL SET/PEER" the scores of peers that need the pass itself.
    `head` gives the last layer, cut to the classes of a normal set.
    """

    name: str
    model: nn.Module
    batches: Callable[[str], Iterable[dict[str, Tensor]]]
    classes: Callable[[str], Tensor]
    head: Callable[[str], nn.Linear | None]
    observe: Callable[[str, dict[str, Tensor], Callable[[], Observed]], Observed]
    example: str  # the set from whose start the layers are discovered
    variants: dict[str, dict[str, Any]] = field(default_factory=VARIANTS.copy)
    select: Callable[[Suite, str], Any] = lambda *_: slice(None)  # the inputs of a set that a suite tests

    @cached_property
    def sources(self) -> dict[str, Any]:
        first = list(islice(self.batches(self.example), 4))
        return {name: rangead.fit(self.model, first, **options).source for name, options in self.variants.items()}

    @cached_property
    def key(self) -> tuple[str, str]:
        """A record depends on rangead only through the layers that it watches."""
        return self.name, digest([(tap.name, tap.width) for source in self.sources.values() for tap in source.taps])

    def monitor(self, run: Run, normal: str, variant: str) -> Any:
        path = run.path(self.name, normal, variant, suffix=".safetensors")
        if not path.exists():
            with rangead.fit(self.model, self.batches(normal), **self.variants[variant]) as monitor:
                monitor.save(path)
        return rangead.load(path, self.model)

    def observed(self, run: Run, name: str) -> Observed:
        path = run.of_peers.path(*self.key, name, suffix=".pt")
        if not path.exists():
            parts = [
                self.observe(name, batch, lambda batch=batch: in_one_pass(self.model, self.sources, batch))
                for batch in self.batches(name)
            ]
            torch.save({part: torch.cat([seen[part] for seen in parts]) for part in parts[0]}, path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
        return torch.load(path, mmap=True)

    def detector(self, run: Run, suite: Suite, variant: str, seed: int) -> Detector:
        normal, calibration = (
            name and features_of(self.observed(run, name), variant) for name in (suite.normal, suite.calibration)
        )
        settings = Settings.of(self.variants[variant] | {"seed": seed})
        return fit_source(Recorded(self.sources[variant].taps), normal, settings, calibration).detector

    def judge(self, run: Run, suite: Suite, results: Results, half: str | None = None) -> Results:
        """Adds the suite's tasks to `results`. With a `half`, the subject is itself a task in it."""
        names = (suite.test, *suite.anomalous)

        def measured(score: Callable[[Observed], Any], cut: float | None = None) -> dict[str, Row]:
            normal, *odd = (score(self.observed(run, name))[self.select(suite, name)] for name in names)
            return {name: metrics(normal, scores, cut) for name, scores in zip(suite.anomalous, odd, strict=True)}

        def ours(variant: str, seed: int) -> dict[str, Row]:
            detector = self.detector(run, suite, variant, seed)
            return measured(lambda seen: detector.judge(features_of(seen, variant)).score, detector.threshold.cut)

        def peers() -> dict[str, dict[str, Row]]:
            given = [name for name in (suite.normal, suite.calibration) if name]
            records = [self.observed(run, name) for name in given]
            normal = {part: torch.cat([seen[part] for seen in records]) for part in records[0]}
            classes = torch.cat([self.classes(name) for name in given]).unique(return_inverse=True)[1]
            classes *= classes.bincount().max() > 1  # one input a class leaves no spread to estimate
            fitted = feature_peers(normal, classes, self.head(suite.normal)) | input_peers(normal, suite.input_peers)
            fitted |= layer_peer(normal, classes, self.sources["rangead"].taps)
            for part in self.observed(run, suite.test):
                if part.startswith(f"{suite.normal}/"):
                    fitted[part.split("/")[1]] = lambda seen, part=part: seen[part]
            return {name: measured(peer) for name, peer in fitted.items()}

        key = (*self.key, f"{suite.normal} against {suite.anomalous[0]}")
        found = {
            name: [run.cached((*key, name, seed), ours, name, seed) for seed in run.seeds] for name in self.variants
        }
        found |= {name: [row] for name, row in (run.of_peers.cached((*key, "peers"), peers) or {}).items()}
        for place, name in enumerate(sorted(suite.anomalous)):
            if (its_half := half or HALVES[place % 2]) in run.halves:
                for method, by_seed in found.items():
                    results.add(its_half, self.name if half else name, method, (row and row[name] for row in by_seed))
        return results


def features_of(seen: Observed, variant: str) -> Features:
    lengths = seen.get(f"{variant} lengths")
    return Features(seen[variant].numpy(), lengths=None if lengths is None else lengths.numpy())
