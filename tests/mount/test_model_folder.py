"""model/, as stock loaders see it."""

import json
import os
import random

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save
from safetensors.torch import load_file
from support import DISTIL, build, bytes_read, index_of, python, real_model, run, status, write
from transformers import AutoModelForCausalLM


def test_shards_appear_in_canonical_form(tmp, mount):
    arrays = {"b": np.ones(3, np.uint8), "é": np.ones((2, 2)), "a": np.ones(1, np.float16)}
    for name, array in arrays.items():
        write(tmp / f"in/{name}.safetensors", save({name: array}, {"format": "pt"}))
    write(tmp / "in/m.safetensors.index.json", index_of(**{n: f"{n}.safetensors" for n in arrays}))
    folder = mount(tmp / "in") / "model"
    assert os.listdir(folder) == ["m.safetensors"]
    assert (folder / "m.safetensors").read_bytes() == save(arrays, {"format": "pt"})


def test_a_file_that_does_not_conform_is_repaired(tmp):
    source = write(tmp / "blob", build({"a": ("u8", [1], b"x")}, {"n": 1}) + b"junk")
    repaired = run("cat", source, "model/blob.safetensors", text=False).stdout
    assert repaired == save({"a": np.frombuffer(b"x", np.uint8)}, {"n": "1"})


def test_companions(tmp):
    kept = ["config.json", "sub/deep/vocab.txt", "tokenizer.model", *(f"n/{n}" for n in range(300))]
    left = [".git/HEAD", "pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/m.onnx"]
    for name in kept + left:
        write(tmp / "in" / name, name.encode())
    write(tmp / "in/model.safetensors", build({"a": b"x"}))
    (tmp / "in/sub/loop").symlink_to("..")
    said = run("mount", tmp / "in", tmp / "in/mnt", "--output", tmp / "in/out").stderr
    said += run("commit", tmp / "in/mnt").stderr
    assert "pytorch_model.bin" in said
    for folder in (tmp / "in/mnt/model", tmp / "in/out"):
        files = {
            str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()
        }
        assert sorted(files) == sorted([*kept, "model.safetensors"])
        assert all(files[name].read_text() == name for name in kept)


@pytest.mark.parametrize("passthrough", [True, False])
def test_a_whole_file_bypasses_the_daemon_if_it_can(tmp, mount, root, passthrough):
    data = build({"w": random.Random(0).randbytes(3_000_000)})
    point = mount(write(tmp / "m", data), "-o", "rw" if passthrough else "no_passthrough")
    with open(point / "model/m.safetensors", "rb") as first:
        assert (point / "model/m.safetensors").read_bytes() == first.read() == data
    assert (bytes_read(status(point)["pid"]) < 100_000) == passthrough


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    run("convert", real_model(DISTIL), folder / "out", "--max-shard-size=70MB")
    return folder / "out"


def logits(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1, 50, 700]])).logits


@pytest.mark.slow
def test_transformers_gives_the_same_logits(mount, shards):
    index = json.loads((shards / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    expected = logits(real_model(DISTIL))
    for folder in (shards, mount(real_model(DISTIL)) / "model", mount(shards) / "model"):
        assert torch.equal(logits(folder), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_stock_safe_open(mount, shards, backend):
    expected = load_file(real_model(DISTIL) / "model.safetensors")
    with safe_open(mount(shards) / "model/model.safetensors", "pt", backend=backend) as file:
        assert file.keys() == sorted(expected)
        assert all(torch.equal(file.get_tensor(name), expected[name]) for name in expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["rw", "direct_io"])
def test_page_faults_from_many_threads(mount, shards, mode):
    script = """
        import sys, torch
        from concurrent.futures import ThreadPoolExecutor
        from safetensors.torch import load_file
        ours, theirs = map(load_file, sys.argv[1:])
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(lambda name: torch.equal(ours[name].clone(), theirs[name]), theirs))
    """
    folders = (mount(shards, "-o", mode) / "model", real_model(DISTIL))
    files = [folder / "model.safetensors" for folder in folders]
    python(script, *files)
