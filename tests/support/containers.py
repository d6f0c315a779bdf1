"""Writing checkpoints with other libraries, and comparing what safetfs reads of them."""

import zipfile

import numpy as np
import safetensors.torch
import torch

from . import run


def loaded(source, *options):
    """As safetensors reads them from `model/`."""
    names = run("ls", source, "model", *options).stdout.split("\n")
    (name,) = [name for name in names if name.endswith(".safetensors")]
    return safetensors.torch.load(run("cat", source, f"model/{name}", *options, text=False).stdout)


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain)
    return plain.dtype, plain.shape, plain.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        if isinstance(tensor, np.ndarray):
            tensor = torch.from_numpy(np.array(tensor, tensor.dtype.newbyteorder("="), order="C"))
        assert bits(found[name]) == bits(tensor), name


def flattened(value, path=()):
    """The tensors in dicts, lists and tuples, by their dotted paths."""
    if isinstance(value, torch.Tensor):
        return {".".join(path): value}
    items = value.items() if isinstance(value, dict) else ()
    items = enumerate(value) if isinstance(value, list | tuple) else items
    parts = [flattened(inner, (*path, str(key))) for key, inner in items]
    return {name: tensor for part in parts for name, tensor in part.items()}


def refusal(*words, code=1):
    """What a command says when it fails, which includes a cure. It gets 1 GB of address space."""
    said = run(*words, code=code, prefix=["prlimit", "--as=1000000000"]).stderr
    assert "\nhint: " in said or "  hint: " in said
    return said


def repacked(path, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        entries = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", method) as new:
        for name, data in entries.items():
            if data is not None:
                new.writestr(name, data)
    return path
