name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`; .ci/run finds the other by name.
          python-version: |
            3.14
            3.11
      - run: .ci/run

  # All of what .ci/run only samples.
  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", target: test-oldest }
          - { python: "3.14", target: test-versions }
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}

  # The native engine on the other systems, with their own compiler and with Zig's.
  native:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
        compiler: ["", "python -m ziglang cc"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    env:
      CC: ${{ matrix.compiler }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --editable ".[scipy,zig]" hypothesis mpmath pytest
      - run: >-
          python -m pytest -q
          tests/program/engines/native/test_engine.py
          tests/program/engines/native/test_library.py
          tests/program/engines/native/test_lower.py
          tests/rules/special/test_kernels.py
