PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= build/lowest

.PHONY: demo test test-lowest lint docs notebook

demo: .venv/installed
	$(BIN)/hilum demo

test: .venv/installed
	$(BIN)/python -m pytest

# The tests again, with the lowest version of each direct dependency that pyproject.toml allows. It needs uv.
test-lowest:
	uv venv --clear --python $(PYTHON) $(LOWEST)
	uv pip install --python $(LOWEST) --resolution lowest-direct --all-extras -r pyproject.toml -e .
	$(LOWEST)/bin/python -m pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build

# The environment's own kernel comes first in the search path, and starts the `python` that is first in PATH.
notebook: .venv/installed
	OMP_NUM_THREADS=1 PATH="$(CURDIR)/$(BIN):$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(BIN)/jupyter execute --timeout 600 examples/quickstart.ipynb

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
