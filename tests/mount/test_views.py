"""Views and casts, against NumPy, ml_dtypes and torch."""

import io
import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetfs
import torch
from PIL import Image
from safetensors.numpy import load, save
from safetensors.torch import load_file
from support import (
    EXAMPLE,
    GPT2,
    build,
    bytes_read,
    entry,
    eventually,
    frame,
    real_model,
    run,
    shell,
    status,
    write,
)
from support.remote import cat
from transformers import AutoModelForCausalLM

SMALL = {"F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
SMALL |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "BF16": "bfloat16"}
NATIVE = {"F16": "f2", "F32": "f4", "F64": "f8", "C64": "c8", "BOOL": "?"}
NATIVE |= {
    f"{kind}{bits}": f"{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)
}
TYPES = {name: np.dtype(getattr(ml_dtypes, kind)) for name, kind in SMALL.items()}
TYPES |= {name: np.dtype(code) for name, code in NATIVE.items()}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def patterns(name):
    """Every 8- and 16-bit pattern; of wider types, the edges and random ones."""
    dtype = TYPES[name]
    if name == "BOOL":
        return np.array([True, False, True, True])
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    noise = np.frombuffer(random.Random(0).randbytes(20_000 * dtype.itemsize), dtype)
    if dtype.kind in "iu":
        return np.concatenate([noise, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)])
    if name == "C64":
        return noise
    # Each tie between two 16-bit floats, subnormals and overflow included, with its neighbours.
    grids = [np.unique(patterns(narrow).astype("f8")) for narrow in ("F16", "BF16")]
    ties = [(grid[1:] + grid[:-1]) / 2 for grid in grids]
    edges = [65520, 2.0**128 - 2.0**119, 2.0**128 - 2.0**103, 2.0**-150, 1 + 2.0**-24, 1e300, -0.0]
    ties = np.concatenate([*ties, edges]).astype(dtype)
    return np.concatenate([noise, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def stored(name, array):
    return name, list(array.shape), array.tobytes()


def assert_identical(found, expected):
    """Bit for bit, except that any NaN will do for a NaN."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype.kind == "c":
        return assert_identical(found.ravel().view("f4"), expected.ravel().view("f4"))
    is_number = expected == expected
    assert np.array_equal(found == found, is_number)
    assert found[is_number].tobytes() == expected[is_number].tobytes()


@pytest.mark.parametrize("source", ["F64", "F32", "F16", "BF16"])
@pytest.mark.parametrize("target", ["F32", "F16", "BF16"])
def test_casts(tmp, source, target):
    values = patterns(source)
    file = write(tmp / "m", build({"w": stored(source, values)}))
    path = f"as/{target.lower()}/tensors/w"
    expected = (values if source == "F64" else values.astype("f4")).astype(TYPES[target])
    overflows = bool((np.isfinite(values) & ~np.isfinite(expected)).any())
    said = run("cat", file, path, text=False, code=int(overflows)).stderr
    assert (b'"w" would become infinite' in said) == overflows
    data = run("cat", file, path, "--allow=non-finite", text=False).stdout
    found = np.frombuffer(data, TYPES[target])
    assert_identical(found, expected)
    theirs = load_file(file)["w"].to(getattr(torch, TYPES[target].name))
    assert_identical(found, theirs.view(torch.uint8).numpy().view(TYPES[target]))


@pytest.mark.parametrize("name", [*TYPES, "F4"])
def test_a_tensor_gives_numpy_its_values_and_bytes_its_bytes(tmp, mount, name):
    shapes = {"matrix": (2, 2), "scalar": (), "empty": (0,), "hollow": (2, 0, 4)}
    if name == "F4":
        # One value would be half a byte.
        del shapes["scalar"]
    values = np.array([1, 0.5, 4, 2]).astype(TYPES.get(name, ml_dtypes.float4_e2m1fn))
    arrays = {key: np.resize(values, shape) for key, shape in shapes.items()}
    tensors = {key: stored(name, array) for key, array in arrays.items()}
    if name == "F4":
        low, high = values.view("u1").reshape(2, 2).T
        tensors["matrix"] = name, [2, 2], (low | high << 4).tobytes()
    root = mount(write(tmp / "m", build(tensors)))
    for key, array in arrays.items():
        tensor = safetfs.read(root / "tensors" / key)
        assert isinstance(tensor, safetfs.Tensor)
        for found in (np.asarray(tensor), np.array(tensor), tensor.numpy()):
            assert_identical(found, array)
        assert_identical(np.asarray(tensor, "c16"), array.astype("c16"))
        assert bytes(tensor) == tensors[key][2]
        if name in NATIVE:
            assert_identical(np.asarray(memoryview(tensor)), array)


def expected_stats(values):
    wide = np.abs(values.astype("c16")) if values.dtype.kind == "c" else values.astype("f8")
    finite = wide[np.isfinite(wide)]
    exact = values.ravel().astype(object) if values.dtype.kind in "iu" else finite
    counts = {"count": wide.size, "nan": np.isnan(wide).sum(), "inf": np.isinf(wide).sum()}
    counts["zeros"] = (wide == 0).sum()
    if not finite.size:
        return counts | dict.fromkeys(["min", "max", "mean", "std"])
    scale = float(np.abs(finite).max()) or 1
    mean, std = (finite / scale).mean() * scale, (finite / scale).std() * scale
    close = {
        "mean": pytest.approx(mean, abs=scale * 1e-12),
        "std": pytest.approx(std, abs=scale * 1e-12),
    }
    if values.dtype.kind == "c":
        return (
            counts | close | {"min": pytest.approx(exact.min()), "max": pytest.approx(exact.max())}
        )
    return counts | close | {"min": exact.min(), "max": exact.max()}


def assert_every_view(source, name, values):
    folder = f"slices/{name}"
    widened = values if values.dtype in map(np.dtype, NATIVE.values()) else values.astype("f4")
    assert_identical(np.load(io.BytesIO(cat(source, f"{folder}/all.npy"))), widened)
    text = cat(source, f"{folder}/all.txt").decode()
    if values.size:
        rows = widened.reshape(-1, values.shape[-1] if values.shape else 1)
        assert len(set(map(len, text.splitlines()))) == 1
        read = np.loadtxt(io.StringIO(text), "u1" if rows.dtype == bool else rows.dtype, ndmin=2)
        assert_identical(read.astype(rows.dtype), rows)
    else:
        assert text == ""
    assert json.loads(cat(source, f"{folder}/all.stats.json")) == expected_stats(values)
    assert max(Image.open(io.BytesIO(cat(source, f"{folder}/all.png"))).convert("RGB").size) <= 512


@pytest.mark.parametrize("name", TYPES)
def test_every_view_of_every_dtype(tmp, name):
    every = patterns(name)
    arrays = {"all": every, "scalar": every[-1:].reshape(()), "empty": every[:0].reshape(3, 0)}
    arrays["deep"] = every[-4:].reshape([1] * 30 + [2, 1, 2])
    source = write(tmp / "m", build({key: stored(name, array) for key, array in arrays.items()}))
    for key, array in arrays.items():
        assert_every_view(source, key, array)


def test_f4_and_f6(tmp, mount):
    source = write(
        tmp / "m", build({"w": ("F4", [32, 16], bytes(range(256))), "s": ("F6_E2M3", [4], b"abc")})
    )
    codes = np.array([(byte & 15, byte >> 4) for byte in range(256)], "u1").reshape(32, 16)
    assert_every_view(source, "w", codes.view(ml_dtypes.float4_e2m1fn))
    assert os.listdir(mount(source) / "slices/s") == ["all.json"]
    assert "no agreed packing" in run("cat", source, "slices/s/all.txt", code=1).stderr


def test_text_is_what_c_prints(tmp):
    source = write(tmp / "m", save({"w": np.array([[1.5, -1e-20], [np.nan, -np.inf]], "f4")}))
    lines = [" ".join(f"{value:15.8e}" for value in row) for row in load(source.read_bytes())["w"]]
    assert cat(source, "slices/w/all.txt").decode().splitlines() == lines


@pytest.mark.parametrize(
    "values", [[1e308, -1.7e308, 1.7e308] * 9000, [1e-200, 3e-200], [1e9, 1e9 + 2**-10] * 9000]
)
def test_statistics_survive_extreme_scales(tmp, values):
    found = json.loads(
        cat(write(tmp / "m", save({"w": np.array(values)})), "slices/w/all.stats.json")
    )
    exact = [Fraction(value) for value in values]
    mean = sum(exact) / len(exact)
    variance = sum((value - mean) ** 2 for value in exact) / len(exact)
    assert float(Fraction(found["mean"]) / mean) == pytest.approx(1, rel=1e-9)
    assert float(Fraction(found["std"]) ** 2 / variance) == pytest.approx(1, rel=1e-6)


def test_the_heat_map_shows_sign_outliers_and_non_finite_values(tmp):
    array = np.full((2048, 1024), 0.01, "f4")
    array[:1024], array[:, :200], array[2000, 1000], array[5, 5], array[5, 1001] = (
        -1,
        0,
        5,
        np.nan,
        np.inf,
    )
    picture = Image.open(io.BytesIO(cat(write(tmp / "m", save({"w": array})), "slices/w/all.png")))
    colours = {(300, 100): (20, 80, 170), (50, 100): (255, 255, 255), (500, 500): (180, 20, 40)}
    colours |= {(2, 1): (0, 0, 0), (500, 1): (0, 220, 0)}
    assert {at: picture.convert("RGB").getpixel(at) for at in colours} == colours


def test_any_range_equals_that_of_the_whole(tmp, mount):
    array = np.random.default_rng(0).normal(size=(300, 401))
    tensors = {"w": stored("F64", array), "q": ("F4", [300, 400], array.tobytes()[:60_000])}
    source = write(tmp / "m", build(tensors))
    root, generator = mount(source, "--direct-io"), random.Random(0)
    files = [
        f"slices/{name}/::-2,2:400{suffix}"
        for name in "wq"
        for suffix in (".npy", ".txt", ".stats.json", ".png")
    ]
    files += [
        "as/f16/tensors/w",
        "as/bf16/slices/w/5:,::3.npy",
        "as/f32/model/m.safetensors",
        "as/f16/index.json",
    ]
    before = bytes_read(status(root)["pid"])
    sizes = {path: (root / path).stat().st_size for path in files}
    assert bytes_read(status(root)["pid"]) - before < 20_000
    for path in files:
        whole = cat(source, path)
        assert len(whole) == sizes[path]
        with open(root / path, "rb") as file:
            for _ in range(30):
                offset, length = generator.randrange(len(whole)), generator.choice([1, 7, 300_001])
                assert os.pread(file.fileno(), length, offset) == whole[offset:][:length], path


def test_cast_trees(mount):
    root, arrays = mount(EXAMPLE), safetfs.numpy.load_file(EXAMPLE)
    times = {(root / "tensors/step").stat().st_mtime_ns}
    for name in ("f32", "f16", "bf16"):
        tree = root / "as" / name
        cast = {
            key: a if key == "step" else a.astype("f4").astype(TYPES[name.upper()])
            for key, a in arrays.items()
        }
        expected = save(cast, {"format": "pt"})
        assert (tree / "model/tiny.safetensors").read_bytes() == expected
        for loaded in (
            safetfs.safe_open(tree, "np").get_tensors(),
            safetfs.load_state_dict(tree / "tensors", "np"),
        ):
            assert save(dict(loaded), {"format": "pt"}) == expected
        assert sorted(os.listdir(tree)) == [
            "index.json",
            "metadata.json",
            "model",
            "slices",
            "tensors",
        ]
        times.add((tree / "tensors/step").stat().st_mtime_ns)
    assert (len(times), len({each % 10**9 for each in times})) == (4, 1)


@pytest.mark.slow
def test_tools_on_a_real_model(mount):
    root = mount(real_model(GPT2))
    weight = load_file(real_model(GPT2) / "model.safetensors")["wte.weight"]
    folder = root / "slices/wte.weight"
    assert np.array_equal(np.load(folder / "all.npy", mmap_mode="r")[40_000], weight[40_000])
    assert np.array_equal(np.loadtxt(folder / "5:9.txt", "f4"), weight[5:9])
    assert float(shell(f"head -n2 {folder}/all.txt | awk 'END {{print $3}}'")) == pytest.approx(
        weight[1, 2].item()
    )
    assert float(shell(f"jq .std {folder}/all.stats.json")) == pytest.approx(
        weight.double().std(correction=0).item()
    )
    assert Image.open(folder / "all.png").convert("RGB").size == (512, 512)
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        for path in (root / "as/bf16/model", real_model(GPT2))
    )
    tokens = torch.tensor([[1, 50, 700]])
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)


@pytest.mark.slow
def test_slow_reads_stall_nothing_and_can_be_interrupted(tmp, mount):
    with open(write(tmp / "m", frame({"w": entry("U8", [1 << 40], 0, 1 << 40)})), "ab") as file:
        file.truncate(file.tell() + (1 << 40))
    root = mount(tmp / "m")
    threads = f"/proc/{status(root)['pid']}/task"
    idle = len(os.listdir(threads))
    readers = [subprocess.Popen(["cat", root / f"slices/w/{n}:.stats.json"]) for n in range(10)]
    waits = [Path(f"/proc/{reader.pid}/wchan") for reader in readers]
    eventually(lambda: len(os.listdir(threads)) >= idle + 4)
    eventually(lambda: all(wait.read_text() != "0" for wait in waits))
    assert shell(f"ls {root}/tensors; head -n1 {root}/slices/w/:2.txt").split()[-3:] == [
        "w.json",
        "0",
        "0",
    ]
    # One at a time, so that some are still waiting for their turn.
    for reader in reversed(readers):
        reader.terminate()
        assert reader.wait(60) == -15
    eventually(lambda: len(os.listdir(threads)) <= idle + 1)


@pytest.mark.slow
def test_many_pictures_at_once_all_arrive(tmp, mount):
    values = np.random.default_rng(0).normal(size=(600, 600)).astype("f4")
    source = write(tmp / "m", build({"w": ("F32", values.shape, values.tobytes())}))
    picture = mount(source) / "slices/w/all.png"
    with ThreadPoolExecutor(20) as pool:
        found = set(pool.map(lambda _: picture.read_bytes(), range(20)))
    assert found == {run("cat", source, "slices/w/all.png", text=False).stdout}
