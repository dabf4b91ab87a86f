"""A progress bar that shows only on a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def track(
    items: Iterable[Item], action: str, rows_of: Callable[[Item], int], total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, counting their rows on standard error."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), "{task.completed:,.0f} rows", TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(action, total=total)
        for item in items:
            yield item
            bar.advance(task, rows_of(item))
