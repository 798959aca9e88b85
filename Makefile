PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test test-full lint bench

demo: $(VENV)/.has-bench
	$(BIN)/tvm-ext bench resnet18 --rounds 3

test: lint
	tools/system-packages
	$(PYTEST)

test-full: lint $(VENV)/.has-full
	tools/system-packages --full
	$(PYTEST) -m "full or not full"

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The peers come without their dependencies, which would bring in telemetry and gigabytes more.
bench: $(VENV)/.has-bench
	$(BIN)/pip install --quiet --no-deps openvino MNN ncnn pnnx
	$(BIN)/python benchmarks/models.py --chart docs/speed.svg

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV) || { tools/system-packages && $(PYTHON) -m venv --clear $(VENV); }

$(VENV)/.has-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
