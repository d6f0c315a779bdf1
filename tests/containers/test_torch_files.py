"""What `torch.save` writes, against `torch.load`."""

import argparse
import collections
import enum
import io
import os
import pathlib
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import info, metadata_of, run, write
from support.containers import assert_same, flattened, loaded, refusal, repacked

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
NEWER_DTYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
FORMS = [(is_zip, protocol) for is_zip in [True, False] for protocol in [1, 2, 3, 4, 5]]


def save(value, path, is_zip=True, protocol=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    return path


def any_view(chance, bases):
    if not bases or chance.random() < 0.6:
        dtype = chance.choice(DTYPES + NEWER_DTYPES)
        shape = [chance.choice([0, 1, 2, 3, 4, 5, 6, 7]) for _ in range(chance.randrange(5))]
        raw = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize))
        bases.append(raw.to(torch.uint8).view(dtype).reshape(shape))
    view = chance.choice(bases)
    for _ in range(chance.randrange(4)):
        axis = chance.randrange(view.ndim) if view.ndim else None
        kind = chance.choice(["permute", "slice", "expand", "select", "unfold"])
        if kind == "permute":
            view = view.permute(chance.sample(range(view.ndim), view.ndim))
        elif kind == "expand":
            place = chance.randint(0, view.ndim)
            view = view.unsqueeze(place).expand(*view.shape[:place], 3, *view.shape[place:])
        elif axis is None or view.shape[axis] < 2:
            continue
        elif kind == "slice":
            view = view[
                (slice(None),) * axis + (slice(chance.randrange(2), None, chance.randint(1, 3)),)
            ]
        else:
            view = view.select(axis, -1) if kind == "select" else view.unfold(axis, 2, 1)
    is_parameter = view.dtype == torch.float32 and chance.random() < 0.5
    return torch.nn.Parameter(view) if is_parameter else view


def any_nesting(chance, bases, depth):
    if depth == 0:
        return any_view(chance, bases) if chance.random() < 0.8 else chance.random()
    inner = [
        any_nesting(chance, bases, chance.randrange(depth)) for _ in range(chance.randrange(6))
    ]
    keyed = {chance.choice([n, f"k{n}", f"é/{n}"]): each for n, each in enumerate(inner)}
    kinds = [inner, tuple(inner), keyed, collections.OrderedDict(keyed)]
    return chance.choice([*kinds, collections.defaultdict(list, keyed)])


@pytest.mark.parametrize(("is_zip", "protocol"), FORMS)
def test_any_views_in_any_nesting(tmp, is_zip, protocol):
    chance, bases = random.Random(protocol + 10 * is_zip), []
    torch.manual_seed(protocol)
    value = {str(number): any_nesting(chance, bases, 4) for number in range(60)}
    path = save(value, tmp / "any name", is_zip, protocol)
    assert len(flattened(value)) > 100
    assert_same(loaded(path), flattened(value))
    if is_zip:
        assert_same(loaded(repacked(path, method=zipfile.ZIP_DEFLATED)), flattened(value))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_large_views_in_an_output_and_a_mount(tmp, mount, method):
    base = torch.arange(3 * 1100 * 1000, dtype=torch.int32).reshape(3, 1100, 1000)
    value = {
        "plain": base,
        "t": base[1].t(),
        "each": base.transpose(1, 2),
        "all": base.permute(2, 1, 0),
    }
    value |= {"gaps": base.reshape(3300, -1)[1::2, 3:].t(), "last": base[None].permute(0, 2, 3, 1)}
    path = repacked(save(value, tmp / "m.pt"), method=method)
    run("convert", path, tmp / "out.safetensors")
    assert_same(load_file(tmp / "out.safetensors"), value)
    rows = np.load(mount(path) / "slices/each/-1,5:9,::7.npy")
    assert rows.tolist() == value["each"][-1, 5:9, ::7].tolist()


@pytest.mark.parametrize("dtype", DTYPES[3:])
def test_a_big_endian_archive(tmp, dtype):
    base = torch.arange(24).reshape(4, 6) * 1.5
    base = torch.complex(base, -base) if dtype.is_complex else base.to(dtype)
    width = dtype.itemsize // (2 if dtype.is_complex else 1)

    def swap(name, data):
        swapped = "/data/" in name and np.frombuffer(data, f"u{width}").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else swapped or data

    path = repacked(save({"a": base, "b": base.t()[1::2]}, tmp / "m.pt"), swap)
    assert torch.equal(torch.load(path)["a"], base)
    assert_same(loaded(path), torch.load(path))


class Marked(torch.Tensor):
    pass


