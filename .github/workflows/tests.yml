name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: python -m pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu --no-deps
      - run: python -m pip install -c constraints.txt -e ".[all,test]"
      - run: rltrain trainer.total_steps=2000
      - run: python -m pytest -n auto --dist worksteal

  make:
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test-oldest]
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install torch without CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu --no-deps
      - run: make ${{ matrix.target }}
        env:
          UV_TORCH_BACKEND: cpu
