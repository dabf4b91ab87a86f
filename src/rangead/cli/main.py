"""The commands and their options."""

import io
import os
import signal
import sys
import warnings
from functools import cache
from pathlib import Path
from time import sleep

import typer
from typer import Argument, Option

from rangead.support.atomic import check_output
from rangead.support.extras import require
from rangead.version import __version__

FAILED, FOUND = 1, 3

app = typer.Typer(
    help="Find the rows, inputs and time steps that are unlike normal ones.",
    epilog="Exit codes: 0 done, 1 bad input, 2 bad options, 3 anomalies or drift with --fail-on-anomaly.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# Typer takes each option's default and help from these.
GUARD = Argument(help="A guard saved by `rangead fit`.")
DATA = Argument(help="CSV, TSV, JSON Lines, Parquet or Excel files, a pattern, a folder of Parquet, or - for a pipe.")
OUTPUT = Option(..., "--output", "-o", help="The file to write.")
JSON = Option(False, "--json", help="Print the summary as JSON.")
ENCODING = Option("utf-8", help="The text encoding of a CSV file, such as cp1252 or utf-16.")
SHEET = Option(None, help="The sheet to read, in a workbook with several.")
DECIMAL = Option(None, help="The decimal mark, . or , where the file does not show it.")
DAY_FIRST = Option(None, "--day-first/--month-first", help="How to read 01/02/2024, if in doubt.")
TIMEZONE = Option(None, help="The zone, such as Europe/Berlin, whose clock shows the time of day.")
NO_HEADER = Option(False, "--no-header", help="The first row is data. Columns go by position.")
SKIP_LINES = Option(0, min=0, help="So many lines at the top are no part of the table.")
MULTILINE = Option(False, "--multiline", help="Quoted cells span lines, even where those look like rows.")
TIME_ORDERED = Option(False, "--time-ordered", help="The rows are in time order: test for drift too.")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(_: bool = Option(False, "--version", callback=_show_version, help="Print it.")) -> None:
    pass


@app.command()
def fit(
    data: list[Path] = DATA,
    output: Path = OUTPUT,
    target: str | None = Option(None, help="A column for the network to learn: classes or a number."),
    ignore: list[str] = Option([], help="Columns to leave out, one by one or separated by commas."),
    keep: list[str] = Option([], help="A column to use although it looks like an identifier."),
    kind: list[str] = Option([], help="COLUMN=KIND: number, category, date, time, identifier or text."),
    missing: list[str] = Option([], help="COLUMN=VALUE, a value that stands for missing; COLUMN= if none does."),
    time: str | None = Option(None, help="Treat the rows as a sensor series, ordered by this column."),
    model: Path | None = Option(None, help="Guard this ONNX model; DATA is its inputs (.npy, .npz)."),
    false_alarm_rate: float | None = Option(None, help="The share of normal rows to flag; 0.01."),
    confidence: float | None = Option(None, help="Make that rate a bound with this probability."),
    method: str = Option("auto", help="auto, or paper."),
    seed: int = Option(0, help="For the hold-out and the network."),
    encoding: str = ENCODING,
    sheet: str | None = SHEET,
    decimal: str | None = DECIMAL,
    day_first: bool | None = DAY_FIRST,
    timezone: str | None = TIMEZONE,
    no_header: bool = NO_HEADER,
    skip_lines: int = SKIP_LINES,
    multiline: bool = MULTILINE,
    as_json: bool = JSON,
) -> None:
    """Learn what is normal from a file of normal records."""
    from rangead.cli import fitting
    from rangead.files import Spelling, TableFile
    from rangead.fitting import Settings

    file = TableFile(
        data, encoding, sheet, Spelling(decimal, day_first, timezone), not no_header, skip_lines, multiline
    )
    check_output(output, *file.paths, model)
    settings = Settings.of(dict(method=method, false_alarm_rate=false_alarm_rate, confidence=confidence, seed=seed))
    if (bool(target) + bool(time) + bool(model)) > 1 or (model and (ignore or keep or kind or missing)):
        raise typer.BadParameter("--target, --time and --model exclude each other; --model takes no columns.")
    if model:
        fitting.fit_onnx_file(model, file.paths, output, settings, as_json)
    else:
        fitting.fit_file(file, output, target, time, (ignore, keep, kind, missing), settings, as_json)


@app.command()
def score(
    guard: Path = GUARD,
    data: list[Path] = DATA,
    output: Path | None = Option(
        None, "--output", "-o", help="A .csv, .tsv, .parquet, .xlsx or .jsonl file; else CSV is printed."
    ),
    time_ordered: bool = TIME_ORDERED,
    fail_on_anomaly: bool = Option(False, "--fail-on-anomaly", help="Exit with 3 on a flag or drift."),
    ray: bool = Option(False, "--ray", help="Score Parquet files on Ray, into a new folder."),
    encoding: str = ENCODING,
    sheet: str | None = SHEET,
    decimal: str | None = DECIMAL,
    day_first: bool | None = DAY_FIRST,
    timezone: str | None = TIMEZONE,
    no_header: bool = NO_HEADER,
    skip_lines: int = SKIP_LINES,
    multiline: bool = MULTILINE,
    as_json: bool = JSON,
) -> None:
    """Add score, p_value, is_anomaly and reasons to each row."""
    from rangead.cli.scoring import Run
    from rangead.files import Spelling, TableFile

    if output is None and (as_json or ray):
        raise typer.BadParameter("--json and --ray need --output.")
    if ray and time_ordered:
        raise typer.BadParameter("--ray scores rows in no fixed order, so it cannot test drift.")
    file = TableFile(
        data, encoding, sheet, Spelling(decimal, day_first, timezone), not no_header, skip_lines, multiline
    )
    check_output(output, *file.paths, guard)
    run = Run(guard, file, time_ordered, ray)
    run.score(output)
    run.show(as_json)
    if run.found and fail_on_anomaly:
        raise typer.Exit(FOUND)


@app.command()
def report(
    guard: Path = GUARD,
    data: list[Path] = DATA,
    output: Path = OUTPUT,
    labels: str | None = Option(None, help="A column that marks known anomalies; adds ROC curves."),
    normal_label: str | None = Option(None, help="Its value for normal rows; 0, false, no or normal."),
    time_ordered: bool = TIME_ORDERED,
    encoding: str = ENCODING,
    sheet: str | None = SHEET,
    decimal: str | None = DECIMAL,
    day_first: bool | None = DAY_FIRST,
    timezone: str | None = TIMEZONE,
    no_header: bool = NO_HEADER,
    skip_lines: int = SKIP_LINES,
    multiline: bool = MULTILINE,
    as_json: bool = JSON,
) -> None:
    """Write one HTML page about the rows: scores, top anomalies and their reasons."""
    from rangead.cli.scoring import Run
    from rangead.files import Spelling, TableFile

    file = TableFile(
        data, encoding, sheet, Spelling(decimal, day_first, timezone), not no_header, skip_lines, multiline
    )
    check_output(output, *file.paths, guard)
    run = Run(guard, file, time_ordered)
    run.report(output, labels, normal_label)
    run.show(as_json)


@app.command()
def inspect(guard: Path = GUARD, as_json: bool = JSON) -> None:
    """Show a saved guard's columns, layers and threshold."""
    from rangead.cli import guards

    guards.inspect_guard(guard, as_json)


@app.command()
def export(
    guard: Path = GUARD,
    output: Path = OUTPUT,
    model: Path | None = Option(None, help="The ONNX model, for a guard that was fitted on one."),
) -> None:
    """Write a guard as one ONNX graph that needs nothing of rangead to run."""
    from rangead.cli import guards

    check_output(output, guard, model)
    guards.export_guard(guard, model, output)


@app.command()
def demo(output: Path = Option("rangead-demo.html", "--output", "-o")) -> None:
    """Train a small CNN on handwritten digits, guard it, and try to fool it."""
    require("torch", "torch")
    from rangead.cli.demo import run_demo

    run_demo(output)


def main() -> None:
    # Exiting through Python removes a half-written draft.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # The kernels are done between short bursts, so idle threads should leave the cores to the reader.
    if sys.argv[1:2] in (["score"], ["report"]):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    for stream in (sys.stdout, sys.stderr):  # a console's encoding may lack a column's letters
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(action="always", category=UserWarning):
            once = cache(lambda text: print(f"note: {text}", file=sys.stderr))
            warnings.showwarning = lambda message, *_, **__: once(str(message))
            app()
    except (ValueError, LookupError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        # A thread of Arrow's that is still reading ahead would abort a process that is shutting down.
        sleep(0.1)
        sys.exit(FAILED)
