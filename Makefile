PYTHON ?= python3
BIN := .venv/bin
# Installing skips bytecode, which is quick, so each module must be free to cache its own.
unexport PYTHONDONTWRITEBYTECODE
# The two test processes share the cores, so idle threads must not spin.
SHARING := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1

.PHONY: demo test test-lowest lint

demo: .venv/has-torch
	$(BIN)/rangead demo

test: .venv/has-dev
	$(SHARING) $(BIN)/pytest -n 2 --dist loadfile

# The same tests, with every dependency at the lower bound that pyproject.toml gives it.
test-lowest: .venv-lowest/ready
	$(SHARING) .venv-lowest/bin/pytest -n 2 --dist loadfile

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '"[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install --quiet --no-compile --constraint .venv-lowest/bounds.txt --editable ".[test]"
	touch $@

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
