# `make demo`, `make test` and `make lint` each set up what they need in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of what is installed is never imported, so compile on first use, and keep the result.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
TEST_EXTRAS := test,s3,hdfs,heif,excel,coco,urls,examples

.PHONY: demo test lint tools frameworks

demo: $(VENV)/.package
	$(BIN)/imgparquet demo

# `make test MARKS=` runs every test. Some are skipped until `make tools frameworks` has run.
MARKS ?= not slow and not service
test: $(VENV)/.test
	$(BIN)/pytest -n 2 -ra -m "$(MARKS)" $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tools:
	PYTHON=$(PYTHON) .ci/install-tools

frameworks: $(VENV)/.frameworks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$(TEST_EXTRAS)]'
	touch $@

$(VENV)/.lint: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[lint]'
	touch $@

$(VENV)/.frameworks: Makefile | $(BIN)/python
	$(INSTALL) torch==2.13.0 tensorflow-cpu lightning accelerate transformers
	touch $@
