PYTHON ?= python3
BIN := .venv/bin
# What verdicts and callbacks promise is tested again on a second device.
ON_A_DEVICE := second_device contract any_function variations check_model wrong_passes false_words guard_lost_steps baselines

.PHONY: demo test docs slow gpu

demo: .venv/.installed
	$(BIN)/python -m peat_lightning.recipes.quickstart

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" --device standin $(ON_A_DEVICE:%=tests/test_%.py)

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

slow: .venv/.installed
	$(BIN)/pytest -n 2 --dist worksteal -m slow

gpu: .venv/.installed
	$(BIN)/python benchmarks/gpu.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[recipes,kernels,dev]"
	touch $@
