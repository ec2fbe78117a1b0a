name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # What must pass before a merge.
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          # PyPI's torch for Linux is a CUDA build of several gigabytes.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  # The tests of `make test` and `make test-slow`, without make.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint constraints.txt --requirement requirements-dev.txt
      - run: python -m pip install --constraint constraints.txt --no-deps timm
      - run: python -m pytest --numprocesses 2 -rs
