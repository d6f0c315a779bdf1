"""What staged files mean, and each problem."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file
from support import EXAMPLE, build, contents, metadata_of, run, shell, status, write

SIDECAR = """echo '{"dtype": "U8", "shape": [1]}' >"""


@pytest.fixture
def point(tmp, mount):
    np.save(tmp / "f32.npy", np.ones((8, 8), np.float32))
    np.save(tmp / "text.npy", np.array(["a"]))
    write(tmp / "x.safetensors", build({"step": b"x"}, {"k": "x"}))
    write(tmp / "y.safetensors", build({"y": b"y"}, {"k": "y"}))
    return mount(EXAMPLE, "--output", tmp / "out.safetensors")


@pytest.mark.parametrize(
    ("script", "file", "problem", "cure"),
    [
        ("printf x >new", "new", "has no dtype", f"{SIDECAR} new.json"),
        ("printf x >>step", "step", "has 9 bytes, but I64 [] needs 8", "truncate -s 8 step"),
        (f"{SIDECAR} new.json", "new.json", "sidecar with no tensor", "printf x >new"),
        ('echo \'{"dtype": "I64",}\' >step.json', "step.json", "trailing comma", "rm step.json"),
        (
            "sed -i s/I64/long/ step.json",
            "step.json",
            "unknown dtype",
            "sed -i s/long/int64/ step.json",
        ),
        (
            "echo [] >__metadata__.json",
            "__metadata__.json",
            "an object",
            ": >__metadata__.json; rm __*",
        ),
        ("cp ../../x.safetensors .; printf 12345678 >step", "step", "and so does", "rm step"),
        (
            "cp ../../x.safetensors .; cp x.safetensors z.safetensors",
            "z.safetensors",
            "so does",
            "rm z*",
        ),
        ("cp ../../f32.npy step.npy; printf 12345678 >step", "step.npy", "and so does", "rm step"),
        ("cp ../../[xy].safetensors .", "y.safetensors", "disagrees", "echo {} >__metadata__.json"),
        ("head -c -1 ../../y.safetensors >y.safetensors", "y.safetensors", "truncated", "rm y*"),
        (
            "mv step __metadata__x; mv __metadata__x __metadata__",
            "__metadata__",
            "cannot be named",
            "mv __metadata__ m",
        ),
        ("mv step 50%", "50%", "escaped", "mv 50% 50%25"),
        (
            "sed -i s/F16/BF16/ layers.0.bias.json; mv layers.0.bias.json layers.1.bias.json",
            "layers.1.bias",
            "a move put it",
            "rm layers.1.bias.json",
        ),
        ("sed -i '' layers.0.bias; mv layers.0.bias step", "step", "a move put it", "rm step.json"),
        ("mv layers.0.bias step", "step", "a move put it", "rm step.json"),
        ("mv layers.0.bias.json step.json", "step", "a move put it", "rm step.json"),
        (
            "sed -i s/F16/BF16/ layers.1.bias.json; mv layers.0.bias layers.1.bias",
            "layers.1.bias",
            "was F16 [8]",
            "sed -i '' layers.1.bias.json",
        ),
        (
            "cp ../../f32.npy layers.0.weight.npy",
            "layers.0.weight.npy",
            "would replace a tensor that is BF16",
            "sed -i '' layers.0.weight.json",
        ),
        (f"cp ../../f32.npy n.npy; {SIDECAR} n.json", "n.npy", "has the shape", "rm n.json"),
        ("cp ../../text.npy .", "text.npy", "<U1", "rm text.npy"),
        ("head -c -1 ../../f32.npy >n.npy", "n.npy", "needs 256", "rm n.npy"),
        ("rm -rf .. ../* 2>/dev/null || true", ".", "every tensor", "cp ../tensors/step* ."),
    ],
)
def test_problem_and_cure(tmp, point, script, file, problem, cure):
    shell(script, cwd=point / "staging")
    (found,) = status(point)["pending"]["problems"]
    assert found["file"] == file
    assert problem in found["problem"]
    assert found["cure"] in run("unmount", point, code=1).stderr
    assert not (tmp / "out.safetensors").exists()
    shell(cure, cwd=point / "staging")
    run("unmount", point)
    assert contents(tmp / "out.safetensors")


def test_all_problems_come_together(point):
    shell("touch one two", cwd=point / "staging")
    with open(point / "staging/step", "r+b"):
        said = run("commit", point, code=1).stderr
    assert "3 problems" in said
    assert "step: is open for writing" in said


def test_a_closed_file_is_never_seen_as_open(point):
    shell(
        "for n in {1..50}; do cp ../tensors/step step; safetfs commit ..; done", point / "staging"
    )


def test_status_lists_the_changes(point):
    script = (
        "mv step steps; rm layers.0.bias; cp ../../f32.npy . ; touch .x; echo {} >__metadata__.json"
    )
    shell(f"{script}; cp layers.0.weight layers.1.weight", cwd=point / "staging")
    assert status(point)["pending"] == {
        "companions": [],
        "added": ["f32"],
        "removed": ["layers.0.bias"],
        "renamed": {"step": "steps"},
        "changed": ["layers.1.weight"],
        "metadata": True,
        "committed": False,
        "ignored": [".x", "layers.0.bias.json", "step.json"],
        "problems": [],
    }
    assert "step -> steps" in run("status", point).stdout
    assert "keeps 5 tensors of the source" in run("commit", point).stderr
    assert status(point)["pending"]["committed"]


def test_awkward_names_survive_a_round_trip(tmp, mount):
    names = ["", "a/b", "w.json", "x~", ".h", "é" * 200, "m.safetensors.index", 'q"\\\n']
    source = write(tmp / "m", build({name: name.encode() for name in names}))
    point = mount(source, "--output", tmp / "out.safetensors")
    run("pack", point / "tensors", tmp / "packed.safetensors")
    shell("rm ./*.json", cwd=point / "staging")
    run("unmount", point)
    assert contents(tmp / "out.safetensors") == contents(source)
    assert contents(tmp / "packed.safetensors") == contents(source)


def packed(tmp):
    run("pack", tmp / "in", tmp / "out.safetensors", "--force")
    return tmp / "out.safetensors"


def test_npy_of_any_byte_order_and_layout(tmp):
    (tmp / "in").mkdir()
    generator, expected = np.random.default_rng(0), {}
    for code in ["b1", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8", "c8"]:
        for shape in [(), (0, 2), (3, 4, 5), (700, 900) if code == "f4" else (1, 2)]:
            array = np.asarray(generator.uniform(0, 99, shape) * (1 + 2j if code == "c8" else 1))
            for layout in ("<C", ">C", "<F", ">F"):
                name = f"{code}{shape}{layout}"
                expected[name] = array.astype(code)
                np.save(tmp / f"in/{name}.npy", array.astype(layout[0] + code, order=layout[1]))
    assert packed(tmp).read_bytes() == save(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spelling", ["BF16", "bf16", "bfloat16", "torch.bfloat16"])
def test_json_as_people_write_it(tmp, encoding, spelling):
    write(tmp / "in/w.json", f'{{\r\n"dtype": "{spelling}"\r\n}}\r\n'.encode(encoding))
    write(tmp / "in/__metadata__.json", '{"z": "é", "a": [1, 2]}'.encode(encoding))
    array = np.linspace(-3, 3, 99, dtype=np.float32)
    np.save(tmp / "in/w.npy", array)
    assert contents(packed(tmp)) == {
        "w": ("BF16", [99], array.astype(ml_dtypes.bfloat16).tobytes())
    }
    assert metadata_of(packed(tmp)) == {"z": "é", "a": "[1,2]"}
    assert packed(tmp).read_bytes()[8:].startswith(b'{"__metadata__":{"z":')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"dtype": "U8"}'.encode("utf-16")[:-1], "not UTF-8 or UTF-16"),
        ('{"dtype": "U8", "name": "é"}'.encode("latin-1"), "not UTF-8 or UTF-16"),
    ],
)
def test_json_in_another_encoding_is_refused(tmp, text, cause):
    write(tmp / "in/w", b"w")
    write(tmp / "in/w.json", text)
    said = run("pack", tmp / "in", tmp / "out", code=1).stderr
    assert cause in said
    assert "save it as UTF-8" in said


def test_npy_as_python_2_wrote_it(tmp):
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }".ljust(69) + b"\n"
    write(tmp / "in/w.npy", b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + b"abcd")
    assert contents(packed(tmp)) == {"w": ("I16", [1, 2], b"abcd")}


def test_pack_refuses_what_it_cannot_use(tmp):
    (tmp / "in").mkdir()
    assert "no tensors" in run("pack", tmp / "in", tmp / "out", code=1).stderr
    save_file({"w": np.ones(1)}, tmp / "in/m.safetensors")
    (tmp / "in/sub").mkdir()
    assert "sub: is a folder" in run("pack", tmp / "in", tmp / "out", code=1).stderr
    (tmp / "in/sub").rename(tmp / "in/.git")
    assert json.loads(run("pack", tmp / "in", tmp / "out", "--json").stdout)["tensors"] == 1
    assert sorted(path.name for path in tmp.iterdir()) == ["in", "out"]


def test_a_sidecar_does_not_vouch_for_the_next_holder_of_its_old_name(tmp, mount):
    tensors = {"a": ("BF16", [1], b"aa"), "b": ("F16", [1], b"bb")}
    source = write(tmp / "m.safetensors", build(tensors))
    point = mount(source, "--output", source)
    script = "sed -i '' a.json; mv a t; mv a.json t.json; mv b a; rm b.json; safetfs commit .."
    shell(f"{script}; mv a t", cwd=point / "staging")
    assert "t: was F16 [1], but a move" in run("commit", point, code=1).stderr


def test_pack_does_not_overwrite_its_own_input(tmp):
    model = write(tmp / "in/model.safetensors", EXAMPLE.read_bytes())
    np.save(tmp / "in/head.npy", np.ones(2))
    assert "one of the files" in run("pack", tmp / "in", model, "--force", code=1).stderr
    assert model.read_bytes() == EXAMPLE.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "dtype"), [("<f4", "F32"), (">f4", "F16")])
@pytest.mark.parametrize(
    "shape", [(4001, 4503), (6_000_001, 3), (3, 6_000_001), (300, 60_001), (261, 263, 265)], ids=str
)
def test_a_fortran_array_is_read_once_in_long_runs(tmp, mount, shape, stored, dtype):
    array = np.random.default_rng(0).random(shape[::-1], "f4").T
    point = mount(EXAMPLE, "--output", tmp / "out.safetensors")
    write(point / "staging/w.json", json.dumps({"dtype": dtype}).encode())
    np.save(point / "staging/w.npy", array.astype(stored))

    def counts():
        """Bytes read, and calls that read or write."""
        words = Path(f"/proc/{status(point)['pid']}/io").read_text().split()
        return np.array([int(words[1]), int(words[5]) + int(words[7])])

    before = counts()
    run("commit", point)
    read, calls = counts() - before
    expected = array.astype({"F32": "f4", "F16": "f2"}[dtype]).tobytes()
    assert contents(tmp / "out.safetensors")["w"] == (dtype, list(shape), expected)
    assert read < 3.1 * array.nbytes
    assert calls < array.nbytes / 2000
