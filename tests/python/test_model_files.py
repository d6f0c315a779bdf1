"""Files in a mount's model/ are read from the source where that is right, and only there.

The oracle is safetensors, on the bytes that the mount itself serves.
"""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import safetfs
import torch
from support import bytes_read, contents, index_of, python, run, status, write

SIZE = 2_000_000


def arrays(*names, seed=0):
    random = np.random.default_rng([seed, *"".join(names).encode()])
    return {name: random.random(SIZE // 4, "f4") for name in names}


def save(path, tensors):
    return write(path, safetensors.numpy.save(tensors))


@pytest.fixture
def shards(tmp):
    """Merging puts their tensors in another order."""
    save(tmp / "in/1.safetensors", arrays("a", "c") | {"step": np.array([7]), "none": np.ones(0)})
    save(tmp / "in/2.safetensors", arrays("b", "d"))
    homes = dict.fromkeys(["a", "c", "step", "none"], "1.safetensors")
    homes |= dict.fromkeys("bd", "2.safetensors")
    write(tmp / "in/model.safetensors.index.json", index_of(**homes))
    return tmp / "in"


def mapped_from(tensor):
    with open("/proc/self/maps") as lines:
        for words in map(str.split, lines):
            start, end = (int(each, 16) for each in words[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return os.path.basename(words[5]) if words[5:] and words[5][0] == "/" else None


def raw(tensors):
    return {name: each.view(torch.uint8).numpy().tobytes() for name, each in tensors.items()}


def served(path):
    return {name: data for name, (_, _, data) in contents(path).items()}


def homes(path):
    """The file that each large tensor is mapped from, once they are known to be right."""
    tensors = safetfs.torch.load_file(path)
    assert raw(tensors) == served(path)
    return {name: mapped_from(each) for name, each in tensors.items() if each.numel() > 1}


FROM_SHARDS = dict.fromkeys("ac", "1.safetensors") | dict.fromkeys("bd", "2.safetensors")
THROUGH = dict.fromkeys("abcd")


def test_every_model_folder(tmp, mount, shards):
    root = mount(shards, "--output", tmp / "out")
    for tree in ["model", "as/f32/model", "preview/model"]:
        assert homes(root / tree / "model.safetensors") == FROM_SHARDS
        assert homes(root / tree) == FROM_SHARDS
        assert os.listdir(root / tree) == ["model.safetensors"]
    assert homes(root / "as/bf16/model/model.safetensors") == THROUGH


@pytest.mark.filterwarnings("ignore::safetfs.CheckpointWarning")
def test_a_mount_is_not_mapped_even_once_installed(mount, shards):
    path = mount(shards, "--cast", "bf16", "--only", "[ab]") / "model/model.safetensors"
    safetfs.install()
    try:
        assert homes(path) == FROM_SHARDS | dict.fromkeys("ab")
    finally:
        safetfs.uninstall()


OUTLIVING = """
    import itertools, os, subprocess, sys, safetfs, torch
    if sys.argv[2] == "installed":
        safetfs.install()
    from safetfs.torch import load_file
    kept = []

    def load(source):
        for framework, writable in itertools.product(["pt", "np"], [True, False]):
            with safetfs.safe_open(source, framework, writable_tensors=writable) as file:
                kept.extend([file.get_tensor("w"), file.get_slice("w")[:], file.get_tensors()["w"]])
        kept.extend([load_file(source)["w"], safetfs.load_state_dict(source)["w"]])
        kept.append(safetfs.Checkpoint(source).load()["w"])

    with safetfs.mount(sys.argv[1]) as root:
        path = root / "as/f16/model/model.safetensors"
        with safetfs.mount(path) as second, open(path, "rb") as file:
            for source in [path, file, root, root / "as/f16", second, second / "model"]:
                load(source)
            kept.append(safetfs.read(root / "as/f16/tensors/w").numpy())
            # The table of mounts no longer has it, but its open files still work.
            subprocess.run(["fusermount3", "-uz", root], check=True)
            load(file)
            assert str(root) not in (maps := open("/proc/self/maps").read())
            assert "/model/model.safetensors" not in maps and str(second) not in maps
    print({float((each == 1).sum()) for each in kept})
"""


@pytest.mark.linux
@pytest.mark.parametrize("how", ["installed", "plain"])
def test_tensors_from_any_call_outlive_the_mount(tmp, how):
    source = save(tmp / "model.safetensors", {"w": np.ones(SIZE // 4, "f4")})
    assert python(OUTLIVING, source, how) == f"{{{SIZE / 4}}}\n"


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_the_daemon_reads_no_tensor(tmp, mount, shards, backend):
    root, expected = mount(shards), arrays("b", "d")["d"]
    (tmp / "link").symlink_to(root / "model/model.safetensors")
    with open(os.open(tmp / "link", os.O_RDONLY), "rb") as nameless:
        for source in [tmp / "link", nameless]:
            with safetfs.safe_open(source, "np", backend=backend) as file:
                assert np.array_equal(file.get_tensors()["d"], expected)
                assert np.array_equal(file.get_slice("d")[::-3], expected[::-3])
    assert np.array_equal(safetfs.load_state_dict(root / "model", "np")["d"], expected)
    assert bytes_read(status(root)["pid"]) < SIZE


def test_components_and_companions_with_the_same_names(tmp, mount):
    parts = {"unet": ["diffusers", "A"], "vae": ["diffusers", "B"]}
    write(tmp / "pipe/model_index.json", json.dumps(parts).encode())
    for seed, part in enumerate(parts):
        save(tmp / f"pipe/{part}/{part}.safetensors", arrays("w", seed=seed))
    for edit in [[], ["--set-metadata", "a=b"]]:
        root = mount(tmp / "pipe", *edit)
        for part in parts:
            assert homes(root / f"model/{part}/{part}.safetensors") == {"w": f"{part}.safetensors"}
    save(tmp / "lora/model.safetensors", arrays("w"))
    save(tmp / "lora/adapter_model.safetensors", arrays("w", seed=1))
    write(tmp / "lora/adapter_config.json", b"{}")
    root = mount(tmp / "lora")
    for name in ["model.safetensors", "adapter_model.safetensors"]:
        assert homes(root / "model" / name) == {"w": name}


def test_a_pytorch_source(tmp, mount):
    tied = torch.rand(300, 400)
    torch.save({"a": tied, "b": tied, "t": torch.rand(300, 400).T}, tmp / "model.bin")
    path = mount(tmp / "model.bin") / "model/model.safetensors"
    assert homes(path) == dict.fromkeys("abt")


def test_edits_and_a_commit_in_place_under_an_open_file(mount, shards):
    root = mount(shards, "--output", shards)
    path, staging = root / "preview/model/model.safetensors", root / "staging"

    def patch(name, data):
        with open(staging / name, "r+b") as file:
            file.seek(SIZE - len(data))
            file.write(data)

    for old, new in [("a", "x"), ("b", "a"), ("x", "b")]:
        (staging / old).rename(staging / new)
    patch("c", b"edit")
    assert homes(path) == {
        "a": "2.safetensors",
        "b": "1.safetensors",
        "c": None,
        "d": "2.safetensors",
    }
    expected = served(path)
    with safetfs.safe_open(path, "pt") as early, open(path, "rb") as handle:
        patch("c", b"more")
        (staging / "d").rename(staging / "0")
        run("commit", root)
        assert raw(early.get_tensors()) == expected
        assert raw(safetfs.torch.load_file(handle)) == expected
    assert raw(safetfs.torch.load_file(path)) == served(shards) != expected
    assert homes(root / "model/model.safetensors") == THROUGH


@pytest.mark.parametrize("change", ["deleted", "replaced", "overwritten"])
def test_a_source_that_has_changed(tmp, mount, shards, change):
    path, shard = mount(shards) / "model/model.safetensors", shards / "2.safetensors"
    expected, other = served(shards), save(tmp / "other", arrays("b", "d", seed=1))
    with safetfs.safe_open(path, "pt") as early:
        if change == "overwritten":
            shutil.copyfile(other, shard)
            for file in (early, safetfs.safe_open(path, "pt")):
                with pytest.raises(OSError, match=r"changed after|Input/output"):
                    file.get_tensor("d")
            return
        # Only its inode tells the other file from the one that was mounted.
        shutil.copystat(shard, other)
        other.rename(shard) if change == "replaced" else shard.unlink()
        assert raw(early.get_tensors()) == expected
    assert homes(path) == FROM_SHARDS | {"b": None, "d": None}
    assert served(path) == expected


def test_a_file_whose_path_another_mount_has_taken(tmp, mount):
    for seed, name in enumerate(["old", "new"]):
        save(tmp / name / "model.safetensors", arrays("w", seed=seed))
    run("mount", tmp / "old", tmp / "mnt")
    with open(tmp / "mnt/model/model.safetensors", "rb") as file:
        os.system(f"fusermount3 -uz {tmp}/mnt")
        run("mount", tmp / "new", tmp / "mnt")
        assert raw(safetfs.torch.load_file(file)) == served(tmp / "old")


def test_a_remote_source(tmp, mount, web):
    source = save(tmp / "served/model.safetensors", arrays("w"))
    path = mount(f"{web.url}/model.safetensors") / "model/model.safetensors"
    assert (homes(path), served(path)) == ({"w": None}, served(source))


def test_a_user_who_cannot_open_the_source(mount, shards, root):
    path = mount(shards, "-o", "allow_other") / "model/model.safetensors"
    (shards / "2.safetensors").chmod(0o600)
    script = """
        import os, sys, safetfs.numpy, safetfs._frameworks.numpy
        os.setuid(65534)
        tensors = safetfs.numpy.load_file(sys.argv[1])
        print(tensors["a"][-1].item(), tensors["d"][-1].item())
    """
    expected = [arrays("a", "c")["a"][-1].item(), arrays("b", "d")["d"][-1].item()]
    assert list(map(float, python(script, path).split())) == expected


def test_mapped_tensors_outlive_the_mount_and_leave_the_source_alone(mount, shards):
    root, expected = mount(shards), served(shards)
    tensors = safetfs.torch.load_file(root / "model/model.safetensors")
    run("unmount", root)
    assert raw(tensors) == expected
    tensors["a"].zero_()
    assert served(shards) == expected
