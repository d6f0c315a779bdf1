"""--blend, against torch in F64."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save
from support import QUANTIZED, bytes_read, contents, index_of, run, status, write

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}


def model(seed, dtype=None):
    random = torch.Generator().manual_seed(seed)
    tensors = {
        f"{name}.weight": torch.randn(301, 67, generator=random, dtype=torch.float64).to(
            dtype or own
        )
        for name, own in DTYPES.items()
    }
    others = {"scalar": torch.tensor(seed + 0.5), "empty": torch.zeros(0, 3)}
    return tensors | others | {"steps": torch.tensor([seed])}


@pytest.fixture
def three(tmp):
    """One file, BF16 shards, and a PyTorch file whose matrices are stored by columns."""
    models = [model(1), model(2, torch.bfloat16), model(3)]
    write(tmp / "a.safetensors", save(models[0]))
    homes = {
        name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(models[1])
    }
    for file in set(homes.values()):
        write(tmp / "b" / file, save({n: t for n, t in models[1].items() if homes[n] == file}))
    write(tmp / "b/model.safetensors.index.json", index_of(**homes))
    torch.save(
        {n: t.T.contiguous().T if t.ndim == 2 else t for n, t in models[2].items()}, tmp / "c"
    )
    return models


def blended(tmp, *edits):
    run("convert", "a.safetensors", "out.safetensors", "--force", *edits, cwd=tmp)
    return load_file(tmp / "out.safetensors")


def check(result, models, formula):
    assert result.keys() == models[0].keys()
    assert result.pop("steps").tolist() == [1]
    for name, tensor in result.items():
        exact = formula(*(each[name].double() for each in models))
        assert (tensor.dtype, tensor.shape) == (models[0][name].dtype, exact.shape)
        # torch rounds to 16 bits by way of F32, so where they differ ours has to be no further.
        theirs = exact.to(tensor.dtype)
        assert ((tensor.double() - exact).abs() <= (theirs.double() - exact).abs()).all(), name


@pytest.mark.parametrize(
    ("edits", "formula"),
    [
        ("--blend b", lambda a, b, c: (a + b) / 2),
        ("--blend b --blend c", lambda a, b, c: (a + b + c) / 3),
        ("--blend c --weight 0.3", lambda a, b, c: (1 - 0.3) * a + 0.3 * c),
        ("--blend b --weight 1 --blend c --weight -1", lambda a, b, c: a + b - c),
        ("--blend b --weight=1 --blend c --weight 0", lambda a, b, c: b),
    ],
)
def test_the_formula(tmp, three, edits, formula):
    check(blended(tmp, *edits.split()), three, formula)


def test_each_blend_has_its_own_limits(tmp, three):
    edits = ["--blend", "b", "--only", "f*", "--except", "f16*", "--blend", "c", "--only", "f64*"]
    result, (a, b, c) = blended(tmp, *edits), three
    assert result["f64.weight"].equal((a["f64.weight"] + b["f64.weight"] + c["f64.weight"]) / 3)
    assert result["f32.weight"].equal(((a["f32.weight"].double() + b["f32.weight"]) / 2).float())
    assert all(result[name].equal(a[name]) for name in ["f16.weight", "bf16.weight", "scalar"])


def test_what_all_have_alike_stays_as_it_is(tmp):
    special = [-0.0, torch.finfo().min, torch.inf, -torch.inf, 1e-45]
    source = write(
        tmp / "a.safetensors", save({"w": torch.cat([torch.tensor(special), torch.rand(999)])})
    )
    blended(tmp, "--blend", source, "--blend", source)
    assert contents(tmp / "out.safetensors") == contents(source)


def test_any_range_of_a_mount_and_no_more_is_read(tmp, three, mount):
    edits = ["--blend", tmp / "b", "--blend", tmp / "c"]
    whole = blended(tmp, *edits)["f32.weight"].numpy()
    point = mount(tmp / "a.safetensors", *edits, "--direct-io")
    with (point / "tensors/f32.weight").open("rb") as file:
        for start, length in np.random.default_rng(1).integers(0, 70000, (30, 2)):
            assert os.pread(file.fileno(), length, start) == whole.tobytes()[start : start + length]
    pid = status(point)["pid"]
    before = bytes_read(pid)
    assert (point / "slices/f32.weight/7,3:5").read_bytes() == whole[7, 3:5].tobytes()
    assert bytes_read(pid) - before < whole.nbytes / 4


def test_mistakes_come_together(tmp, three):
    other = three[2] | {
        "f32.weight": torch.zeros(2),
        "scalar": torch.tensor(1),
        "new": torch.ones(1),
    }
    del other["f16.weight"]
    write(tmp / "d.safetensors", save(other))
    edits = ["--blend", "d.safetensors", "--blend", "nowhere", "--blend", "b", "--only", "x*"]
    said = run("convert", "a.safetensors", "out", *edits, cwd=tmp, code=1).stderr
    for part in [
        'd.safetensors lacks tensors to blend: "f16.weight"',
        '"f32.weight" is [2] there, and [301, 67] here',
        'not plain floats in d.safetensors: "scalar"',
        "nowhere",
        'no tensor matches "x*"',
    ]:
        assert part in said
    assert not (tmp / "out").exists()
    edits = ["--blend", "d.safetensors", "--except", "f[13]*", "--except", "scalar"]
    said = run("convert", "a.safetensors", "out", *edits, cwd=tmp, code=1).stderr
    assert 'd.safetensors has tensors that the source lacks: "new"' in said
    assert not (tmp / "out").exists()
    assert blended(tmp, *edits, "--except", "new").keys() == three[0].keys()


@pytest.mark.parametrize(
    "edits",
    [
        "--weight 1",
        "--cast f16 --weight 1",
        "--blend b --weight 1 --weight 2",
        "--blend b --weight 0,5",
        "--blend b --weight nan",
        "--blend b --weight 0.5 --blend c",
        "--dequantize f16 --only x",
    ],
)
def test_misplaced_options(tmp, three, edits):
    assert "hint:" in run("convert", "a.safetensors", "out", *edits.split(), cwd=tmp, code=2).stderr


def test_codes_are_never_blended(tmp):
    source = QUANTIZED / "fp8-block-ragged"
    assert "dequantize before" in run("info", source, "--blend", source, code=1).stderr
    plain = QUANTIZED / "fp8-block-ragged.expected.safetensors"
    run("convert", source, tmp / "out", "--dequantize", "f32", "--blend", source)
    assert contents(tmp / "out") == contents(plain)


def test_in_place_and_never_over_the_other(tmp, three):
    run("convert", "a.safetensors", "d.safetensors", cwd=tmp)
    (tmp / "link").symlink_to("d.safetensors")
    for command in ["convert c d.safetensors", "mount c mnt --output d.safetensors"]:
        said = run(*command.split(), "--force", "--blend", "link", cwd=tmp, code=1).stderr
        assert "which an edit mixes in" in said
    assert contents(tmp / "d.safetensors") == contents(tmp / "a.safetensors")
    run("convert", "d.safetensors", "d.safetensors", "--blend", "b", cwd=tmp)
    check(load_file(tmp / "d.safetensors"), three, lambda a, b, c: (a + b) / 2)


def test_an_overflow_in_place_changes_nothing(tmp):
    source = write(tmp / "a.safetensors", save({"w": torch.tensor([6e4], dtype=torch.float16)}))
    other, before = write(tmp / "b.safetensors", save({"w": torch.tensor([1e5])})), contents(source)
    said = run("convert", source, source, "--blend", other, code=1).stderr
    assert '"w" would become infinite' in said
    assert contents(source) == before


def test_a_spool_resumes_only_over_the_same_other(tmp, three):
    def mount(folder, other, code=0):
        words = [tmp / "a.safetensors", tmp / "mnt", "--output", tmp / "out.safetensors"]
        return run("mount", *words, "--blend", other, cwd=folder, code=code).stderr

    mount(tmp, "c")
    (tmp / "mnt/staging/scalar").write_bytes(np.float32(7).tobytes())
    run("unmount", tmp / "mnt", "--keep")
    (tmp / "c").rename(tmp / "kept")
    torch.save(model(4), tmp / "c")
    assert "another source" in mount(tmp, "c", code=1)
    (tmp / "kept").rename(tmp / "c")
    assert "resumed" in mount(tmp / "b", "../c")
    run("unmount", tmp / "mnt")
    result = load_file(tmp / "out.safetensors")
    assert result["scalar"] == 7
    assert result["f64.weight"].equal((three[0]["f64.weight"] + three[2]["f64.weight"]) / 2)


def test_a_private_other_makes_the_mount_private(tmp, three, mount):
    (tmp / "c").chmod(0o600)
    point = mount(tmp / "a.safetensors", "--blend", tmp / "c")
    assert (point / "tensors/scalar").stat().st_mode & 0o077 == 0


def test_a_remote_other_keeps_its_secrets(tmp, three, web, mount):
    write(web.folder / "c.pt", (tmp / "c").read_bytes())
    address, out = f"{web.url}/c.pt?token=hunter2", tmp / "out.safetensors"
    point = mount(tmp / "a.safetensors", "--blend", address, "--output", out)
    (point / "staging/steps").write_bytes(np.int64(1).tobytes())
    paths = [*tmp.glob(".*/**/*"), *tmp.glob("cache/**/*")]
    kept = [path.read_bytes() for path in paths if path.is_file()]
    assert b"hunter2" not in b"".join(kept) + json.dumps(status(point)).encode()
    run("unmount", point)
    check(load_file(out), three, lambda a, b, c: (a + c) / 2)
