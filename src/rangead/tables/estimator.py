"""The scikit-learn outlier detector."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
from scipy.special import softmax
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from rangead.files import CellReader, Spelling, is_frame, to_frame, to_series
from rangead.fitting import Borders, Fitted, MethodName, Options, Settings
from rangead.support import cluster
from rangead.support.atomic import PathLike
from rangead.tables.columns import blanked
from rangead.tables.fitting import fit_table
from rangead.tables.guard import RowGuard
from rangead.tables.source import Rows, TableSource
from rangead.tables.training import LEARNING_RATE, Kinds, Missing, TableOptions, Target, Task

if TYPE_CHECKING:  # scikit-learn has no types, and an untyped base would accept any attribute

    class OutlierMixin: ...

    class BaseEstimator:
        def get_params(self, deep: bool = True) -> dict[str, Any]: ...
        def set_params(self, **params: Any) -> Self: ...
        def __sklearn_tags__(self) -> Any: ...

else:
    from sklearn.base import BaseEstimator, OutlierMixin

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
SHARED = Options.__annotations__.keys() - {"seed", "max_rows"}


class RangeAD(RowGuard, OutlierMixin, BaseEstimator):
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
        kinds: A kind for any column: "number", "category", "date", "time", "identifier" or "text".
        missing: For any number column, the values that stand for "missing"; `[]` says that none does.
        timezone: The zone whose clock shows the time of day, for stamps with an offset or in UTC.
        decimal: The decimal mark of numbers held as text, where they do not show it.
        day_first: Whether 01/02/2024 is in February, where the other dates do not show it.
        contamination: As in scikit-learn, flag this share of the rows given to `fit`.

    The other arguments are those of `rangead.fit`.
    """

    _not_fitted = NotFittedError
    source: TableSource
    false_alarm_rate: float | None = None  # type: ignore[assignment]

    def __init__(
        self,
        *,
        method: MethodName = "auto",
        false_alarm_rate: float | None = None,
        confidence: float | None = None,
        neuron_fraction: float | None = None,
        contamination: float | None = None,
        quantile: float | None = None,
        borders: Borders = "quantile",
        factor: float | None = None,
        max_neurons: int | None = None,
        network: Any = None,
        task: Task = "auto",
        hidden_layer_sizes: Sequence[int] | None = None,
        epochs: int | None = None,
        learning_rate: float = LEARNING_RATE,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
        kinds: Kinds = None,
        missing: Missing = None,
        timezone: str | None = None,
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
        self.kinds = kinds
        self.missing = missing
        self.timezone = timezone
        self.decimal = decimal
        self.day_first = day_first
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, anomalies: Any = None) -> Self:
        """Learn what is normal from an array, a pandas or Polars frame, or a Ray dataset.

        For a Ray dataset, `y` is the name of a column. `anomalies` are rows that are known to be
        bad, with the columns of `X`; ten are enough to catch more of their kind.
        """
        sizes = self.hidden_layer_sizes
        sizes = None if sizes is None else tuple(np.atleast_1d(sizes).tolist())
        network = self.task, sizes, self.epochs, self.learning_rate
        options = TableOptions.of(self.ignore, self.keep, self.kinds, self.missing, *network)
        if not cluster.is_dataset(X):
            X = self._table(X, reset=True)
            y = self._labels(y, X)
            anomalies = None if anomalies is None else self._known(anomalies, X)
        elif not isinstance(y, str | None):
            raise TypeError("With a Ray dataset, y is the name of the target column.")
        if isinstance(X, np.ndarray) and (options.ignore or options.keep or options.kinds):
            raise ValueError("ignore, keep and kinds take column names, and an array has none. Pass a frame.")
        cells = CellReader(Spelling(self.decimal, self.day_first, self.timezone))
        self._fitted = fit_table(X, y, self._settings(), options, cells, self._mlp(), anomalies)
        if cluster.is_dataset(X):  # scikit-learn has not seen its columns
            self._adopt(self._fitted)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take these rows as normal too. The network stays, so only a first call, which is a `fit`, uses `y`."""
        return self.fit(X, y) if self._fitted is None else super().partial_fit(X)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X, y).predict(X)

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
        return self._target().predict(self._outputs(X))

    def predict_target_proba(self, X: Any) -> np.ndarray:
        """The network's probability for each of `target_classes_`."""
        if not self._target().classes:
            raise ValueError("This network regresses a number. Call predict_target.")
        return softmax(self._outputs(X), axis=1)

    def export_onnx(self, path: PathLike) -> None:
        """Write one ONNX graph that takes the raw columns."""
        from rangead.tables.export import export_table

        export_table(self.source, self.detector, path)

    def batches(self, data: Any, action: str) -> Iterable[Rows]:
        source: Any = self.fitted.source
        # scikit-learn's validation takes longer than scoring a row does.
        plain = type(data) is np.ndarray and not source.named and data.shape[1:] == (source.raw_size,)
        if plain and data.dtype in FLOATS:
            return (Rows(blanked(np, data, source.stand_ins)),)
        return source.batches(data if cluster.is_dataset(data) else self._table(data, reset=False), action)

    @property
    def model_(self) -> Fitted:
        """All that was learnt."""
        return self.fitted

    @property
    def offset_(self) -> float:
        return -self.threshold

    @property
    def target_classes_(self) -> np.ndarray:
        return np.array(self.source.target.classes if self.source.target else ())

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _adopt(self, fitted: Fitted) -> None:
        self._fitted = fitted
        self.n_features_in_ = len(self.source.header)
        if self.source.named:
            self.feature_names_in_ = np.array(self.source.header, dtype=object)

    @staticmethod
    def _parameters(fitted: Fitted) -> dict[str, Any]:
        source, options = fitted.source, fitted.settings.options
        assert isinstance(source, TableSource)
        shared = {name: options[name] for name in SHARED}
        return shared | asdict(source.options) | source.stated | dict(random_state=options["seed"])

    def _outputs(self, X: Any) -> np.ndarray:
        return np.vstack([features.output for features in self.features(X, "Predicting")])

    def _target(self) -> Target:
        if self.source.target is None:
            raise ValueError("This detector predicts nothing: it was fitted without y, or y had one class.")
        return self.source.target

    def _settings(self) -> Settings:
        state = self.random_state
        seed = state if isinstance(state, int | np.integer) else check_random_state(state).randint(2**31 - 1)
        return Settings.of({name: getattr(self, name) for name in SHARED} | {"seed": int(seed)})

    def _mlp(self) -> Any:
        mlp = getattr(self.network, "estimator", self.network)  # inside a FrozenEstimator
        if mlp is None:
            return None
        if not isinstance(mlp, MLPClassifier | MLPRegressor):
            raise TypeError(f"network must be an MLPClassifier or MLPRegressor, got {type(mlp).__name__}.")
        check_is_fitted(mlp, msg="network must be fitted. To survive clone, wrap it in FrozenEstimator.")
        if mlp.out_activation_ == "exp" or (mlp.out_activation_ == "logistic" and mlp.n_outputs_ > 1):
            raise ValueError("A multilabel or Poisson network cannot be guarded.")
        return mlp

    def _labels(self, y: Any, table: Any) -> pl.Series | None:
        if y is None:
            return None
        values = y if hasattr(y, "name") else column_or_1d(np.asarray(y), warn=True)
        check_consistent_length(table, values)
        return to_series(values, str(getattr(y, "name", None) or "y"))

    def _known(self, anomalies: Any, normal: pl.DataFrame | np.ndarray) -> pl.DataFrame | np.ndarray:
        if is_frame(anomalies) and is_frame(normal):
            return to_frame(anomalies)
        return validate_data(self, anomalies, reset=False, dtype=list(FLOATS), ensure_all_finite=False)

    def _table(self, X: Any, reset: bool) -> pl.DataFrame | np.ndarray:
        # scikit-learn counts only text as names; a frame with other ones may go by position.
        by_name = is_frame(X) and (reset or hasattr(self, "feature_names_in_") == isinstance(X.columns[0], str))
        if by_name and (reset or self.source.named):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return to_frame(X)
        limits: dict[str, Any] = {"ensure_all_finite": False, "ensure_min_samples": 2 * reset}
        return validate_data(self, X, reset=reset, dtype=list(FLOATS), **limits)
