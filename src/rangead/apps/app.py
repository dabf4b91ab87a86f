"""The user's code around a model: how it is called, and which inputs it takes."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from threading import get_ident
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from rangead.models.batch import CLUSTER_ROWS, Batch, find_array, is_whole, model_columns
from rangead.support import cluster
from rangead.support.detours import detour
from rangead.torch.adapters import innermost
from rangead.torch.batches import Feeder

# Inputs for each call of the app, when the calls are ours. An embedder that sorts them pads less with many.
CALL_INPUTS, SORTED_INPUTS = 32, 512
Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_module(function: Callable[..., Any], owner: nn.Module) -> nn.Module:
    """A module with the layers of `owner`, whose forward pass is `function`."""
    module = nn.Module().eval()
    vars(module).update(_modules=owner._modules, _parameters=owner._parameters, _buffers=owner._buffers)
    vars(module).update(_non_persistent_buffers_set=owner._non_persistent_buffers_set, forward=function)
    return module


class App:
    """`given` is a module, or holds one as `model`. Without `call` it is called in its usual way."""

    def __init__(self, given: Any, call: Callable[..., Any] | None = None) -> None:
        self.given, self.is_pipeline = given, not isinstance(given, nn.Module)
        self.model: nn.Module = getattr(given, "model", None) if self.is_pipeline else given  # type: ignore[assignment]
        if not isinstance(self.model, nn.Module):
            raise TypeError(
                "Expected a torch.nn.Module, a Hugging Face pipeline or the path of an .onnx file; "
                f"got {type(given).__name__}."
            )
        if not (call is None or callable(call)):
            raise TypeError(f"call must be a function, such as model.generate; got {call!r}.")
        self.sorters = [module for module in self.model.modules() if is_embedder(module)][:1]
        self.usual = getattr(given, "encode", None) or given.predict if is_embedder(given) else given
        self.call = self.usual if call is None else call
        self.generators = [innermost(self.model)] * hasattr(self.model, "generate")
        self.feeder = Feeder(as_module(self.call, self.model), None)

    @property
    def method(self) -> tuple[nn.Module, str] | None:
        """The module that `call` is a method of, and the method's name."""
        function = getattr(self.call, "func", self.call)
        owner = getattr(function, "__self__", None)
        return (owner, function.__name__) if isinstance(owner, nn.Module) else None

    def calls(self, data: Any) -> Iterator[Call]:
        """The arguments with which the app gets through `data`: batches of tensors, or lists of raw inputs."""
        raw = self.is_pipeline or is_embedder(self.given)
        if cluster.is_dataset(data):
            columns = (model_columns(rows, ()) for rows in data.iter_batches(batch_size=CLUSTER_ROWS))
            data = chain.from_iterable(map(_items, columns))
        elif not raw and is_whole(data, lambda _: True) and self._is_tensors(data):
            return (batch.call for batch in self.feeder.batches(data, ""))
        items = _items(data)
        head = list(islice(items, 1))
        if head and not raw and self._is_tensors(head):
            batches = data if items is not data and hasattr(data, "__len__") else chain(head, items)
            return (batch.call for batch in self.feeder.batches(batches, ""))
        items = chain(head, items)
        if isinstance(data, DataLoader) and data.batch_size:
            items = chain.from_iterable(items)
        size = SORTED_INPUTS if self.sorters else CALL_INPUTS
        return (((part,), {}) for part in iter(lambda: list(islice(items, size)), []))

    def run(self, call: Call) -> Any:
        function = self.call
        if method := self.method:  # it was bound before any detour began
            current = getattr(*method)
            function = partial(current, *function.args, **function.keywords) if type(function) is partial else current
        output = function(*call[0], **call[1])
        # A pipeline is lazy with a generator or a Dataset, and the Report needs all its passes.
        return list(output) if isinstance(output, Iterator | IterableDataset) else output

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """For when only the inputs matter. Whisper's text decides how it reads on, so it is left to finish."""
        thread = get_ident()

        def shortened(generate: Any, /, *args: Any, **kwargs: Any) -> Any:
            return generate(*args, **kwargs | ({"stopping_criteria": [_stop_all]} if get_ident() == thread else {}))

        with ExitStack() as detours:
            for model in self.generators:
                if getattr(model, "main_input_name", None) in ("input_ids", "pixel_values"):
                    detours.enter_context(detour(model, "generate", shortened))
            yield

    @contextmanager
    def sorted_inputs(self) -> Iterator[list[Any]]:
        """The inputs that an embedder reads on this thread, in its own order."""
        read: list[Any] = []
        thread = get_ident()

        def noted(method: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
            read.extend(inputs if get_ident() == thread else ())
            return method(inputs, *args, **kwargs)

        with ExitStack() as detours:
            for module in self.sorters:
                detours.enter_context(detour(module, "preprocess", noted))
            yield read

    def _is_tensors(self, value: Any) -> bool:
        """A function of the user's may take raw arrays, such as photos. A model's method does not."""
        found = find_array([value])
        return isinstance(found, Tensor) or bool(self.method and found is not None and found.dtype.kind in "biuf")

    def __reduce__(self) -> tuple[Any, ...]:
        return App, (self.given, self.call)


def is_app(model: Any, data: Any) -> bool:
    """Whether it takes raw inputs."""
    takes_texts = isinstance(data, list) and all(isinstance(item, str) for item in data[:1]) and bool(data)
    return not isinstance(model, nn.Module) or is_embedder(model) or takes_texts


def is_embedder(model: Any) -> bool:
    return any(cls.__name__ in ("SentenceTransformer", "CrossEncoder") for cls in type(model).__mro__)


def inputs_of(call: Call) -> list[Any] | int:
    """The raw inputs of a call, or the number of inputs in its tensors."""
    first = next(chain(call[0], call[1].values()), None)
    if isinstance(first, Tensor | Mapping) and (found := find_array([first])) is not None:
        return len(found)
    return (
        list(_items(first)) if hasattr(first, "__len__") and not isinstance(first, str | bytes | Mapping) else [first]
    )


def count_of(call: Call) -> int:
    return inputs if isinstance(inputs := inputs_of(call), int) else len(inputs)


def some_of(call: Call, rows: Any) -> Call:
    """For one of `App.calls`."""
    if isinstance(inputs := inputs_of(call), list):
        return ([inputs[row] for row in rows], *call[0][1:]), call[1]
    return Batch(dict(enumerate(call[0])) | call[1], len(call[0]))[list(rows)].call  # type: ignore[arg-type]


def places_in(read: list[Any], inputs: list[Any]) -> list[int] | None:
    """Where each of the `inputs` is among those `read`. Equal ones may take each other's place."""

    def key(item: Any) -> Any:
        if isinstance(item, list | tuple | np.ndarray) and len(item) and isinstance(item[0], str):
            return tuple(item)
        return item if isinstance(item, str) else hash(item.tobytes()) if isinstance(item, np.ndarray) else id(item)

    places: dict[Any, deque[int]] = defaultdict(deque)
    for place, item in enumerate(read):
        places[key(item)].append(place)
    found = [waiting.popleft() for item in inputs if (waiting := places[key(item)])]
    return found if len(found) == len(inputs) == len(read) else None


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, str | bytes | Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"Expected a list of the inputs that the app takes; got {type(data).__name__}.")
    return iter(data.tolist() if isinstance(data, np.ndarray) and data.dtype.kind in "OU" else data)


def _stop_all(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
    return tokens.new_ones(len(tokens)).bool()
