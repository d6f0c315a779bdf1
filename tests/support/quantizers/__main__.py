"""Remakes the quantized fixtures, and beside each what its library dequantizes it to."""

import argparse
import importlib
import shutil

import torch

from .. import QUANTIZED
from . import SCHEMES, conv1d
from .common import save_tensors


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/make-quantized", description=__doc__)
    parser.add_argument("schemes", nargs="*", help=f"any of {', '.join(SCHEMES)}; default: all")
    schemes = parser.parse_args().schemes or SCHEMES
    if unknown := sorted(set(schemes) - set(SCHEMES)):
        parser.error(f"no such scheme: {', '.join(unknown)}")
    for scheme in schemes:
        library = importlib.import_module(f".{scheme}", __package__)
        for name, make in library.CASES.items():
            folder = QUANTIZED / name
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            expected = library.dequantize(folder, torch.float32)
            if name.endswith("-conv1d"):
                expected = conv1d.as_plain(expected)
            save_tensors(expected, QUANTIZED / f"{name}.expected.safetensors")
            print("made", name, flush=True)


if __name__ == "__main__":
    main()
