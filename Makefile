PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test slow gpu

demo: .venv/.installed
	$(BIN)/python -m peat_lightning.recipes.quickstart

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 -m "not slow"

slow: .venv/.installed
	$(BIN)/pytest -n 2 -m slow

gpu: .venv/.installed
	$(BIN)/python benchmarks/gpu.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[recipes,kernels,dev]"
	touch $@
