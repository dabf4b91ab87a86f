"""The scikit-learn outlier detector."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.special import softmax
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils import check_random_state
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from rangead.core import archive
from rangead.core.detector import Detector
from rangead.core.explanation import Explanation, explain_features
from rangead.core.extras import require
from rangead.core.files import PathLike
from rangead.core.guard import Guard
from rangead.core.result import Report
from rangead.core.settings import Settings
from rangead.tabular.cells import Spelling
from rangead.tabular.fitting import Recipe, fit_table
from rangead.tabular.frames import is_frame, to_frame, to_series
from rangead.tabular.model import TableModel, Target
from rangead.tabular.reasons import reasons_for
from rangead.tabular.schema import NUMBER, raw_values
from rangead.tabular.training import Training

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
SHARED = [field.name for field in fields(Settings) if field.name not in ("seed", "max_rows")]


class RangeAD(OutlierMixin, BaseEstimator):
    """Find anomalous rows of a table, with a small network and the ranges of its neurons.

    With `y` (classes, or a number) it trains a network on `y` and guards that. Without `y` it
    builds an untrained one. `score_samples`, `decision_function` and `predict` have
    scikit-learn's signs; `report` has rangead's, where higher is more anomalous.

    >>> import numpy as np, rangead
    >>> normal = np.random.default_rng(0).normal(size=(1000, 3))
    >>> detector = rangead.RangeAD(random_state=0).fit(normal)
    >>> detector.predict([[0.1, -0.2, 0.3], [0.1, -0.2, 9.0]]).tolist()
    [1, -1]
    >>> detector.explain([[0.1, -0.2, 9.0]])[0].columns[0].column
    'x2'

    Args:
        network: A fitted `MLPClassifier` or `MLPRegressor` to guard. It gets the columns unchanged.
        task: "classification" or "regression"; by default few distinct whole numbers are classes.
        hidden_layer_sizes: (128, 64) by default. The paper's set-up is `method="paper",
            hidden_layer_sizes=(width, width), epochs=500, learning_rate=0.001`.
        epochs: By default as many as make 600 to 3,000 steps.
        ignore: Columns to leave out.
        keep: Columns to use although they look like identifiers, counters or free text.
        decimal: The decimal mark of numbers held as text, where they do not show it.
        day_first: Whether 01/02/2024 is in February, where the other dates do not show it.
        contamination: As in scikit-learn, flag this share of the rows given to `fit`.

    The other arguments are those of `rangead.fit`.
    """

    model_: TableModel

    def __init__(
        self,
        *,
        method: str = "auto",
        false_alarm_rate: float | None = None,
        confidence: float | None = None,
        neuron_fraction: float | None = None,
        contamination: float | None = None,
        quantile: float | None = None,
        borders: str = "quantile",
        factor: float | None = None,
        max_neurons: int | None = None,
        network: Any = None,
        task: str = "auto",
        hidden_layer_sizes: Sequence[int] | None = None,
        epochs: int | None = None,
        learning_rate: float = 0.003,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
        decimal: str | None = None,
        day_first: bool | None = None,
        random_state: Any = None,
    ) -> None:
        self.method = method
        self.false_alarm_rate = false_alarm_rate
        self.confidence = confidence
        self.neuron_fraction = neuron_fraction
        self.contamination = contamination
        self.quantile = quantile
        self.borders = borders
        self.factor = factor
        self.max_neurons = max_neurons
        self.network = network
        self.task = task
        self.hidden_layer_sizes = hidden_layer_sizes
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.ignore = ignore
        self.keep = keep
        self.decimal = decimal
        self.day_first = day_first
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn what is normal from an array, a pandas or Polars frame, or a Ray dataset.

        For a Ray dataset, `y` is the name of a column.
        """
        recipe, spelling = self._recipe(), Spelling(self.decimal, self.day_first)
        notes: list[str] = []
        if type(X).__module__.startswith("ray.data"):
            from rangead.integrations.ray import fit_table_model

            self._describe(fit_table_model(X, y, recipe, spelling, notes))
        else:
            table = self._table(X, reset=True)
            if isinstance(table, np.ndarray) and (self.ignore or self.keep):
                raise ValueError(
                    "ignore and keep take column names, and an array has none. Pass a frame."
                )
            self.model_ = fit_table(table, self._labels(y, table), recipe, spelling, notes)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X, y).predict(X)

    def report(self, X: Any) -> Report:
        """Scores (higher is more anomalous), p-values and flags."""
        raw = self._raw(X)
        return self.model_.judge(raw)[0]

    def score_samples(self, X: Any) -> np.ndarray:
        """Lower is more anomalous."""
        return np.negative(self.report(X).score, dtype=np.float64)

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for an anomaly."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """-1 for an anomaly, 1 for a normal row."""
        return np.where(self.report(X).is_anomaly, -1, 1)

    def predict_target(self, X: Any) -> np.ndarray:
        """The network's own prediction of `y`."""
        target = self._target()
        return target.predict(self.model_.judge(self._raw(X))[1])

    def predict_target_proba(self, X: Any) -> np.ndarray:
        """The network's probability for each of `target_classes_`."""
        if not self._target().classes:
            raise ValueError("This network regresses a number. Call predict_target.")
        return softmax(self.model_.judge(self._raw(X))[1], axis=1)

    def explain(self, X: Any) -> list[Explanation]:
        """For each row, the columns, layers and neurons that drove its score."""
        raw, model = self._raw(X), self.model_
        chunks = model.features(raw)
        explanations = [
            own for features, _ in chunks for own in explain_features(model.detector, features)
        ]
        written = (
            to_frame(X)
            if is_frame(X) and model.named and hasattr(self, "feature_names_in_")
            else None
        )
        for explanation, reasons in zip(
            explanations, reasons_for(model, raw, written), strict=True
        ):
            explanation.columns = reasons
        return explanations

    def calibrate(self, X: Any, **threshold: float | None) -> Self:
        """A new threshold from other normal rows, as in `Monitor.calibrate`."""
        check_is_fitted(self)
        self.model_ = replace(self.model_, detector=_Rows(self).calibrate(X, **threshold).detector)
        return self

    def save(self, path: PathLike) -> None:
        check_is_fitted(self)
        archive.write(path, "table", self.model_)

    def export_onnx(self, path: PathLike) -> None:
        """Write one ONNX graph that takes the raw columns."""
        check_is_fitted(self)
        require("onnx", "onnx")
        from rangead.tabular.export import export_table

        export_table(self.model_, path)

    def summary(self) -> str:
        """The columns used and left out, the layers watched and the threshold."""
        check_is_fitted(self)
        return str(self.model_)

    @property
    def detector(self) -> Detector:
        return self.model_.detector

    @property
    def offset_(self) -> float:
        return -self.detector.threshold.cut

    @property
    def false_alarm_rate_(self) -> float:
        """The rate that the threshold really gives."""
        return self.detector.threshold.false_alarm_rate

    @property
    def left_out_(self) -> dict[str, str]:
        """The columns that are not used, each with the reason."""
        return {item.name: item.reason for item in self.model_.left_out}

    @property
    def target_classes_(self) -> np.ndarray:
        return np.array(self.model_.target.classes if self.model_.target else ())

    @classmethod
    def from_model(cls, model: TableModel) -> Self:
        settings = model.detector.settings
        estimator = cls(
            **{name: getattr(settings, name) for name in SHARED}, random_state=settings.seed
        )
        estimator._describe(model)
        return estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _describe(self, model: TableModel) -> None:
        self.model_, self.n_features_in_ = model, len(model.header)
        if model.named:
            self.feature_names_in_ = np.array(model.header, dtype=object)

    def _target(self) -> Target:
        check_is_fitted(self)
        if self.model_.target is None:
            raise ValueError(
                "This detector predicts nothing: it was fitted without y, or y had one class."
            )
        return self.model_.target

    def _recipe(self) -> Recipe:
        state = self.random_state
        seed = int(
            state
            if isinstance(state, int | np.integer)
            else check_random_state(state).randint(2**31 - 1)
        )
        network = getattr(self.network, "estimator", self.network)  # inside a FrozenEstimator
        if network is not None:
            if not isinstance(network, MLPClassifier | MLPRegressor):
                raise TypeError(
                    f"network must be an MLPClassifier or MLPRegressor, got {type(network).__name__}."
                )
            check_is_fitted(
                network, msg="network must be fitted. To survive clone, wrap it in FrozenEstimator."
            )
            if network.out_activation_ == "exp" or (
                network.out_activation_ == "logistic" and network.n_outputs_ > 1
            ):
                raise ValueError("A multilabel or Poisson network cannot be guarded.")
        sizes = (
            None
            if self.hidden_layer_sizes is None
            else tuple(np.atleast_1d(self.hidden_layer_sizes).tolist())
        )
        names = [[own] if isinstance(own, str) else list(own) for own in (self.ignore, self.keep)]
        settings = Settings(**{name: getattr(self, name) for name in SHARED}, seed=seed)
        return Recipe(
            settings, Training(sizes, self.epochs, self.learning_rate), self.task, network, *names
        )

    def _labels(self, y: Any, table: Any) -> pl.Series | None:
        if y is None:
            return None
        values = y if hasattr(y, "name") else column_or_1d(np.asarray(y), warn=True)
        check_consistent_length(table, values)
        return to_series(values, str(getattr(y, "name", None) or "y"))

    def _table(self, X: Any, reset: bool) -> pl.DataFrame | np.ndarray:
        if is_frame(X) and (
            reset
            or (
                self.model_.named
                and hasattr(self, "feature_names_in_") == isinstance(X.columns[0], str)
            )
        ):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return to_frame(X)
        options: dict[str, Any] = {
            "ensure_all_finite": False,
            "ensure_min_samples": 2 if reset else 0,
        }
        return validate_data(self, X, reset=reset, dtype=list(FLOATS), **options)

    def _raw(self, X: Any) -> np.ndarray:
        model = self.__dict__.get("model_")
        if model is None:
            raise NotFittedError("This RangeAD is not fitted yet. Call fit first.")
        # scikit-learn's validation takes longer than scoring a row does.
        if (
            type(X) is np.ndarray
            and not model.named
            and X.shape[1:] == (model.raw_size,)
            and X.dtype in FLOATS
        ):
            return X
        table = self._table(X, reset=False)
        if isinstance(table, np.ndarray):
            if all(column.kind == NUMBER for column in model.columns) and not model.left_out:
                return table
            table = pl.DataFrame(table, schema=model.header, orient="row")
        return raw_values(model.columns, table, model.spelling(self.decimal, self.day_first))


class _Rows(Guard):
    """An estimator, as far as calibration needs it."""

    def __init__(self, estimator: RangeAD) -> None:
        self.estimator, self.detector = estimator, estimator.detector

    def _features(self, data: Any, action: str) -> Iterator[np.ndarray]:
        return (
            features for features, _ in self.estimator.model_.features(self.estimator._raw(data))
        )
