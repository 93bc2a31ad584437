# Every target sets up what it needs, in .venv.
PYTHON ?= python3
# Tests need torch but no GPU. Name your vendor's build here for `make test-gpu`.
# The last torch for Intel Macs is too old, so the tests that need it skip there.
INTEL_MAC := $(shell $(PYTHON) -c "import platform as p; print(p.system(), p.machine())" | grep -x 'Darwin x86_64')
TORCH ?= $(if $(INTEL_MAC),,torch==2.13.0)
BIN := .venv/bin
# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Where a package's newest release has no wheel, an older one is better than compiling it.
PIP := $(BIN)/python -m pip install --quiet --prefer-binary
OPENCL := $(shell find src tests -name '*.cl')
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)

.PHONY: demo check test lint test-gpu test-install test-windows check-shaders cross-compile
.PHONY: compile-opencl test-faiss-programs test-programs
.PHONY: compile-newest-triton compile-intel sanitize sanitize-gpu soak

demo: .venv/installed
	$(BIN)/surefoot demo

# The quick tests: the layers' rules, the docs, and each part that starts few processes.
QUICK := tests/test_architecture.py tests/test_docs.py tests/gpu_common tests/storage
QUICK += tests/conformance tests/index/test_changes.py tests/index/test_bad_input.py
QUICK += tests/devices/test_selection.py tests/devices/test_toy_backend.py
QUICK += tests/product/test_matmul_rules.py tests/loops/test_tracer.py tests/scaling/test_division.py

check: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(QUICK) -k "not interpreter and not lavapipe and not opencl"

test: .venv/tools
	.ci/system-packages
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(wildcard csrc/*.h csrc/*.cpp csrc/*/* tests/*/*.cpp) $(OPENCL)
	.ci/lint-workflows

test-gpu: .venv/tools
	$(BIN)/python -m pytest -m gpu

test-install:
	PYTHON=$(PYTHON) .ci/check-install

test-windows: .venv-cross/tools
	.ci/test-windows $(ARGS)

check-shaders: .venv/tools
	.ci/check-shaders

cross-compile: .venv-cross/tools
	.ci/system-packages clang cmake make g++
	.venv-cross/bin/python tests/native/cross_compile.py $(ARGS)

compile-opencl: .venv/tools
	.ci/system-packages clang-19 intel-opencl-icd
	$(BIN)/python tests/opencl/vendor_compilers.py

test-faiss-programs: .venv/tools
	.ci/test-faiss-programs $(ARGS)

test-programs: .venv/tools
	SUREFOOT_ALL_PROGRAMS=1 $(BIN)/python -m pytest tests/loops/test_programs.py

compile-newest-triton: .venv/tools
	.ci/compile-newest-triton

# Intel's Triton replaces the usual one, so it gets an environment of its own.
compile-intel:
	$(PYTHON) -m venv .venv-intel
	.venv-intel/bin/python -m pip install --quiet numpy platformdirs psutil setuptools $(TORCH)
	.venv-intel/bin/python -m pip uninstall --quiet --yes triton
	.venv-intel/bin/python -m pip install --quiet triton-xpu==3.3.0b1
	PYTHONPATH=src .venv-intel/bin/python tests/triton/compile_kernels.py intel

sanitize:
	for checks in address,undefined thread; do \
	  cmake -S tests/native -B build/$$checks -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	    -DCMAKE_CXX_FLAGS="-O1 -fsanitize=$$checks -fno-sanitize-recover=all" && \
	  cmake --build build/$$checks --parallel 2 && build/$$checks/self_test && \
	  build/$$checks/bits_test && build/$$checks/pruning_test || exit 1; \
	done

# Without torch's cache, each tensor has bounds of its own.
sanitize-gpu: .venv/tools
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(BIN)/python tests/triton/launch_kernels.py || exit 1; \
	done

soak: .venv/tools
	$(BIN)/python tests/soak.py $(DEVICE)

.venv/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/tools: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[test,lint,triton]' $(TORCH)
	touch $@ .venv/installed

.venv-cross/tools: Makefile
	$(PYTHON) -m venv .venv-cross
	.venv-cross/bin/python -m pip install --quiet ziglang==0.17.1 nanobind scikit-build-core uv
	touch $@
