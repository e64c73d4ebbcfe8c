name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        # The macOS runner is Apple Silicon.
        os: [macos-15, ubuntu-24.04]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install "cibuildwheel>=4,<5" && cibuildwheel
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl

  tests:
    needs: wheels
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04]
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
        mlx: [mlx]
        include:
          - { os: macos-15, python: "3.11", mlx: "mlx==0.32.4" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse
      - name: Install the wheel
        env:
          MLX: ${{ matrix.mlx }}
          PYTHON: ${{ matrix.python }}
        run: |
          wheel=$(ls wheelhouse/*-"cp${PYTHON/./}"-*.whl)
          pip install "$wheel" "$MLX" hypothesis ipython pytest pytest-xdist
          # Some tests start a Python in the checkout, which then needs the probe too.
          unzip "$wheel" '*.so'
      - run: pyarray doctor
      - if: ${{ !cancelled() }}
        run: pytest --ignore=tests/extras --ignore=tests/docs -m "not once and not model"

  everything-on-apple-silicon:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python3 -m venv .venv && .venv/bin/pip install -q -e ".[dev]" && .venv/bin/pytest
