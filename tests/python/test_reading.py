"""Reading, against safetensors and NumPy."""

import contextlib
import gzip
import importlib
import inspect
import io
import json
import os
import random
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import safetfs
import torch
from support import (
    BITS,
    EXAMPLE,
    GPT2,
    build,
    bytes_read,
    contents,
    entry,
    frame,
    python,
    real_model,
    status,
    write,
)

BACKENDS = pytest.mark.parametrize("backend", ["mmap", "pread"])
MODULES = {
    "np": "numpy",
    "pt": "torch",
    "tf": "tensorflow",
    "flax": "flax",
    "mlx": "mlx",
    "paddle": "paddle",
}
# These take long to import.
MARKS = {"tf": pytest.mark.slow, "paddle": pytest.mark.slow}
FRAMEWORKS = pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=MARKS.get(name, ())) for name in MODULES]
)
F6 = {"F6_E2M3", "F6_E3M2"}
FNUZ = {"F8_E4M3FNUZ", "F8_E5M2FNUZ"}
LACKS = {
    "np": F6,
    "pt": F6,
    "flax": F6,
    "tf": F6 | {"F8_E8M0"},
    "mlx": {name for name in BITS if name.startswith(("F4", "F6_", "F8"))},
    "paddle": F6 | FNUZ | {"F4", "F8_E8M0", "U16", "U32", "U64"},
}


def raw(value):
    """The dtype, shape and bytes of any framework's tensor, by that framework's own means."""
    dtype, shape = str(value.dtype), tuple(value.shape)
    if isinstance(value, torch.Tensor):
        value = value.reshape(-1).view(torch.uint8)
    elif dtype == "mlx.core.bfloat16":
        value = value.view(importlib.import_module("mlx.core").uint16)
    return dtype, shape, np.asarray(value.numpy() if hasattr(value, "numpy") else value).tobytes()


def sample(dtype, shape):
    size = int(np.prod(shape)) * BITS[dtype] // 8
    return (
        dtype,
        shape,
        bytes(random.Random(size).choices(range(2 if dtype == "BOOL" else 60), k=size)),
    )


def failure_of_safetensors(framework, dtype, name):
    """Expects the error of safetensors where it is known not to load a sample, and none elsewhere.

    The test has already checked those samples by saving them again.
    """
    if framework in ("np", "tf", "flax") and dtype.startswith(("F4", "F8")):
        return pytest.raises(AttributeError, match=r"'numpy' has no attribute 'float[48]_")
    if framework == "paddle" and name == "empty" and BITS[dtype] > 8:
        return pytest.raises(ValueError, match="must be 1 to view uint8")
    return contextlib.nullcontext()


@FRAMEWORKS
@BACKENDS
@pytest.mark.parametrize("dtype", BITS)
def test_every_dtype(tmp_path, framework, backend, dtype):
    shapes = {"small": [3, 4], "large": [300, 512], "empty": [0, 4]}
    shapes |= {"scalar": []} if BITS[dtype] >= 8 else {}
    tensors = {name: sample(dtype, shape) for name, shape in shapes.items()}
    path = write(tmp_path / "m", build(tensors))
    module = importlib.import_module(f"safetfs.{MODULES[framework]}")
    if dtype in LACKS[framework]:
        with pytest.raises(safetfs.SafetensorError, match=f"no dtype for {dtype}"):
            module.load_file(path, backend=backend)
        return
    ours = module.load_file(path, backend=backend)
    for name, loaded in module.load(path.read_bytes()).items():
        assert raw(loaded) == raw(ours[name])
    # Unless told otherwise JAX narrows 64-bit types, for safetensors as for us.
    if not (framework == "flax" and dtype in ("F64", "I64", "U64")):
        assert contents(write(tmp_path / "again", module.save(ours))) == tensors
    if framework == "mlx" and dtype == "F64":
        return  # safetensors gives float32.
    for name in tensors:
        with (
            safetensors.safe_open(path, framework) as file,
            failure_of_safetensors(framework, dtype, name),
        ):
            assert raw(ours[name]) == raw(file.get_tensor(name))


def test_bf16_fp8_and_f4_have_their_values_in_numpy():
    data = build(
        {
            "f4": ("F4", [2], b"\x71"),
            "f8": ("F8_E4M3", [1], b"\x3c"),
            "b": ("BF16", [1], b"\xc0\x3f"),
        }
    )
    loaded = safetfs.numpy.load(data)
    assert loaded["f4"].dtype == ml_dtypes.float4_e2m1fn
    assert [array.astype(float).tolist() for array in loaded.values()] == [[0.5, 6], [1.5], [1.5]]


