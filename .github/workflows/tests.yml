name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  lifetimes-and-diagnosis:
    strategy:
      fail-fast: false
      matrix:
        # The macOS runner is Apple Silicon.
        os: [macos-15, ubuntu-latest]
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
        mlx: [mlx]
        include:
          - { os: macos-15, python: "3.11", mlx: "mlx==0.32.4" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install -e . hypothesis ipython pytest pytest-xdist "${{ matrix.mlx }}"
      - run: pytest @.ci/core-tests
