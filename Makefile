PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-full test-oldest gpu lint notebooks lab wheel

install: .venv/installed

# TORCH picks a build of torch to install first, as in: make test TORCH=torch==2.13.0
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/pip install --quiet '$(TORCH)')
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/grugkit demo

# The workers share the cores, so threads of their own would only fight over them.
test: install
	OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false $(BIN)/pytest --numprocesses 2 --dist worksteal

# The same tests with more random draws, and the manual's examples on all their data, whose printed figures are compared.
test-full:
	GRUGKIT_FULL_SIZE=1 $(MAKE) test

OLDEST_TESTS ?= tests/decoding tests/compatibility tests/backends/test_contract.py tests/backends/test_loading.py

# The decoding tests under the oldest transformers that pyproject.toml allows.
test-oldest: .venv-oldest/installed
	PYTHONPATH=$(CURDIR)/.venv-oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist.plugin --numprocesses 2 \
		-m "not hub" -k "not [ray]" --ignore tests/decoding/test_mock_gpus.py \
		$(OLDEST_TESTS)

.venv-oldest/installed: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv-oldest \
		'transformers==5.14.0' 'tokenizers==0.22.*' 'huggingface_hub<2' httpx httpcore
	touch $@

# Needs no network. To use an environment that is there already: make gpu BIN=its/bin
gpu: $(if $(filter .venv/bin,$(BIN)),install)
	$(BIN)/python -m pytest -m gpu tests/decoding
	PYTHONPATH=.:$$PYTHONPATH $(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: install
	$(BIN)/python -m build --wheel

# Run the notebooks again, and save their output. The one on servers uses llama-server at $SERVER, if that is set.
notebooks: install
	$(BIN)/python tests/saved_notebooks.py

lab: install
	$(BIN)/jupyter lab notebooks
