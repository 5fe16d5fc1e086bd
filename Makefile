PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test gpu lint lab

install: .venv/installed

# TORCH picks a build of torch to install first, as in: make test TORCH=torch==2.13.0
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/pip install --quiet '$(TORCH)')
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/grugkit demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Needs no network. To use an environment that is there already: make gpu BIN=its/bin
gpu: $(if $(filter .venv/bin,$(BIN)),install)
	$(BIN)/python -m pytest -m gpu tests/decoding/test_gpu.py
	PYTHONPATH=.:$$PYTHONPATH $(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: install
	$(BIN)/jupyter lab notebooks
