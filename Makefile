PYTHON ?= python3
BIN := .venv/bin
# What verdicts and callbacks promise is tested again on a second device.
ON_A_DEVICE := checks/kernel/test_second_device.py trainers/test_callback_promises.py checks/kernel/test_reference_functions.py \
	verdict/test_variations.py checks/model/test_check_model.py verdict/test_wrong_passes.py \
	verdict/test_false_alarms.py runtime/guard/test_guard_lost_steps.py checks/training/test_baselines.py

# One quick file for each feature, to run on the oldest versions that `pyproject.toml` allows.
SMOKE := trainers/test_callback_promises.py runtime/guard/test_guard.py report/test_loss_and_drift.py \
	checks/kernel/test_kernel_outputs.py checks/model/test_model_ports.py checks/training/test_baselines.py \
	recording/test_stored_formats.py cli/test_commands.py

.PHONY: demo test docs slow oldest gpu

demo: .venv/.installed
	$(BIN)/python -m peat_lightning.recipes.quickstart

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

slow: oldest
	$(BIN)/pytest -n 2 --dist worksteal -m slow
	$(BIN)/pytest -n 2 --dist worksteal --device standin $(ON_A_DEVICE:%=tests/%)

oldest: .venv/.installed
	$(BIN)/uv venv --quiet --clear --python 3.10 .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --editable ".[recipes]" \
		"pytest>=8" "pytest-xdist>=3.6" "hypothesis>=6.100" "tabulate>=0.9"
	.venv-oldest/bin/pytest -n 2 --dist worksteal -m "not slow" $(SMOKE:%=tests/%)

gpu: .venv/.installed
	$(BIN)/python benchmarks/gpu.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[recipes,kernels,dev]"
	touch $@
