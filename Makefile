# Every target sets up what it needs in .venv, at the versions in requirements.lock.
PYTHON ?= python3
VENV ?= .venv
# Extra arguments for pytest or the benchmark.
ARGS ?=
# A package index with PyTorch's CPU build. Without one, Linux gets the larger CUDA build.
TORCH_INDEX ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.lock

HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1)
ON_GPU := $(VENV)/$(if $(HAS_GPU),cuda,test).done

.PHONY: demo test test-slow test-gpu parity lint bench bench-gpu bench-memory bench-preparing bench-resuming lock

demo: $(VENV)/core.done
	$(BIN)/kerasft demo

test: $(VENV)/test.done
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/test.done
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

test-gpu: $(ON_GPU)
	KERASFT_TEST_GPU=$(HAS_GPU) $(BIN)/pytest -m gpu -rs tests/gpu $(ARGS)

parity: $(VENV)/parity.done
	$(BIN)/pytest -n 2 tests/parity $(ARGS)

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(if $(DATA),$(VENV)/parity.done)
	$(if $(DATA),,$(error Give prompts and completions, as in: make bench DATA=gsm8k_train.jsonl))
	$(BIN)/python benchmarks/sft.py --data "$(DATA)" $(ARGS)

bench-gpu: $(ON_GPU)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench-memory: $(VENV)/core.done
	$(BIN)/python -m benchmarks.memory

bench-preparing: $(VENV)/parity.done
	$(BIN)/python -m benchmarks.preparing $(ARGS)

bench-resuming: $(VENV)/core.done
	$(BIN)/python -m benchmarks.resuming $(ARGS)

lock: $(VENV)/core.done
	$(INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(VENV)/core.done: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	@echo "Installing kerasft into $(VENV)"
	$(INSTALL) -e .
	touch $@

$(VENV)/test.done: $(VENV)/core.done
	$(INSTALL) -e ".[test]"
	touch $@

$(VENV)/cuda.done: $(VENV)/test.done
	$(INSTALL) -e ".[cuda]"
	touch $@

$(VENV)/parity.done: $(VENV)/test.done
	$(INSTALL) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch
	$(INSTALL) -e ".[parity]"
	touch $@
