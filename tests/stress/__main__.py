import argparse
import tempfile
from pathlib import Path

from . import concurrency, indexing, limits, scale

PARTS = {
    "scale": scale.main,
    "limits": limits.main,
    "indexing": indexing.main,
    "concurrency": concurrency.main,
}

parser = argparse.ArgumentParser(prog="scripts/stress")
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--quick", action="store_true", help="small sizes, and no verdict on time")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")
for part in arguments.parts or PARTS:
    with tempfile.TemporaryDirectory(prefix="safetfs-stress-") as scratch:
        PARTS[part](Path(scratch), arguments.quick)
print("\nstress: all passed")
