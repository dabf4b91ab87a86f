"""The part of a guard that knows a framework or a kind of file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np

from rangead.detector import Detector, Features, Tap
from rangead.explanations import Explanation, Reason, Usual, explain_features, usual_range
from rangead.faults import Trial
from rangead.kernels.threads import default_threads

# Relative slack on each border: a float32 value's last bits change with the batch it comes in.
ROUNDING = 1e-5


class Source[Batch: Any](ABC):
    """Turns a user's data into Features.

    A `Batch` has a length, and gives some of its inputs for a slice, a mask or a list of numbers.
    """

    kind: ClassVar[str]  # as a saved file names it
    has_positions: ClassVar[bool] = False  # an input gives a row for each of its positions
    threads = staticmethod(default_threads)
    has_columns = False  # `column_values` may give a table
    gpus, rounding = 0, ROUNDING

    @property
    @abstractmethod
    def taps(self) -> Sequence[Tap]: ...

    @property
    def patch_taps(self) -> Sequence[Tap]:
        """Those that make up a patch, if it localizes."""
        return ()

    @abstractmethod
    def batches(self, data: Any, action: str) -> Iterator[Batch]:
        """`data` in any form that this source takes. `action` labels a progress bar."""

    @abstractmethod
    def features(self, batch: Batch) -> Features: ...

    @abstractmethod
    def describe(self) -> tuple[str, list[str]]:
        """A title, and lines on what is read and what is left out."""

    @property
    def saved(self) -> Any:
        """What a saved file holds of this source."""
        return self

    @property
    def window(self) -> int:
        """How many neighbouring inputs share their data; 0 if inputs are independent."""
        return 0

    @property
    def column_edges(self) -> np.ndarray | None:
        """Where each of the user's columns starts in `column_values`, unless each has just one."""
        return None

    @property
    def unseen(self) -> list[str]:
        """The user's columns that no view reads."""
        return []

    def pieces(self, batch: Batch) -> Sequence[Batch]:
        """A batch in sizes whose features are fit to be held at once."""
        return (batch,)

    def parts(self, data: Any, action: str) -> Iterator[Batch]:
        """`data` to learn from."""
        return (piece for batch in self.batches(data, action) for piece in self.pieces(self.varied(batch)))

    def varied(self, batch: Batch) -> Batch:
        """Inputs to learn from, with such changes as must not raise the alarm."""
        return batch

    def as_fitted(self, on_worker: bool) -> AbstractContextManager[Any]:
        """On a cluster's worker, restores the state of the thread that started the fit."""
        return nullcontext()

    def identities(self, batch: Batch) -> np.ndarray:
        """A number for each input, which equal inputs share. Only the loop's own split needs them."""
        raise NotImplementedError

    def explain(self, batch: Batch, detector: Detector) -> list[Explanation]:
        return explain_features(detector, self.features(batch), self.threads)

    def column_values(self, batch: Batch) -> np.ndarray | None:
        """The inputs as rows of numbers, if they are such and single columns can take the blame."""
        return None

    def column_features(self, batch: Batch, columns: np.ndarray) -> Features:
        """The features of inputs like those of `batch`, with other `columns`."""
        raise NotImplementedError

    def reasons(self, batch: Batch, blamed: np.ndarray, usual: Usual) -> list[list[Reason]]:
        """Words for the `blamed` columns of each input."""
        rows, (low, high) = np.asarray(self.column_values(batch)), usual.values[[0, -1]]
        return [
            [Reason(f"x{i}", float(row[i]), usual_range(row[i], low[i], high[i])) for i in top[top >= 0]]
            for row, top in zip(rows, blamed, strict=True)
        ]

    def faults(self, normal: Sequence[Batch], random: np.random.Generator) -> Iterator[Trial]:
        """Faults that suit this kind of input, made from some batches that were `kept`."""
        return iter(())

    def kept(self, batch: Batch, inputs: np.ndarray) -> Batch:
        """Some inputs, to make faults from once the batch is gone."""
        return batch[inputs]

    def name_of(self, batch: Batch) -> str | None:
        """What the user calls the first input, if not by its number."""
        return None

    def as_given(self, batch: Batch) -> dict[str, Any] | np.ndarray:
        """The first input, to show to a person: its cells, or its first array."""
        return {}
