PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
PYTEST_FLAGS ?= -q -n 2 --dist loadfile
MATRIX := test-oldest test-pinned test-newest test-paddle

.PHONY: demo test test-slow test-architectures test-gpu lint test-matrix $(MATRIX) test-packages test-vllm

demo: $(VENV)/.demo
	printf '%s\n' "What is the capital of France?" "And of Italy?" "And of Japan?" \
		| $(BIN)/qregistry chat HuggingFaceTB/SmolLM2-135M-Instruct --quantization wint4
	@echo "To chat yourself: $(BIN)/qregistry chat HuggingFaceTB/SmolLM2-135M-Instruct -q wint4"

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m 'not slow'

# Every example of the manual is among them.
test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m slow

# `test` takes only a sample of them.
test-architectures: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) tests/architectures --all-architectures

# On the GPU if there is one, and else on the simulated one, which needs a C compiler.
test-gpu: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_FLAGS) -m gpu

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

# Each environment of the matrix. torch's CUDA build pins one Triton (3.7.1 for torch 2.13), so
# pip must be given another in a call of its own.
oldest_PACKAGES := '$(TORCH)' transformers==5.17.0 peft compressed-tensors -e '.[torch,cuda]'
oldest_TRITON := triton==3.6.0
pinned_PACKAGES := '$(TORCH)' -e '.[torch,cuda]'
pinned_TRITON := triton==3.7.1
newest_PACKAGES := --upgrade '$(TORCH)' transformers -e '.[torch,cuda]'
newest_TRITON := --upgrade triton
paddle_PACKAGES := paddlepaddle -e '.[paddleformers,cuda]'
paddle_TRITON := $(oldest_TRITON)  # CI runs this one, and the newest in `test`

test-matrix: $(MATRIX) test-packages

$(MATRIX): test-%:
	$(PYTHON) -m venv $(VENV)-$*
	$(VENV)-$*/bin/pip install -q $($*_PACKAGES) pytest pytest-xdist hypothesis scipy
	$(VENV)-$*/bin/pip install -q --no-warn-conflicts $($*_TRITON)
	OMP_NUM_THREADS=1 $(VENV)-$*/bin/pytest $(PYTEST_FLAGS)
	OMP_NUM_THREADS=1 $(VENV)-$*/bin/pytest $(PYTEST_FLAGS) -m gpu

# A wheel and a git install, each running the main job from outside the checkout.
test-packages: $(VENV)/.dev
	PYTHON=$(PYTHON) TORCH='$(TORCH)' BUILD=$(abspath $(BIN))/python tests/check_packages.sh

# vLLM pins other releases than ours, so it has an environment of its own. Its makers' wheel is
# built for GPUs: it goes in without what only they need, and the tests supply the CPU's operators.
VLLM ?= vllm==0.33.0
VLLM_VENV ?= $(VENV)-vllm

test-vllm: $(VLLM_VENV)/.ready
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/pytest -q -n 2 --dist worksteal tests/backends/vllm

$(VLLM_VENV)/.ready: pyproject.toml setup.py tests/backends/vllm/requirements.py
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install -q --no-deps '$(VLLM)'
	$(VLLM_VENV)/bin/python tests/backends/vllm/requirements.py > $(VLLM_VENV)/requirements.txt
	$(VLLM_VENV)/bin/pip install -q --no-warn-conflicts '$(TORCH)' -r $(VLLM_VENV)/requirements.txt \
		-e '.[torch,cuda]' peft pytest pytest-xdist
	$(VLLM_VENV)/bin/pip install -q --no-deps ./examples/plugin
	touch $@
