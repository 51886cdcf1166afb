PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Tests start hundreds of Pythons, which would each compile every module anew.
unexport PYTHONDONTWRITEBYTECODE
UV := $(BIN)/uv --quiet

FRAMEWORKS := common crewai strands
ENVIRONMENTS := $(VENV)/environments
PROGRAMS := $(ENVIRONMENTS)/programs
LOWEST := $(ENVIRONMENTS)/lowest
TESTS_crewai := $(wildcard tests/frameworks/test_crewai*.py)
TESTS_strands := $(wildcard tests/frameworks/test_strands*.py)
TESTS_common := $(filter-out $(TESTS_crewai) $(TESTS_strands),$(wildcard tests/frameworks/test_*.py))
TESTS_lowest := tests/frameworks/test_openai_client.py tests/frameworks/test_anthropic_client.py \
	-k 'not tool_runner and not example and not second_session'
BENCHMARKS ?= ingest kill_latency loop_latency engine patterns sessions history storage agent

.PHONY: help install demo bench bench-phoenix test test-browser test-fleet test-limits test-faults test-store test-cluster test-api test-install test-frameworks test-node test-lowest lint format pins

help: ## Show this list
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 18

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
	$(BIN)/python -m pytest -n 3 $(ARGS)

test-browser: $(INSTALLED) ## Drive the dashboard in Chromium, and fail if there is none
	LOOPSTOP_NEEDS_BROWSER=1 $(BIN)/python -m pytest -m browser $(ARGS)

test-fleet: $(INSTALLED) ## Drill the kill switch and the fleet's limits on real agent processes
	$(BIN)/python -m pytest -n 3 -m fleet $(ARGS)

test-limits: $(INSTALLED) ## Send a server poisonous spans, and bombs under a memory cap
	$(BIN)/python -m pytest -m limits $(ARGS)

test-faults: $(INSTALLED) ## Crash a real server, stall its store and fill its disk
	$(BIN)/python -m pytest -n 2 -m faults tests/faults $(ARGS)

test-store: $(INSTALLED) ## Delete, back up and restore, and run the storage tests over HTTP (or on TEST_CLICKHOUSE)
	$(BIN)/python -m pytest -n 2 -m store $(ARGS)

test-cluster: $(INSTALLED) $(PROGRAMS)/.installed ## Run several servers on three NATS nodes, kill some, and check the compose file
	@.ci/need nats-server
	PROGRAMS=$(abspath $(PROGRAMS))/bin $(BIN)/python -m pytest -m cluster tests/cluster $(ARGS)

# Debian's builds of these two are too old for the compose file.
$(PROGRAMS)/.installed: | $(INSTALLED)
	@command -v micromamba > /dev/null || { echo "This needs micromamba, to install docker-compose and nginx."; exit 1; }
	@micromamba create --quiet --yes --prefix $(abspath $(PROGRAMS)) --channel conda-forge docker-compose nginx
	@touch $@

test-api: $(INSTALLED) ## Send the server thousands of requests made from its OpenAPI document
	$(BIN)/python -m pytest -m fuzz $(ARGS)

test-install: $(INSTALLED) ## Install from a wheel and from git, outside the checkout, and run each
	$(BIN)/python -m pytest -m install $(ARGS)

test-frameworks: $(FRAMEWORKS:%=test-frameworks-%) ## Run real frameworks, each set in an environment of its own

test-frameworks-%: $(ENVIRONMENTS)/%/.installed
	SERVER_PYTHON=$(abspath $(BIN))/python $(ENVIRONMENTS)/$*/bin/python -m pytest -n 2 $(TESTS_$*) $(ARGS)

.PRECIOUS: $(ENVIRONMENTS)/%/.installed
$(ENVIRONMENTS)/%/.installed: $(INSTALLED) constraints/%.txt
	@$(UV) venv --clear --python $(BIN)/python $(@D)
	@$(UV) pip install --python $(@D) --constraints constraints/$*.txt --group $* --editable .
	@touch $@

test-node: $(INSTALLED) ## Run the Node example against a real server (needs Node 20.6 or later)
	@cd examples/node && npm install --loglevel=error --no-package-lock --ignore-scripts --no-audit --no-fund
	$(BIN)/python -m pytest -m node tests/end_to_end/test_node.py $(ARGS)

test-lowest: $(INSTALLED) ## Run the agent's library on the lowest versions that its install allows
	@$(UV) venv --clear --python $(BIN)/python $(LOWEST)
	@$(UV) pip install --python $(LOWEST) --resolution lowest-direct --editable '.[openai,anthropic]'
	@$(UV) pip freeze --python $(LOWEST) --exclude-editable --no-config > $(LOWEST)/held.txt
	@$(UV) pip install --python $(LOWEST) --constraints $(LOWEST)/held.txt --group harness
	SERVER_PYTHON=$(abspath $(BIN))/python $(LOWEST)/bin/python -m pytest -n 2 $(TESTS_lowest) $(ARGS)

bench: $(INSTALLED) ## Run each benchmark in turn, on a machine with nothing else to do (BENCHMARKS=ingest for one)
	for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py $(ARGS) || exit; done

bench-phoenix: $(INSTALLED) ## Compare the cost of a span with arize-phoenix's, in an environment of its own
	@$(UV) venv --allow-existing --python $(BIN)/python $(ENVIRONMENTS)/phoenix
	@$(UV) pip install --python $(ENVIRONMENTS)/phoenix --group phoenix
	$(BIN)/python benchmarks/against_phoenix.py $(ENVIRONMENTS)/phoenix/bin/python

lint: $(INSTALLED) ## Run ruff, strict mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks
	$(BIN)/mypy examples/agent.py examples/scripted.py
	$(BIN)/lint-imports

format: $(INSTALLED) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

pins: ## Write constraints.txt from .venv, and resolve those of the frameworks
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt
	for name in $(FRAMEWORKS); do \
		$(UV) pip compile pyproject.toml --group $$name --no-header --no-annotate -o constraints/$$name.txt; \
	done
