PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CUDA is built only for a GPU that is present.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo yes)
export JAXDNN_CUDA ?= $(if $(GPU),ON,OFF)

SOURCES := pyproject.toml CMakeLists.txt $(shell find cc jaxdnn -type f -not -name '*.pyc')
QUICK := not slow and not exhaustive

.PHONY: demo test test-slow test-gpu test-exhaustive test-sanitized lint check-cuda clean

demo: $(VENV)/.has-examples
	$(BIN)/python examples/train_digits.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto -m "$(QUICK)"

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest -q -n auto -m slow

test-gpu: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 16 --require-gpu -m "not exhaustive"

test-exhaustive: $(VENV)/.has-test
	$(BIN)/pytest -q -m exhaustive
	$(BIN)/pytest -q -n auto --maxprocesses 16 --every-sample tests/test_opinfo.py

# The CPU kernels under AddressSanitizer and UBSan, which must be loaded before Python starts.
test-sanitized: $(VENV)/.has-test
	JAXDNN_CUDA=OFF JAXDNN_SANITIZE=ON $(BIN)/pip install -q --no-deps --upgrade \
	    --target build/sanitized/site -Cbuild-dir=build/sanitized/objects .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(CURDIR)/build/sanitized/site \
	    $(BIN)/pytest -q -n auto -m "$(QUICK)" -k "native and not sharded and not transforms"

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find cc -type f | xargs $(BIN)/clang-format --dry-run --Werror

# Builds a wheel with the CUDA module, which needs nvcc but no GPU.
check-cuda: | $(VENV)
	JAXDNN_CUDA=ON JAXDNN_CUDA_ARCHITECTURES=90 $(BIN)/pip wheel -q --no-deps -w dist \
	    -Cbuild-dir=build/cuda .

clean:
	rm -rf build dist $(VENV)

$(VENV):
	$(PYTHON) -m venv $@
	$(BIN)/pip install -q --upgrade pip $(if $(GPU),"jax[cuda13]")

$(VENV)/.has-%: $(SOURCES) | $(VENV)
	$(BIN)/pip install -q ".[$*]"
	touch $@
