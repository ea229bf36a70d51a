# Each target but gpu-check makes the environment that it needs, in .venv, from constraints.txt.

PYTHON ?= python3
BIN := .venv/bin

# INSTALLER=uv takes seconds where pip takes minutes, but reads none of pip's settings, such as a mirror.
INSTALLER ?= pip
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt

# The extra that suits the driver and the GPU: cuda, cuda12, or nothing.
CUDA_EXTRA := $(shell $(PYTHON) -B -m gpu_profiler.backends.cuda.driver 2>/dev/null)
# The stamps' names change with the pins, the driver and this folder's path, which .venv has built in.
PINS := $(firstword $(shell { cat constraints.txt pyproject.toml; pwd -P; echo $(CUDA_EXTRA); } | cksum))
FOR_USE := .venv/installed-$(PINS)
FOR_TESTS := $(FOR_USE)-dev
FOR_SLOW_TESTS := $(FOR_TESTS)-slow

# A discovery compiles no C if it measures nothing, or measures on a GPU.
SKIPS_C := $(or $(filter 0,$(BUDGET)),$(filter cuda,$(TARGET)),$(if $(filter cpu,$(TARGET)),,$(CUDA_EXTRA)))

.PHONY: discover test test-slow lint starter-rules cuda-compile gpu-check c-compiler
.NOTPARALLEL:

discover: $(if $(SKIPS_C),,c-compiler) $(FOR_USE)
	$(strip $(BIN)/fusemine discover $(MODELS) $(addprefix --target ,$(TARGET)) $(addprefix --budget ,$(BUDGET)))
	@if [ -t 0 ] && [ -t 1 ]; then echo; exec $(BIN)/fusemine review; fi

test: c-compiler $(FOR_TESTS)
	$(BIN)/pytest -n auto --dist worksteal

test-slow: c-compiler $(FOR_SLOW_TESTS)
	$(BIN)/pytest -n auto --dist worksteal -m slow

lint: $(FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

starter-rules: $(FOR_USE)
	$(BIN)/python -m discovery.starter data/labels/cpu.parquet data/rules/cpu.rules data/zoo
	$(BIN)/python -m discovery.starter data/labels/inductor_cpu.parquet data/rules/inductor_cpu.rules

cuda-compile: $(FOR_TESTS)
	$(BIN)/python -m benchmarks.kernels cuda-compile

# For a GPU host with no network: it installs nothing, and uses .venv only if that was finished.
gpu-check:
	$(if $(wildcard .venv/installed-*),$(BIN)/python,$(PYTHON)) -m fusemine.gpu_check \
		$(if $(OUT),--out "$(OUT)") $(addprefix --device ,$(DEVICE)) $(addprefix --budget ,$(BUDGET))

c-compiler:
	@for name in $${CC:-cc gcc clang}; do command -v "$$name" >/dev/null && exit 0; done; \
	echo "No C compiler was found (looked for $${CC:-cc, gcc and clang}). Install one:"; \
	echo "  Debian, Ubuntu:  sudo apt install build-essential"; \
	echo "  Fedora, RHEL:    sudo dnf install gcc gcc-c++"; \
	exit 1

$(FOR_USE): EXTRAS := $(if $(CUDA_EXTRA),[$(CUDA_EXTRA)])
$(FOR_USE):
	$(install)
	@touch $@

$(FOR_TESTS): EXTRAS := [dev,$(or $(CUDA_EXTRA),cupy)]
$(FOR_TESTS):
	$(install)
	@touch $(FOR_USE) $@

$(FOR_SLOW_TESTS): EXTRAS := [dev,torch,tvm,$(or $(CUDA_EXTRA),cupy)]
# Only pip's settings can offer PyTorch's CPU build. Any other comes with 3 GB of CUDA libraries.
$(FOR_SLOW_TESTS): WITH_PIP := torch
$(FOR_SLOW_TESTS):
	$(install)
	@touch $(FOR_USE) $(FOR_TESTS) $@

# An environment that was moved, or whose last install was cut short, is made afresh.
define install
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	echo "fusemine needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12"; exit 1; }
@if [ -e .venv/unfinished ] || ! $(BIN)/python -c '' 2>/dev/null || \
	! grep -qsF "$$(pwd -P)/.venv" $(BIN)/activate; then $(PYTHON) -m venv --clear .venv; fi
@touch .venv/unfinished && rm -f .venv/installed-*
@echo "Installing the pinned packages into .venv; this takes a few minutes, once."
$(if $(filter uv,$(INSTALLER)),$(PIP) --no-deps --no-compile uv $(WITH_PIP) && $(UV),$(PIP)) -e '.$(EXTRAS)'
@rm .venv/unfinished
endef
