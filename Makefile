PYTHON ?= python3
CONFIG ?= configs/quickstart.toml
BIN := .venv/bin

# An earlier release put this start-up hook into .venv. It imports a folder that is gone.
$(shell rm -f .venv/lib/*/site-packages/flatgrpo-checkout.pth)

.PHONY: run test test-cpu test-gpu types setup imports docs

# make run CONFIG=configs/sentiment.toml ARGS="--seed 1"
run: .venv/requirements.txt
	@exec $(BIN)/python run.py $(CONFIG) $(ARGS)

setup: .venv/requirements.txt

test: imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m compileall -q -x '\.venv|outputs' . # the tests start hundreds of processes
	$(MAKE) -j2 test-cpu types test-gpu # side by side, since many tests wait for other processes

types: .venv/requirements-dev.txt
	$(BIN)/mypy

test-cpu: .venv/requirements-dev.txt
	$(BIN)/pytest -n 2 --dist worksteal -m "not cuda"

# The tests of the CUDA paths: on a GPU if torch sees one, and otherwise on a simulated one, which needs g++.
test-gpu: .venv/requirements-dev.txt
	if $(BIN)/python -c "import torch; exit(not torch.cuda.is_available())"; then $(BIN)/pytest -m cuda; else \
		$(MAKE) .venv/libfakecuda.so && FAKE_CUDA=h100 PYTHONPATH=tests/startup $(BIN)/pytest -m cuda; fi

.venv/libfakecuda.so: tests/fakecuda/backend.cpp .venv/requirements.txt
	tests/fakecuda/build.sh $(BIN)/python

docs: .venv/requirements.txt
	PYTHONPATH=. $(BIN)/python tests/settings_page.py > docs/configuration.md

# Which file may import which: the contracts are in pyproject.toml.
imports: .venv/requirements-dev.txt
	$(BIN)/lint-imports --no-cache --no-logo

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A copy of each requirements file records that it is installed.
.venv/requirements-dev.txt: .venv/requirements.txt
.venv/%.txt: %.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	cp $< $@
