"""The commands and their options."""

import os
import signal
import sys
from pathlib import Path
from time import sleep
from typing import Annotated

import typer
from typer import Argument, Option

import rangead

FAILED, FOUND = 1, 3

app = typer.Typer(
    help="Find the rows, inputs and time steps that are unlike normal ones.",
    epilog="Exit codes: 0 done, 1 bad input, 2 bad options, 3 anomalies or drift with --fail-on-anomaly.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Guard = Annotated[Path, Argument(help="A guard saved by `rangead fit`.")]
Data = Annotated[
    Path, Argument(help="A CSV, TSV, Parquet or Excel file, or a folder of Parquet files.")
]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Encoding = Annotated[str, Option(help="The text encoding of a CSV file, such as cp1252 or utf-16.")]
Sheet = Annotated[str | None, Option(help="The sheet to read, in a workbook with several.")]
Decimal = Annotated[
    str | None, Option(help="The decimal mark, . or , where the file does not show it.")
]
DayFirst = Annotated[
    bool | None,
    Option(
        "--day-first/--month-first", help="How to read 01/02/2024, where the file does not show it."
    ),
]
TimeOrdered = Annotated[
    bool, Option("--time-ordered", help="The rows are in time order: test them for drift too.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(rangead.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def fit(
    data: Data,
    output: Output,
    target: Annotated[
        str | None, Option(help="A column for the network to learn: classes or a number.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(help="A column to leave out. Repeat it, or separate names by commas."),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="A column to use although it looks like an identifier.")
    ] = None,
    time: Annotated[
        str | None, Option(help="Treat the rows as a sensor series, ordered by this column.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="Guard this ONNX model; DATA is its inputs, as .npy or .npz.")
    ] = None,
    false_alarm_rate: Annotated[
        float | None, Option(help="The share of normal rows to flag.  [default: 0.01]")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="Make that rate an upper bound with this probability.")
    ] = None,
    method: Annotated[str, Option(help="auto, or paper.")] = "auto",
    seed: Annotated[int, Option(help="For the hold-out and the network.")] = 0,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    as_json: Json = False,
) -> None:
    """Learn what is normal from a file of normal records."""
    from rangead.cli import fitting, source
    from rangead.core.settings import Settings

    source.check_output(output, data, model)
    settings = Settings(method, false_alarm_rate=false_alarm_rate, confidence=confidence, seed=seed)
    if (bool(target) + bool(time) + bool(model)) > 1 or (model and (ignore or keep)):
        raise typer.BadParameter(
            "--target, --time and --model exclude each other; --model takes no columns."
        )
    if model:
        fitting.fit_onnx_file(model, data, output, settings, as_json)
    else:
        rows = source.Source(data, encoding, sheet, decimal, day_first)
        fitting.fit_file(rows, output, target, time, ignore or [], keep or [], settings, as_json)


@app.command()
def score(
    guard: Guard,
    data: Data,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A .csv, .tsv, .parquet, .xlsx or .jsonl file.  [default: CSV on standard output]",
        ),
    ] = None,
    time_ordered: TimeOrdered = False,
    fail_on_anomaly: Annotated[
        bool, Option("--fail-on-anomaly", help="Exit with 3 if a row is flagged or the rows drift.")
    ] = False,
    ray: Annotated[
        bool,
        Option(
            "--ray",
            help="Score Parquet files on Ray (at RAY_ADDRESS, or a local one) into a new folder.",
        ),
    ] = False,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    as_json: Json = False,
) -> None:
    """Add score, p_value, is_anomaly and reasons to each row."""
    from rangead.cli import scoring, source

    if output is None and (as_json or ray):
        raise typer.BadParameter("--json and --ray need --output.")
    if ray and time_ordered:
        raise typer.BadParameter("--ray scores rows in no fixed order, so it cannot test drift.")
    source.check_output(output, data, guard)
    rows = source.Source(data, encoding, sheet, decimal, day_first)
    if scoring.score_file(guard, rows, output, time_ordered, ray, as_json) and fail_on_anomaly:
        raise typer.Exit(FOUND)


@app.command()
def report(
    guard: Guard,
    data: Data,
    output: Output,
    labels: Annotated[
        str | None,
        Option(help="A column that marks known anomalies; adds ROC and precision-recall curves."),
    ] = None,
    normal_label: Annotated[
        str | None, Option(help="Its value for normal rows.  [default: 0, false, no or normal]")
    ] = None,
    time_ordered: TimeOrdered = False,
    encoding: Encoding = "utf-8",
    sheet: Sheet = None,
    decimal: Decimal = None,
    day_first: DayFirst = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page about the rows: scores, top anomalies and their reasons."""
    from rangead.cli import scoring, source

    source.check_output(output, data, guard)
    rows = source.Source(data, encoding, sheet, decimal, day_first)
    scoring.report_file(guard, rows, output, labels, normal_label, time_ordered, as_json)


@app.command()
def inspect(guard: Guard, as_json: Json = False) -> None:
    """Show a saved guard's columns, layers and threshold."""
    from rangead.cli import guards

    guards.inspect_guard(guard, as_json)


@app.command()
def export(
    guard: Guard,
    output: Output,
    model: Annotated[
        Path | None, Option(help="The ONNX model, for a guard that was fitted on one.")
    ] = None,
) -> None:
    """Write a guard as one ONNX graph that needs nothing of rangead to run."""
    from rangead.cli import guards, source

    source.check_output(output, guard, model)
    guards.export_guard(guard, model, output)


@app.command()
def demo(output: Output = Path("rangead-demo.html")) -> None:
    """Train a small CNN on handwritten digits, guard it, and try to fool it."""
    from rangead.cli.demo import run_demo

    run_demo(output)


def main() -> None:
    # Exiting through Python removes a half-written draft.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # The kernels are done between short bursts, so idle threads should leave the cores to the reader.
    if sys.argv[1:2] in (["score"], ["report"]):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        app()
    except (ValueError, LookupError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        # A thread of Arrow's that is still reading ahead would abort a process that is shutting down.
        sleep(0.1)
        sys.exit(FAILED)
