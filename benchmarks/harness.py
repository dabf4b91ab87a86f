"""What every benchmark shares: options, a cache that lets a run resume, metrics and tables."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    data: Path
    cache: Path
    plots: Path
    quick: bool = False
    only: str = ""  # compute just the results whose key matches; others are read if they exist
    redo: str = ""  # compute these again although they are cached

    def path(self, *key: object, suffix: str = ".json") -> Path:
        parts = [str(part).replace("/", "-") for part in key]
        path = self.cache.joinpath("quick" if self.quick else "full", *parts[:-1], parts[-1] + suffix)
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


def metrics(normal: Any, anomalous: Any) -> Row:
    scores = np.nan_to_num(np.concatenate([normal, anomalous]).astype(float))
    labels = np.arange(len(scores)) >= len(normal)
    false_positives, recall, _ = roc_curve(labels, scores)
    return {
        "auroc": roc_auc_score(labels, scores),
        "auprc": average_precision_score(labels, scores),
        "fpr95": false_positives[np.searchsorted(recall, 0.95)],
    }


def mean_of(results: Iterable[Row | None]) -> Row | None:
    found = [result for result in results if result]
    return {name: float(np.mean([result[name] for result in found])) for name in found[0]} if found else None


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table."""

    def line(cells: Sequence[Any]) -> str:
        texts = ["–" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells]
        return f"| {' | '.join(texts)} |"

    print(f"\n### {title}\n", line(header), line(["---"] * len(header)), *map(line, rows), sep="\n", flush=True)


def show_suites(title: str, results: dict[str, dict[str, Row | None]]) -> None:
    """A method a row, a suite a column, and AUROC / AUPRC / false positives at 95% recall in each cell."""

    def cell(result: Row | None) -> str | None:
        return result and "{auroc:.3f} / {auprc:.2f} / {fpr95:.2f}".format(**result)

    methods = dict.fromkeys(name for suite in results.values() for name in suite)
    rows = [[name, *(cell(suite.get(name)) for suite in results.values())] for name in methods]
    show(title, ["", *results], [row for row in rows if any(row[1:])])
