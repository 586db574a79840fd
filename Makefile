PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-unit test-with-ray test-without-ray test-unit-session test-cluster
.PHONY: lint wheel install pins

demo: $(INSTALLED)
	$(BIN)/vidray demo

# A pattern for the reasons for which a test may be skipped. CI accepts fewer.
ALLOWED_SKIPS ?= .
REPORTS := .pytest_cache/execution
# Each target writes which tests it collected and ran, and the check fails for any that none ran.
PYTEST = $(BIN)/pytest -q -p support.execution_report --execution-report=$(REPORTS)/$@.json
CHECK_REPORTS := $(BIN)/python -P tests/support/execution_report.py --allowed-skips='$(ALLOWED_SKIPS)'
SINGLE_THREADED := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
PYTEST_LOCAL = $(SINGLE_THREADED) $(PYTEST) tests --ignore=tests/cluster

# Without a bytecode cache, each of the tests' many processes would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

test-unit: $(INSTALLED)
	$(SINGLE_THREADED) $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal tests/unit

# Two sessions run at a time, since the tests that share Ray mostly wait for processes to start.
TEST_SESSIONS := test-with-ray test-without-ray test-unit-session
test: $(INSTALLED)
	rm -rf $(REPORTS)
	$(MAKE) --no-print-directory --keep-going -j2 $(TEST_SESSIONS)
	$(CHECK_REPORTS) $(TEST_SESSIONS:%=$(REPORTS)/%.json)

# This session collects every test, so the check finds any that no session selects.
test-with-ray: $(INSTALLED)
	$(PYTEST_LOCAL) -m shares_ray

test-without-ray: $(INSTALLED)
	$(PYTEST_LOCAL) --ignore=tests/unit -m 'not shares_ray'

test-unit-session: $(INSTALLED)
	$(SINGLE_THREADED) $(PYTEST) tests/unit

# Linux only. The nodes run in a network namespace without external connectivity.
test-cluster: wheel
	unshare $(if $(filter 0,$(shell id -u)),,--map-root-user) --net $(PYTEST) tests/cluster
	$(CHECK_REPORTS) $(REPORTS)/$@.json

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(INSTALLED)
	$(BIN)/python -m build --wheel

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vidray needs Python 3.11 or newer. Name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Run after changing a dependency and installing it.
pins:
	$(BIN)/pip freeze --exclude-editable > constraints.txt
