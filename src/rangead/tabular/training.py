"""Building the network that a table's guard watches."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rangead.tabular.network import (
    ACTIVATIONS,
    AFTER_ACTIVATION,
    BEFORE_ACTIVATION,
    UNWATCHED,
    Layer,
    Network,
)

HIDDEN = (128, 64)
BATCH_ROWS, FEWEST_STEPS, MOST_STEPS = 128, 600, 3000
# Untrained units that read one column, and all columns. A trained network stands in for the latter.
SINGLE_KINKS, DENSE_KINKS = 160, 96


@dataclass(frozen=True)
class Training:
    hidden_layer_sizes: tuple[int, ...] | None = None
    epochs: int | None = None
    learning_rate: float = 0.003


def build_network(
    inputs: np.ndarray,
    target: np.ndarray | None,
    classes: int,
    method: str,
    training: Training,
    seed: int,
) -> Network:
    """`target` holds class numbers, or (with `classes` 0) standardised values; NaN is unknown."""
    random = np.random.default_rng(seed)
    if target is None:
        return watch_layers([], inputs, method, False, random, training.hidden_layer_sizes)
    known = np.isfinite(target).reshape(len(target), -1).all(axis=1)
    layers = train(inputs[known], target[known], classes, training, seed)
    return watch_layers(layers, inputs, method, classes > 0, random)


def watch_layers(
    trained: list[Layer],
    inputs: np.ndarray,
    method: str,
    classifies: bool,
    random: np.random.Generator,
    widths: tuple[int, ...] | None = None,
) -> Network:
    """The paper watches the hidden layers before their activation. The default watches the
    columns, an untrained layer, the last hidden layer and the output."""
    if method == "paper" and trained:
        hidden = [replace(layer, watched=BEFORE_ACTIVATION) for layer in trained[:-1]]
        last = replace(trained[-1], watched=UNWATCHED if hidden else BEFORE_ACTIVATION)
        return Network(inputs.shape[1], (*hidden, last), False, classifies)
    single, dense = SINGLE_KINKS, 0 if trained else DENSE_KINKS
    if widths:
        single, dense = sum(widths) // 2, sum(widths) - sum(widths) // 2
    kinks = _kinks(
        inputs, single, dense, random, BEFORE_ACTIVATION if method == "paper" else AFTER_ACTIVATION
    )
    late = [replace(layer, watched=AFTER_ACTIVATION) for layer in trained[-2:]]
    return Network(inputs.shape[1], (kinks, *trained[:-2], *late), method == "auto", classifies)


def train(
    inputs: np.ndarray, target: np.ndarray, classes: int, training: Training, seed: int
) -> list[Layer]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    steps = np.clip(len(inputs) // 16, FEWEST_STEPS, MOST_STEPS)
    epochs = training.epochs
    if epochs is None:
        epochs = min(200, math.ceil(steps / math.ceil(len(inputs) / BATCH_ROWS)))
    mlp = (MLPClassifier if classes else MLPRegressor)(
        hidden_layer_sizes=training.hidden_layer_sizes or HIDDEN,
        batch_size=min(BATCH_ROWS, len(inputs)),
        # No epochs: one pass at a rate too small to move a weight leaves the network as drawn.
        learning_rate_init=training.learning_rate if epochs else 1e-30,
        max_iter=max(epochs, 1),
        n_iter_no_change=epochs + 1,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mlp.fit(inputs, target.astype(int if classes else np.float32))
    layers = layers_of(mlp)
    if classes:  # a class that only held-out rows have can never win
        weights, bias = (
            np.zeros((len(layers[-1].weights), classes), np.float32),
            np.full(classes, -30, np.float32),
        )
        count = len(mlp.classes_)
        weights[:, mlp.classes_], bias[mlp.classes_] = (
            layers[-1].weights[:, :count],
            layers[-1].bias[:count],
        )
        layers[-1] = replace(layers[-1], weights=weights, bias=bias)
    return layers


def layers_of(mlp: Any) -> list[Layer]:
    """The layers of a fitted scikit-learn MLP. Two classes get a logit each."""
    layers = []
    for index, (weights, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        last = index == len(mlp.coefs_) - 1
        if last and hasattr(mlp, "classes_") and len(bias) == 1:
            weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
        name, activation = (
            ("output", "identity") if last else (f"hidden{index + 1}", mlp.activation)
        )
        # Weights that training decayed to almost nothing would make the processor crawl.
        weights = np.where(np.abs(weights) < 1e-20, 0, weights).astype(np.float32)
        layers.append(
            Layer(
                name,
                weights,
                bias.astype(np.float32),
                ACTIVATIONS.index(activation),
                UNWATCHED,
                not index,
            )
        )
    return layers


def _kinks(
    inputs: np.ndarray, single: int, dense: int, random: np.random.Generator, watched: int
) -> Layer:
    """An untrained ReLU layer whose kinks pass through normal rows.

    Its units read one column or all of them. Decorrelated, they trace the shape of each column's
    values, the gaps between them included, and of the data as a whole.
    """
    sample = inputs[:4096]
    # A kink in a two-valued column adds nothing to the column itself.
    graded = np.flatnonzero(
        ((sample > sample.min(axis=0)) & (sample < sample.max(axis=0))).any(axis=0)
    )
    columns = np.resize(random.permutation(graded), single) if len(graded) else np.empty(0, int)
    used = np.ones((inputs.shape[1], single + dense), bool)
    used[:, : len(columns)] = np.arange(inputs.shape[1])[:, None] == np.sort(columns)
    weights, spread = (
        random.standard_normal(used.shape) * used,
        sample.std(axis=0, dtype=np.float64),
    )
    spread[spread < 1e-9] = 1
    weights /= np.maximum(
        (sample / spread @ weights).std(axis=0), 0.1 * np.linalg.norm(weights, axis=0)
    )
    weights /= spread[:, None]
    anchors = sample[random.integers(len(sample), size=used.shape[1])]
    bias = -(anchors * weights.T).sum(axis=1)
    return Layer(
        "kinks",
        weights.astype(np.float32),
        bias.astype(np.float32),
        ACTIVATIONS.index("relu"),
        watched,
        True,
    )
