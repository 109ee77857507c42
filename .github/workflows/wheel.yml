name: wheel

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v4
      - run: dnf install -y clang lld
      - run: PATH="/opt/python/cp311-cp311/bin:$PATH" .ci/wheel
      - name: Check that the wheel is under 100 MB
        run: test "$(stat --format %s dist/*.whl)" -lt 100000000
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  try:
    needs: build
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python }}-slim # which has no compiler
    strategy:
      matrix:
        include:
          - { python: "3.11", torch: "torch==2.8.*" }
          - { python: "3.13", torch: "torch" }
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: pip install "${{ matrix.torch }}" ./*.whl
      - run: python -m gemmsmith info && python -m gemmsmith demo

  release:
    needs: try
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
