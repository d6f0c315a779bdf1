"""Checkpoints to serve, and checks on what came back."""

from functools import cache

import numpy as np
from safetensors.numpy import load, save

from . import index_of, run, write

MIB = 1 << 20
FILE, INDEX = "model.safetensors", "model.safetensors.index.json"


@cache
def matrix(seed, mebibytes=1):
    """Its rows have 4 KiB."""
    return np.random.default_rng(seed).integers(0, 1 << 31, (256 * mebibytes, 1024), np.int32)


def one_file(folder, seed=0, mebibytes=12):
    """Writes a checkpoint with the tensor `w`, and returns that."""
    (folder / FILE).unlink(missing_ok=True)
    write(folder / FILE, save({"w": matrix(seed, mebibytes)}))
    return matrix(seed, mebibytes)


def sharded(count=3):
    """The files of a model's folder, by name. Its tensors are `t0`, `t1` and so on."""
    homes = {f"t{n}": f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)}
    files = {home: save({name: matrix(n)}) for n, (name, home) in enumerate(homes.items())}
    companions = {"config.json": b'{"a": 1}', "sub folder/é +%41#&.txt": b"odd", "empty": b""}
    return files | {INDEX: index_of(**homes)} | companions


def write_all(folder, files):
    for name, data in files.items():
        write(folder / name, data)


def cat(source, path="tensors/w", *options):
    return run("cat", source, path, *options, text=False).stdout


def sent(server):
    """The bytes of files that it has sent since it was last asked."""
    return sum(request.sent for request in server.take())


def assert_whole_model(mounted, files):
    found = load((mounted / "model" / FILE).read_bytes())
    np.testing.assert_equal(found, {f"t{number}": matrix(number) for number in range(3)})
    for name, data in files.items():
        assert name.startswith("model") or (mounted / "model" / name).read_bytes() == data, name
    assert (mounted / "slices/t1/3:9,::5").read_bytes() == matrix(1)[3:9, ::5].tobytes()


def refusal(source, *expected, command="info", words=()):
    """A command fails with a cause and a cure. Returns what it said."""
    done = run(command, source, *words, code=1, text=False)
    said = done.stderr.decode()
    assert "error: " in said
    assert "\nhint: " in said
    for text in expected:
        assert text in said
    return said
