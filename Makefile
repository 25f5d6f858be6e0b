PYTHON ?= python3
NEWEST ?= 3.15
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
UV := $(BIN)/uv
LOCK := requirements.lock
# Several engines run at once, and OpenMP's idle threads would spin on the cores that they need.
PYTEST := OMP_WAIT_POLICY=passive python -m pytest -n auto --maxprocesses 4 --dist worksteal
# The files of these tests, in whichever folders they are.
tests = $(foreach name,$1,$(or $(shell find tests -name test_$(name).py),$(error No test_$(name).py)))
# These need only the `server` and `test` extras.
QUICK := $(call tests,\
	agents chat cli constraints documented documents encoder engine_facts exit histories packaging page_routes parser \
	prompt_files protocols replacing reply rules schemas sentences serve server sse stored streams \
	structured sync tables terminal_chat testing text tokenizers tool_grammar) \
	-k "not cut_at_any_token"
# These compare results with the engine's or with transformers', and run unaccelerated too.
EXACT := $(call tests,\
	direct encoder_conversion languages references rule_references)
NATIVE := ct2stream/native
CPP := $(wildcard $(NATIVE)/*.cc $(NATIVE)/*.h)
LIBRARY := $(shell $(PYTHON) -c "import runpy; print(runpy.run_path('$(NATIVE)/build.py')['LIBRARY'].name)")
SANITIZERS := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
# With it, each of the many processes that the tests start would compile transformers anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: native demo test test-plain test-sanitized test-oldest test-newest lint lint-native families lock bench

demo: .venv/base native
	@$(BIN)/ct2stream generate "$(MODEL)" --chat --max-tokens 120 \
		"Why is the sky blue?" \
		"Write a short poem about rain." \
		"How do I boil an egg?" \
		"What is a Python generator?"

test: .venv/dev $(if $(ARGS),,.venv/models) native
	. $(BIN)/activate && $(PYTEST) $(ARGS)

test-plain: .venv/dev
	. $(BIN)/activate && CT2STREAM_NATIVE=0 $(PYTEST) $(EXACT) $(ARGS)

# The sanitizers must be loaded before Python. With no cache of freed buffers, they see each one go.
# Of the two tests left out, one measures memory, and the other's long prompt would take minutes.
test-sanitized: .venv/dev .venv/sanitized.so
	. $(BIN)/activate && SANITIZED_ACCELERATOR=$(CURDIR)/.venv/sanitized.so \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 CT2_CPU_ALLOCATOR_CACHE_MB=0 \
		$(PYTEST) --capture=sys tests/native/test_native.py tests/native/test_native_attention.py \
		tests/native/test_native_linear.py tests/continuous/test_continuous.py \
		-k "not native_memory and not overtake_a_long_one" $(ARGS)

# The oldest tokenizers would otherwise print a warning at every fork.
test-oldest: export TOKENIZERS_PARALLELISM := false
test-oldest: $(UV)
	$(UV) venv -q --clear --python $(BIN)/python .venv-oldest
	$(UV) pip install -q --python .venv-oldest --resolution lowest-direct -e '.[server,test]'
	. .venv-oldest/bin/activate && AT_FLOORS=1 CT2STREAM_NATIVE=0 $(PYTEST) $(QUICK) $(ARGS)

# It takes that Python from PATH, else from conda-forge if micromamba is there, else uv downloads it.
test-newest: export PATH := $(PATH):$(CURDIR)/.venv-python/bin
test-newest: $(UV)
	$(UV) python find $(NEWEST) >/dev/null 2>&1 || ! command -v micromamba >/dev/null || \
		micromamba create -q -y -p ./.venv-python -c conda-forge python=$(NEWEST)
	$(UV) venv -q --clear --python $(NEWEST) .venv-newest
	$(UV) pip install -q --python .venv-newest -e '.[server,test]'
	. .venv-newest/bin/activate && $(PYTEST) $(QUICK) $(ARGS)

lint: .venv/dev lint-native
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict ct2stream
	$(BIN)/mypy --strict tests/typed_program.py

lint-native: .venv/dev
	$(BIN)/clang-format --dry-run --Werror $(CPP) tests/native/*.h
	$(BIN)/python -m tests.native.support | xargs -L 1 -P 2 $(BIN)/clang-tidy --quiet

families: .venv/dev native
	$(BIN)/python converters/check_families.py

lock: $(UV)
	$(UV) pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' -o $(LOCK) $(ARGS)

bench: .venv/dev native
	$(BIN)/python -m benchmarks.serving $(ARGS)
	$(BIN)/python -m benchmarks.chat $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(UV): | $(BIN)/python
	$(BIN)/pip install -q -c $(LOCK) uv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	@touch $@

# Installing compiles the accelerator, so this is for sources that have changed since. Where it
# cannot be compiled, everything runs without it.
native:
	@test -e $(NATIVE)/$(LIBRARY) || $(BIN)/python $(NATIVE)/build.py || true

.venv/sanitized.so: $(CPP) $(NATIVE)/build.py | .venv/dev
	$(BIN)/python -c "from ct2stream.native.build import *; build(Path('$@'), '$(SANITIZERS)'.split())"

.venv/models: tests/hub_models.py | .venv/dev
	$(BIN)/python -m tests.hub_models
	@touch $@

# uv is much the quicker, but only pip heeds the settings that point it at a CPU build of torch.
.venv/dev: pyproject.toml $(LOCK) | $(UV)
	$(BIN)/pip install -q --no-compile --no-deps -c $(LOCK) torch
	$(UV) pip install -q --python .venv -c $(LOCK) -e '.[dev]'
	@touch $@ .venv/base
