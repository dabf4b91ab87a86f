"""Building the network that a table's guard watches."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from rangead.detector import Tap
from rangead.fitting import Settings, check_choice
from rangead.format.schema import stored
from rangead.tables.network import INPUTS, Layer, Network

Task = Literal["auto", "classification", "regression"]
StatedKind = Literal["number", "category", "date", "time", "identifier", "text"]
Kinds = Mapping[str, StatedKind] | None
Missing = Mapping[str, Sequence[float | str] | float | str] | None
# Small and briefly trained: a wider or longer-trained network detects no better.
HIDDEN, LEARNING_RATE = (128, 64), 0.003
BATCH_ROWS, FEWEST_STEPS, MOST_STEPS = 128, 600, 3000
# Untrained units that read one column, and all columns. A trained network stands in for most.
SINGLE_KINKS, DENSE_KINKS = 128, 64


@stored("table options")
@dataclass(frozen=True)
class TableOptions:
    """See `RangeAD` for the meaning of each."""

    task: Task = "auto"
    hidden_layer_sizes: tuple[int, ...] | None = None
    epochs: int | None = None
    learning_rate: float = LEARNING_RATE
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    kinds: tuple[tuple[str, ...], ...] = ()  # each is a column, then its kind
    missing: tuple[tuple[str, ...], ...] = ()  # each is a column, then its stand-ins

    def __post_init__(self) -> None:
        check_choice("task", self.task, Task)
        for _, kind in self.kinds:
            check_choice("A column's kind", kind, StatedKind)

    @classmethod
    def of(
        cls, ignore: Sequence[str], keep: Sequence[str], kinds: Kinds, missing: Missing, *network: Any
    ) -> TableOptions:
        """From the forms in which users give them. `network` are the other fields, in order."""

        def several(values: Any) -> tuple[str, ...]:
            return tuple(map(str, [values] if isinstance(values, str | int | float) else values))

        stand_ins = tuple((name, *several(values)) for name, values in (missing or {}).items())
        return replace(
            cls(*network),
            ignore=several(ignore),
            keep=several(keep),
            kinds=tuple((kinds or {}).items()),
            missing=stand_ins,
        )

    @property
    def columns(self) -> dict[str, Any]:
        """The options about columns, as users give them."""
        missing = {name: list(values) for name, *values in self.missing}
        return dict(
            ignore=self.ignore,
            keep=self.keep,
            kinds={pair[0]: pair[1] for pair in self.kinds} or None,
            missing=missing or None,
        )


@stored("target")
@dataclass(frozen=True)
class Target:
    """What the network predicts: one of `classes`, or else `output * spread + mean`."""

    name: str
    classes: tuple[Any, ...] = ()
    mean: float = 0.0
    spread: float = 1.0

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        if self.classes:
            return np.array(self.classes)[outputs.argmax(axis=1)]
        values = outputs.astype(np.float64) * self.spread + self.mean
        return values[:, 0] if values.shape[1] == 1 else values

    def __str__(self) -> str:
        return f"{self.name} ({f'{len(self.classes)} classes' if self.classes else 'a number'})"


def build_network(
    inputs: np.ndarray, target: np.ndarray | None, classes: int, settings: Settings, options: TableOptions
) -> Network:
    """`target` holds class numbers, or (with `classes` 0) standardised values; NaN is unknown."""
    if target is None:
        return _watching([], inputs, False, settings, options.hidden_layer_sizes)
    known = np.isfinite(target).reshape(len(target), -1).all(axis=1)
    layers = _train(inputs[known], target[known], classes, options, settings.seed)
    return _watching(layers, inputs, classes > 0, settings)


def watch_mlp(mlp: Any, inputs: np.ndarray, settings: Settings) -> tuple[Network, Target]:
    classes = tuple(getattr(mlp, "classes_", np.empty(0)).tolist())
    return _watching(_layers_of(mlp), inputs, bool(classes), settings), Target("y", classes)


def _watching(
    trained: list[Layer],
    inputs: np.ndarray,
    classifies: bool,
    settings: Settings,
    widths: tuple[int, ...] | None = None,
) -> Network:
    """A method that watches layers' inputs gets the columns, an untrained layer, the last hidden
    layer and the output. Another gets the hidden layers before their activation."""
    single, dense = (SINGLE_KINKS // 2, 0) if trained else (SINGLE_KINKS, DENSE_KINKS)
    if widths:
        single, dense = sum(widths) // 2, sum(widths) - sum(widths) // 2
    kinks, size = (_kinks(inputs, single, dense, np.random.default_rng(settings.seed)), inputs.shape[1])
    if settings.method.watches_inputs:
        late = [replace(layer, watched="after") for layer in trained[-2:]]
        layers, taps = [kinks, *trained[:-2], *late], [Tap(INPUTS, size, size)]
    else:
        hidden = trained[:-1] or trained or [kinks]
        layers, taps = ([replace(layer, watched="before") for layer in hidden] + trained[len(hidden) :], [])
    taps += [Tap(layer.name, len(layer.bias), len(layer.bias)) for layer in layers if layer.watched]
    if classifies and layers[-1].watched:
        taps[-1] = replace(taps[-1], role="logits")
    return Network(size, tuple(layers), settings.method.prepare(taps, settings.max_neurons))


def _train(inputs: np.ndarray, target: np.ndarray, classes: int, options: TableOptions, seed: int) -> list[Layer]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    steps = np.clip(len(inputs) // 16, FEWEST_STEPS, MOST_STEPS)
    epochs = options.epochs
    if epochs is None:
        epochs = min(200, math.ceil(steps / math.ceil(len(inputs) / BATCH_ROWS)))
    mlp = (MLPClassifier if classes else MLPRegressor)(
        hidden_layer_sizes=options.hidden_layer_sizes or HIDDEN,
        batch_size=min(BATCH_ROWS, len(inputs)),
        # No epochs: one pass at a rate too small to move a weight leaves the network as drawn.
        learning_rate_init=options.learning_rate if epochs else 1e-30,
        max_iter=max(epochs, 1),
        n_iter_no_change=epochs + 1,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mlp.fit(inputs, target.astype(int if classes else np.float32))
    layers = _layers_of(mlp)
    if classes:  # a class that only held-out rows have can never win
        last, count = layers[-1], len(mlp.classes_)
        weights, bias = (np.zeros((len(last.weights), classes), np.float32), np.full(classes, -30, np.float32))
        weights[:, mlp.classes_], bias[mlp.classes_] = last.weights[:, :count], last.bias[:count]
        layers[-1] = replace(layers[-1], weights=weights, bias=bias)
    return layers


def _layers_of(mlp: Any) -> list[Layer]:
    """The layers of a fitted scikit-learn MLP. Two classes get a logit each."""
    layers = []
    for index, (weights, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        last = index == len(mlp.coefs_) - 1
        if last and hasattr(mlp, "classes_") and len(bias) == 1:
            weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
        name, activation = ("output", "identity") if last else (f"hidden{index + 1}", mlp.activation)
        # Weights that training decayed to almost nothing would make the processor crawl.
        weights = np.where(np.abs(weights) < 1e-20, 0, weights).astype(np.float32)
        layers.append(Layer(name, weights, bias.astype(np.float32), activation, None, not index))
    return layers


def _kinks(inputs: np.ndarray, single: int, dense: int, random: np.random.Generator) -> Layer:
    """An untrained ReLU layer whose kinks pass through normal rows.

    Its units read one column or all of them. Decorrelated, they trace the shape of each column's
    values, the gaps between them included, and of the data as a whole.
    """
    sample = inputs[:4096]
    # A kink in a two-valued column adds nothing to the column itself.
    graded = np.flatnonzero(((sample > sample.min(axis=0)) & (sample < sample.max(axis=0))).any(axis=0))
    columns = np.resize(random.permutation(graded), single) if len(graded) else np.empty(0, int)
    used = np.ones((inputs.shape[1], single + dense), bool)
    used[:, : len(columns)] = np.arange(inputs.shape[1])[:, None] == np.sort(columns)
    weights, spread = (random.standard_normal(used.shape) * used, sample.std(axis=0, dtype=np.float64))
    spread[spread < 1e-9] = 1
    weights /= np.maximum((sample / spread @ weights).std(axis=0), 0.1 * np.linalg.norm(weights, axis=0))
    weights /= spread[:, None]
    anchors = sample[random.integers(len(sample), size=used.shape[1])]
    bias = -(anchors * weights.T).sum(axis=1)
    return Layer("kinks", weights.astype(np.float32), bias.astype(np.float32), "relu", "after", True)
