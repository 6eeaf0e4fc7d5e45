PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that the tests and benchmarks are run on. The package itself takes any from 2.7.1.
TORCH ?= torch==2.13.0
DEMO ?= runs/demo
# Two workers of one thread each; the tests of threading set their own counts.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --ignore tests/ascend --ignore tests/vllm -n 2 --dist loadfile
CPP_SOURCES = $(shell find benchmarks kernels tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-slow test-ascend test-vllm ascend-headers lint format bench bench-vllm

demo: $(VENV)/.installed
	$(BIN)/mamba2-npu finetune demo --output-dir $(DEMO)
	$(BIN)/mamba2-npu generate $(DEMO) --prompt "The for statement" --echo --max-new-tokens 400 --temperature 0.7 --seed 0

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# TORCH_NPU=2.9.0 runs it on that release of torch_npu, with the torch that belongs to it.
test-ascend:
	tests/ascend/run $(ARGS)

test-vllm:
	tests/vllm/run

ascend-headers: $(VENV)/.dev
	$(BIN)/python -m tests.ascend.headers

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Werror kernels/cpu/*.cpp \
		-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_SOURCES)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-vllm:
	"$$(tests/vllm/make-venv)/bin/python" -m benchmarks.vllm $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py $(wildcard kernels/cpu/*) | $(BIN)/python
	$(BIN)/pip install --quiet "$(TORCH)"
	MAMBA2_NPU_REQUIRE_NATIVE=1 $(BIN)/pip install --quiet --editable ".[finetune,serve]"
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
