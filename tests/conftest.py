import gc
from types import SimpleNamespace

import pytest
import torch

from rangead.cli.main import main


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["auto", "paper"])
def method(request):
    return request.param


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have imported


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def cli(monkeypatch, capsysbinary, tmp_path):
    """Runs a command in this process, inside `tmp_path`. Gives its output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*words, code=0):
        monkeypatch.setattr("sys.argv", ["rangead", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = (part.decode() for part in capsysbinary.readouterr())
        assert stop.value.code == code, err
        return SimpleNamespace(out=out, err=err)

    return run