def random_index(generator, shape):
    def item(size):
        def bound():
            return generator.choice([None, generator.randint(-size - 2, size + 2), 10**30])

        at = generator.randrange(-size, size)
        plain = slice(bound(), bound(), generator.choice([None, None, 2, -1, -3]))
        mask = np.arange(size) % 2 == 0
        return generator.choice([at, np.int64(at), *[plain] * 6, [at, 0], [[0], [at]], [], mask])

    items = [item(size) for size in shape]
    cut = sorted(generator.choices(range(len(shape) + 1), k=2))
    items[cut[0] : cut[1]] = [...] if generator.random() < 0.5 else items[cut[0] : cut[1]]
    if generator.random() < 0.3:
        items.insert(generator.randint(0, len(items)), None)
    return tuple(items)


def in_torch(array, index):
    """torch has no negative steps, so NumPy takes the slices first."""
    axes = [item for item in index if item is not None]
    slices = tuple(it if it is ... or isinstance(it, slice) else slice(None) for it in axes)
    rest = tuple(slice(None) if isinstance(item, slice) else item for item in index)
    return torch.from_numpy(array[slices].copy())[rest].contiguous()


@FRAMEWORKS
@BACKENDS
def test_slices_follow_numpy_or_torch(tmp_path, framework, backend):
    array = np.arange(9 * 6 * 7 * 200, dtype=np.float32).reshape(9, 6, 7, 200)
    safetensors.numpy.save_file({"w": array}, tmp_path / "m")
    generator = random.Random(0)
    with safetfs.safe_open(tmp_path / "m", framework, backend=backend) as file:
        view = file.get_slice("w")
    assert (view.get_shape(), view.get_dtype()) == ([9, 6, 7, 200], "F32")
    for _ in range(1500 if framework == "np" else 100):
        index = random_index(generator, array.shape)
        try:
            expected = in_torch(array, index) if framework == "pt" else array[index]
        except IndexError:
            with pytest.raises(IndexError):
                view[index]
        else:
            assert raw(view[index])[1:] == raw(expected)[1:], index
    for bad in (9, (0,) * 5, slice(0, 1, 0), [9], True, np.True_, torch.tensor(True)):
        with pytest.raises(safetfs.SafetensorError):
            view[bad]


def test_f4_slices_in_torch(tmp_path):
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4)
    safetensors.torch.save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "m")
    view = safetfs.safe_open(tmp_path / "m", "pt").get_slice("w")
    assert torch.equal(view[1:, 2:6].view(torch.uint8), pairs[1:, 1:3])
    with pytest.raises(IndexError, match="cuts through a byte"):
        view[:, 1:3]


@pytest.mark.linux
@BACKENDS
def test_slices_read_only_what_they_need(tmp_path, backend):
    safetensors.numpy.save_file({"w": np.ones((1000, 8000), np.float32)}, tmp_path / "m")
    view = safetfs.safe_open(tmp_path / "m", "np", backend=backend).get_slice("w")
    for index in (np.s_[-4:], np.s_[:, 100:200], np.s_[[0, 999]]):
        before = bytes_read()
        assert view[index].nbytes + 5000 > bytes_read() - before


@BACKENDS
@pytest.mark.parametrize("padding", range(8))
def test_tensors_are_aligned_and_their_own(tmp_path, backend, padding):
    data = build({"pad": bytes(padding), "w": ("F64", [50_000], bytes(400_000))})
    file = safetfs.safe_open(write(tmp_path / "m", data), "pt", backend=backend)
    first = file.get_tensor("w")
    assert first.data_ptr() % 8 == 0
    first += 1
    assert not file.get_tensor("w").any()
    assert (tmp_path / "m").read_bytes() == data


@pytest.mark.linux
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("writable", "mode"), [(True, "rw-p"), (False, "r--s")])
def test_mappings(tmp_path, writable, mode):
    def mapped():
        with open("/proc/self/maps") as lines:
            return [line.split()[1] for line in lines if str(tmp_path) in line]

    safetensors.numpy.save_file({"a": np.ones(50_000), "b": np.ones(50_000)}, tmp_path / "m")
    assert (
        safetfs.safe_open(tmp_path / "m", "np", writable_tensors=writable)
        .get_tensor("a")
        .flags.writeable
        == writable
    )
    with safetfs.safe_open(tmp_path / "m", "pt", writable_tensors=writable) as file:
        tensors = file.get_tensors()
    assert (mapped(), tensors["b"].sum()) == ([mode], 50_000)
    del tensors
    assert mapped() == []


