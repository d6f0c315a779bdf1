"""llama.cpp's programs and its converter, as the oracles for the GGUFs that safetfs makes."""

import atexit
import ctypes
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from .. import ROOT

LLAMA, CONVERTER = ROOT / "target/llama", ROOT / "target/llama-converter"


def program(name):
    return shutil.which(name, path=f"{LLAMA}/bin:{os.environ['PATH']}")


needs_llama = pytest.mark.skipif(not program("llama-quantize"), reason="needs llama.cpp")


def ggml():
    """`None` unless llama.cpp is installed."""
    library = LLAMA / "lib/libggml-base.so"
    return ctypes.CDLL(str(library)) if library.exists() else None


def llama(name, *words, **options):
    command = [program(f"llama-{name}"), *map(str, words)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


@functools.cache
def converter():
    """One process for all jobs, as it is slow to start. It ends when its input does."""
    command = [sys.executable, Path(__file__).with_name("converter.py"), CONVERTER]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def convert(folder, out, kind="bf16", pre_tokenizer=None):
    """The converter knows a pre-tokenizer by a hash of its vocabulary, so ours need a name."""
    job = [str(folder), str(out), kind, pre_tokenizer]
    print(json.dumps(job), file=converter().stdin, flush=True)
    error = json.loads(converter().stdout.readline())
    assert error is None, error
    return out


def quantize(source, kind, *options):
    out = source.with_name(f"{source.stem}-{kind}.gguf")
    llama("quantize", *options, source, out, kind, 1)
    return out


def tokens(file, text):
    with tempfile.NamedTemporaryFile() as prompt:
        Path(prompt.name).write_bytes(text.encode())
        return json.loads(llama("tokenize", "-m", file, "-f", prompt.name, "--ids", "--no-escape"))


def last_logits(file, text):
    """The tokens of a text, and the logits of the one that follows, all computed in F32."""
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-warmup"]
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--save-logits", "--logits-output-dir", folder]
        llama("debug", "-m", file, "-p", text, "-t", 1, "-c", 256, *exact, *saving)
        ids, logits = sorted(Path(folder).glob("*.bin"))
        assert ids.name.endswith("-tokens.bin")
        return np.fromfile(ids, np.int32).tolist(), np.fromfile(logits, np.float32)
