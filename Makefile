PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q paddlepaddle -e '.[torch,paddle,cuda,onnx,diffusers,dev]'
	touch $@

test: $(VENV)/.installed
	$(BIN)/pytest -q
