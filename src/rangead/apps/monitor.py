"""A guard that is called as the app is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

from rangead.apps.app import App
from rangead.apps.entry import entered, find_entry
from rangead.apps.passes import Inputs
from rangead.apps.source import AppSource, Run
from rangead.detector import Report
from rangead.fitting import Fitted, Settings
from rangead.format import archive
from rangead.models.saved import Entry
from rangead.support import cluster
from rangead.support.atomic import PathLike
from rangead.torch.discovery import discover
from rangead.torch.guard import TorchGuard
from rangead.torch.model import check_model


class AppMonitor(TorchGuard):
    """What `rangead.fit` returns for a pipeline, a SentenceTransformer or a `call`."""

    source_type = AppSource
    source: AppSource
    extras = ("call",)

    @property
    def model(self) -> nn.Module:
        return self.source.app.model

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Report[Tensor]]:
        """The app's own output for these arguments, and a Report with a row for each input, in their order."""
        output, inputs = self.source.run((args, kwargs), live=True)
        return self._told((output, self._report_on(inputs)))

    @classmethod
    def prepare(
        cls, model: Any, data: Any, layers: Any, settings: Settings, call: Any = None
    ) -> tuple[AppSource, Any, bool]:
        app, data = App(model, call), cluster.settled(data)
        calls = app.calls(data)
        if (first := next(calls, None)) is None:
            raise ValueError("The data has no rows.")
        module, method, batch = find_entry(app, first)
        plan, inputs_vary = discover(check_model(entered(app.model, module, method)), batch, layers, settings)
        owner, name = app.method or (None, None)
        name = "" if app.call == app.usual else name if app.call == getattr(app.model, str(name), None) else None
        entry = Entry(plan, module, method, name)
        if name is None and owner is None and not app.sorters:
            with closing(AppSource(app, entry)) as source:
                entry = replace(entry, in_order=source.keeps_order(first))
        source = AppSource(app, entry)
        return source, data if cluster.is_dataset(data) else Run(source.of_calls(chain([first], calls))), inputs_vary

    @classmethod
    def load(cls, path: PathLike, model: Any, call: Callable[..., Any] | None = None) -> Self:
        """As `rangead.load`, for a file of this kind of guard."""
        entry, *rest = archive.read(path, AppSource.kind)
        if call is None and entry.call is None:
            raise ValueError(f"{path} was fitted with a function as call=. Pass it again: load(path, model, call=...).")
        app = App(model, call)
        try:
            app = App(model, getattr(app.model, entry.call)) if entry.call and call is None else app
            watched = check_model(entered(app.model, entry.module, entry.method))
        except AttributeError as error:
            raise ValueError(f"{path} was fitted on another kind of model: {error}.") from error
        AppSource.check_saved(watched, entry.plan, path)
        return cls(Fitted(AppSource(app, entry), *rest))

    def _report_on(self, inputs: Inputs) -> Report[Tensor]:
        return self._verdict(self.source.features(inputs))[1]

    def _intercepted(self) -> AbstractContextManager[Any]:
        def deliver(step: Inputs | Exception) -> None:
            self._watches.tell(step if isinstance(step, Exception) else self._report_on(step))

        return self.source.recorded(lambda: self._watches.are_listening, deliver)