def test_tensors_with_more_to_them(tmp):
    z, noted = torch.randn(3, dtype=torch.complex64), torch.nn.Parameter(torch.ones(2))
    noted.scale = torch.ones(1)
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    value = {"conj": z.conj(), "neg": z.clone().conj().imag, "noted": noted, "pairs": pairs}
    value["marked"] = torch.ones(2).as_subclass(Marked)
    run("convert", save(value, tmp / "m.pt"), tmp / "out.safetensors")
    found = load_file(tmp / "out.safetensors")
    assert torch.equal(found.pop("pairs").view(torch.uint8), value.pop("pairs").view(torch.uint8))
    assert_same(found, value | {"noted.scale": noted.scale})
    assert_same(loaded(save(z, tmp / "lone.pt")), {"lone": z})


def network():
    shared = torch.nn.Linear(3, 3, bias=False)
    layers = [
        torch.nn.Conv2d(1, 2, 3),
        torch.nn.BatchNorm2d(2),
        shared,
        torch.nn.Sequential(shared),
    ]
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_a_whole_module_and_its_optimizer(tmp, is_zip, protocol):
    module = network()
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.randn(2, 1, 5, 5)).sum().backward()
    optimizer.step()
    assert_same(loaded(save(module, tmp / "m.pt", is_zip, protocol)), module.state_dict())
    value = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    path = save(value, tmp / "m.ckpt", is_zip, protocol)
    assert_same(loaded(path), flattened(value))
    metadata = info(path)["metadata"]
    assert (metadata["epoch"], metadata["optimizer.param_groups.0.betas"]) == ("3", "[0.9,0.999]")
    assert not any("_metadata" in key for key in metadata)
    # The optimizer itself has the parameters as the keys of its state.
    found = loaded(save(optimizer, tmp / "o.pt", is_zip, protocol))
    state = optimizer.state[module[0].weight]
    assert torch.equal(found["state.0.exp_avg"], state["exp_avg"])


class Colour(enum.Enum):
    RED = "red"


class Slotted:
    __slots__ = ["held", "owner"]


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_values_and_unknown_classes(tmp, protocol):
    one, slotted = torch.ones(2), Slotted()
    options = argparse.Namespace(lr=1e-4, name="é\n", sizes=[1, (2, None)], slotted=slotted)
    slotted.held, slotted.owner = one, options
    arrays = {"c": np.arange(6.0).reshape(2, 3), "f": np.asfortranarray(np.eye(2, 3, 1, ">i4"))}
    plain = {"big": 2**100, "low": -(2**40), "nan": float("nan"), "yes": True, (1, 2): "pair"}
    plain |= {"step": np.int16(-7), "best": np.float32(0.1), "colour": Colour.RED, "set": {4}}
    plain |= {"dtype": torch.bfloat16, "size": one.shape, "format": "mine"}
    value = {"options": options, "pair": Pair(one, 5), "path": pathlib.PurePosixPath("a")}
    value |= {"objects": np.array([None, {"x": arrays["c"]}])}
    path = save(value | plain | arrays, tmp / "m.pt", protocol=protocol)
    expected = {"options.slotted.held": one, "pair.0": one, "objects.1.x": arrays["c"]}
    assert_same(loaded(path), expected | arrays)
    assert info(path)["metadata"] == {
        **{"format": "pt", "format~2": "mine", "options.lr": "0.0001", "options.name": "é\n"},
        **{"options.sizes": "[1,[2,null]]", "pair.1": "5", "path": "a", "objects.0": "null"},
        **{"big": str(2**100), "low": str(-(2**40)), "nan": "NaN", "yes": "true", "[1,2]": "pair"},
        **{"step": "-7", "best": "0.1", "colour": "red", "set": "[4]"},
        **{"dtype": "torch.bfloat16", "size": "[2]"},
    }


def test_two_paths_with_one_name_lose_no_tensor(tmp):
    a, b, c, d = torch.arange(4)
    path = save({"x.y": a, "x": {"y": b}, "x.y~2": c, "__metadata__": d}, tmp / "m.pt")
    assert '"x.y~2"' in run("info", path).stderr
    assert_same(loaded(path), {"x.y": a, "x.y~2": b, "x.y~2~2": c, "__metadata__~2": d})