@pytest.mark.slow
def test_the_rest_of_the_interface():
    path = real_model(GPT2) / "model.safetensors"
    with safetensors.safe_open(path, "pt") as theirs, safetfs.safe_open(path, "pt") as ours:
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        assert ours.offset_keys() == theirs.offset_keys()
        assert all(
            torch.equal(t, theirs.get_tensor(name)) for name, t in ours.get_tensors().items()
        )
        with open(path, "rb") as file:
            assert ours.header() == json.loads(file.read(int.from_bytes(file.read(8), "little")))
    with pytest.raises(safetfs.SafetensorError, match="closed"):
        ours.keys()
    assert dict(safetfs.deserialize(EXAMPLE.read_bytes())) == dict(
        safetensors.deserialize(EXAMPLE.read_bytes())
    )


@pytest.mark.parametrize(
    "module", [pytest.param(MODULES[name], marks=MARKS.get(name, ())) for name in MODULES]
)
def test_signatures_are_those_of_safetensors(module):
    def shape(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = (
        importlib.import_module(f"{package}.{module}") for package in ("safetfs", "safetensors")
    )
    functions = [
        f for f in vars(theirs).values() if getattr(f, "__module__", "") == theirs.__name__
    ]
    for function in functions:
        if not function.__name__.startswith("_"):
            assert shape(getattr(ours, function.__name__)) == shape(function)


def loaded(source):
    return safetfs.numpy.save(
        safetfs.numpy.load_file(source), safetfs.safe_open(source, "np").metadata()
    )


def test_every_kind_of_source(tmp, mount):
    root = mount(EXAMPLE)
    shutil.copytree(root / "tensors", tmp / "copy")
    with open(EXAMPLE, "rb") as file:
        sources = [root, root / "tensors", root / "model", tmp / "copy", file, [str(EXAMPLE)]]
        for source in [
            *sources,
            io.BytesIO(EXAMPLE.read_bytes()),
            gzip.open(write(tmp / "z", gzip.compress(EXAMPLE.read_bytes()))),  # noqa: SIM115
            os.fsencode(EXAMPLE),
        ]:
            assert loaded(source) == EXAMPLE.read_bytes(), source
        handle = safetfs._safe_open_handle(f=file, framework="np")
    assert handle.get_tensor("step") == 1200


def test_an_edited_copy_of_a_mount_is_read_from_its_files(tmp, mount):
    shutil.copytree(mount(EXAMPLE), tmp / "copy", copy_function=shutil.copyfile)
    (tmp / "copy/tensors/step").write_bytes(bytes(8))
    assert safetfs.safe_open(tmp / "copy", "np").get_tensor("step") == 0


@BACKENDS
@pytest.mark.parametrize("source_is", ["there", "deleted", "replaced"])
def test_both_routes_over_a_mount(tmp, mount, backend, source_is):
    array = np.random.default_rng(0).random((500, 1000))
    safetensors.numpy.save_file({"a/b": array}, tmp / "m")
    root = mount(tmp / "m")
    if source_is != "there":
        (tmp / "m").unlink()
    if source_is == "replaced":
        safetensors.numpy.save_file({"a/b": -array}, tmp / "m")
    with safetfs.safe_open(root, "np", backend=backend) as file:
        assert np.array_equal(file.get_tensor("a/b"), array)
        assert np.array_equal(file.get_slice("a/b")[::-7, 5:9], array[::-7, 5:9])
    assert np.array_equal(np.from_dlpack(safetfs.read(root / "slices/a%2Fb/100:")), array[100:])
    assert (bytes_read(status(root)["pid"]) < 200_000) == (source_is == "there")


def test_errors_and_warnings(tmp):
    with pytest.raises(FileNotFoundError, match="absent"):
        safetfs.safe_open(tmp / "absent", "np")
    with pytest.raises(safetfs.SafetensorError, match=r"(?s)truncated: 1 byte.*hint"):
        safetfs.numpy.load_file(write(tmp / "m", EXAMPLE.read_bytes()[:-1]))
    with pytest.warns(safetfs.CheckpointWarning, match="trailing") as caught:
        file = safetfs.safe_open(write(tmp / "m", EXAMPLE.read_bytes() + b"x"), "np")
    assert caught[0].filename == __file__
    with pytest.raises(safetfs.SafetensorError, match='no tensor "x"'):
        file.get_tensor("x")
    os.truncate(tmp / "m", 10)
    with pytest.raises(OSError, match="truncated after"):
        file.get_tensors()
    for bad in [{"framework": "x"}, {"device": "x"}, {"backend": "x"}, {"device": 0}]:
        with pytest.raises(safetfs.SafetensorError):
            safetfs.safe_open(EXAMPLE, **{"framework": "np"} | bad)
    assert safetfs.torch.load_file(EXAMPLE, torch.device("meta"))["step"].is_meta


def test_a_denied_file_is_a_permission_error(tmp):
    write(tmp / "m", b"").chmod(0)
    script = """
        import os, sys, safetfs.numpy, safetfs._frameworks.numpy
        os.geteuid() or os.setuid(65534)
        try: safetfs.numpy.load_file(sys.argv[1])
        except PermissionError: print("denied")
    """
    assert python(script, tmp / "m") == "denied\n"


def test_frameworks_are_imported_only_when_used():
    script = """
        import sys, safetfs
        print(*{"numpy", "torch", "jax", "ml_dtypes"} & set(sys.modules))
    """
    assert python(script) == "\n"


@pytest.mark.linux
@pytest.mark.parametrize(
    "call",
    [
        'safetfs.numpy.load_file(path, backend="pread")',
        "view[:, ::2047]",
        "view[::-1, ::9000]",
        "view[:, range(0, 65536, 2047)]",
        'safetfs.load_state_dict(path, "np", slices=lambda *_: numpy.s_[:, ::2047], dtype="f16")',
    ],
)
def test_reading_releases_the_gil_and_ctrl_c_stops_it(tmp, call):
    size = 16 << 30
    header = frame({"w": entry("F32", [65536, 65536], 0, size)})
    os.truncate(write(tmp / "m", header), len(header) + size)
    script = f"""
        import os, sys, threading, numpy, safetfs.numpy
        path = sys.argv[1]
        view = safetfs.safe_open(path, "np").get_slice("w")
        def read():
            words = open("/proc/self/io").read().split()
            return int(words[1]) + 8192 * int(words[5])
        def interrupt():
            while read() < start + (200 << 20): threading.Event().wait(0.001)
            os.kill(os.getpid(), 2)
        start = read()
        threading.Thread(target=interrupt).start()
        try: {call}
        except KeyboardInterrupt: print(read() - start)
    """
    assert int(python(script, tmp / "m")) < 3 << 30


@pytest.mark.slow
def test_data_loader_workers_inherit_an_open_file(tmp):
    safetensors.torch.save_file(
        {f"{n}": torch.full((5_000_000,), float(n)) for n in range(4)}, tmp / "m"
    )
    script = """
        import sys, safetfs, torch
        file = safetfs.safe_open(sys.argv[1], "pt", backend="pread")
        file.get_tensors()
        read = lambda names: file.get_tensor(names[0])[-1]
        options = dict(num_workers=2, collate_fn=read, multiprocessing_context="fork")
        print(*map(int, torch.utils.data.DataLoader(file.keys(), **options)))
    """
    assert python(script, tmp / "m") == "0 1 2 3\n"


def test_numpy_arrays_outlive_their_file_as_with_safetensors(tmp):
    safetensors.numpy.save_file({"w": np.ones(50_000)}, tmp / "m")
    array = safetfs.numpy.load_file(tmp / "m")["w"]
    (tmp / "m").write_bytes(bytes(500_000))
    assert array.sum() == 50_000


@pytest.mark.linux
def test_tensors_outlive_their_mount(tmp):
    safetensors.numpy.save_file({"w": np.ones(50_000)}, tmp / "m")
    with safetfs.mount(tmp / "m", tmp / "out") as root:
        tensor = safetfs.torch.load_file(root / "as/f32/model")["w"]
    assert tensor.sum() == 50_000


def test_a_large_load_is_of_the_file_that_was_opened(tmp):
    arrays = {f"{n}": np.arange(n, n + 2_500_000) for n in range(5)}
    safetensors.numpy.save_file(arrays, tmp / "m")
    os.link(tmp / "m", tmp / "link")
    with safetfs.safe_open(tmp / "m", "np") as file:
        write(tmp / "other", b"other").rename(tmp / "m")
        assert all(np.array_equal(arrays[name], each) for name, each in file.get_tensors().items())
        os.truncate(tmp / "link", 90_000_000)
        with pytest.raises(OSError, match="truncated after"):
            file.get_tensors()
