"""What the tests share. This file has builders of checkpoints, and ways to run the command.

The benchmarks and scripts/gpu-check import it on their way to the servers, so at the top it may
import only the standard library and safetensors.
"""

import json
import os
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from safetensors import deserialize, safe_open

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("SAFETFS", ROOT / "target/debug/safetfs"))
EXAMPLE = ROOT / "examples/tiny.safetensors"
QUANTIZED = ROOT / "tests/fixtures/quantized"
GPT2, RESNET = "openai-community/gpt2", "timm/resnet18.a1_in1k"
DISTIL = "distilbert/distilgpt2"
BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
BITS |= dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0"], 8)
BITS |= dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8)
BITS |= dict.fromkeys(["I16", "U16", "F16", "BF16"], 16)
BITS |= dict.fromkeys(["I32", "U32", "F32"], 32)
BITS |= dict.fromkeys(["C64", "F64", "I64", "U64"], 64)


def run(*words, code=0, text=True, prefix=(), **options):
    command = [*map(str, prefix), BINARY, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=text, timeout=120, **options)
    assert code is None or done.returncode == code, done.stderr
    assert "internal error" not in str(done.stderr)
    return done


def python(script, *words, **options):
    command = [sys.executable, "-c", "if True:" + script, *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shell(script, cwd=None, timeout=240):
    path = f"{BINARY.parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=cwd,
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def info(source, *options):
    return json.loads(run("info", source, "--json", *options).stdout)


def diff(*words, code=1):
    return json.loads(run("diff", *words, "--json", code=code).stdout)


def status(mount):
    return json.loads(run("status", mount, "--json", code=None).stdout)["mounts"][0]


def mounts_under(folder):
    if sys.platform != "linux":
        return []
    lines = Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines()
    points = [line.split()[1].replace("\\040", " ") for line in lines if " fuse.safetfs " in line]
    return [point for point in points if Path(point).is_relative_to(folder)]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def has_ended(pid):
    try:
        threads = Path(f"/proc/{pid}/task").iterdir()
        return all(") Z " in (thread / "stat").read_text() for thread in threads)
    except (FileNotFoundError, ProcessLookupError):
        return not Path(f"/proc/{pid}").exists()


def kill(mount, signal):
    pid = status(mount)["pid"]
    os.kill(pid, signal)
    eventually(lambda: has_ended(pid))


def bytes_read(pid="self"):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def frame(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def build(tensors, metadata=None):
    """A file of `tensors`: bytes for a U8 vector, or (dtype, shape, bytes)."""
    header, data = ({} if metadata is None else {"__metadata__": metadata}), bytearray()
    for name, value in tensors.items():
        dtype, shape, raw = ("U8", [len(value)], value) if isinstance(value, bytes) else value
        header[name] = entry(dtype, list(shape), len(data), len(data) + len(raw))
        data += raw
    return frame(header, data)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def index_of(**shards):
    return json.dumps({"metadata": {}, "weight_map": shards}, indent=1).encode()


def raw_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".json"}


def real_model(name):
    from huggingface_hub import snapshot_download

    patterns = ["model.safetensors", "*config.json", "tokenizer.json"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def contents(path):
    """The tensors of a file or of a folder's shards, as safetensors reads them."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    found = [pair for file in files for pair in deserialize(file.read_bytes())]
    return {name: (each["dtype"], each["shape"], bytes(each["data"])) for name, each in found}


def metadata_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def spool_of(out):
    return out.with_name(f".{out.name}.spool")


@contextmanager
def disk(folder, kind, size):
    """A file system of its own, in an image file."""
    folder.mkdir()
    shell(f"truncate -s {size} {folder}.img; PATH=$PATH:/sbin; mkfs.{kind} -q {folder}.img")
    shell(f"mount -o loop {folder}.img {folder}")
    try:
        yield folder
    finally:
        shell(f"umount -l {folder}")
