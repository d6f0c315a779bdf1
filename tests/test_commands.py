"""The commands that need no mount."""

import json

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


def test_diff(tmp):
    large = np.random.default_rng(0).normal(size=3_000_000).astype("f4")
    edited = large.copy()
    edited[[5, 2_999_999]] += [0.25, -3]
    pairs = {
        "same": (np.array([np.nan, 1]),) * 2,
        "large": (large, edited),
        "integer": (np.array([2**62]), np.array([2**62 + 1])),
        "complex": (np.array([1 + 1j], "c8"), np.array([4 + 5j], "c8")),
        "nan": (np.array([1, 2, np.nan], "f2"), np.array([np.inf, 2.5, np.nan], "f2")),
        "zero": (np.zeros(1), -np.zeros(1)),
        "reshaped": (np.ones((2, 3)), np.ones(6)),
        "resized": (np.ones(2), np.ones(3)),
        "retyped": (large, large.astype("f2")),
    }
    a = write(
        tmp / "a",
        save({"gone": large[:1]} | {n: p[0] for n, p in pairs.items()}, {"k": "1", "x": ""}),
    )
    b = write(tmp / "b", save({"new": large[:1]} | {n: p[1] for n, p in pairs.items()}, {"k": "2"}))
    report = json.loads(run("diff", a, b, "--json", code=1).stdout)

    def gaps(kind):
        return {each["name"]: each["max_abs_diff"] for each in report[kind]}

    def gap(name):
        return np.abs(pairs[name][0] - pairs[name][1]).max()

    assert (report["added"], report["removed"], report["unchanged"]) == (["new"], ["gone"], 1)
    assert gaps("changed") == {
        "complex": 5,
        "integer": 1,
        "large": gap("large"),
        "nan": 0.5,
        "zero": 0,
    }
    assert [each["non_finite"] for each in report["changed"]] == [0, 0, 0, 1, 0]
    assert (gaps("reshaped"), gaps("retyped")) == (
        {"reshaped": 0, "resized": None},
        {"retyped": gap("retyped")},
    )
    assert report["metadata"] == {"k": {"old": "1", "new": "2"}, "x": {"old": "", "new": None}}
    assert (
        "changed  complex: C64 [1], largest difference 5.000e0" in run("diff", a, b, code=1).stdout
    )
    assert run("diff", a, a).stdout == ""
    run("diff", a, tmp / "absent", code=2)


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
    assert report["non_finite"] == {"bad": {"nan": 2, "inf": 1}, "f8": {"nan": 1, "inf": 0}}
    assert "bad: 2 NaN, 1 infinite" in run("check", "--values", source, code=1).stdout
    run("check", "--values", EXAMPLE)


def test_completions_and_the_manual():
    script = 'eval "$(safetfs completions bash)"; COMP_WORDS=(safetfs unm) COMP_CWORD=1'
    assert shell(f'{script}; _safetfs safetfs unm safetfs; echo "$COMPREPLY"') == "unmount\n"
    page = run("man").stdout
    assert (page.count(".TH "), ".SH UNMOUNT" in page, "max\\-shard\\-size" in page) == (
        1,
        True,
        True,
    )
