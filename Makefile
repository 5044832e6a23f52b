# Every target sets up what it needs in .venv, at the versions in requirements.lock.
PYTHON ?= python3
VENV ?= .venv
# KerasNLP needs TensorFlow and an older Keras, so it has an environment and a lock of its own.
KERAS_NLP_VENV ?= $(VENV)-keras-nlp
# The cuda extra is large and slows JAX's start, so it is kept apart unless there is a GPU.
CUDA_VENV ?= $(VENV)-cuda
# On a GPU, PyTorch and JAX each bring their own CUDA libraries.
TORCH_VENV ?= $(VENV)-torch
# llama.cpp judges the GGUF exports. It comes from conda-forge, by micromamba.
LLAMA_CPP ?= $(VENV)-llama-cpp
export KERASFT_TEST_LLAMA_CPP := $(abspath $(LLAMA_CPP))/bin
# Extra arguments for pytest or the benchmark.
ARGS ?=
# A package index with PyTorch's CPU build. Without one, Linux gets the larger CUDA build.
TORCH_INDEX ?=

BIN := $(VENV)/bin
# It notes which lines of the package run, for `make coverage`.
PYTEST = $(BIN)/python -m slipcover --source kerasft --json --out $(VENV)/$@.json -m pytest
WORKERS := -n 2 --dist worksteal
# Between them these train, resume and export, and use each dependency and attention kernel.
FRESH_TESTS := tests/test_examples.py tests/stored tests/test_private_keras.py tests/formats/test_t5x.py
FRESH_TESTS += tests/ops/test_attention.py
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
INSTALL := $(BIN)/python $(PIP_INSTALL) -c requirements.lock
LOCK := $(BIN)/uv pip compile pyproject.toml --universal --python-version 3.11 \
	--no-header --no-annotate --quiet

HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1)
ON_GPU := $(if $(HAS_GPU),$(CUDA_VENV),$(VENV))

.PHONY: demo environments test test-slow coverage test-exhaustive test-fresh test-installs test-compiled compile-gpu test-gpu parity keras-nlp lint bench bench-gpu bench-memory bench-linear-attention bench-quantized bench-dpo bench-pretrain bench-preparing bench-resuming bench-harness bench-streaming bench-pictures lock

demo: $(VENV)/core.done
	$(BIN)/kerasft demo

environments: $(VENV)/parity.done $(KERAS_NLP_VENV)/test.done $(CUDA_VENV)/test.done $(LLAMA_CPP)/done

test: $(VENV)/test.done
	$(PYTEST) $(WORKERS) -m "not slow and not exhaustive" $(ARGS)

test-slow: $(VENV)/test.done
	$(PYTEST) $(WORKERS) -m "slow and not exhaustive" $(ARGS)

coverage: $(VENV)/test.done
	$(BIN)/python -m slipcover --merge $(VENV)/test.json $(VENV)/test-slow.json --skip-covered --missing-width 40 --out $(VENV)/coverage.json

test-exhaustive: $(VENV)/parity.done $(LLAMA_CPP)/done $(VENV)/uv.done
	$(BIN)/pytest $(WORKERS) -m exhaustive $(ARGS)
	$(BIN)/pytest $(WORKERS) -m exhaustive tests/parity $(ARGS)
	$(BIN)/pytest -m exhaustive tests/installs $(ARGS)

test-installs: $(VENV)/test.done $(VENV)/uv.done
	$(BIN)/pytest $(WORKERS) -m "not exhaustive" tests/installs $(ARGS)

test-compiled: $(CUDA_VENV)/test.done
	$(CUDA_VENV)/bin/pytest $(WORKERS) -m "not exhaustive" tests/compiled $(ARGS)

compile-gpu: $(CUDA_VENV)/test.done
	$(CUDA_VENV)/bin/pytest $(WORKERS) -rP tests/compiled $(ARGS)

test-fresh: $(foreach python,3.11 3.12 3.13,fresh-$(python)-highest fresh-$(python)-lowest-direct)

# As in fresh-3.12-highest. It ignores the locks, and installs a wheel. `kerasft env` comes before
# pytest is installed, which could supply a package that kerasft forgot.
fresh-%: FRESH = $(VENV)-fresh/$*
fresh-%: VERSION = $(firstword $(subst -, ,$*))
fresh-%: $(VENV)/uv.done
	$(BIN)/uv venv --quiet --clear --python $(VERSION) $(FRESH)
	$(BIN)/uv pip install --quiet --python $(FRESH) --resolution $(*:$(VERSION)-%=%) --refresh .
	JAX_PLATFORMS=cpu $(FRESH)/bin/kerasft env
	$(BIN)/uv pip install --quiet --python $(FRESH) hypothesis pytest pytest-xdist
	$(FRESH)/bin/pytest $(WORKERS) $(FRESH_TESTS) $(ARGS)

