# ONNX Runtime and Ray have no build for a newer Python yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Installing skips bytecode, which is quick, so each module must be free to cache its own.
unexport PYTHONDONTWRITEBYTECODE
# The two test processes share the cores, so idle threads must not spin.
SHARING := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1

.PHONY: demo test test-all lint

demo: .venv/has-torch
	$(BIN)/rangead demo

test: .venv/has-dev
	$(SHARING) $(BIN)/pytest -n 2 --dist loadfile -m "not thorough"

test-all: .venv/has-dev
	$(SHARING) $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
