"""`.npy` and `.npz` files as sources."""

import zipfile

import numpy as np
import pytest
from safetensors.torch import load_file
from support import run, write
from support.containers import assert_same, loaded, refusal

CODES = ["b1", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", "c8"]
VALUES = np.arange(60).reshape(3, 4, 5) * 1.5
ARRAYS = {
    f"{code}/{end}{order}": VALUES.astype(end + code, order)
    for code in CODES
    for end in "<>"
    for order in "CF"
}
ARRAYS |= {"scalar": np.array(2.5), "empty": np.ones((0, 3), "f4"), "deep": np.ones([1] * 40)}
ARRAYS["large"] = np.arange(3_000_000, dtype="i4").reshape(1500, -1).T


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz(tmp, web, mount, save):
    web.folder.mkdir()
    save(web.folder / "m.npz", **ARRAYS)
    run("convert", f"{web.url}/m.npz", tmp / "out.safetensors")
    assert_same(load_file(tmp / "out.safetensors"), ARRAYS)
    part = np.load(mount(web.folder / "m.npz") / "slices/large/-3:,::100.npy")
    assert np.array_equal(part, ARRAYS["large"][-3:, ::100])


@pytest.mark.parametrize("name", ["f4/<C", "c8/>F", "scalar", "deep"])
def test_an_npy_is_named_after_its_file(tmp, name):
    np.save(tmp / "my.array.npy", ARRAYS[name])
    assert_same(loaded(tmp / "my.array.npy"), {"my.array": ARRAYS[name]})


def test_what_cannot_be_read(tmp):
    objects = np.array([{}, 1])
    np.save(tmp / "objects.npy", objects)
    assert "Python objects" in refusal("info", tmp / "objects.npy")
    np.savez(tmp / "m.npz", w=VALUES, objects=objects, words=np.array(["a"]))
    said = refusal("convert", tmp / "m.npz", tmp / "out.safetensors")
    assert 'Python objects: "objects"' in said
    run("convert", tmp / "m.npz", tmp / "out.safetensors", "--select", "w")
    with zipfile.ZipFile(tmp / "m.npz", "a") as archive:
        archive.writestr("model.pt", "")
    assert '"model.pt"' in run("info", tmp / "m.npz").stderr
    np.save(tmp / "w.npy", VALUES)
    for name in ["w.npy", "m.npz"]:
        cut = write(tmp / "cut", (tmp / name).read_bytes()[:-9])
        assert "stopped early" in refusal("info", cut)
