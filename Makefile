# `make demo` and `make test` do all the set-up, in .venv and build/.
PYTHON ?= python3
# ON, OFF, or AUTO: build the GPU kernels if there are a driver and a fitting nvcc.
SPARRING_CUDA ?= AUTO
SPARRING_WERROR ?= OFF
SPARRING_TESTS := OFF

BUILD := build/main
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2
AVAILABLE_ISAS := sed -n 's/^CPU sets available: *//p'
# The sets beyond avx512 differ from it in these alone.
LAYER_TESTS := tests/python/linear/test_linear.py tests/python/blocks
NATIVE = $(shell find include src tests/cpp examples/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo docs test sanitize sanitized-build install lint lint-python lint-native format

# TEXT=FILE trains on your own text.
demo: install
	$(BIN)/python examples/hmm_demo.py $(if $(TEXT),"$(TEXT)")

test: SPARRING_TESTS := ON
test: install
	@set -e; info=$$($(BIN)/sparring info); echo "$$info"; \
	$(PYTEST) -m glue; \
	isas=$$(echo "$$info" | $(AVAILABLE_ISAS)); test -n "$$isas"; \
	for isa in $$isas; do \
	  echo "== CPU, $$isa"; \
	  case $$isa in avx512_*|amx) SPARRING_CPU_ISA=$$isa $(PYTEST) -m "not glue" --device=cpu $(LAYER_TESTS); continue;; esac; \
	  SPARRING_CPU_ISA=$$isa ctest --test-dir $(BUILD) --output-on-failure --no-tests=error; \
	  SPARRING_CPU_ISA=$$isa $(PYTEST) -m "not glue" --device=cpu; \
	done; \
	if ! echo "$$info" | grep -q '^CUDA path: *none'; then \
	  echo "== GPU"; $(PYTEST) -m "not glue" --device=cuda; \
	  echo "== GPU, portable kernels"; SPARRING_CUDA_PATH=portable $(PYTEST) -m "not glue" --device=cuda; \
	else echo "== The GPU tests did not run: $$(echo "$$info" | grep '^CUDA path')"; \
	fi

# The C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer, on every CPU path.
sanitize: sanitized-build
	set -e; isas=$$(build/sanitized/tests/cpp/list_cpu_isas); test -n "$$isas"; for isa in $$isas; do \
	  UBSAN_OPTIONS=halt_on_error=1 SPARRING_CPU_ISA=$$isa build/sanitized/tests/cpp/sparring_tests --gtest_brief=1; \
	done

sanitized-build:
	cmake -S . -B build/sanitized -G Ninja -DSPARRING_CUDA=OFF -DSPARRING_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  "-DCMAKE_CXX_FLAGS=-g1 -fsanitize=address,undefined"
	cmake --build build/sanitized --target sparring_tests list_cpu_isas

install: .venv/dev.ready
	@echo "Building Sparring. The first build takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --no-deps . --config-settings=build-dir=$(BUILD) \
	  $(foreach name,SPARRING_CUDA SPARRING_TESTS SPARRING_WERROR,--config-settings=cmake.define.$(name)=$($(name)))
	$(BIN)/pip install --quiet --no-build-isolation --no-deps ./compat/genbmm

# The tables and the plot, from benchmarks/*.json.
docs: install
	$(BIN)/python benchmarks/render.py

lint: lint-python lint-native

lint-python: .venv/lint.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Needs the compile commands of `make test`.
lint-native: .venv/lint.ready
	$(BIN)/python .ci/includes.py
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python .ci/tidy.py $(BUILD)

format: .venv/lint.ready
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(NATIVE)

.venv/%.ready: requirements-%.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r $<
	touch $@
