"""rangead as a PyOD detector."""

from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from rangead.support.extras import require
from rangead.tables.estimator import RangeAD

require("pyod", "pyod")
from pyod.models.base import BaseDetector  # noqa: E402


class RangeADDetector(BaseDetector):
    """PyOD's conventions: higher scores are more anomalous, 1 labels an outlier, and `y` is ignored.

    Args:
        contamination: The share of the training rows that PyOD's threshold flags.
        estimator: A `RangeAD` whose options to use.
    """

    def __init__(self, contamination: float = 0.1, estimator: RangeAD | None = None, random_state: Any = None) -> None:
        super().__init__(contamination=contamination)
        self.estimator = estimator
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        # In PyOD, y marks the outliers; it is no task for the network.
        self._set_n_classes(y)
        options = {} if self.estimator is None else self.estimator.get_params(deep=False)
        seed = {} if self.random_state is None else {"random_state": self.random_state}
        self.estimator_ = RangeAD(**options | seed).fit(X)
        scores = self.decision_function(X)
        # A row that could not be checked has the top score, which would flatten every probability.
        checked = scores < self.estimator_.detector.ceiling
        self.decision_scores_ = np.where(checked, scores, scores[checked].max(initial=0))
        self._process_decision_scores()
        self.labels_ |= ~checked
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "estimator_")
        return -self.estimator_.score_samples(X)
