# Builds and checks the sdist and the wheels, and keeps them as artifacts. It publishes nothing.
# It has been linted with actionlint, and has not been run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - run: pipx run twine check --strict dist/*
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      # A module of CUDA 12 also runs on CUDA 13's drivers. NVIDIA's wheels have no nvcc 12.
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-root-path: /tmp/mamba
          environment-name: cuda
          create-args: --channel conda-forge cuda-nvcc-impl cuda-version=12.9
      # pyproject.toml has its settings. On Linux it runs auditwheel, and on macOS delocate.
      - uses: pypa/cibuildwheel@v3.2.1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
