"""A progress bar that shows only on a terminal."""

import sys
from collections.abc import Iterable, Iterator, Sized


def track[Batch: Sized](batches: Iterable[Batch], action: str, total: int | None = None) -> Iterator[Batch]:
    """Yield `batches`, counting their rows on standard error."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield from batches
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), "{task.completed:,.0f} rows", TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=total)
        for batch in batches:
            yield batch
            bar.advance(task, len(batch))
