PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install install-dev demo test lint docs gpu-check soak

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

demo: $(VENV)/.installed
	$(BIN)/ft run examples/tickets.yaml --overwrite
	$(BIN)/ft chat runs/tickets --prompt "I was billed twice in March"

test: $(VENV)/.installed-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Offline, with whatever Python has ft's dependencies: make gpu-check CHECK_PYTHON=python3
# What matters most, in eight minutes: make gpu-check STAGES=quick. Only some stages: STAGES="tests 0.6B"
CHECK_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(CHECK_PYTHON) scripts/gpu_check.py $(STAGES)

soak: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.soak

docs: $(VENV)/.installed
	$(BIN)/python -m ft.recipes.reference > docs/recipe.md
	$(BIN)/python -m ft.tools.convert.tables docs/migrating.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) scripts/make_env.py $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) scripts/make_env.py $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[all,dev]'
	touch $(VENV)/.installed $@
