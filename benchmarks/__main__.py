import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from . import harness

SUITES = ["reads", "listing", "writes", "edits", "loading", "views", "remote", "containers"]

parser = argparse.ArgumentParser(prog="scripts/bench")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
harness.ROUNDS = arguments.rounds

print(f"{os.cpu_count()} cores, Linux {platform.release()}, median of {harness.ROUNDS} rounds")
for suite in arguments.suites or SUITES:
    # Not /tmp, which may be memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=harness.ROOT / "target") as scratch:
        importlib.import_module(f".{suite}", __package__).main(Path(scratch))
