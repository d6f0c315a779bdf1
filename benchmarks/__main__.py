import argparse
import importlib
import os
import platform
import shutil
import tempfile
from pathlib import Path

from . import harness

SUITES = ["reads", "listing", "writes", "edits", "loading", "views", "remote", "containers"]
SUITES += ["layouts", "ranks", "llama_cpp", "uploads", "stock_loaders"]
#: These have `CASES`, and their `main` takes those to run.
WITH_CASES = ["dequantizing", "merging", "compressing"]
SUITES += WITH_CASES
#: These are for tuning the code, and run only if they are named.
FOR_TUNING = ["blocks", "composing"]

parser = argparse.ArgumentParser(prog="scripts/bench")
parser.add_argument(
    "suites",
    nargs="*",
    metavar="SUITE",
    help=f"{', '.join(SUITES + FOR_TUNING)}; or some cases, as in dequantizing:fp8,gptq",
)
parser.add_argument("--rounds", type=int, default=harness.ROUNDS, help="%(default)s by default")
parser.add_argument("--keep", action="store_true", help="leave the inputs in target/, to profile")
parser.add_argument("--trial", action="store_true", help=f"tiny inputs: {', '.join(WITH_CASES)}")
arguments = parser.parse_args()
harness.ROUNDS, harness.IS_TRIAL = arguments.rounds, arguments.trial

chosen = []
for word in arguments.suites or SUITES:
    suite, _, listed = word.partition(":")
    if suite not in SUITES + FOR_TUNING:
        parser.error(f"no such suite: {suite}")
    cases = listed.split(",") if listed else []
    known = importlib.import_module(f".{suite}", __package__).CASES if suite in WITH_CASES else []
    if unknown := [case for case in cases if case not in known]:
        parser.error(f"{suite} has no case {unknown[0]}; it has {', '.join(known) or 'none'}")
    chosen.append((suite, cases or list(known)))

print(f"{os.cpu_count()} cores, Linux {platform.release()}")
for suite, cases in chosen:
    print(f"\n{suite}: median of {harness.ROUNDS} rounds")
    # Not /tmp, which may be memory.
    scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=harness.ROOT / "target"))
    try:
        importlib.import_module(f".{suite}", __package__).main(scratch, *cases)
    finally:
        if arguments.keep:
            print(f"\nKept {scratch}")
        else:
            shutil.rmtree(scratch)
