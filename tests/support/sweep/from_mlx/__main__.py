"""Find the model types that come back whole from mlx-lm, and remake the fixtures of its models."""

import argparse
import logging
import warnings

import transformers

from support import ROOT
from support.sweep.from_mlx.fixtures import make_fixtures
from support.sweep.from_mlx.model_types import whole_types

TYPES = ROOT / "src/edit/dequantize/mlx_types.txt"


def main():
    argparse.ArgumentParser(prog="scripts/sweep-mlx", description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    types = sorted(set(whole_types()))
    if not types:
        raise SystemExit("no type came back whole, so the command itself may be broken")
    TYPES.write_text("".join(f"{it}\n" for it in types))
    make_fixtures()


if __name__ == "__main__":
    main()
