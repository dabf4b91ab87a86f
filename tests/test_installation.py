"""What an editor knows of the public names, and what works without the extras."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from samples import orders, python

import rangead

PROGRAM = """
import numpy.typing as npt, rangead, torch, typing

monitor = rangead.fit(torch.nn.Linear(1, 1), [], method="paper", borders="iqr")
flags: torch.Tensor = monitor(1)[1].is_anomaly
scores: npt.NDArray[typing.Any] = rangead.fit("model.onnx", []).score([]).score
scores = rangead.RangeAD(task="regression").fit([]).report([]).p_value
scores = rangead.SeriesDetector.load("guard").update([]).score
flags = rangead.fit_tokens(monitor.model, []).generate(flags)[1].token_is_anomaly
cut: float = rangead.load("guard", monitor.model).calibrate([], confidence=0.9).threshold
rangead.fitt  # wrong
rangead.fit("model.onnx", [], method="papr")  # wrong
rangead.fit("model.onnx", [], false_alarm=0.1)  # wrong
rangead.fit_tokens(monitor.model, [], max_neuron=1)  # wrong
rangead.SeriesDetector(borders="range")  # wrong
rangead.RangeAD(task="classify")  # wrong
rangead.RangeAD().treshold  # wrong
rangead.load("guard").sav  # wrong
monitor.treshold  # wrong
monitor.calibrate([], rate=0.1)  # wrong
monitor(1)[1].is_anomalous  # wrong
monitor.explain(1)[0].heat_map  # wrong
scores = monitor.score([]).score  # wrong
"""


def test_a_misspelt_name_is_a_type_error(request, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    found = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", found))) == wrong, found


def test_tables_need_no_torch_and_what_does_says_so(tmp_path):
    orders().write_csv(tmp_path / "normal.csv")
    code = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Absent())
import importlib.util
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
from rangead import *
from rangead.cli.main import app
def run(words):
    app(words.split(), standalone_mode=False)
for words in ("fit normal.csv -o guard", "score guard normal.csv -o out.csv", "export guard -o out.onnx"):
    run(words)
for attempt in (lambda: fit(object(), []), lambda: fit_tokens(object(), []), lambda: run("demo")):
    try:
        attempt()
    except ModuleNotFoundError as error:
        print(error)
"""
    assert python(code, cwd=tmp_path).count('pip install ".[torch]"') == 3
    assert (tmp_path / "out.csv").exists() and (tmp_path / "out.onnx").exists()


def test_table_commands_run_from_a_read_only_install_with_no_writable_home(tmp_path):
    package, work = tmp_path / "site" / "rangead", tmp_path / "work"
    shutil.copytree(Path(rangead.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    folders = [package.parent, *(path for path in package.parent.rglob("*") if path.is_dir())]
    work.mkdir()
    orders().write_csv(work / "normal.csv")
    code = (
        "import rangead; from rangead.cli.main import app; print(rangead.__file__)\n"
        "for words in ('fit normal.csv -o guard', 'score guard normal.csv -o out.csv', 'inspect guard',"
        " 'report guard normal.csv -o out.html', 'export guard -o out.onnx'): app(words.split(), standalone_mode=False)"
    )
    # Root would write whatever the permissions say.
    limited = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    places = {"HOME": str(package.parent / "home"), "PYTHONPATH": str(package.parent)}
    for folder in folders:
        folder.chmod(0o555)
    try:
        done = subprocess.run(
            [*limited, sys.executable, "-c", code], cwd=work, env=places, capture_output=True, text=True
        )
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert done.stdout.startswith(str(package)) and done.returncode == 0, done.stderr
    assert len(list(work.iterdir())) == 5 and not list(package.parent.rglob("*.nbi"))


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_a_cut_off_kernel_cache_only_costs_time(damaged, tmp_path):
    code, places = (
        "from rangead.kernels.threads import share; print(share(10, 1, 2))",
        {"NUMBA_CACHE_DIR": str(tmp_path)},
    )
    python(code, env=places)
    (file,) = tmp_path.rglob(damaged)
    file.write_bytes(file.read_bytes()[:20])
    assert python(code, env=places) == "(5, 10)\n"
