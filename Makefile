PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint lab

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

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: install
	$(BIN)/jupyter lab notebooks
