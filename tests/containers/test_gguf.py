"""GGUF files, against gguf-py and ggml."""

import ctypes
import json
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from support import DISTIL, info, metadata_of, real_model, run, write
from support.containers import assert_same, loaded, refusal
from support.gguf_files import save_gguf
from support.llama_cpp import ggml, needs_llama, program

# gguf-py has the wrong size for Q8_1, and lacks Q2_0.
SIZES = {kind.name: (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
SIZES |= {"Q8_1": (9, 32, 36), "Q2_0": (42, 64, 18)}
BLOCK_TYPES = [name for name, (_, values, _) in SIZES.items() if values > 1]


def one_tensor(kind, shape, data):
    described = struct.pack(f"<Q1sI{len(shape)}QIQ", 1, b"w", len(shape), *shape[::-1], kind, 0)
    header = struct.pack("<4sIQQ", b"GGUF", 3, 1, 0) + described
    return header.ljust(-(-len(header) // 32) * 32, b"\0") + data


def by_hand(name, blocks):
    """From ggml's description, for the types that neither oracle decodes."""
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    if name == "Q8_1":
        return scale * blocks[:, 4:].view(np.int8)
    codes = blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
    return scale * (codes.reshape(len(blocks), -1).astype(np.float32) - 1)


def oracles(name, blocks):
    count, library = len(blocks) * SIZES[name][1], ggml()
    if name in ("Q8_1", "Q2_0"):
        yield by_hand(name, blocks)
    elif name not in ("Q8_K", "Q1_0"):
        yield gguf.dequantize(blocks, Type[name])
    if decode := getattr(library, f"dequantize_row_{name.lower().replace('_k', '_K')}", None):
        values = np.empty(count, np.float32)
        pointers = [ctypes.c_void_p(each.ctypes.data) for each in [blocks, values]]
        decode(*pointers, ctypes.c_int64(count))
        yield values


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_blocks_decode_bit_for_bit(tmp, name):
    kind, values, size = SIZES[name]
    blocks = np.random.default_rng(kind).integers(0, 256, (3000, size), np.uint8)
    path = write(tmp / "m", one_tensor(kind, [1000, 3 * values], blocks.tobytes()))
    assert run("cat", path, "tensors/w", text=False).stdout == blocks.tobytes()
    found = loaded(path)["w"].numpy().ravel()
    if not (expected := list(oracles(name, blocks))):
        pytest.skip("only ggml decodes it")
    for each in expected:
        is_nan = np.isnan(each.ravel())
        assert np.array_equal(np.isnan(found), is_nan)
        assert np.array_equal(found.view(np.uint32)[~is_nan], each.ravel().view(np.uint32)[~is_nan])


@pytest.fixture
def small(tmp):
    """A file with the tensors `q`, of Q8_0, and `norm`; and their values."""
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(300, 96)), Type.Q8_0)
    values = {"q": gguf.dequantize(blocks, Type.Q8_0), "norm": np.ones(3, np.float16)}
    return save_gguf(tmp / "in/m.gguf", values | {"q": (blocks, Type.Q8_0)}), values


def test_slices_and_views(small, mount):
    path, values = small
    write(path.parent / "tokenizer.bin", b"not weights")
    mounted, q = mount(path.parent), values["q"]
    sidecar = json.loads((mounted / "tensors/q.json").read_text())
    assert sidecar == {"dtype": "Q8_0", "shape": [300, 96], "nbytes": 300 * 3 * 34}
    raw = np.fromfile(mounted / "slices/q/5:1:-2,32:", np.uint8).reshape(2, -1)
    assert np.array_equal(gguf.dequantize(raw, Type.Q8_0), q[5:1:-2, 32:])
    assert "cuts through a block" in refusal("cat", path, "slices/q/0,:5")
    assert np.array_equal(np.load(mounted / "slices/q/::7,5:70:3.npy"), q[::7, 5:70:3])
    assert np.array_equal(np.loadtxt(mounted / "slices/q/:,33.txt", np.float32), q[:, 33])
    assert (mounted / "as/f16/slices/q/3,1:").read_bytes() == q[3, 1:].astype(np.float16).tobytes()
    stats = json.loads((mounted / "slices/q/all.stats.json").read_text())
    assert (stats["count"], stats["max"]) == (q.size, pytest.approx(q.max()))
    assert (mounted / "slices/q/all.png").read_bytes().startswith(b"\x89PNG")
    assert_same(load_file(mounted / "model/m.safetensors"), values)
    run("check", "--values", path)
    run("diff", path, mounted)


def test_an_output_needs_dequantize(small, tmp, mount):
    (path, values), out = small, tmp / "out.safetensors"
    assert "--dequantize" in refusal("convert", path, out)
    assert "--dequantize" in refusal("mount", path, tmp / "mnt", "--output", out)
    shutil.copytree(mount(path) / "tensors", tmp / "raw")
    assert "--dequantize" in refusal("pack", tmp / "raw", out)
    halved = values | {"q": torch.from_numpy(values["q"]).bfloat16()}
    run("convert", tmp / "raw", out, "--dequantize", "bf16")
    assert_same(load_file(out), halved)
    assert "nothing to dequantize" in refusal("info", out, "--dequantize", "f32")
    run("convert", path, out, "--force", "--rename", "q", "r", "--cast", "f32", "--only", "r")
    assert_same(load_file(out), {"r": values["q"], "norm": values["norm"]})
    assert json.loads(run("diff", path, out, "--json", code=1).stdout)["added"] == ["r"]
    run("unmount", mount(path.parent, "--output", tmp / "folder", "--dequantize", "bf16"))
    assert_same(load_file(tmp / "folder/m.safetensors"), halved)
    (changed,) = json.loads(run("diff", path, tmp / "folder", "--json", code=1).stdout)["retyped"]
    largest = np.abs(halved["q"].float().numpy() - values["q"]).max()
    assert changed["max_abs_diff"] == pytest.approx(largest)


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_metadata_and_plain_types(tmp, alignment):
    def fill(writer):
        writer.add_custom_alignment(alignment)
        writer.add_array("tokens", [f"é\n{number}" for number in range(5000)])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_float32("epsilon", 1e-5)
        writer.add_int8("low", -3)
        writer.add_uint64("high", 2**64 - 1)
        writer.add_bool("yes", True)
        writer.add_string("template", '{"a"}\n')

    kinds = ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
    tensors = {kind: np.arange(30).astype(kind).reshape(2, 3, 5) for kind in kinds}
    path = save_gguf(tmp / "m.gguf", tensors, fill)
    assert_same(loaded(path), tensors)
    run("convert", path, tmp / "out.safetensors")
    metadata = metadata_of(tmp / "out.safetensors")
    assert json.loads(metadata.pop("tokens"))[4999] == "é\n4999"
    assert float(metadata.pop("epsilon")) == 1e-5
    assert metadata == {
        **{"general.architecture": "test", "general.alignment": str(alignment), "low": "-3"},
        **{"nested": "[[1,2],[3]]", "high": str(2**64 - 1), "yes": "true", "template": '{"a"}\n'},
    }
    edited = run("info", path, "--rename", "f2", "half", "--unset-metadata", "low", "--json")
    types = {"general.architecture": "string", "general.alignment": "uint32", "high": "uint64"}
    types |= {"tokens": "string[]", "nested": "array[]", "epsilon": "float32", "yes": "bool"}
    assert json.loads(edited.stdout)["metadata_types"] == types | {"template": "string"}
    shown = run("info", path).stdout
    assert ("(5,000 items;" in shown, len(shown) < 2000) == (True, True)


def test_info_shows_the_mix(small):
    report, shown = info(small[0]), run("info", small[0]).stdout
    assert report["dtypes"]["Q8_0"]["bits_per_weight"] == 8.5
    assert "8.50 bits per weight" in shown
    assert "Q8_0 1 28,800 30.6 kB 8.50" in " ".join(shown.split())


def test_files_that_cannot_be_read(small, tmp):
    whole = small[0].read_bytes()
    for length in [*range(4, 200, 13), len(whole) - 40]:
        assert "truncated" in refusal("info", write(tmp / "cut", whole[:length]))
    big = save_gguf(tmp / "big.gguf", {"w": np.ones(2, "f4")}, endianess=gguf.GGUFEndian.BIG)
    for data, said in [
        (big.read_bytes(), "big-endian"),
        (b"GGUF\1\0\0\0" + bytes(64), "version 1"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16, "1,000,000"),
        (one_tensor(2, [2, 16], bytes(18)), "cannot be Q4_0"),
        (one_tensor(0, [1 << 40, 1 << 40], b""), "cannot be F32"),
    ]:
        assert said in refusal("info", write(tmp / "bad", data))
    newer = write(tmp / "newer", one_tensor(99, [32], bytes(32)))
    assert "unknown ggml type 99" in run("check", newer, code=1).stderr


def test_a_split_set(tmp, bucket):
    tensors = {f"t{number}": np.full(4, number, np.float32) for number in range(5)}
    folder = bucket.folder / "models"
    bucket.folder.mkdir()
    save_gguf(folder / "m.gguf", tensors, split_max_tensors=2)
    files = sorted(folder.iterdir())
    for source in [folder, files[0], files[2], "s3://models", f"s3://models/{files[0].name}"]:
        assert_same(loaded(source), tensors)
        assert info(source)["metadata"]["general.architecture"] == "test"
    assert run("check", *files).stderr == ""
    assert "with 3 files, of which there are 2" in refusal("info", *files[:2])
    assert "split GGUF" in refusal("info", shutil.copy(files[0], tmp / "renamed.gguf"))
    files[1].unlink()
    for source in [folder, files[0]]:
        assert files[1].name in refusal("info", source)


NAMES = {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "attn_norm": "ln_1"}
NAMES |= {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj", "ffn_norm": "ln_2"}


@pytest.mark.slow
@needs_llama
def test_a_real_model_that_llama_cpp_quantized_and_split(tmp):
    def fill(writer):
        writer.add_block_count(6)
        writer.add_context_length(1024)
        writer.add_embedding_length(768)
        writer.add_feed_forward_length(3072)
        writer.add_head_count(12)
        writer.add_layer_norm_eps(1e-5)

    weights = load_file(real_model(DISTIL) / "model.safetensors")
    names = {f"blk.{n}.{new}": f"h.{n}.{old}" for n in range(6) for new, old in NAMES.items()}
    plain = {
        f"{new}.weight": weights[f"transformer.{old}.weight"].t() for new, old in names.items()
    }
    plain["token_embd.weight"] = weights["transformer.wte.weight"]
    save_gguf(
        tmp / "plain.gguf",
        {name: it.contiguous().numpy() for name, it in plain.items()},
        fill,
        "gpt2",
    )
    (tmp / "split").mkdir()
    for words in [
        [program("llama-quantize"), "plain.gguf", "q.gguf", "Q4_K_M"],
        [program("llama-gguf-split"), "--split-max-tensors", "16", "q.gguf", "split/q"],
    ]:
        subprocess.run(words, cwd=tmp, check=True, capture_output=True)
    theirs = gguf.GGUFReader(tmp / "q.gguf").tensors
    assert {"Q4_K", "Q6_K"} <= set(info(tmp / "split")["dtypes"])
    assert_same(
        loaded(tmp / "split"), {it.name: gguf.dequantize(it.data, it.tensor_type) for it in theirs}
    )
    report = json.loads(run("diff", tmp / "plain.gguf", tmp / "split", "--json", code=1).stdout)
    assert all(0 < each["relative_l2"] < 0.1 for each in report["retyped"])
