PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin

.PHONY: demo test lint families bench

demo: .venv/base
	@$(BIN)/ct2stream generate "$(MODEL)" --chat --max-tokens 120 \
		"Why is the sky blue?" \
		"Write a short poem about rain." \
		"How do I boil an egg?" \
		"What is a Python generator?"

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ct2stream

families: .venv/dev
	$(BIN)/python converters/check_families.py

bench: .venv/dev
	$(BIN)/python -m benchmarks.serving

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	@touch $@ .venv/base
