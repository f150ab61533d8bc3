PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint benchmarks-setup gpu

run: .venv/core
	$(BIN)/rltrain $(ARGS)

test: .venv/dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks-setup: .venv/dev
	$(BIN)/pip install -q --no-compile -c constraints.txt -r benchmarks/requirements.txt

gpu: benchmarks-setup
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu_speed.py $(ARGS)

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e .
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[all,dev]"
	touch $@
