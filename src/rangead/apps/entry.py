"""Finding, by experiment, the one call inside an app that stands for a pass of its model."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from rangead.apps.app import App, Call, as_module, count_of, inputs_of, some_of
from rangead.models.batch import Batch, find_array, map_arrays
from rangead.support.detours import detour
from rangead.torch.adapters import innermost, layer_at
from rangead.torch.batches import Feeder
from rangead.torch.model import is_cache, trial

SAMPLES = 4  # inputs that the experiments give the app
LEAST_SHARE = 0.02  # of the model's weights; a smaller module is not what the app is about


def find_entry(app: App, call: Call) -> tuple[str, str, Batch]:
    """The name of a module, the name of a method of it, and a batch that this method got.

    It is the largest module that is called with the inputs. A model that generates from an encoder reads them there.
    """
    model = app.model
    whole = innermost(model)
    encodes = getattr(getattr(whole, "config", None), "is_encoder_decoder", False) and hasattr(whole, "generate")
    scope = whole.get_encoder() if encodes else model
    inside = {id(module) for module in scope.modules()}
    sizes = {name: _size(module) for name, module in model.named_modules() if id(module) in inside}
    names = [name for name in sorted(sizes, key=lambda name: -sizes[name]) if sizes[name] >= LEAST_SHARE * _size(scope)]
    seen = _passes(app, names, some_of(call, range(min(count_of(call), SAMPLES))))
    if (method := app.method) and isinstance(inputs_of(call), int) and not encodes:
        owner = next((name for name, module in model.named_modules() if module is method[0]), None)
        if owner is not None and not seen.get(owner) and method[1] != "generate":
            return owner, method[1], Feeder(entered(model, owner, method[1]), ()).bind(*_with_options(app, call))
    for name in names:
        batches = seen.get(name, [])
        # A zero-shot pipeline gives its model the same labels first, whatever the image.
        constant = len(batches) > 1 and all(batch.first.equal(batches[0].first) for batch in batches)
        if batches and not (constant and app.is_pipeline and len(batches[0]) > 1):
            largest = max(batches, key=lambda batch: (len(batch), batch.first.numel()))
            return name, "forward", Feeder(model.get_submodule(name), ()).listed(largest)
    raise ValueError(
        "The app ran no PyTorch layer of this model on these inputs, so there is nothing to watch. "
        "It must run the model that was passed, on the thread that called it."
    )


def entered(model: nn.Module, name: str, method: str) -> nn.Module:
    """A module whose forward pass is that method."""
    module = layer_at(model, name)
    return module if method == "forward" else as_module(getattr(module, method), module)


def captured(batch: Batch) -> Batch:
    """The arguments of a pass, fit to be used again: in containers of their own, and with no cache to fill."""
    arguments = {name: None if is_cache(value) else value for name, value in batch.arguments.items()}
    return Batch(map_arrays(arguments, lambda _, array: array), batch.positional)


def _passes(app: App, names: list[str], call: Call) -> dict[str, list[Batch]]:
    seen: dict[str, list[Batch]] = {}
    thread = get_ident()

    def noted(name: str, feeder: Feeder, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = isinstance(find_array([*args, *kwargs.values()]), Tensor)
        if given and get_ident() == thread and not any(is_cache(value, filled=True) for value in kwargs.values()):
            seen.setdefault(name, []).append(captured(feeder.bind(args, kwargs)))
        return forward(*args, **kwargs)

    with ExitStack() as detours, trial(), app.briefly():
        for name in names:
            module = app.model.get_submodule(name)
            detours.enter_context(detour(innermost(module), "forward", partial(noted, name, Feeder(module, ()))))
        try:
            app.run(call)
        except Exception as error:
            if app.call is not app.model:
                raise
            raise TypeError(
                f"The model does not take a list of texts ({error}). Pass its pipeline, texts tokenised with "
                'return_tensors="pt", or the function that takes texts as call=.'
            ) from error
    return seen


def _with_options(app: App, call: Call) -> Call:
    given = app.call if isinstance(app.call, partial) else partial(app.call)
    return (*given.args, *call[0]), given.keywords | call[1]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
