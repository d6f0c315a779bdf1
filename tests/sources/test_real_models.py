"""Hugging Face models, mounted from their cache folders."""

import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open
from safetensors.torch import load_file
from support import DISTIL, GPT2, RESNET, contents, raw_files, real_model, run, status

pytestmark = pytest.mark.slow


def assert_same_tensors(folder, file):
    with safe_open(file, "pt") as expected:
        names = expected.keys()
        assert len(list(folder.iterdir())) == 2 * len(names) + 1
        for name in names:
            tensor = expected.get_tensor(name)
            sidecar = json.loads((folder / f"{name}.json").read_text())
            assert sidecar["dtype"] == expected.get_slice(name).get_dtype()
            assert sidecar["shape"] == list(tensor.shape)
            data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            assert (folder / name).read_bytes() == data, name


@pytest.mark.parametrize("name", [GPT2, RESNET, DISTIL])
def test_every_tensor(mount, name):
    folder = real_model(name)
    assert_same_tensors(mount(folder) / "tensors", folder / "model.safetensors")
    run("check", folder)


def test_every_tensor_of_shards(tmp, mount):
    file = real_model(DISTIL) / "model.safetensors"
    save_torch_state_dict(load_file(file), tmp, max_shard_size="70MB")
    assert len(list(tmp.glob("*.safetensors"))) > 3
    assert_same_tensors(mount(tmp) / "tensors", file)


def test_a_real_model_on_the_hub(tmp, mount, monkeypatch):
    downloaded = real_model(RESNET)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp / "nothing downloaded"))
    mounted = mount(f"hf://{RESNET}")
    expected = {name: data for name, (_, _, data) in contents(downloaded).items()}
    assert raw_files(mounted / "tensors") == expected
    assert (mounted / "model/config.json").read_bytes() == (downloaded / "config.json").read_bytes()
    assert status(mounted)["fetched"] > sum(map(len, expected.values()))
