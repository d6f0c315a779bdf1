"""Benchmarks. Run them with scripts/bench."""

import sys
from pathlib import Path

# They share the servers in tests/support.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