class Runs:
    def __init__(self, call, *arguments):
        self.reduced = (call, arguments)

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_is_run(tmp, is_zip):
    ran, w = tmp / "ran", torch.ones(2)
    value = {"a": Runs(os.system, f"touch {ran}"), "b": Runs(eval, f"open('{ran}', 'w')"), "w": w}
    path = save(value, tmp / "m.pt", is_zip)
    trace = ["strace", "-f", "-e", "trace=execve,openat", "-o", tmp / "trace"]
    run("convert", path, tmp / "out.safetensors", prefix=trace)
    assert (ran.exists(), (tmp / "trace").read_text().count("execve(")) == (False, 1)
    assert_same(load_file(tmp / "out.safetensors"), {"w": w})
    assert metadata_of(tmp / "out.safetensors")["a"] == f"touch {ran}"
    torch.load(path, weights_only=False)
    assert ran.exists()


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_served_blocks_an_output_until_it_is_dropped(tmp):
    w = torch.eye(2)
    odd = {"sparse": w.to_sparse(), "meta": w.to("meta"), "wide": w.to(torch.complex128)}
    odd |= {
        "numpy": np.ones(2, np.complex128),
        "qint": torch.quantize_per_tensor(w, 1, 0, torch.qint8),
    }
    odd |= {"strings": np.array(["a"]), "masked": np.ma.masked_array([1.0], [True])}
    for is_zip in [True, False]:
        path, out = save({"w": w, "odd": odd}, tmp / "m.pt", is_zip), tmp / f"{is_zip}.safetensors"
        warnings = run("check", path, code=1).stderr
        assert all(f'"odd.{name}"' in warnings for name in odd)
        assert "--drop" in refusal("convert", path, out)
        assert "--drop" in run("mount", path, tmp / "mnt", "--output", out).stderr
        assert os.listdir(tmp / "mnt/model") == ["problems.txt"]
        assert "--drop" in run("commit", tmp / "mnt", code=1).stderr
        run("unmount", tmp / "mnt", "--discard")
        assert not out.exists()
        assert '"x.qint"' in refusal(
            "convert", path, out, "--rename", "odd", "x", "--drop", "x.[!q]*"
        )
        assert "--drop" in refusal("diff", path, path, code=2)
        run("convert", path, out, "--drop", "odd.*")
        run("diff", path, out, "--drop", "odd.*")
        assert_same(load_file(out), {"w": w})


def with_pickle(tmp, data):
    path = save({"w": torch.ones(4)}, tmp / "m.pt")
    return repacked(path, lambda name, old: data if name.endswith("data.pkl") else old)


def doubling(make):
    value = torch.ones(1)
    for _ in range(80):
        value = make(value)
    return value


def nested(depth):
    return b"\x80\x02" + b"}K\x01" * depth + b"N" + b"s" * depth + b"."


@pytest.mark.slow
def test_pickles_past_the_limits(tmp):
    loop, ones = {"w": torch.ones(1)}, [1]
    loop["again"] = [loop]
    for _ in range(80):
        ones = [ones, ones]
    for value, said in [
        (loop, "cycle"),
        (ones, "limit"),
        (doubling(lambda it: [it, it]), "limit"),
        (doubling(lambda it: argparse.Namespace(a=it, b=it)), "limit"),
        (dict.fromkeys(range(2000), "x" * 100_000), "limit"),
        (
            [[[torch.ones([2] * 12 + [1] * 52).permute(*range(63, -1, -1))] * 99] * 100] * 100,
            "limit",
        ),
        (torch.ones(1).expand(1 << 30, 1 << 30), "2,000 times"),
    ]:
        assert said in refusal("info", save(value, tmp / "m.pt"))
    for data, said in [
        (nested(100_000), "256 deep"),
        (b"\x80\x02" + b"]" * 9_000_000 + b".", "8,000,000 objects"),
        (b"\x80\x02" + b"N" * 33_000_000 + b".", "32,000,000 references"),
        (b"\x80\x02Nr\xff\xff\xff\xff.", "limit"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 62), "ends within its pickle"),
    ]:
        assert said in refusal("info", with_pickle(tmp, data))


@pytest.mark.parametrize(
    "layout", [(1, (4,), (1,)), (0, (2, 2), (3, 1)), (0, (3,), (1 << 62,)), (0, (2,), (-1,))]
)
def test_strides_that_leave_their_storage(tmp, layout):
    storage = torch.ones(4)._typed_storage()
    value = {"w": Runs(torch._utils._rebuild_tensor_v2, storage, *layout, False, {})}
    assert "damaged PyTorch checkpoint" in refusal("info", save(value, tmp / "m.pt"))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_is_cut_or_damaged_anywhere(tmp, is_zip):
    value, chance = {"a": torch.arange(50.0), "b": [torch.ones(2, 3).t(), "text"]}, random.Random(0)
    whole = save(value, tmp / "m.pt", is_zip).read_bytes()
    for length in range(20, len(whole), 37):
        assert "truncated" in refusal("info", write(tmp / "cut", whole[:length]))
    for _ in range(100):
        data = bytearray(whole)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        done = run("check", "--values", write(tmp / "hit", data), code=None)
        assert done.returncode in (0, 1)