test-gpu: $(ON_GPU)/test.done
	KERASFT_TEST_GPU=$(HAS_GPU) $(ON_GPU)/bin/pytest -m gpu -rs tests/gpu $(ARGS)

parity: $(VENV)/parity.done $(LLAMA_CPP)/done
	$(BIN)/pytest $(WORKERS) -m "not exhaustive" tests/parity $(ARGS)

keras-nlp: $(KERAS_NLP_VENV)/test.done
	$(KERAS_NLP_VENV)/bin/pytest $(WORKERS) tests/keras_nlp $(ARGS)

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(if $(DATA),environments)
	$(if $(DATA),,$(error Give the folder of gsm8k_train.jsonl and oasst_preferences.jsonl as DATA=))
	$(BIN)/python -m benchmarks.speed --data "$(DATA)" --keras-nlp $(KERAS_NLP_VENV)/bin/python $(ARGS)

bench-gpu: $(ON_GPU)/test.done $(if $(HAS_GPU),$(TORCH_VENV)/peft.done)
	$(ON_GPU)/bin/python -m benchmarks.gpu --torch $(TORCH_VENV)/bin/python $(ARGS)

bench-memory: $(VENV)/core.done
	$(BIN)/python -m benchmarks.memory

bench-linear-attention: $(VENV)/parity.done
	$(BIN)/python -m benchmarks.linear_attention

bench-quantized: $(if $(DATA),$(VENV)/parity.done)
	$(if $(DATA),,$(error Give prompts and completions, as in: make bench-quantized DATA=gsm8k_train.jsonl))
	$(BIN)/python -m benchmarks.quantization --data "$(DATA)" $(ARGS)
	$(BIN)/python -m benchmarks.training_in_8_bits --data "$(DATA)" $(ARGS)
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.releases

bench-dpo: $(VENV)/core.done
	$(BIN)/python -m benchmarks.preferences --data "$(DATA)" $(ARGS)

bench-pretrain: $(VENV)/parity.done
	$(BIN)/python -m benchmarks.pretraining --data "$(DATA)"

bench-preparing: $(VENV)/parity.done
	$(BIN)/python -m benchmarks.preparing $(ARGS)

bench-resuming: $(VENV)/core.done
	$(BIN)/python -m benchmarks.resuming $(ARGS)

bench-harness: $(VENV)/parity.done
	$(BIN)/python -m benchmarks.harness --data "$(DATA)" $(ARGS)

bench-streaming: $(VENV)/core.done
	$(BIN)/python -m benchmarks.streaming --text "$(DATA)" $(ARGS)

bench-pictures: $(VENV)/parity.done
	$(BIN)/python -m benchmarks.pictures $(ARGS)

lock: $(VENV)/uv.done
	$(LOCK) --extra cuda --extra tpu --extra test --extra parity --output-file requirements.lock
	$(LOCK) --extra keras-nlp --extra test --output-file requirements-keras-nlp.lock

$(VENV)/core.done: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	@echo "Installing kerasft into $(VENV)"
	$(INSTALL) -e .
	touch $@

$(VENV)/test.done: $(VENV)/core.done
	$(INSTALL) -e ".[test]"
	touch $@

$(VENV)/uv.done: $(VENV)/core.done
	$(INSTALL) uv
	touch $@

$(CUDA_VENV)/test.done: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python $(PIP_INSTALL) -c requirements.lock \
		-e ".[cuda]" hypothesis pytest pytest-xdist
	touch $@

$(TORCH_VENV)/peft.done: requirements.lock
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python $(PIP_INSTALL) -c requirements.lock torch transformers peft
	touch $@

$(LLAMA_CPP)/done:
	micromamba create --yes --quiet --prefix $(abspath $(LLAMA_CPP)) --channel conda-forge "llama.cpp=9222=cpu*"
	touch $@

$(VENV)/parity.done: $(VENV)/test.done
	$(INSTALL) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch
	$(INSTALL) -e ".[parity]"
	touch $@

$(KERAS_NLP_VENV)/test.done: pyproject.toml requirements-keras-nlp.lock
	$(PYTHON) -m venv $(KERAS_NLP_VENV)
	$(KERAS_NLP_VENV)/bin/python $(PIP_INSTALL) -c requirements-keras-nlp.lock \
		-e ".[keras-nlp,tensorboard]" hypothesis pytest pytest-xdist
	touch $@
