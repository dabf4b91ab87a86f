"""What the guards of PyTorch models have in common: they can look on while an app calls the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rangead.detector import Report
from rangead.fitting import Fitted
from rangead.models.guard import ModelGuard
from rangead.support.detours import detour
from rangead.torch.adapters import innermost
from rangead.torch.source import TorchSource
from rangead.torch.watches import Callback, OnError, Watch, Watches


class TorchGuard(ModelGuard[Tensor]):
    source: TorchSource

    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        self._watches = Watches()

    def watch(self, *callbacks: Callback, on_error: OnError = "raise", local: bool = False) -> Watch:
        """From now on, give the callbacks a Report for each pass of the model, whoever calls it.

        >>> import torch, rangead
        >>> model, reports = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Linear(32, 2)).eval(), []
        >>> with rangead.fit(model, torch.randn(500, 4)).watch(reports.append):
        ...     _ = model(torch.full((1, 4), 9.0))
        >>> reports[0].is_anomaly.tolist()
        [True]

        Args:
            callbacks: They are called one at a time, on the thread of the pass and before it returns.
                An async one runs afterwards, on the event loop in which `watch` was called.
            on_error: What becomes of an error in the guard or in a callback. "raise" lets it reach the
                app, "log" writes it to the logger "rangead", and a function is given it.
            local: Only the passes of this thread or asyncio task, and of the tasks that it starts.
        """
        self.source.check_open()
        self._watches.intercept = self._intercepted
        return Watch(self._watches, callbacks, on_error, local)

    def close(self) -> None:
        for watch in self._watches.open:
            watch.close()
        super().close()

    def _looked_at(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Report[Tensor]]:
        """The output and the Report of one pass, which `forward` makes in the model's place."""
        raise NotImplementedError

    def _intercepted(self) -> AbstractContextManager[Any]:
        return detour(innermost(self.source.model), "forward", self._around)

    def _around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self._watches.are_listening and self.source.is_new_pass(kwargs)):
            return forward(*args, **kwargs)
        output, outcome = self.source.alongside(
            lambda inner: self._looked_at(inner, args, kwargs)[1], forward, args, kwargs
        )
        self._watches.tell(outcome)
        return output

    def _told(self, result: tuple[Any, Any]) -> tuple[Any, Any]:
        """A call of the guard itself is a pass too."""
        self._watches.tell(result[1])
        return result

    def _as_arrays(self, report: Report[Any]) -> Report[Tensor]:
        return report.read_as(torch.from_numpy)
