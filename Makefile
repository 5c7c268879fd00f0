PYTHON ?= python3
CONFIG ?= configs/quickstart.toml
BIN := .venv/bin

.PHONY: run test

# make run CONFIG=configs/sentiment.toml ARGS="--seed 1"
run: .venv/requirements.txt
	@exec $(BIN)/python run.py $(CONFIG) $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A copy of each requirements file records that it is installed.
.venv/requirements-dev.txt: .venv/requirements.txt
.venv/%.txt: %.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	cp $< $@
