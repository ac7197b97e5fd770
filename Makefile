# Each target sets up what it needs. Pass options with ARGS, as in: make test ARGS="-k retry"

PYTHON ?= python3
VENV ?= .venv
# The tests mostly wait, so more of them run at once than a small machine has cores.
JOBS ?= 7
BIN := $(VENV)/bin

.PHONY: test demo lint chaos bench test-bench redis

test: $(VENV)/.has-test redis
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

demo: $(VENV)/.has-harness redis
	@$(BIN)/python -m examples.demo $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: $(VENV)/.has-chaos redis
	$(BIN)/python -m chaos $(ARGS)

bench: $(VENV)/.has-bench redis
	$(BIN)/python -m benchmarks $(ARGS)

test-bench: $(VENV)/.has-test redis
	$(BIN)/python -m pytest benchmarks $(ARGS)

redis:
	@scripts/ensure-redis

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "Python 3.10 or later is needed. Name one: make PYTHON=python3.12"; exit 1; }
	@echo "Making a virtual environment in $(VENV)"
	@$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	@echo "Installing the package and its '$*' dependencies into $(VENV)"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check 'pip>=25.1'
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable . --group $*
	@touch $@
