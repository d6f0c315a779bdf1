"""The commands that need no mount."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import save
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


@pytest.mark.parametrize("command", ["convert", "mount"])
def test_a_path_apart_from_the_others_is_explained(tmp, command):
    assert "side by side" in run(command, EXAMPLE, "--cast", "bf16", tmp / "out", code=2).stderr
    assert "in quotes" in run(command, EXAMPLE, tmp / "out", "--drop", "a", "b", code=2).stderr
    assert "side by side" not in run(command, EXAMPLE, tmp / "out", "--dorp", code=2).stderr
    assert not (tmp / "out").exists()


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


def test_info_folds_repeated_layers(tmp):
    names = [f"layers.{a}.experts.{b}.w" for a in range(100) if a != 50 for b in range(30)]
    tensors = dict.fromkeys(names, b"x") | {"layers.50.w": ("F16", [1], b"xx"), "layers.9.b": b"x"}
    source = write(tmp / "m", build(tensors, {"config": '{"heads": 4}'}))
    assert [" ".join(line.split()) for line in run("info", source).stdout.splitlines()[1:]] == [
        "config: {", '"heads": 4', "}", "",
        "dtype tensors parameters size", "F16 1 1 2 B", "U8 2,971 2,971 3.0 kB", "",
        "name dtype shape count size",
        "layers.{0..49,51..99}.experts.{0..29}.w U8 [1] 2,970 3.0 kB",
        "layers.9.b U8 [1] 1 1 B",
        "layers.50.w F16 [1] 1 2 B",
    ]  # fmt: skip
    listed = [
        line.split()[0]
        for line in run("info", "--all", source).stdout.splitlines()
        if ".ex" in line
    ]
    assert listed == names


def test_check_values(tmp):
    bad = np.zeros(2_000_001, "f4")
    bad[[0, 1_000_000, -1]] = [np.nan, -np.inf, np.nan]
    source = write(
        tmp / "m",
        build(
            {
                "bad": ("F32", [bad.size], bad.tobytes()),
                "f8": ("F8_E4M3", [2], b"\x7f\0"),
                "u": b"\xff",
            }
        ),
    )
    run("check", source)
    report = json.loads(run("check", "--values", "--json", source, code=1).stdout)
    counts = {name: (each["nan"], each["inf"]) for name, each in report["non_finite"].items()}
    assert counts == {"bad": (2, 1), "f8": (1, 0)}
    assert "bad: 2 NaN, 1 infinite" in run("check", "--values", source, code=1).stdout
    run("check", "--values", EXAMPLE)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("index", [(), (0, 0, 0), (2, 999, 3), (1, 1999, 1500)])
def test_check_values_gives_the_path_of_the_first(tmp, dtype, index):
    bad = np.ones((3, 2000, 1501)[: len(index)], dtype)
    bad.reshape(-1)[-1], bad[index] = np.nan, -np.inf
    source = write(tmp / "m", save({"a/b": bad}))
    found = json.loads(run("check", "--values", "--json", source, code=1).stdout)["non_finite"]
    assert found["a/b"]["index"] == list(index)
    path = shlex.split(run("check", "--values", source, code=1).stdout.splitlines()[0])[-1]
    assert path == found["a/b"]["first"]
    assert run("cat", source, f"{path}.txt").stdout.split() == ["-inf"]


def test_completions_and_the_manual():
    script = 'eval "$(safetfs completions bash)"; COMP_WORDS=(safetfs unm) COMP_CWORD=1'
    assert shell(f'{script}; _safetfs safetfs unm safetfs; echo "$COMPREPLY"') == "unmount\n"
    page = run("man").stdout
    assert (page.count(".TH "), ".SH UNMOUNT" in page, "max\\-shard\\-size" in page) == (
        1,
        True,
        True,
    )
