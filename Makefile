# Each target sets up what it needs, in $(VENV).

VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.xsp-installed
DEMO_RUN := runs/demo
TOOLS := .venv-tools
ACTIONLINT_VERSION := 1.7.12
ACTIONLINT ?= $(TOOLS)/actionlint-$(ACTIONLINT_VERSION)/bin/actionlint

# What `make wheelhouse` bundles for, and where it writes.
ARCH ?= $(shell uname -m)
FOR_PYTHON ?= 3.11
DIST ?= dist

# The tests start hundreds of processes, and each would compile xsp anew.
unexport PYTHONDONTWRITEBYTECODE

# MindSpore has no build for Python 3.13 or later.
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))
PYTHON ?= $(shell for python in python3 python3.12 python3.11 python3.10; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)

# The recipe for FOLDER/bin/pip.
define new-venv
$(if $(PYTHON),,$(error No Python from 3.10 to 3.12 was found. Name one: make PYTHON=/path/to/python))
$(PYTHON) -m venv $(@:/bin/pip=)
endef

.PHONY: help setup demo test test-long test-packaging test-layouts test-random test-kills quick lint format wheelhouse

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

setup: $(INSTALLED) ## Install xsp, both frameworks and the development tools

demo: setup ## Fine-tune SmolLM2-135M-Instruct on two CPU ranks, or on XSP_BACKEND
	rm -rf $(DEMO_RUN)
	XSP_BACKEND=$${XSP_BACKEND:-torch-cpu} $(BIN)/xsp train examples/demo.yaml output.dir=$(DEMO_RUN)

test: lint test-npu ## Run the linters and the test suite
	$(BIN)/python -m pytest -m "not (long or packaging)"

test-long: setup ## Run the rest of the test matrices, the tests on a real model, and the slowest examples
	$(BIN)/python -m pytest -m long

test-packaging: setup ## Install xsp from git, from wheelhouses, and with its oldest and newest dependencies
	$(BIN)/python -m pytest -m packaging

test-layouts: setup ## Run every family under every layout and option
	XSP_TEST_EXHAUSTIVE=1 $(BIN)/python -m pytest --timeout=0 tests/models/test_layouts.py \
		tests/models/test_family_layouts.py tests/models/test_family_configs.py tests/objectives/test_losses.py

test-random: setup ## Run 200 jobs with random layouts, families and options
	XSP_TEST_DRAWS=$${XSP_TEST_DRAWS:-0:200} $(BIN)/python -m pytest tests/models/test_random_layouts.py

test-kills: setup ## Kill a random rank at a random moment 50 times, with blocking and with async saves
	$(BIN)/python -m tests.checkpoint.kills 50
	$(BIN)/python -m tests.checkpoint.kills 50 output.async_save=true

quick: lint ## Run the linters and the tests that are not marked slow
	$(BIN)/python -m pytest -m "not (slow or long or packaging)"

lint: setup $(ACTIONLINT) ## Check style, types, the import layers, and the workflows
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(ACTIONLINT)

format: setup ## Format the code, and apply ruff's fixes
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

wheelhouse: $(TOOLS)/.installed ## Bundle xsp for an offline machine: ARCH=aarch64 FOR_PYTHON=3.10
	$(TOOLS)/bin/python scripts/wheelhouse.py --arch $(ARCH) --python $(FOR_PYTHON) --into $(DIST)

$(BIN)/pip $(TOOLS)/bin/pip:
	$(new-venv)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[torch,mindspore,dev]"
	touch $@

$(TOOLS)/.installed: constraints.txt | $(TOOLS)/bin/pip
	$(TOOLS)/bin/pip install --constraint constraints.txt py-rattler uv
	touch $@

$(TOOLS)/actionlint-%/bin/actionlint: | $(TOOLS)/.installed
	rm -rf $(TOOLS)/actionlint-$*
	$(TOOLS)/bin/python scripts/conda_forge.py $(TOOLS)/actionlint-$* actionlint==$*

include ci.mk tests/vendor/npu.mk
include benchmarks/bench.mk
