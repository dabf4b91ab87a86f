"""Collecting the passes that an app makes, as rows that belong to its inputs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rangead.apps.app import App
from rangead.apps.entry import captured
from rangead.detector import Features, Layout, Patches
from rangead.models.batch import Batch, find_array
from rangead.support.detours import detour
from rangead.torch.adapters import innermost
from rangead.torch.source import TorchSource


class Chunk(NamedTuple):
    """One row of one pass. A long input has several, and so has one that is paired with several labels."""

    values: np.ndarray
    length: float
    batch: Batch | None
    row: int
    patches: Patches | None


@dataclass
class Inputs:
    """A batch that the app has been run on."""

    chunks: list[list[Chunk]]

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, rows: Any) -> Inputs:
        return Inputs([self.chunks[row] for row in np.arange(len(self))[rows]])

    def features(self, layout: Layout) -> Features:
        """The chunks of an input count as further positions of it."""
        values, lengths = np.empty((len(self), layout.size), np.float32), np.empty(len(self), np.float32)
        for index, chunks in enumerate(self.chunks):
            values[index], lengths[index] = chunks[0][:2] if len(chunks) == 1 else _pooled(chunks, layout)
        patches = [chunk.patches for chunks in self.chunks for chunk in chunks if chunk.patches]
        if len(patches) > len(self):
            raise ValueError("The app read one input in several passes, so localize=True cannot give it one map.")
        return Features(
            values, None, lengths if any(tap.pooled for tap in layout.taps) else None, None, patches or None
        )


class Recorder:
    """Hands `deliver` the inputs of each step, or the error that kept the guard from looking at them.

    A step is a pipeline's batch, or a `generate` that starts from an encoder, or else a single pass.
    """

    def __init__(
        self,
        app: App,
        source: TorchSource,
        target: tuple[Any, str],
        is_wanted: Callable[[], bool],
        deliver: Callable[[Inputs | Exception], None],
        keeps: bool = False,
    ) -> None:
        self.app, self.source, self.target = app, source, target
        self.is_wanted, self.deliver, self.keeps = is_wanted, deliver, keeps
        self.local = threading.local()  # `passes` of the open step, and `waiting` chunks of an unfinished input

    @contextmanager
    def recording(self) -> Iterator[None]:
        app, (module, method) = self.app, self.target
        steps = [(app.given, "forward")] * (app.is_pipeline and hasattr(app.given, "forward"))
        steps += [(model, "generate") for model in app.generators if model is not innermost(module)]
        with ExitStack() as detours:
            detours.enter_context(detour(innermost(module), method, self._pass))
            for owner, name in steps:
                detours.enter_context(detour(owner, name, self._step))
            yield

    def _step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        local = vars(self.local)
        if "passes" in local or not self.is_wanted():
            return method(*args, **kwargs)
        # A pipeline that cuts inputs into chunks marks each one's last chunk, and then takes the marks away.
        ends = args[0].get("is_last") if args and hasattr(args[0], "get") else None
        first, waiting, local["passes"] = find_array([*args, *kwargs.values()]), local.pop("waiting", []), []
        try:
            output = method(*args, **kwargs)
        finally:
            passes = local.pop("passes")
        ends = [True] * (1 if first is None else len(first)) if ends is None else np.atleast_1d(ends).tolist()
        try:
            finished: list[list[Chunk]] = []
            for chunks, is_last in zip(_by_input(passes, len(ends)), ends, strict=True):
                waiting += chunks
                finished, waiting = ([*finished, waiting], []) if is_last else (finished, waiting)
        except Exception as error:
            self.deliver(error)
            return output
        local["waiting"] = waiting
        if finished:
            self.deliver(Inputs(finished))
        return output

    def _pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_wanted() and self.source.is_new_pass(kwargs)):
            return forward(*args, **kwargs)
        output, chunks = self.source.alongside(partial(self._chunks, args, kwargs), forward, args, kwargs)
        if (passes := vars(self.local).get("passes")) is not None:
            passes.append(chunks)
        else:
            self.deliver(chunks if isinstance(chunks, Exception) else Inputs([[chunk] for chunk in chunks]))
        return output

    def _chunks(self, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Any) -> list[Chunk]:
        batch = captured(TorchSource.batch_of(self.source, args, kwargs)) if self.keeps else None
        features = self.source.of_pass(forward, args, kwargs)
        lengths = np.ones(len(features)) if features.lengths is None else features.lengths
        return [
            Chunk(values, length, batch, row, features.patches[row] if features.patches else None)
            for row, (values, length) in enumerate(zip(features.values, lengths.tolist(), strict=True))
        ]


def unmatched(rows: Sequence[int], inputs: int) -> RuntimeError:
    if not rows:
        return RuntimeError(
            "The app did not run the watched model on this thread, so its inputs were not looked at. "
            "For worker threads use guard.watch."
        )
    return RuntimeError(
        f"The app made passes of {', '.join(map(str, rows[:8]))} rows from {inputs} inputs, and the rows cannot be "
        "matched to the inputs. Pass one input at a time."
    )


def _by_input(passes: list[list[Chunk] | Exception], inputs: int) -> list[list[Chunk]]:
    """Each pass of a step has the same inputs, in order, though beams repeat each of them."""
    found: list[list[Chunk]] = [[] for _ in range(inputs)]
    rows = [len(chunks) for chunks in passes if not isinstance(chunks, Exception)]
    for chunks in passes:
        if isinstance(chunks, Exception):
            raise chunks
        if len(chunks) % inputs:
            raise unmatched(rows, inputs)
        for row, chunk in enumerate(chunks):
            known = found[row * inputs // len(chunks)]
            # Whisper reads its input a second time if it has to find out the language.
            if not any(np.allclose(chunk.values, other.values, 1e-4, 1e-5) for other in known[-2:]):
                known.append(chunk)
    if not passes:
        raise unmatched(rows, inputs)
    return found


def _pooled(chunks: list[Chunk], layout: Layout) -> tuple[np.ndarray, float]:
    values, lengths = np.array([chunk.values for chunk in chunks]), np.array([chunk.length for chunk in chunks])
    pooled = lengths @ values / lengths.sum()
    for tap, span in zip(layout.taps, layout.peaks, strict=True):
        if tap.pooled:
            pooled[span] = values[:, span].max(axis=0)
    return pooled, float(lengths.sum())
