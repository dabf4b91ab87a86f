"""Standing in for a method of one object, for as long as anyone wants to."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

Handler = Callable[..., Any]  # gets the method, and then the arguments of a call
_lock = threading.Lock()


@contextmanager
def detour(owner: Any, name: str, handler: Handler) -> Iterator[None]:
    """Calls of `owner.name` go through `handler`, on every thread. Detours may end in any order."""
    attributes = vars(owner)
    with _lock:
        if not isinstance(stand_in := attributes.get(name), _StandIn):
            stand_in = attributes[name] = _StandIn(getattr(owner, name), name in attributes)
        stand_in.handlers += (handler,)
    try:
        yield
    finally:
        with _lock:
            stand_in.handlers = tuple(other for other in stand_in.handlers if other is not handler)
            if not stand_in.handlers and attributes.get(name) is stand_in:
                del attributes[name]
                attributes.update({name: stand_in.__wrapped__} if stand_in.was_set else {})


class _StandIn:
    def __init__(self, method: Any, was_set: bool) -> None:
        self.__wrapped__, self.was_set = method, was_set
        self.handlers: tuple[Handler, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        for handler in self.handlers:
            method = partial(handler, method)
        return method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__deepcopy__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A copy of the owner gets its plain method.
        return self.__wrapped__.__reduce_ex__(protocol)
