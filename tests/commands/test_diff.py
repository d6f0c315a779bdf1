"""`diff`, against NumPy and torch."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save
from support import EXAMPLE, GPT2, diff, real_model, run, write

RANDOM = np.random.default_rng(0)


def pair(tmp, old, new):
    return write(tmp / "a", save(old)), write(tmp / "b", save(new))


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


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f2", 1), ("f4", 1e-25), ("f4", 1e30), ("f8", 1e200), ("f8", 1e-200), ("i4", 1e6), ("c8", 1)],
)
def test_relative_l2_and_cosine(tmp, dtype, scale):
    base = RANDOM.normal(size=200_000) * (1 + 1j if dtype == "c8" else 1)
    part = base.copy()
    part[-10:] *= 3
    versions = {"near": base * 1.01 + 0.01, "far": RANDOM.permutation(base), "part": part}
    versions |= {"opposite": -base, "larger": base * 100 + 1}
    old = (base * scale).astype(dtype)
    new = {name: (each * scale).astype(dtype) for name, each in versions.items()}
    report = diff(*pair(tmp, dict.fromkeys(new, old), new))
    assert len(report["changed"]) == len(new)
    for entry in report["changed"]:
        a, b = (each.astype("c16") / scale for each in (old, new[entry["name"]]))
        norm = np.linalg.norm
        assert entry["relative_l2"] == pytest.approx(norm(b - a) / norm(a), rel=1e-9)
        assert entry["cosine"] == pytest.approx(np.vdot(a, b).real / norm(a) / norm(b), abs=1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_cosine_of_a_tensor_that_exploded_or_vanished(tmp, dtype):
    old, other = RANDOM.normal(size=(2, 200_000)).astype(dtype)
    spike = old.copy()
    spike[150_000] = 1e20
    new = {"spike": spike, "opposite": old * -1e18, "huge": other * 1e14, "tiny": other * 1e-20}
    changed = diff(*pair(tmp, dict.fromkeys(new, old), new))["changed"]
    a, norm = old.astype("f8"), np.linalg.norm
    expected = {name: a @ b / norm(a) / norm(b.astype("f8")) for name, b in new.items()}
    assert {each["name"]: each["cosine"] for each in changed} == pytest.approx(expected, abs=1e-12)


def test_measures_that_do_not_exist_are_null(tmp):
    zeros, ones = np.zeros(2, "f4"), np.ones(2, "f4")
    old = {"born": zeros, "died": ones, "nan": np.array([3, 1, 4], "f4"), "resized": ones}
    new = {"born": ones, "died": zeros, "nan": np.array([6, np.nan, 8], "f4"), "resized": ones[:1]}
    report = diff(*pair(tmp, old, new))
    found = [
        (each["relative_l2"], each["cosine"]) for each in report["changed"] + report["reshaped"]
    ]
    assert found == [(None, None), (1, None), (1, 1), (None, None)]


def test_sort_and_top(tmp):
    old = {name: np.array([100, 1], "f4") for name in "abcd"} | {"b": np.array([1, 0], "f4")}
    changes = {"a": [110, 1], "b": [2, 0], "c": [100, 9], "d": [100, np.inf]}
    files = pair(tmp, old, {name: np.array(each, "f4") for name, each in changes.items()})

    def order(*options):
        return "".join(each["name"] for each in diff(*files, *options)["changed"])

    assert order() == order("--sort=name") == "abcd"
    assert order("--sort=relative-l2") == "dbac"
    assert order("--sort=max-abs-diff") == "dacb"
    assert order("--sort=cosine") == "dcab"
    assert (order("--top=2"), diff(*files, "--top=3")["omitted"]) == ("db", 1)
    assert run("diff", *files, "--top=0", code=1).stdout.split() == ["and", "4", "more"]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
@pytest.mark.parametrize(("atol", "rtol"), [(3, None), (None, 0.1), (1, 0.02), (50, 0)])
def test_tolerances_are_those_of_isclose(tmp, dtype, atol, rtol):
    old = {str(n): (RANDOM.normal(size=9) * 100).astype(dtype) for n in range(40)}
    new = {n: (each + RANDOM.normal(size=9) * int(n) / 8).astype(dtype) for n, each in old.items()}
    options = [f"--{k}={v}" for k, v in {"atol": atol, "rtol": rtol}.items() if v is not None]
    close = {n: np.isclose(new[n] * 1.0, old[n].astype("f8"), rtol or 0, atol or 0) for n in old}
    far = {name: int((~each).sum()) for name, each in close.items() if not each.all()}
    report = diff(*pair(tmp, old, new), *options, code=int(bool(far)))
    assert {each["name"]: each["outside_tolerance"] for each in report["changed"]} == far
    assert report["unchanged"] == 40 - len(far)


def test_no_tolerance_hides_a_nan(tmp):
    run("diff", *pair(tmp, {"w": np.ones(1)}, {"w": np.full(1, np.nan)}), "--atol=1e9", code=1)


def test_select_and_drop_apply_to_both_sides(tmp):
    one, two = np.ones(1), np.ones(1) * 2
    files = pair(tmp, {"h.a": one, "h.b": one}, {"h.a": one, "h.b": two, "head": two})
    run("diff", *files, "--select", "h.*", "--drop", "*.b")
    assert diff(*files, "--drop", "head")["added"] == []
    assert "did you mean" in run("diff", *files, "--select", "heads", code=2).stderr


def test_tensors_that_only_changed_name(tmp):
    kept = {f"kept.{number}": np.full(2, number) for number in range(9)}
    zeros, middle = np.zeros(1000), np.zeros(1000)
    middle[500] = 1
    old = {"a": np.arange(5), "0.bias": zeros, "1.bias": zeros, "m": middle, "edited": middle * 2}
    new = {"z": np.arange(5), "1.b": zeros, "0.b": zeros, "n": middle, "other": middle * 3}
    files = pair(tmp, kept | old, kept | new)
    report = diff(*files)
    assert report["renamed"] == {"a": "z", "0.bias": "0.b", "1.bias": "1.b", "m": "n"}
    assert (set(report["removed"]), set(report["added"]), report["unchanged"]) == (
        set(old),
        set(new),
        9,
    )
    lines = run("diff", *files, code=1).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["added", "removed", *["renamed"] * 4]
    files = pair(tmp, {"x": middle}, {"y": middle * 2})
    assert diff(*files)["renamed"] == {}


@pytest.mark.parametrize(("before", "after"), [("", "module."), ("model.", ""), ("a.b.", "c.")])
def test_a_change_of_prefix_is_one_line_and_values_are_still_compared(tmp, before, after):
    tensors = {f"h.{n}.{leaf}": np.full(3, n + 1.0) for n in range(30) for leaf in ("w", "b")}
    old = {before + name: each for name, each in tensors.items()}
    new = {after + name: each for name, each in tensors.items()}
    line = f"renamed  {before}* -> {after}*: 60 tensors"
    assert run("diff", *pair(tmp, old, new), code=1).stdout.splitlines() == [line]
    files = pair(tmp, old, new | {f"{after}h.7.w": np.zeros(3)})
    first, second = run("diff", *files, code=1).stdout.splitlines()
    assert (first, second.split(":")[0]) == (line, f"changed  {after}h.7.w")
    report = diff(*files)
    assert report["prefixes"] == [{"old": before, "new": after, "tensors": 60}]
    assert [len(report[key]) for key in ("added", "removed", "renamed", "changed")] == [
        60,
        60,
        59,
        0,
    ]
    assert report["renamed_and_changed"][0]["old_name"] == f"{before}h.7.w"
    for prefix in (before, after):
        report = diff(*files, "--select", f"{prefix}h.7.*", "--drop", f"{before}h.7.b")
        assert (report["removed"], report["added"]) == ([f"{before}h.7.w"], [f"{after}h.7.w"])
        assert report["renamed_and_changed"][0]["relative_l2"] == 1


def test_what_was_not_compared_is_said(tmp):
    for name, config in [("a", b"{1}"), ("b", b"{2}")]:
        write(tmp / name / "model.safetensors", save({"w": np.ones(1)}))
        write(tmp / name / "notes.json", config)
        write(tmp / name / "vocab.txt", b"same")
    write(tmp / "b/chat.jinja", b"")
    write(tmp / "b/model.fp16.safetensors", save({"w": np.zeros(1)}))
    done = run("diff", tmp / "a", tmp / "b")
    assert done.stdout == ""
    first, second = done.stderr.splitlines()
    assert first.endswith('"chat.jinja", "notes.json"')
    assert second.endswith('were not compared: "model.fp16.safetensors"')
    assert run("diff", tmp / "a", tmp / "a").stderr == ""


def test_the_summary_names_what_is_lost(tmp):
    run("convert", EXAMPLE, tmp / "less.safetensors", "--drop", "step")
    said = run("diff", EXAMPLE, tmp / "less.safetensors", "--summary", code=1).stdout
    assert said.startswith('the second lacks "step"\n')


@pytest.mark.slow
def test_a_broken_fine_tune(tmp):
    base = real_model(GPT2) / "model.safetensors"
    old = safetensors.torch.load_file(base)
    new = {name: each * (1.5 if name.startswith("h.7.") else 1.001) for name, each in old.items()}
    new["h.3.mlp.c_fc.bias"][5] = torch.nan
    safetensors.torch.save_file(new, tmp / "tuned")
    lines = run("diff", base, tmp / "tuned", "--summary", code=1).stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert lines[0] == 'NaN or infinity in "h.3.mlp.c_fc.bias"'
    report = diff(base, tmp / "tuned", "--top=1")
    assert [each["name"] for each in report["changed"]] == ["h.3.mlp.c_fc.bias"]
    layers, modules = report["summary"]["layers"], report["summary"]["modules"]
    assert [layers[0]["name"], layers[1]["name"], modules[0]["name"]] == [
        "h.3",
        "h.7",
        "h.*.mlp.c_fc",
    ]
    a, b = (
        torch.cat([each.double().flatten() for name, each in side.items() if "h.7." in name])
        for side in (old, new)
    )
    assert layers[1]["relative_l2"] == pytest.approx(float((b - a).norm() / a.norm()))
