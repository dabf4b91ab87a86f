"""What the sources and guards of models have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any, ClassVar, Self
from zlib import crc32

import numpy as np

from rangead.detector import Detector, Features, Report
from rangead.explanations import MOST_CORRELATED, Explanation
from rangead.faults import Trial
from rangead.fitting import Fitted, Settings, fit_source, known_rows
from rangead.format import archive
from rangead.guard import Guard
from rangead.models.batch import Batch, peek
from rangead.models.faults import model_faults
from rangead.models.padding import is_two_valued
from rangead.models.plan import ModelTap, Plan
from rangead.source import Source
from rangead.support.atomic import PathLike


class ModelSource(Source[Batch]):
    """A model, and the plan for watching it."""

    input_names: Sequence[str]
    # The model that the user means, or an error that says why it cannot be watched.
    open: ClassVar[Callable[[Any], Any]]
    fingerprint: ClassVar[Callable[[Any], str]]
    read: ClassVar[Callable[..., Iterator[Batch]]]  # a model's batches, before it has a plan
    # From a model, a batch and the layers asked for: the plan, and whether the batch's inputs differ.
    discover: ClassVar[Callable[..., tuple[Plan, bool]]]
    to_numpy: Any = staticmethod(np.asarray)
    from_numpy: Any = staticmethod(lambda values, like: np.ascontiguousarray(values, like.dtype))

    def __init__(self, model: Any, plan: Plan) -> None:
        self.model, self.plan, self.closed = model, plan, False
        self.has_columns = not any(tap.pooled for tap in plan.taps)

    @classmethod
    def has_weights(cls, model: Any, plan: Plan) -> bool:
        return cls.fingerprint(model) == plan.weights

    @classmethod
    def check_saved(cls, model: Any, plan: Plan, path: PathLike) -> None:
        if not cls.has_weights(model, plan):
            raise ValueError(
                f"{path} was fitted on other weights than this model's (fingerprint mismatch). "
                f"Load the same checkpoint in {plan.precision or 'the same precision'}, or fit again."
            )

    @abstractmethod
    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """The arguments of a call."""

    @property
    def taps(self) -> tuple[ModelTap, ...]:
        return self.plan.taps

    @property
    def patch_taps(self) -> list[ModelTap]:
        return [replace(tap, pooled=False) for tap in self.plan.patch_taps]

    @property
    def saved(self) -> Plan:
        return self.plan

    @classmethod
    def batch_for(cls, model: Any, array: np.ndarray) -> Batch:
        """For a model that takes this array alone."""
        raise NotImplementedError

    def export_onnx(self, detector: Detector, path: PathLike, example: Any) -> None:
        raise NotImplementedError

    def move_to(self, device: str) -> None:
        """Where the framework lets a model move."""

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This monitor is closed. Fit or load another one.")

    def close(self) -> None:
        self.closed = True

    def identities(self, batch: Batch) -> np.ndarray:
        """Checksums of the inputs without their padding, which differs from batch to batch."""
        if batch.is_ragged and len(batch) > 1:
            return np.concatenate([ModelSource.identities(self, single) for single in batch.singles()])
        arrays, sums = {path: self.to_numpy(rows) for path, rows in batch.arrays().items()}, [0] * len(batch)
        masks = [(mask, arrays.pop(mask.path)) for mask in self.plan.masks if not mask.module and mask.path in arrays]
        for values in [*arrays.values(), *(given for _, given in masks if not is_two_valued(given))]:
            rows: Any = np.ascontiguousarray(values).reshape(len(values), -1)
            for mask, given in masks[:1] if values.ndim > 1 else ():
                real = mask.real(np, given.reshape(len(given), -1), partial(np.arange, values.shape[1]))
                rows = (
                    map(getitem, values, real, strict=True)
                    if real.shape == values.shape[:2] and len(masks) == 1
                    else rows
                )
            sums = list(map(crc32, rows, sums, strict=True))
        return np.array(sums)

    def column_values(self, batch: Batch) -> np.ndarray | None:
        table, *others = batch.arrays().values()
        if others or batch.is_ragged or table.ndim != 2 or table.shape[1] > MOST_CORRELATED:
            return None
        table = self.to_numpy(table)
        return table.astype(np.float32) if table.dtype.kind == "f" else None

    def column_features(self, batch: Batch, columns: np.ndarray) -> Features:
        return self.features(batch.map(lambda _, like: self.from_numpy(columns, like)))

    def faults(self, normal: Sequence[Batch], random: np.random.Generator) -> Iterator[Trial]:
        normal = [part for batch in normal for part in (batch.singles() if batch.is_ragged else [batch])]
        return model_faults(normal, self.plan, self.to_numpy, self.from_numpy, random)

    def as_given(self, batch: Batch) -> np.ndarray:
        return self.to_numpy(batch.first[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.plan)


class ModelGuard[Array](Guard[Array]):
    """Call it as you would the model. It returns the model's own output and a `Report`."""

    source_type: ClassVar[type[ModelSource]]
    source: ModelSource
    extras: ClassVar[tuple[str, ...]] = ()  # the options that `prepare` takes

    def __init__(self, fitted: Fitted) -> None:
        super().__init__()
        self._adopt(fitted)

    @classmethod
    def fit(
        cls,
        model: Any,
        data: Any,
        layers: Any = None,
        calibration: Any = None,
        anomalies: Any = None,
        shards: int | None = None,
        localize: bool = False,
        **options: Any,
    ) -> Self:
        """As `rangead.fit`."""
        extras = {name: options.pop(name) for name in cls.extras if name in options}
        settings = replace(Settings.of(options), localize=bool(localize))
        source, data, vary = cls.prepare(model, data, layers, settings, **extras)
        try:
            known = known_rows(source, anomalies, settings)
            return cls(fit_source(source, data, settings, calibration, known, inputs_vary=vary, shards=shards))
        except BaseException:
            source.close()
            raise

    @classmethod
    def prepare(cls, model: Any, data: Any, layers: Any, settings: Settings) -> tuple[ModelSource, Any, bool]:
        """The source; the data, none of it used up; and whether its first inputs differ."""
        model = cls.source_type.open(model)
        first, data = peek(data, lambda rows: cls.source_type.read(model, rows))
        plan, inputs_vary = cls.source_type.discover(model, first, layers, settings)
        return cls.source_type(model, plan), data, inputs_vary

    @classmethod
    def load(cls, path: PathLike, model: Any) -> Self:
        """As `rangead.load`, for a file of this kind of guard."""
        model = cls.source_type.open(model)
        plan, *rest = archive.read(path, cls.source_type.kind, model, cls.source_type.fingerprint)
        cls.source_type.check_saved(model, plan, path)
        return cls(Fitted(cls.source_type(model, plan), *rest))

    def score(self, data: Any) -> Report[Array]:
        """One Report, on the CPU, for a tensor, an array, a Dataset, a DataLoader or any batches."""
        return self.report(data)

    def explain(self, *args: Any, **kwargs: Any) -> list[Explanation]:
        """For each input of a call, the layers, neurons and parts of it that drove its score."""
        return self.explain_batch(self.source.batch_of(args, kwargs))

    def close(self) -> None:
        """Let go of the model, leaving it as it was."""
        self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self.summary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fitted,)

    def _verdict(self, features: Features) -> tuple[Any, Any]:
        return features.output, self._as_arrays(self.detector.judge(features, self.source.threads))
