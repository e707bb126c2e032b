PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint docs

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/ft run examples/tickets.yaml --overwrite
	$(BIN)/python examples/ask.py runs/tickets "I was billed twice in March" "Nobody delivered my order"

test: $(VENV)/.installed-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m ft.recipes.reference > docs/recipe.md

$(VENV)/.installed: pyproject.toml
	$(PYTHON) scripts/make_env.py $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[all,dev]'
	touch $@
