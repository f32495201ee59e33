# Each target makes the environment that it needs, in .venv. Python 3.15+ and make are all that it takes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow diagrams drill bench

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py $(if $(MODEL),--model "$(MODEL)")

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -m "not slow" --numprocesses auto --dist worksteal

# One at a time, because the model takes every core.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

diagrams: $(VENV)/.dev
	$(BIN)/python -m diagrams.generate
	$(BIN)/python docs/signatures.py
	$(BIN)/python benchmarks/chart.py

drill: $(VENV)/.dev
	$(BIN)/python benchmarks/drill.py

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/turns.py
	$(BIN)/python benchmarks/scale.py

$(VENV)/.demo: EXTRAS = local,diagrams
$(VENV)/.dev: EXTRAS = dev
$(VENV)/.demo $(VENV)/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing agent_fsm[$(EXTRAS)] in $(VENV)"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	@$(BIN)/python -m compileall -q agent_fsm
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)
