name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --component clippy,rustfmt --target aarch64-apple-darwin
      - run: .ci/run

  # Only what needs no mount.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN"
      - run: cargo build --locked --all-targets
      - run: cargo test --locked
      - name: Test the command and the Python module
        run: |
          . scripts/setup.sh
          need_python test
          maturin develop --locked --uv
          pytest -m "not linux and not slow" tests/commands/test_diff.py tests/edits/test_edits.py \
            tests/python/test_{checkpoint,containers,fancy_indexing,reading,saving}.py
