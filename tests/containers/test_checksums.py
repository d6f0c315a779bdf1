"""Damaged zip archives are refused, wherever NumPy or zipfile would refuse them."""

import io
import json
import random
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import safetfs
import safetfs.numpy
import safetfs.torch
import torch
from support import bytes_read, run, write
from support.containers import assert_same, refusal, repacked

VALUES = torch.randn(600, 700, generator=torch.Generator().manual_seed(0))
#: What each kind of file holds. They all have the first row.
VIEWS = {
    "whole": {"w": VALUES},
    "integers": {"w": VALUES.view(torch.int32)},
    "transposed": {"w": VALUES.t()},
    "part": {"w": VALUES[:7]},
    "strided": {"w": VALUES[::50, ::3]},
    "shared": {"w": VALUES[:100], "v": VALUES[300:].t()},
}


def flipped(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    return write(path, data)


def damaged(path, tensors):
    """Saved by torch, with a bit changed in the first value."""
    path.parent.mkdir(exist_ok=True)
    torch.save(tensors, path)
    flipped(path, path.read_bytes().index(VALUES[0].numpy().tobytes()))
    assert zipfile.ZipFile(path).testzip()
    return path


def refused():
    return pytest.raises(safetfs.SafetensorError, match="damaged zip archive")


def by_numpy(data):
    return dict(np.load(io.BytesIO(data)))


def by_zipfile(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [archive.read(name) for name in archive.namelist()]


def complaint(oracle, data):
    try:
        oracle(data)
    except Exception as error:
        return str(error)
    return ""


@pytest.mark.slow
@pytest.mark.parametrize("form", ["npz", "compressed npz", "pt", "compressed pt"])
def test_damage_to_any_byte(tmp, form):
    values = np.random.default_rng(0).random((9, 8), "f4")
    arrays, path = {"w0": values[:7], "w1": values.T, "n": np.arange(40)}, tmp / "m.npz"
    if form.endswith("npz"):
        (np.savez if form == "npz" else np.savez_compressed)(path, **arrays)
    else:
        base = torch.from_numpy(values)
        torch.save({"w0": base[:7], "w1": base.clone().t(), "n": torch.arange(40)}, path)
        if form != "pt":
            repacked(path, method=zipfile.ZIP_DEFLATED)
    oracle = by_numpy if form.endswith("npz") else by_zipfile
    whole, chance, refusals = path.read_bytes(), random.Random(0), 0
    for place in range(len(whole)):
        data = bytearray(whole)
        data[place] ^= 1 << chance.randrange(8)
        try:
            with warnings.catch_warnings(action="ignore"):
                found = safetfs.numpy.load_file(write(path, data))
        except safetfs.SafetensorError:
            refusals += 1
            continue
        np.testing.assert_equal(found, arrays, f"byte {place}")
        # The values are right, so only damage to something that we never read can be left.
        said = complaint(oracle, data)
        about_ours = any(name in said for name in [".npy", "/data/", "data.pkl"])
        assert not (about_ours and "CRC" in said), place
        assert "File name in directory" not in said, place
    assert refusals > len(whole) // 3


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("view", VIEWS)
def test_every_whole_read(tmp, view, method):
    path, out = tmp / "m.pt", tmp / "out.safetensors"
    torch.save(VIEWS[view], path)
    run("convert", repacked(path, method=method), out)
    assert_same(safetensors.torch.load_file(out), VIEWS[view])
    before = out.read_bytes()
    # Level 0 deflates to the values themselves, so the stream stays valid when one is changed.
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp / "hit.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), method, 0)
    hit = tmp / "hit.pt"
    flipped(hit, hit.read_bytes().index(VALUES[0, :4].numpy().tobytes()))
    assert zipfile.ZipFile(hit).testzip()

    for words in [
        ["convert", hit, out, "--force"],
        ["convert", hit, tmp / "folder", "--cast", "f16", "--select", "w"],
        ["convert", path, out, "--force", "--blend", hit] * (view != "integers"),
        ["check", "--values", hit],
    ]:
        assert not words or "does not match its checksum" in refusal(*words)
    assert b"checksum" in run("cat", hit, "tensors/w", code=1, text=False).stderr
    assert "checksum" in run("diff", path, hit, code=2).stderr
    for read in [
        lambda: safetfs.serialize({"row": safetfs.Checkpoint(hit)["w"][0]}),
        lambda: safetfs.torch.load_file(hit),
        lambda: safetfs.safe_open(hit, "np", writable_tensors=False).get_tensor("w"),
        lambda: safetfs.safe_open(hit, "pt").get_slice("w")[...],
        lambda: safetfs.load_state_dict(hit, dtype="float16"),
        lambda: safetfs.Checkpoint(hit).save(out, force=True),
        lambda: safetfs.serialize_file({"row": safetfs.Checkpoint(hit)["w"][0]}, out),
        lambda: safetfs.Writer(out).add("w", safetfs.Checkpoint(hit)["w"]),
    ]:
        with refused():
            read()
    assert out.read_bytes() == before
    assert not (tmp / "folder").exists()


@pytest.mark.linux
def test_a_large_load_reads_each_byte_once_and_a_slice_only_its_own(tmp):
    tensors = {"w": VALUES, "large": torch.zeros(20 << 20)}
    path = tmp / "m.pt"
    torch.save(tensors, path)
    before = bytes_read()
    assert torch.equal(safetfs.safe_open(path, "pt").get_slice("w")[5:7], VALUES[5:7])
    assert bytes_read() - before < VALUES.nbytes / 2
    before = bytes_read()
    safetfs.torch.load_file(path)
    assert bytes_read() - before < 1.01 * path.stat().st_size
    with refused():
        safetfs.torch.load_file(flipped(path, 50 << 20))


def test_bytes_that_the_kernel_copies(tmp):
    """It copies a run that starts on a block both in the source and in the output."""
    values, path, out = np.ones(3 << 20, "u1"), tmp / "m.npz", tmp / "out.safetensors"
    np.savez(path, w=values)
    run("convert", path, out)
    extra = (out.read_bytes().index(b"\1" * 99) - path.read_bytes().index(b"\1" * 99)) % 4096
    entry = zipfile.ZipInfo("w.npy")
    entry.extra = b"\xfe\xca" + (extra + 4092).to_bytes(2, "little") + bytes(extra + 4092)
    with zipfile.ZipFile(path, "w") as archive, archive.open(entry, "w", force_zip64=True) as file:
        np.save(file, values)
    assert path.read_bytes().index(b"\1" * 99) % 4096 == out.read_bytes().index(b"\1" * 99) % 4096
    run("convert", path, out, "--force")
    assert "checksum" in refusal("convert", flipped(path, 3 << 19), out, "--force")


def test_a_damaged_dtype_is_not_taken_for_an_unsupported_one(tmp):
    np.savez(tmp / "m.npz", n=np.arange(100_000))
    write(tmp / "m.npz", (tmp / "m.npz").read_bytes().replace(b"'<i8'", b"'<m8'"))
    with refused():
        safetfs.numpy.load_file(tmp / "m.npz")


def test_a_transpose_that_a_mount_serves_whole(tmp, mount):
    root = mount(damaged(tmp / "m.pt", VIEWS["transposed"]))
    with pytest.raises(OSError, match="Input/output error"):
        (root / "tensors/w").read_bytes()


def test_checksums_that_torch_left_out(tmp):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(VIEWS["shared"], tmp / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile(tmp / "m.pt").testzip()
    run("check", "--values", tmp / "m.pt")
    assert_same(safetfs.torch.load_file(tmp / "m.pt"), VIEWS["shared"])
    # This leaves room for the values, which the caller then writes.
    with torch.serialization.skip_data():
        torch.save({"w": VALUES}, tmp / "m.pt")
    run("convert", tmp / "m.pt", tmp / "out.safetensors")


@pytest.mark.parametrize("view", ["whole", "part"])
def test_from_a_server(tmp, web, view):
    damaged(web.folder / "m.pt", VIEWS[view])
    assert "checksum" in refusal("convert", f"{web.url}/m.pt", tmp / "out.safetensors")
    whole = tmp / "whole.pt"
    torch.save(VIEWS[view], whole)
    write(web.folder / "named.pt", whole.read_bytes().replace(b"/data/0", b"/data/1", 1))
    assert "directory says" in refusal("convert", f"{web.url}/named.pt", tmp / "out.safetensors")


@pytest.mark.parametrize("view", ["whole", "part"])
def test_in_a_mount(tmp, mount, view):
    out = tmp / "out.safetensors"
    root = mount(damaged(tmp / "m.pt", VIEWS[view]), "--output", out)
    assert json.loads((root / "index.json").read_text())["tensors"]["w"]["file"]
    for source in [root, root / "model"]:
        with refused():
            safetfs.torch.load_file(source)
    if view == "whole":
        with pytest.raises(OSError, match="Input/output error"):
            (root / "as/bf16/tensors/w").read_bytes()
    assert "checksum" in refusal("commit", root)
    assert not out.exists()
