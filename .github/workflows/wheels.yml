name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { processor: x86-64, runner: ubuntu-24.04 }
          - { processor: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN"
      - run: scripts/dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.processor }}
          path: dist/
          if-no-files-found: error
