# Every target sets up what it needs in .venv.
PYTHON ?= python3
# The version that the tests and the published figures use. The package itself allows a range.
TORCH ?= torch==2.13.0

# Here a failed build is an error, and not an install without the kernels.
export NTKIT_REQUIRE_NATIVE ?= 1

BIN := .venv/bin
NATIVE := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')

.PHONY: demo test test-all lint format bench bench-peers gpu-check release-check clean

demo: .venv/.built
	$(BIN)/ntkit spectrum --out ntkit-spectrum

# OpenMP's idle threads spin by default, which takes the cores from the other test processes.
PYTEST = PATH="$(CURDIR)/$(BIN):$$PATH" OMP_WAIT_POLICY=passive $(BIN)/python -m pytest \
    --numprocesses auto --maxprocesses 4 --dist loadfile

test: .venv/.built .venv/.tools
	$(PYTEST) -m "not slow" $(ARGS)

test-all: .venv/.built .venv/.tools
	$(PYTEST) $(ARGS)

bench: .venv/.built
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-peers: .venv/.built
	TORCH="$(TORCH)" PYTHON="$(PYTHON)" benchmarks/peers/install.sh
	$(BIN)/python benchmarks/peers/run.py $(ARGS)

# ARGS chooses among wheel, sdist, git and pure.
release-check:
	TORCH="$(TORCH)" PYTHON="$(PYTHON)" .ci/release-check $(ARGS)

# Not in .venv, which would need the network: $(PYTHON) has a torch for CUDA, and the build tools.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

lint: .venv/.built .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/cmake -S . -B build/warnings -G "Unix Makefiles" -DNTKIT_WERROR=ON -DNTKIT_NATIVE_TESTS=ON \
	    -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
	    -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)" --log-level=WARNING
	$(BIN)/cmake --build build/warnings --parallel 2 -- --quiet

format: .venv/.tools
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf build dist .venv

.venv/.base:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" scikit-build-core pybind11 cmake ninja
	touch $@

INSTALL = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation \
    --config-settings=build-dir=build/editable --editable

.venv/.built: .venv/.base pyproject.toml CMakeLists.txt $(shell find csrc -type f)
	$(INSTALL) .
	touch $@

.venv/.tools: .venv/.base pyproject.toml | .venv/.built
	$(INSTALL) ".[test,lint]"
	touch $@
