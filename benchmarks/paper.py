"""The paper's experiments, with method="paper". The docs page lists what is cut to fit two cores."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.stats import rankdata, studentized_range
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

import rangead
from benchmarks import images, plots
from benchmarks.harness import HALVES, Run, show
from benchmarks.results import Results, Row, mean_of, metrics
from benchmarks.table_methods import PEERS, ours
from benchmarks.table_tasks import Task, tasks
from benchmarks.tables import compare

# The paper trains every width for 500 epochs.
EPOCHS = {100: 500, 500: 20, 1000: 10}
WIDTHS, WIDTH_STEPS = (10, 30, 100, 300, 1000, 3000), 60
ABLATION_TABLES = 5  # the smallest
CHECKPOINTS = (0, 1, 3, 10, 30, 100)
BORDERS = [{"quantile": sigma} for sigma in (0, 0.001, 0.01, 0.1)]
BORDERS += [{"borders": kind, "factor": t} for kind in ("iqr", "extrema") for t in (0.001, 0.2, 0.9)]
PUBLISHED = {
    ("in", 0.01): (0.989, 0.963),
    ("after", 0.01): (0.992, 0.909),
    ("in", 0.001): (0.995, 0.959),
    ("after", 0.001): (0.994, 0.909),
}


def at_width(width: int, epochs: int) -> partial:
    return partial(ours, method="paper", hidden_layer_sizes=(width, width), epochs=epochs, learning_rate=0.001)


def trained(task: Task, width: int, steps: int) -> tuple[MLPClassifier, list[np.ndarray]]:
    """A classifier after `steps` steps of 200 rows, and the task's three sets, standardised."""
    scaler = StandardScaler().fit(task.train)
    sets = [scaler.transform(rows).astype(np.float32) for rows in (task.train, task.normal, task.anomalous)]
    rows = np.resize(np.random.default_rng(0).permutation(len(task.train)), 200 * steps)
    return MLPClassifier((width, width), max_iter=1, random_state=0).fit(sets[0][rows], task.target[rows]), sets


def guarded(mlp: MLPClassifier, sets: list[np.ndarray], **options: object) -> Row:
    """The threshold is the paper's for its ablations: a tenth of the neurons."""
    detector = rangead.RangeAD(network=mlp, method="paper", neuron_fraction=0.1, random_state=0, **options).fit(sets[0])
    normal, anomalous = detector.report(sets[1]), detector.report(sets[2])
    return metrics(normal.score, anomalous.score) | {"false alarms": normal.is_anomaly.mean()}


def ablations(task: Task) -> dict[str, list[Row]]:
    models = {width: trained(task, width, WIDTH_STEPS) for width in WIDTHS}
    sets = models[100][1]
    mlp = MLPClassifier((100, 100), learning_rate_init=1e-30, max_iter=1, random_state=0).fit(sets[0], task.target)
    snapshots = [mlp]
    mlp = MLPClassifier((100, 100), random_state=0)
    for epoch in range(1, CHECKPOINTS[-1] + 1):
        mlp.partial_fit(sets[0], task.target, classes=np.unique(task.target))
        snapshots += [copy.deepcopy(mlp)] * (epoch in CHECKPOINTS)
    return {
        "width": [guarded(*model) for model in models.values()],
        "epochs": [guarded(snapshot, sets) for snapshot in snapshots],
        "borders": [guarded(*models[1000], **options) for options in BORDERS],
    }


def swin(run: Run) -> None:
    """Eq. 1 on the maxima that the `images` benchmark records, passed through an identity layer."""
    names = ("imagenet_sample", "imagenette_val", "ood_illusions", "ood_astronomy")
    subject = images.subject(run, "Swin-T")
    normal, test, *odd = (subject.observed(run, name) for name in names)
    rows = []
    for (where, sigma), published in PUBLISHED.items():
        monitor = rangead.fit(torch.nn.Identity().eval(), normal[where], method="paper", quantile=sigma)
        found = [
            metrics(monitor.score(test[where]).score, monitor.score(odd_rows[where]).score)["auroc"] for odd_rows in odd
        ]
        rows.append([f"{where}, σ = {sigma}", monitor.neurons, found[0], published[0], found[1], published[1]])
    peers = subject.judge(replace(run, halves=HALVES), images.SUITES["far"], Results()).rows
    for name, published in {
        "IForest": (0.999, 0.498),
        "AutoEncoder": (0.947, 0.186),
        "DeepSVDD": (0.883, 0.676),
    }.items():
        rows.append(
            [
                name,
                None,
                peers[f"{name} on inputs"]["ood_illusions"][0]["auroc"],
                published[0],
                peers[f"{name} on inputs"]["ood_astronomy"][0]["auroc"],
                published[1],
            ]
        )
    show("Swin-T, as in the paper", ["", "neurons", "illusions", "paper", "astronomy", "paper"], rows)


def main(run: Run) -> None:
    found = list(tasks(run, "paper tables"))
    methods = {f"paper, width {width}": at_width(width, 2 if run.quick else epochs) for width, epochs in EPOCHS.items()}
    peers = {
        name: peer
        for name, peer in PEERS.items()
        if name not in ("LUNAR", "whitened KNN", "range-scaled KNN", "Mahalanobis")
    }
    results = compare(run, "paper tables", found, methods | peers).rows
    areas = {
        name: [mean_of(rows)["auroc"] for rows in each.values()]
        for name, each in results.items()
        if len(each) == len(found)
    }
    ranks = dict(zip(areas, rankdata(-np.array(list(areas.values())), axis=0).mean(axis=1), strict=True))
    ranks = dict(sorted(ranks.items(), key=lambda pair: pair[1]))
    # Nemenyi's critical difference at 5%.
    critical = studentized_range.ppf(0.95, len(ranks), np.inf) * np.sqrt(
        len(ranks) * (len(ranks) + 1) / 12 / len(found)
    )
    show(
        f"The paper's tables (critical difference {critical:.1f})",
        ["", "AUROC", "mean rank"],
        [[name, float(np.mean(areas[name])), f"{rank:.1f}"] for name, rank in ranks.items()],
    )
    plots.comparison(run, areas, ranks, critical)

    found = sorted(found, key=lambda task: len(task.train))[:ABLATION_TABLES]
    each = [result for task in found if (result := run.cached(("ablations", task.name), ablations, task))]
    if each:
        means = {
            name: [mean_of(column) for column in zip(*(result[name] for result in each), strict=True)]
            for name in each[0]
        }
        plots.ablations(run, means, WIDTHS, CHECKPOINTS, BORDERS)
        for name, settings in (("width", WIDTHS), ("epochs", CHECKPOINTS), ("borders", BORDERS)):
            show(
                f"Ablation: {name}",
                ["", "AUROC", "false alarms"],
                [
                    [setting, mean["auroc"], mean["false alarms"]]
                    for setting, mean in zip(settings, means[name], strict=True)
                ],
            )
    swin(run)
