"""The options of every command that reads tables."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Option

from rangead.support.signatures import parameters_of

if TYPE_CHECKING:
    from rangead.files import TableFile

type Opener = Callable[[list[Path]], TableFile]


def _open(
    paths: list[Path],
    encoding: str = Option("utf-8", help="The text encoding of a CSV file, such as cp1252 or utf-16."),
    sheet: str | None = Option(None, help="The sheet to read, in a workbook with several."),
    decimal: str | None = Option(None, help="The decimal mark, . or , where the file does not show it."),
    day_first: bool | None = Option(None, "--day-first/--month-first", help="How to read 01/02/2024, if in doubt."),
    timezone: str | None = Option(None, help="The zone, such as Europe/Berlin, whose clock shows the time of day."),
    no_header: bool = Option(False, "--no-header", help="The first row is data. Columns go by position."),
    skip_lines: int = Option(0, min=0, help="So many lines at the top are no part of the table."),
    multiline: bool = Option(False, "--multiline", help="Quoted cells span lines, even where those look like rows."),
) -> TableFile:
    from rangead.files import Spelling, TableFile

    return TableFile(
        paths, encoding, sheet, Spelling(decimal, day_first, timezone), not no_header, skip_lines, multiline
    )


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_open`. Its first parameter becomes an `Opener` that follows them."""
    its_options, reading = (list(parameters_of(each).values())[1:] for each in (command, _open))

    @wraps(command)
    def run(**given: Any) -> None:
        command(partial(_open, **{option.name: given.pop(option.name) for option in reading}), **given)

    # Typer reads both.
    run.__signature__ = inspect.Signature(its_options + reading)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in its_options + reading}
    return run
