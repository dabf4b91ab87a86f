"""An app as a Source: it is run as it stands, and its model is watched from inside."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from rangead.apps.app import CALL_INPUTS, App, Call, count_of, inputs_of, places_in, some_of
from rangead.apps.entry import entered
from rangead.apps.passes import Inputs, Recorder, unmatched
from rangead.detector import Detector, Features
from rangead.explanations import Explanation, explain_features
from rangead.faults import Trial
from rangead.models.batch import Batch
from rangead.models.saved import Entry
from rangead.support.progress import track
from rangead.torch.adapters import layer_at
from rangead.torch.model import trial, unwatched
from rangead.torch.source import TorchSource


class Run(NamedTuple):
    """Data that the app is already on its way through."""

    batches: Iterator[Inputs]


class AppSource(TorchSource):
    """Its batches are `Inputs`. Made-up faults come as batches of the model itself."""

    kind, chooses_masks = "app", True

    def __init__(self, app: App, entry: Entry) -> None:
        super().__init__(entered(app.model, entry.module, entry.method), entry.plan)
        self.app, self.entry, self.has_columns = app, entry, False

    @property
    def saved(self) -> Any:
        return self.entry

    def recorded(
        self, is_wanted: Callable[[], bool], deliver: Callable[[Inputs | Exception], None], keeps: bool = False
    ) -> AbstractContextManager[None]:
        target = layer_at(self.app.model, self.entry.module), self.entry.method
        return Recorder(self.app, self, target, is_wanted, deliver, keeps).recording()

    def run(self, call: Call, live: bool = False) -> tuple[Any, Inputs]:
        """The app's output, and its inputs in the caller's order."""
        self.check_open()
        app, thread, steps = self.app, get_ident(), list[Inputs]()

        def deliver(step: Inputs | Exception) -> None:
            if isinstance(step, Exception):
                raise step
            steps.append(step)

        quietly: Any = unwatched if live else trial
        recorded = self.recorded(lambda: get_ident() == thread, deliver, not live)
        with quietly(), nullcontext() if live else app.briefly(), recorded, app.sorted_inputs() as read:
            output = app.run(call)
        found = Inputs([chunks for step in steps for chunks in step.chunks])
        # Only a pipeline knows what counts as one of its inputs, and it has said so step by step.
        if app.is_pipeline and app.call is app.given and (steps or not output):
            return output, found
        inputs, count = inputs_of(call), count_of(call)
        if len(found) and (count == 1 or len(read) == 1 == len(found)):
            return output, Inputs([list(chain.from_iterable(found.chunks))])
        if len(found) == count and read and isinstance(inputs, list) and (places := places_in(read, inputs)):
            return output, found[places]
        if len(found) != count or (count and (read or not self.entry.in_order)):
            raise unmatched(list(map(len, steps)), count)
        return output, found

    def keeps_order(self, call: Call) -> bool:
        """Whether the app's rows turn round when its inputs do."""
        rows = range(count_of(call))[:CALL_INPUTS]
        try:
            first, second = (self.features(self.run(some_of(call, order))[1]).values for order in (rows, rows[::-1]))
        except RuntimeError:
            return False
        distances = np.array([np.nan_to_num(np.abs(row - second[::-1])).sum(axis=1) for row in first])
        return bool((distances.diagonal() <= distances.min(axis=1) + 0.05 * distances.mean()).all())

    def batches(self, data: Any, action: str) -> Iterator[Any]:
        batches = data.batches if isinstance(data, Run) else self.of_calls(self.app.calls(data))
        return track(batches, action)

    def of_calls(self, calls: Iterator[Call]) -> Iterator[Inputs]:
        for call in calls:
            for part in [call] if self.entry.in_order else (some_of(call, [row]) for row in range(count_of(call))):
                yield self.run(part)[1]

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run((args, kwargs))[1]

    def features(self, batch: Any) -> Features:
        return batch.features(self.wiring.layout) if isinstance(batch, Inputs) else super().features(batch)

    def identities(self, batch: Any) -> np.ndarray:
        passes = {id(chunk.batch): chunk.batch for chunks in batch.chunks for chunk in chunks}
        sums = {key: TorchSource.identities(self, given) for key, given in passes.items()}
        return np.array([sum(sums[id(chunk.batch)][chunk.row] for chunk in chunks) for chunks in batch.chunks])

    def column_values(self, batch: Any) -> None:
        return None

    def explain(self, batch: Any, detector: Detector) -> list[Explanation]:
        """The map of an input with several chunks is that of the first."""
        found = explain_features(detector, self.features(batch), self.threads)
        if self.plan.patches:
            return found
        maps = (TorchSource.explain(self, _first_chunk(chunks), detector)[0] for chunks in batch.chunks)
        return [replace(a, heatmap=b.heatmap, tokens=b.tokens) for a, b in zip(found, maps, strict=True)]

    def faults(self, normal: Sequence[Any], random: np.random.Generator) -> Iterator[Trial]:
        """A chunk on its own would be flagged for being alone, so only inputs of one chunk are used."""
        whole = [_first_chunk(chunks) for batch in normal for chunks in batch.chunks if len(chunks) == 1]
        return super().faults(whole, random) if whole else iter(())

    def as_given(self, batch: Any) -> np.ndarray:
        return super().as_given(_first_chunk(batch.chunks[0]))

    def describe(self) -> tuple[str, list[str]]:
        return f"Monitor of {type(self.app.given).__name__}", self.entry.describe()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.app, self.entry)


def _first_chunk(chunks: Any) -> Batch:
    return chunks[0].batch[[chunks[0].row]]
