"""Handing the Reports of an app's own passes to callbacks, and what goes wrong to the user."""

import asyncio
import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any, Literal, Self

from rangead.detector import Report
from rangead.torch.model import is_unwatched, unwatched

Callback = Callable[[Any], Any]
OnError = Literal["raise", "log"] | Callable[[Exception], Any]
KEPT_ERRORS = 100

_local: ContextVar[frozenset[Watch]] = ContextVar("local watches", default=frozenset())


class Watch:
    """What `guard.watch` returns. It lasts until `close`, or to the end of its `with` block.

    Attributes:
        errors: The latest errors of the guard and of the callbacks, whether they were raised or not.
    """

    def __init__(self, watches: Watches, callbacks: Sequence[Callback], on_error: OnError, local: bool) -> None:
        if not callbacks or not all(map(callable, callbacks)):
            raise TypeError("watch takes one or more functions, each of which gets a Report.")
        if on_error not in ("raise", "log") and not callable(on_error):
            raise ValueError(f'on_error must be "raise", "log" or a function, got {on_error!r}.')
        self.errors: deque[Exception] = deque(maxlen=KEPT_ERRORS)
        self._watches, self._callbacks, self._on_error, self._is_local = watches, callbacks, on_error, local
        self._lock, self._pending, self._late = threading.Lock(), set[Future[Any]](), list[Exception]()
        try:
            self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None
        if not self._loop and any(map(inspect.iscoroutinefunction, callbacks)):
            raise TypeError("An async callback needs an event loop. Call watch inside a coroutine.")
        if local:
            _local.set(_local.get() | {self})
        watches.add(self)

    def close(self) -> None:
        self._watches.remove(self)
        _local.set(_local.get() - {self})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Waits for async callbacks, and raises what they could not raise into a pass."""
        self.close()
        await asyncio.gather(*map(asyncio.wrap_future, self._pending.copy()))
        if self._late:
            raise self._late[0]

    @property
    def is_listening(self) -> bool:
        return not self._is_local or self in _local.get()

    def tell(self, outcome: Report[Any] | Exception) -> list[Exception]:
        """One pass at a time, so that a callback needs no lock. Gives the errors that are to reach the app."""
        with self._lock:
            errors = [outcome] if isinstance(outcome, Exception) else []
            for callback in () if errors else self._callbacks:
                try:
                    if inspect.isawaitable(result := callback(outcome)):
                        self._schedule(result)
                except Exception as error:
                    errors.append(error)
            return [error for error in errors if self._is_to_raise(error)]

    def _schedule(self, result: Any) -> None:
        async def awaited() -> None:
            try:
                await result
            except Exception as error:
                if self._is_to_raise(error):  # but the pass is over
                    log(error)
                    self._late[1:] = [error]

        if not self._loop:
            raise TypeError("An async callback needs an event loop. Call watch inside a coroutine.")
        self._pending.add(future := asyncio.run_coroutine_threadsafe(awaited(), self._loop))
        future.add_done_callback(self._pending.discard)

    def _is_to_raise(self, error: Exception) -> bool:
        self.errors.append(error)
        if self._on_error != "raise":
            (log if self._on_error == "log" else self._on_error)(error)
        return self._on_error == "raise"


class Watches:
    """The open watches of one guard. While there are any, `intercept` sees the app's passes."""

    def __init__(self) -> None:
        self.open: tuple[Watch, ...] = ()
        self.intercept: Callable[[], AbstractContextManager[Any]] = ExitStack
        self._lock, self._intercepting = threading.Lock(), ExitStack()

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self.open:
                self._intercepting.enter_context(self.intercept())
            self.open += (watch,)

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self.open = tuple(other for other in self.open if other is not watch)
            if not self.open:
                self._intercepting.close()

    @property
    def are_listening(self) -> bool:
        return not is_unwatched() and any(watch.is_listening for watch in self.open)

    def tell(self, outcome: Report[Any] | Exception) -> None:
        if not self.are_listening:
            return
        with unwatched():  # a callback may use the model too
            errors = [error for watch in self.open if watch.is_listening for error in watch.tell(outcome)]
        for error in errors[1:]:
            if error is not errors[0]:
                log(error)
        if errors:
            raise errors[0]


def log(error: Exception) -> None:
    logging.getLogger("rangead").error("A pass of the model was not checked, or its callback failed.", exc_info=error)