def test_archives_that_cannot_be_read(tmp):
    def fresh():
        return save({"w": torch.arange(50_000.0)}, tmp / "m.pt")

    whole = fresh().read_bytes()
    assert "checksum" in refusal("info", write(tmp / "hit", whole.replace(b"\x00wq", b"\x00vq")))
    assert "zip -0" in refusal("info", repacked(fresh(), method=zipfile.ZIP_BZIP2))
    for change, said in [
        (lambda data: None, 'lacks the storage "0"'),
        (lambda data: data[:-1], "shorter"),
    ]:
        path = repacked(
            fresh(), lambda name, data, change=change: change(data) if "/data/" in name else data
        )
        assert said in refusal("info", path)
    data = bytearray(repacked(fresh(), method=zipfile.ZIP_DEFLATED).read_bytes())
    data[len(data) // 2] ^= 1
    assert "damaged zip" in refusal("convert", write(tmp / "hit", data), tmp / "out.safetensors")
    assert not (tmp / "out.safetensors").exists()
    other = io.BytesIO()
    with zipfile.ZipFile(other, "w") as archive:
        archive.writestr("model.safetensors", "")
    assert "unpack it" in refusal("info", write(tmp / "other.zip", other.getvalue()))
    assert "torch.save" in refusal("info", write(tmp / "plain.pkl", pickle.dumps({"a": 1})))


def test_it_is_never_the_output(tmp):
    path = save({"w": torch.ones(2)}, tmp / "in/pytorch_model.bin")
    misnamed = write(tmp / "m.safetensors", path.read_bytes())
    for source in [misnamed, path.parent]:
        assert "does not write" in refusal("convert", source, source, "--force")
        assert "does not write" in refusal("mount", source, tmp / "mnt", "--output", source)
    assert misnamed.read_bytes() == path.read_bytes()


def test_staging_over_it(tmp, mount):
    value = {"half": torch.ones(3, dtype=torch.float16), "t": torch.arange(6.0).reshape(2, 3).t()}
    path = save(value, tmp / "in/pytorch_model.fp16.bin")
    mounted = mount(path.parent, "--output", tmp / "out")
    with open(mounted / "staging/t", "r+b") as file:
        file.write(struct.pack("<f", 9))
    run("unmount", mounted, "--keep")
    run("unmount", mount(path.parent, "--output", tmp / "out"))
    value["t"][0, 0] = 9
    assert os.listdir(tmp / "out") == ["model.fp16.safetensors"]
    assert_same(load_file(tmp / "out/model.fp16.safetensors"), value)
    run("check", tmp / "out")


def test_which_file_of_a_folder_is_meant(tmp):
    for names, chosen in [
        (["pytorch_model.bin", "model.pt", "training_args.bin", "optimizer.pt"], "model"),
        (["last.ckpt", "rng_state.pth", "other.gguf"], "last"),
        (["adapter_model.bin"], "adapter_model"),
        (
            ["diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.bin"],
            "diffusion_pytorch_model",
        ),
    ]:
        for number, name in enumerate(names):
            save({"w": torch.tensor(number)}, tmp / chosen / name)
        assert run("ls", tmp / chosen, "model").stdout == f"{chosen}.safetensors\n"
        assert loaded(tmp / chosen)["w"] == 0
    save({"epoch": 3}, tmp / "run/args.pt")
    save({"w": torch.ones(1)}, tmp / "run/step/model.pt")
    assert "PyTorch or GGUF" in refusal("info", tmp / "run")
    save({"w": torch.ones(1)}, tmp / "run/step/model.ckpt")
    assert "ambiguous" in refusal("info", tmp / "run/step")
    write(tmp / "pipe/model_index.json", b'{"unet": ["a", "b"]}')
    for name in ["learned_embeds.bin", "unet/diffusion_pytorch_model.bin"]:
        save({"w": torch.ones(1), "split": {"count": 5}}, tmp / "pipe" / name)
    assert list(info(tmp / "pipe")["tensors"]) == ["unet.w"]
    ranks = [save({"w": torch.ones(1)}, tmp / f"ranks/consolidated.0{n}.pth") for n in range(2)]
    assert "ambiguous" in refusal("info", tmp / "ranks")
    assert "only a part of it" in refusal("info", *ranks)


@pytest.mark.parametrize("is_zip", [True, False])
def test_from_a_server_it_opens_in_a_few_requests(web, tmp, is_zip):
    value = {str(number): torch.randn(64, 1000) for number in range(100)}
    save(value, web.folder / "m.pt", is_zip)
    source = f"{web.url}/m.pt"
    assert len(info(source)["tensors"]) == 100
    assert len(web.take()) <= 4
    run("convert", source, tmp / "out.safetensors")
    assert_same(load_file(tmp / "out.safetensors"), value)
    assert len(web.take()) < 60


class SetLater:
    def __reduce__(self):
        return SetLater, (), {"w": torch.ones(2)}, None, None, print


def test_a_tensor_that_only_code_would_put_in_place(tmp):
    path = save({"a": torch.ones(1), "b": SetLater()}, tmp / "m.pt")
    assert '"storage.1"' in refusal("convert", path, tmp / "out.safetensors")
