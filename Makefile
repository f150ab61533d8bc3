PYTHON ?= python3
BIN := .venv/bin

OLDEST ?= .venv-oldest

.PHONY: run test test-oldest lint benchmarks-setup field-setup gpu

run: .venv/core
	$(BIN)/rltrain $(ARGS)

test: .venv/dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# The same tests, on the lowest version of each dependency that pyproject.toml allows.
test-oldest: $(OLDEST)/installed
	PYTHONDONTWRITEBYTECODE= $(OLDEST)/bin/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports

benchmarks-setup: .venv/dev
	$(BIN)/pip install -q --no-compile -c constraints.txt -r benchmarks/requirements.txt

# Third-party envs go in a folder of their own, since some of their dependencies would downgrade Gymnasium.
field-setup: .venv/dev
	$(BIN)/pip install -q --no-compile --no-deps --upgrade --target .venv/field/site-packages \
		-r benchmarks/field-requirements.txt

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

$(OLDEST)/installed: pyproject.toml | .venv/dev
	$(BIN)/uv venv -q --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install -q --python $(OLDEST) --resolution lowest-direct -e ".[all,test]"
	touch $@
