"""A spool that any release has written resumes, and one from a later release is left alone."""

import os
import shutil

import numpy as np
import pytest
from support import EXAMPLE, ROOT, contents, metadata_of, run, spool_of, write


@pytest.mark.parametrize(("version", "out"), [("v1", "out.safetensors"), ("v2", "m.safetensors")])
def test_a_spool_of_each_version_still_opens(tmp, mount, version, out):
    """A fixture is kept as it was written. A new format adds its own beside it."""
    fixture, out = ROOT / f"tests/fixtures/spool-{version}", tmp / out
    source = write(tmp / "m.safetensors", (fixture / "source.safetensors").read_bytes())
    os.utime(source, (1_700_000_000, 1_700_000_000))
    shutil.copytree(fixture / "spool", spool_of(out))
    point = mount(source, "--output", out)
    assert (spool_of(out) / "journal").read_bytes().startswith(b'{"version":3,')
    run("unmount", point)
    expected = contents(EXAMPLE)
    expected["steps"] = ("I64", [], b"\xb0X" + expected.pop("step")[2][2:])
    expected["new"] = ("U8", [3], b"new")
    del expected["layers.1.bias"]
    assert (contents(out), metadata_of(out)) == (expected, {"format": "pt", "note": version})


def test_a_version_2_spool_with_companions_still_opens(tmp, mount):
    fixture, folder = ROOT / "tests/fixtures/spool-v2-folder", tmp / "model"
    shutil.copytree(fixture / "source", folder)
    for path in folder.iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))
    shutil.copytree(fixture / "spool", folder / ".safetfs.spool")
    run("unmount", mount(folder, "--output", folder))
    assert sorted(os.listdir(folder)) == ["config.json", "docs", "model.safetensors"]
    assert (folder / "config.json").read_text() == '{"layers": 1}\n'
    assert (folder / "docs/notes.md").read_text() == "notes\n"
    assert contents(folder) == {n: t for n, t in contents(EXAMPLE).items() if n != "step"}


def test_a_version_2_spool_over_edits_still_opens(tmp, mount):
    source, out = write(tmp / "m.safetensors", EXAMPLE.read_bytes()), tmp / "out.safetensors"
    os.utime(source, (1_700_000_000, 1_700_000_000))
    shutil.copytree(ROOT / "tests/fixtures/spool-v2-edits/spool", spool_of(out))
    assert "other edits" in run("mount", source, tmp / "mnt", "--output", out, code=1).stderr
    edits = "--drop layers.* --rename ^embed tokens --cast f16 --only tokens.*"
    run("unmount", mount(source, "--output", out, *edits.split(), "--set-metadata", "note=edited"))
    old = {name: it for name, it in contents(EXAMPLE).items() if not name.startswith("layers.")}
    halves = np.frombuffer(old.pop("embed.weight")[2], "f4").astype("f2").tobytes()
    new = {"tokens.weight": ("F16", [16, 8], b"XY" + halves[2:]), "steps": old.pop("step")}
    assert (contents(out), metadata_of(out)["note"]) == (old | new, "edited")


def test_a_newer_spool_is_left_alone(tmp):
    journal = write(spool_of(tmp / "out") / "journal", b'{"version": 99}\n')
    assert (
        "newer safetfs" in run("mount", EXAMPLE, tmp / "m", "--output", tmp / "out", code=1).stderr
    )
    assert journal.exists()
