PYTHON ?= python3
VENV ?= .venv
FROM ?= wheel or sdist or git
BIN := $(VENV)/bin
# The tests of `serve` use openpi's own client. It pins an older NumPy, so its dependencies are in `dev`.
OPENPI := openpi-client==0.1.2

# Python compiles only the modules that it imports, and once. pip would compile several times as many.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: dev demo test test-long test-installs lint

dev: $(VENV)/.installed-dev

demo: $(VENV)/.installed-envs
	$(BIN)/streamtrain demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not long and not install"

# Three processes keep two cores busy, since many of these tests wait for a timeout.
test-long: $(VENV)/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal -m long

test-installs: $(VENV)/.installed-dev
	$(BIN)/pytest tests/test_installs.py -k "$(FROM)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps $(OPENPI))
	$(BIN)/python -c "import streamtrain.models"
	touch $@
