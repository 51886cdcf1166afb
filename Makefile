PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: help install demo bench test test-install lint format pins

help: ## Show this list
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 15

install: $(INSTALLED) ## Set up .venv, with Loopstop and its development tools

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Loopstop needs Python 3.11 or later: try make PYTHON=python3.11")'
	@echo "Installing into $(VENV). The first time takes a few minutes and about 1.3 GB."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: $(INSTALLED) ## Watch a small fleet finish or be stopped (ARGS=--once exits afterwards)
	@$(BIN)/loopstop demo $(ARGS)

test: $(INSTALLED) ## Run the tests
	$(BIN)/python -m pytest $(ARGS)

test-install: $(INSTALLED) ## Install from a wheel and from git, outside the checkout, and run each
	$(BIN)/python -m pytest -m install $(ARGS)

bench: $(INSTALLED) ## Measure the engine's time and memory per step
	$(BIN)/python benchmarks/engine.py

lint: $(INSTALLED) ## Run ruff, strict mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks examples
	$(BIN)/lint-imports

format: $(INSTALLED) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

pins: ## Write constraints.txt from what is installed in .venv
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt
