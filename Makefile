PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv-floors/bin

.PHONY: install demo test test-heavy test-floors lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	SLIDEBENCH_DATA= $(BIN)/slidebench run --task msk_ood --encoder elf --encoder marble --encoder marble-llm \
		--encoder marble-multihot --encoder agata --encoder mean:resnet18

test: install
	$(BIN)/pytest

test-heavy: install
	$(BIN)/pytest -m heavy

# The suite on the oldest version of each dependency that pyproject.toml allows. pip cannot choose
# those, and some have no wheels for a Python newer than 3.12.
test-floors:
	$(PYTHON) -m venv --clear .venv-floors
	$(FLOORS)/pip install --quiet uv
	$(FLOORS)/uv pip install --quiet --python $(FLOORS)/python --resolution lowest-direct \
		--compile-bytecode --editable ".[cluster,xgboost]"
	$(FLOORS)/uv pip install --quiet --python $(FLOORS)/python --editable ".[dev]"
	$(FLOORS)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
