PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install install-dev demo test test-bounds test-clients lint docs gpu-check soak

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

demo: $(VENV)/.installed
	$(BIN)/ft run examples/tickets.yaml output=runs/demo --overwrite
	$(BIN)/ft chat runs/demo --prompt "I was billed twice in March"

test: $(VENV)/.installed-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

# A few tests under the lowest versions that pyproject.toml allows, and with the `tasks` extra.
# The newer Hub client's plugin for pytest would not load there.
test-bounds: $(VENV)/oldest $(VENV)/tasks
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/oldest:$(abspath $(VENV))/tasks $(BIN)/pytest --quiet \
		"tests/engine/test_pictures.py::test_three_steps_equal_plain_transformers[gemma4-all]" \
		tests/engine/model/test_unusual.py::test_a_linear_layer_with_a_forward_of_its_own_is_left_out \
		tests/engine/model/test_unusual.py::test_vllm_is_sent_the_checkpoints_own_tensors \
		tests/tools/test_deciding.py::test_tasks_go_through_the_harness

# `ft serve` through instructor, LangChain and OpenAI's Agents SDK. Without those, `make test` skips these tests.
test-clients: $(VENV)/clients
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/clients $(BIN)/pytest --quiet tests/tools/test_clients.py

$(VENV)/oldest $(VENV)/tasks $(VENV)/clients: $(VENV)/.installed-dev
	rm -rf $@
	$(BIN)/python scripts/other_libraries.py $(@F) $@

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
