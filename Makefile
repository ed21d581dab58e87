# Each target does its own set-up, in .venv and build/dev. It needs a C++20 compiler and Python 3.10 or later.
#
#   make demo    runs every family on the best device at hand, beside a plain copy
#   make test    runs the C++ and Python tests, which are also test-cpp and test-python; -j2 runs them side by side
#   make bench   checks and times every operation beside its peers; BENCH_ARGS=--help lists the options
#   make wheel   builds a manylinux wheel for PYTHON and every supported GPU, in dist/; it needs micromamba
#   make lint    runs the formatters and linters; it needs clang-format and clang-tidy 22
#   make format  applies the formatters
#
# The CUDA back end is built for the GPUs that are present, if nvcc is on PATH. CUDAARCHS overrides that:
# `make test CUDAARCHS='80-real;90'` builds it with no GPU, and `make test CUDAARCHS=` leaves it out.

PYTHON ?= python3
VENV ?= .venv
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

ifeq ($(origin CUDAARCHS),undefined)
CUDAARCHS := $(shell command -v nvcc >/dev/null && nvidia-smi --query-gpu=compute_cap --format=csv,noheader \
  2>/dev/null | awk '$$1 + 0 >= 8 { print $$1 * 10 "-real" }' | sort -u | paste -sd ';' -)
endif

BUILD := build/dev
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
CUDA_OPTIONS := $(if $(CUDAARCHS),-DEAVES_CUDA=ON '-DCMAKE_CUDA_ARCHITECTURES=$(CUDAARCHS)',-DEAVES_CUDA=OFF)
CCACHE := $(shell command -v ccache)
CXX_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

.PHONY: demo test test-cpp test-python bench wheel lint format configure configure-python python clean

demo: configure
	$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target demo
	$(BUILD)/examples/demo

test: test-cpp test-python

test-cpp: python
	$(BIN)/cmake --build $(BUILD) -j $(JOBS)
	$(BIN)/ctest --preset dev -j $(JOBS)

# Threads that spin while they wait would starve whatever runs beside them.
test-python: python $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/pytest

bench: python $(VENV)/.bench
	$(BIN)/python bench/run.py $(BENCH_ARGS)

wheel:
	packaging/wheel.sh $(PYTHON)

lint: configure-python $(VENV)/.test $(VENV)/.bench $(VENV)/.lint
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python .ci/tidy.py $(BUILD) --clang-tidy $(CLANG_TIDY) --jobs $(JOBS)

format: $(VENV)/.lint
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build $(VENV)

configure-python: PYTHON_OPTIONS := -DEAVES_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
configure configure-python: $(VENV)/.tools
	$(BIN)/cmake --preset dev --log-level=NOTICE $(CUDA_OPTIONS) $(PYTHON_OPTIONS) \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) -DCMAKE_CUDA_COMPILER_LAUNCHER=$(CCACHE)

# Afterwards the environment's Python imports eaves from the build tree.
python: configure-python
	$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target eaves_python
	echo $(abspath $(BUILD))/python > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/eaves.pth"

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip 'cmake>=3.25' ninja 'nanobind>=2.9'
	touch $@

# pip installs an extra only along with its package, so it gets one with nothing compiled.
$(VENV)/.test $(VENV)/.bench $(VENV)/.lint: $(VENV)/.%: pyproject.toml $(VENV)/.tools
	$(BIN)/pip install --quiet --no-compile --config-settings wheel.cmake=false '.[$*]'
	$(BIN)/pip uninstall --quiet --yes eaves
	touch $@
