"""The pictures of docs/."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.harness import Run
from benchmarks.results import Row

OURS, OTHERS = "#d9532b", "#4c83c3"


def colour(name: str) -> str:
    return OURS if name.startswith(("paper", "rangead")) else OTHERS


def save(run: Run, figure: plt.Figure, name: str) -> None:
    run.plots.mkdir(parents=True, exist_ok=True)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(run.plots / f"{name}.png", dpi=90, bbox_inches="tight")
    plt.close(figure)


def comparison(run: Run, areas: dict[str, list[float]], ranks: dict[str, float], critical: float) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True)
    names = list(ranks)[::-1]
    left.boxplot([areas[name] for name in names], orientation="horizontal", tick_labels=names, showmeans=True)
    left.set(xlabel="AUROC over the tables (triangle: mean)")
    right.scatter([ranks[name] for name in names], np.arange(len(names)) + 1, c=list(map(colour, names)), zorder=2)
    right.axvspan(min(ranks.values()), min(ranks.values()) + critical, alpha=0.15, color="grey")
    right.set(xlabel="mean rank (shaded: within the critical difference of the best)")
    save(run, figure, "paper-tables")


def ablations(
    run: Run, means: dict[str, list[Row]], widths: Sequence[int], epochs: Sequence[int], borders: Sequence[dict]
) -> None:
    figure, (first, second, third) = plt.subplots(1, 3, figsize=(12, 3.2), sharey=True)
    first.semilogx(widths, [mean["auroc"] for mean in means["width"]], "o-", color=OURS)
    first.set(xlabel="neurons per hidden layer", ylabel="AUROC")
    second.plot(list(map(str, epochs)), [mean["auroc"] for mean in means["epochs"]], "o-", color=OURS)
    second.set(xlabel="epochs, at width 100")
    for kind in ("quantile", "iqr", "extrema"):
        points = [
            mean
            for mean, options in zip(means["borders"], borders, strict=True)
            if options.get("borders", "quantile") == kind
        ]
        third.plot([mean["false alarms"] for mean in points], [mean["auroc"] for mean in points], "o-", label=kind)
    third.set_xscale("symlog", linthresh=1e-3)
    third.set(xlabel="false-positive rate at a tenth of the neurons")
    third.legend()
    save(run, figure, "paper-ablations")


def times(run: Run, points: dict[str, tuple[float, float, float]]) -> None:
    """For each method: AUROC, seconds to score, seconds to fit."""
    figure, both = plt.subplots(1, 2, figsize=(12, 4), sharey=True)
    for index, (axes, label) in enumerate(zip(both, ("seconds to score", "seconds to fit"), strict=True), 1):
        for name, point in points.items():
            axes.semilogx(point[index], point[0], "o", color=colour(name))
            axes.annotate(name, (point[index], point[0]), xytext=(4, 2), textcoords="offset points", fontsize=7)
        axes.set(xlabel=label)
    both[0].set(ylabel="AUROC on the paper's tables")
    save(run, figure, "paper-times")


def headline(run: Run, caught: dict[str, tuple[float, float]]) -> None:
    """For each suite: our recall, and the best peer's."""
    figure, axes = plt.subplots(figsize=(7, 0.27 * len(caught) + 1))
    names = list(caught)[::-1]
    ours, peer = 100 * np.array([caught[name] for name in names]).T
    axes.scatter(peer, names, color=OTHERS, label="best peer")
    axes.scatter(ours, names, color=OURS, label="rangead")
    axes.grid(axis="y", alpha=0.3)
    axes.set(xlabel="% of anomalies caught at 1% false alarms", xlim=(0, 102))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    save(run, figure, "headline")
