"""What every benchmark shares: options, a cache that lets a run resume, and Markdown tables."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import rangead

# Defaults are chosen on the tasks in even places of a sorted suite, and reported on the others.
HALVES = ("tuning", "reported")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


OUR_CODE = "rangead-" + digest([path.read_bytes() for path in sorted(Path(rangead.__file__).parent.rglob("*.py"))])


@cache
def peers_code() -> str:
    """Not a constant, since the GPU benchmark runs without the peers."""
    return "peers-" + digest(*map(version, ("pyod", "pytorch-ood", "scikit-learn", "torch")))


@dataclass(frozen=True)
class Run:
    data: Path
    cache: Path
    plots: Path
    quick: bool = False
    only: str = ""  # compute just the results whose key matches; others are read if they exist
    redo: str = ""  # compute these again although they are cached
    halves: Sequence[str] = HALVES
    code: str = OUR_CODE

    @property
    def of_peers(self) -> Run:
        """For results that outlive a change to rangead."""
        return replace(self, code=peers_code())

    @property
    def seeds(self) -> range:
        return range(1 if self.quick else 3)

    def halved[Item](self, suite: Iterable[Item]) -> Iterator[tuple[str, Item]]:
        """The tasks of a sorted suite that this run is for, each with its half."""
        return ((HALVES[at % 2], task) for at, task in enumerate(suite) if HALVES[at % 2] in self.halves)

    def path(self, *key: object, suffix: str = ".json") -> Path:
        parts = [str(part).replace("/", "-") for part in key]
        path = self.cache.joinpath("quick" if self.quick else "full", self.code, *parts[:-1], parts[-1] + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def wants(self, *key: object) -> bool:
        name = "/".join(map(str, key))
        stale = not self.path(*key).exists() or bool(self.redo and re.search(self.redo, name))
        return stale and bool(re.search(self.only, name))

    def store(self, key: Sequence[object], result: Any) -> None:
        draft = self.path(*key, suffix=".partial")
        draft.write_text(json.dumps(result, default=float))
        draft.replace(self.path(*key))

    def cached(self, key: Sequence[object], compute: Callable[..., Any], *args: Any) -> Any:
        """The result under `key`, or None if it is neither cached nor wanted."""
        if self.wants(*key):
            self.store(key, compute(*args))
        return json.loads(self.path(*key).read_text()) if self.path(*key).exists() else None


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table."""

    def line(cells: Sequence[Any]) -> str:
        texts = ["–" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]
        return f"| {' | '.join(texts)} |"

    print(f"\n### {title}\n", line(header), line(["---"] * len(header)), *map(line, rows), sep="\n", flush=True)
