import argparse
import importlib
import os
import platform
import shutil
import tempfile
from pathlib import Path

from . import harness

SUITES = ["reads", "listing", "writes", "edits", "loading", "views", "remote", "containers"]
SUITES += ["composing", "layouts", "ranks", "llama_cpp", "uploads", "stock_loaders"]
#: These have `CASES`, and their `main` takes those to run.
WITH_CASES = ["dequantizing", "merging", "compressing"]
SUITES += WITH_CASES
#: For those, whose peers are slow.
FEWER_ROUNDS = 3

parser = argparse.ArgumentParser(prog="scripts/bench")
parser.add_argument(
    "suites",
    nargs="*",
    metavar="SUITE",
    help=f"{', '.join(SUITES)}; or some cases, as in dequantizing:fp8,gptq or merging:lora",
)
parser.add_argument("--rounds", type=int, help=f"{harness.ROUNDS}, or {FEWER_ROUNDS} if slow")
parser.add_argument("--keep", action="store_true", help="leave the inputs in target/, to profile")
parser.add_argument("--trial", action="store_true", help=f"tiny inputs: {', '.join(WITH_CASES)}")
arguments = parser.parse_args()
rounds, harness.IS_TRIAL = arguments.rounds or harness.ROUNDS, arguments.trial

chosen = []
for word in arguments.suites or SUITES:
    suite, _, listed = word.partition(":")
    if suite not in SUITES:
        parser.error(f"no such suite: {suite}")
    cases = listed.split(",") if listed else []
    known = importlib.import_module(f".{suite}", __package__).CASES if suite in WITH_CASES else []
    if unknown := [case for case in cases if case not in known]:
        parser.error(f"{suite} has no case {unknown[0]}; it has {', '.join(known) or 'none'}")
    chosen.append((suite, cases or list(known)))

print(f"{os.cpu_count()} cores, Linux {platform.release()}")
for suite, cases in chosen:
    harness.ROUNDS = arguments.rounds or (FEWER_ROUNDS if suite in WITH_CASES else rounds)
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
