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

from rangead.cli.reading import Opener, reads_tables
from rangead.support.atomic import check_output
from rangead.support.extras import require
from rangead.version import __version__

FAILED, FOUND = 1, 3

app = typer.Typer(
    help="Find the rows, inputs and time steps that are unlike normal ones.",
    epilog="Exit codes: 0 done, 1 bad input, 2 bad options, 3 anomalies, silence or drift with --fail-on-anomaly.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# Typer takes each option's default and help from these.
GUARD = Argument(help="A guard saved by `rangead fit`.")
DATA = Argument(
    help="CSV, TSV, JSON Lines, Parquet, Excel or text files, a pattern, a folder of Parquet or images, or -."
)
MODEL = Option(None, help="The ONNX model of a guard that was fitted on arrays, or where another guard's model is now.")
OUTPUT = Option(..., "--output", "-o", help="The file to write.")
JSON = Option(False, "--json", help="Print the summary as JSON.")
RATE = Option(None, help="Flag this share of normal rows, instead of the share that the guard was fitted for.")
TIME_ORDERED = Option(False, "--time-ordered", help="The rows are in time order: test for drift too.")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(_: bool = Option(False, "--version", callback=_show_version, help="Print it.")) -> None:
    pass


@app.command()
@reads_tables
def fit(
    table: Opener,
    data: list[Path] = DATA,
    output: Path = OUTPUT,
    target: str | None = Option(None, help="A column for the network to learn: classes or a number."),
    ignore: list[str] = Option([], help="Columns to leave out, one by one or separated by commas."),
    keep: list[str] = Option([], help="A column to use although it looks like an identifier."),
    kind: list[str] = Option([], help="COLUMN=KIND: number, category, date, time, identifier or text."),
    missing: list[str] = Option([], help="COLUMN=VALUE, a value that stands for missing; COLUMN= if none does."),
    time: str | None = Option(None, help="Treat the rows as a sensor series, ordered by this column, or by DATE,TIME."),
    by: str | None = Option(None, help="With --time, the column that names each row's machine."),
    model: str | None = Option(
        None,
        help="For images, a timm or Hugging Face model or an ONNX file. For texts, a sentence embedder. "
        "For arrays (.npy, .npz), the ONNX model that takes them.",
    ),
    column: str | None = Option(None, help="With a sentence embedder, the column that has the texts."),
    size: int | None = Option(None, min=32, help="Stretch images to about this many pixels squared; 224."),
    mean: tuple[float, float, float] | None = Option(None, help="Take this off red, green and blue, from 0 to 1."),
    std: tuple[float, float, float] | None = Option(None, help="Then divide by this. The default is the model's own."),
    anomalies: list[Path] = Option([], help="A file of rows that are known to be bad. Ten are enough to help."),
    false_alarm_rate: float | None = Option(None, help="The share of normal rows to flag; 0.01."),
    confidence: float | None = Option(None, help="Make that rate a bound with this probability."),
    method: str = Option("auto", help="auto, or paper."),
    seed: int = Option(0, help="For the hold-out and the network."),
    as_json: bool = JSON,
) -> None:
    """Learn what is normal from a file of normal records, or a folder of good images."""
    from rangead.cli import fitting
    from rangead.fitting import Settings
    from rangead.images.reading import holds_images

    file, known = table(data), table(anomalies) if anomalies else None
    check_output(output, *file.paths, *(known.paths if known else ()), Path(model) if model else None)
    settings = Settings.of(dict(method=method, false_alarm_rate=false_alarm_rate, confidence=confidence, seed=seed))
    are_images = any(map(holds_images, file.paths))
    is_onnx = not are_images and (model or "").lower().endswith(".onnx")
    if (target and time) or ((model or are_images) and (target or time or ignore or keep or kind or missing)):
        raise typer.BadParameter("--target, --time and --model exclude each other; --model and images take no columns.")
    if ((size or mean or std) and not are_images) or (column and (are_images or is_onnx or not model)):
        raise typer.BadParameter("--size, --mean and --std are for images, and --column is for a sentence embedder.")
    if by and not time:
        raise typer.BadParameter("--by names the machines of a sensor log, so it needs --time.")
    if are_images:
        fitting.fit_image_files(file, known, output, settings, as_json, model=model, size=size, mean=mean, std=std)
    elif model and (is_onnx or file.paths[0].suffix.lower() in (".npy", ".npz")):
        fitting.fit_onnx_file(model, file, known, output, settings, as_json)
    elif model:
        fitting.fit_text_file(model, column, file, known, output, settings, as_json)
    else:
        fitting.fit_file(file, known, output, target, (time, by), (ignore, keep, kind, missing), settings, as_json)


@app.command()
@reads_tables
def score(
    table: Opener,
    guard: Path = GUARD,
    data: list[Path] = DATA,
    output: Path | None = Option(
        None, "--output", "-o", help="A .csv, .tsv, .parquet, .xlsx or .jsonl file; else CSV is printed."
    ),
    masks: Path | None = Option(None, help="A folder for a mask and an overlay of each flagged image."),
    model: str | None = MODEL,
    false_alarm_rate: float | None = RATE,
    time_ordered: bool = TIME_ORDERED,
    state: Path | None = Option(
        None, help="A file that carries a series' history, or else the drift test, from run to run."
    ),
    incidents: Path | None = Option(None, help="For a series, a table of its incidents to write too."),
    fail_on_anomaly: bool = Option(False, "--fail-on-anomaly", help="Exit with 3 on a flag, a silence or drift."),
    ray: bool = Option(False, "--ray", help="Score Parquet files on Ray, into a new folder."),
    as_json: bool = JSON,
) -> None:
    """Add score, p_value, is_anomaly and reasons to each row, text or image."""
    from rangead.cli.scoring import Run

    if output is None and (as_json or ray):
        raise typer.BadParameter("--json and --ray need --output.")
    if ray and (time_ordered or state or incidents):
        raise typer.BadParameter(
            "--ray scores rows in no fixed order, so it takes no --time-ordered, --state or --incidents."
        )
    file, written = table(data), [path for path in (output, incidents, state) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise typer.BadParameter("--output, --incidents and --state must be different files.")
    for path in written:
        check_output(path, *file.paths, guard, Path(model) if model else None)
    check_output(masks, *file.paths, is_folder=True)
    run = Run(guard, model, file, false_alarm_rate, time_ordered, ray)
    run.score(output, masks, incidents, state)
    run.show(as_json)
    if run.found and fail_on_anomaly:
        raise typer.Exit(FOUND)


@app.command()
@reads_tables
def report(
    table: Opener,
    guard: Path = GUARD,
    data: list[Path] = DATA,
    output: Path = OUTPUT,
    labels: str | None = Option(None, help='A column that marks known anomalies, or "folder"; adds ROC curves.'),
    normal_label: str | None = Option(None, help="Its value for normal rows; 0, false, no, normal, good or ok."),
    model: str | None = MODEL,
    false_alarm_rate: float | None = RATE,
    time_ordered: bool = TIME_ORDERED,
    as_json: bool = JSON,
) -> None:
    """Write one HTML page about the rows: scores, top anomalies and their reasons."""
    from rangead.cli.scoring import Run

    file = table(data)
    check_output(output, *file.paths, guard)
    run = Run(guard, model, file, false_alarm_rate, time_ordered)
    run.report(output, labels, normal_label)
    run.show(as_json)


@app.command()
@reads_tables
def evaluate(
    table: Opener,
    guard: Path = GUARD,
    data: list[Path] = DATA,
    anomalies: list[Path] = Option([], help="A file of rows that are known to be bad."),
    model: str | None = MODEL,
    false_alarm_rate: float | None = RATE,
    as_json: bool = JSON,
) -> None:
    """Show the false alarms on normal rows that the guard has not seen, and which faults it catches."""
    from rangead.cli import guards

    guards.evaluate_guard(guard, model, table(data), table(anomalies) if anomalies else None, false_alarm_rate, as_json)


@app.command()
def inspect(guard: Path = GUARD, as_json: bool = JSON) -> None:
    """Show a saved guard's columns, layers and threshold."""
    from rangead.cli import guards

    guards.inspect_guard(guard, as_json)


@app.command()
def export(guard: Path = GUARD, output: Path = OUTPUT, model: str | None = MODEL) -> None:
    """Write a guard as one ONNX graph that needs nothing of rangead to run."""
    from rangead.cli import guards

    check_output(output, guard, Path(model) if model else None)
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
