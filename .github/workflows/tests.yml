name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # whose packages have the clang that .ci/run asks for
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run

  versions:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", packages: "torch==2.8.* transformers==5.7.*" }
          - { python: "3.13", packages: "torch transformers compressed-tensors" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        env:
          PACKAGES: ${{ matrix.packages }}
        run: xargs pip install -e . pytest pytest-xdist accelerate peft onnx onnxruntime matplotlib pyelftools <<< "$PACKAGES"
      # The kernels depend on neither torch nor transformers, and the other job tests them.
      - run: pytest --numprocesses auto --dist loadfile --ignore tests/kernels
