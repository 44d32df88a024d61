PYTHON ?= python3
VENV ?= .venv
FROM ?= wheel or sdist or git
BIN := $(VENV)/bin

.PHONY: demo test test-long test-installs lint

demo: $(VENV)/.installed-envs
	$(BIN)/streamtrain demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not long and not install"

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m long

test-installs: $(VENV)/.installed-dev
	$(BIN)/pytest -m install -k "$(FROM)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
