PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
PYTEST_FLAGS ?= -q -n 2 --dist loadfile

.PHONY: demo test lint test-matrix test-oldest test-newest test-paddle test-packages

demo: $(VENV)/.demo
	$(BIN)/qregistry generate HuggingFaceTB/SmolLM2-135M-Instruct --quantization wint4 --prompt "The capital of France is"

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.demo: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e '.[torch$(if $(shell command -v nvidia-smi),$(comma)cuda)]'
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip show -q paddlepaddle-gpu 2>/dev/null || $(BIN)/pip install -q 'paddlepaddle>=3.3'
	$(BIN)/pip install -q -e '.[torch,paddle,onnx,diffusers,dev$(if $(filter Linux,$(shell uname)),$(comma)cuda)]'
	touch $@

comma := ,

# Each environment of the matrix: what it installs, and what it tests.
oldest_PACKAGES := '$(TORCH)' triton==3.6.0 transformers==5.17.0 -e '.[torch,cuda]'
newest_PACKAGES := --upgrade '$(TORCH)' triton transformers -e '.[torch,cuda]'
paddle_PACKAGES := paddlepaddle -e '.[paddleformers]'

test-matrix: test-oldest test-newest test-paddle test-packages

test-oldest test-newest test-paddle: test-%:
	$(PYTHON) -m venv $(VENV)-$*
	$(VENV)-$*/bin/pip install -q $($*_PACKAGES) pytest pytest-xdist hypothesis scipy
	OMP_NUM_THREADS=1 $(VENV)-$*/bin/pytest $(PYTEST_FLAGS)

# A wheel and a git install, each running the main job from outside the checkout.
test-packages: $(VENV)/.dev
	PYTHON=$(PYTHON) TORCH='$(TORCH)' BUILD=$(abspath $(BIN))/python tests/check_packages.sh
