"""The commands that need no mount."""

import json

import pytest
from support import EXAMPLE, build, run, shell, write


def test_ls_and_cat_give_the_mounted_tree(mount):
    root = mount(EXAMPLE)
    for path in [root, *root.rglob("*")]:
        inside = f"/{path.relative_to(root)}"
        if path.is_file():
            assert run("cat", EXAMPLE, inside, text=False).stdout == path.read_bytes()
            continue
        entries = json.loads(run("ls", EXAMPLE, inside, "--json").stdout)["entries"]
        sizes = {child.name: child.stat().st_size for child in path.iterdir()}
        assert {entry["name"]: entry["size"] for entry in entries} == sizes
        assert run("ls", EXAMPLE, inside).stdout.splitlines() == sorted(sizes)


def test_info():
    assert run("info", EXAMPLE).stdout.startswith("6 tensors, 273 parameters, 808 B in 1 file\n")
    report = json.loads(run("info", EXAMPLE, "--json").stdout)
    assert (report["parameters"], report["metadata"]) == (273, {"format": "pt"})
    assert report["tensors"]["embed.weight"] == {"dtype": "F32", "shape": [16, 8], "nbytes": 512}


def test_a_checkpoint_cannot_drive_the_terminal(tmp):
    evil = "\x1b]0;x\x07\x9b2J\nerror: forged"
    source = write(tmp / "m", build({evil: ("u8", [1], b"x")}, {evil: evil}))
    for words in (["info"], ["info", "--json"], ["check"], ["ls", "tensors"], ["cat", evil]):
        done = run(words[0], source, *words[1:], code=None)
        assert not any(bad in done.stdout + done.stderr for bad in ("\x1b", "\x9b", "\nerror: f"))
    assert json.loads(run("info", source, "--json").stdout)["metadata"] == {evil: evil}


@pytest.mark.parametrize("words", [[], ["mount", "only"], ["nonsense"], ["cat", "x"]])
def test_bad_usage_exits_2(words):
    assert run(*words, code=2).stdout == ""


def test_output_that_cannot_be_written(tmp):
    source = write(tmp / "m", build({"w": bytes(3_000_000)}))
    assert shell(f"safetfs cat {source} tensors/w 2>err | head -c1; cat err", cwd=tmp) == "\0"
    assert "No space left" in shell(f"! safetfs cat {source} tensors/w 2>&1 >/dev/full")


@pytest.mark.parametrize(
    ("path", "reason"),
    [("tensors", "is a folder"), ("tensors/x", "no tensors/x"), ("index.json/x", "through a file")],
)
def test_cat_of_what_is_not_a_file(path, reason):
    assert reason in run("cat", EXAMPLE, path, code=1).stderr
