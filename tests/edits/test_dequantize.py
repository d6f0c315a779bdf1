"""`--dequantize` on quantized safetensors, against what each scheme's own library gives.

scripts/make-quantized makes the fixtures, so these tests need none of those libraries.
"""

import json
import math
import os
import random
import shutil

import ml_dtypes
import numpy as np
import pytest
from support import (
    BITS,
    EXAMPLE,
    QUANTIZED,
    build,
    contents,
    index_of,
    metadata_of,
    run,
    write,
)
from support.folders import config_of

CASES = sorted(path.name for path in QUANTIZED.iterdir() if path.is_dir())
FLOATS = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16}
ALIASES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: A word that `info` has for the cases whose names start so.
NAMED = {"awq": "AWQ", "bnb": "bitsandbytes", "comfy": "ComfyUI", "ct": "compressed-tensors"}
NAMED |= {"fp8": "FP", "gptq": "GPTQ", "mlx": "MLX", "mxfp4": "MXFP4"}
NAMED |= {"fbgemm": "fbgemm", "modelopt": "ModelOpt"}
Q_PROJ = "model.layers.0.self_attn.q_proj"
#: A case for each way to store scales, and one of its tensors of those.
SCALES = {
    "awq-gemm-group-32": f"{Q_PROJ}.scales",
    "bnb-int8": f"{Q_PROJ}.SCB",
    "bnb-nf4": f"{Q_PROJ}.weight.absmax",
    "bnb-nf4-nested": f"{Q_PROJ}.weight.nested_absmax",
    "comfy-new": "layers.0.self_attn.q_proj.weight_scale",
    "comfy-old": "layers.0.self_attn.q_proj.scale_weight",
    "ct-float-channel": f"{Q_PROJ}.weight_scale",
    "ct-int-group-asym": f"{Q_PROJ}.weight_zero_point",
    "ct-nvfp4": f"{Q_PROJ}.weight_global_scale",
    "ct-pack-4bit": f"{Q_PROJ}.weight_scale",
    "ct-pack-4bit-asym": f"{Q_PROJ}.weight_zero_point",
    "fbgemm-rows": f"{Q_PROJ}.weight_scale",
    "fp8-deepseek-v4": f"{Q_PROJ}.scale",
    "modelopt-nvfp4": f"{Q_PROJ}.weight_scale_2",
    "fp8-block-ragged": f"{Q_PROJ}.weight_scale_inv",
    "gptq-4bit": f"{Q_PROJ}.scales",
    "gptq-8bit-asym": f"{Q_PROJ}.qzeros",
    "mlx-4bit": f"{Q_PROJ}.biases",
    "mxfp4-experts": "model.layers.0.mlp.experts.gate_up_proj_scales",
}


def array(tensor):
    dtype, shape, data = tensor
    return np.frombuffer(data, FLOATS[dtype]).reshape(shape)


def plain_file(case):
    return QUANTIZED / f"{case}.expected.safetensors"


def expected(case, dtype="F32"):
    """The library's F32, rounded once. Tensors that were never quantized stay as they are."""
    stored, tensors = contents(QUANTIZED / case), contents(plain_file(case))
    for name, tensor in tensors.items():
        if stored.get(name) != tensor:
            assert tensor[0] == "F32"
            values = array(tensor)
            # Code 8 is +0.0 in the table that the library stores, and -0.0 in one of its kernels.
            values = values + 0.0 if case == "bnb-fp4" else values
            tensors[name] = (dtype, tensor[1], values.astype(FLOATS[dtype]).tobytes())
    return tensors


def assert_same(found, wanted):
    assert {name: each[:2] for name, each in found.items()} == {
        name: each[:2] for name, each in wanted.items()
    }
    for name, tensor in wanted.items():
        bits = f"u{BITS[tensor[0]] // 8}"
        np.testing.assert_array_equal(array(found[name]).view(bits), array(tensor).view(bits), name)


def copied(tmp, case):
    return shutil.copytree(QUANTIZED / case, tmp / "in")


def with_settings(tmp, case, changes):
    source = copied(tmp, case)
    config = config_of(source)
    for key in {"quantization", "quantization_config"} & set(config):
        config[key] |= changes
    (source / "config.json").write_text(json.dumps(config))
    return source


def with_tensors(tmp, case, changes):
    """A change to None removes the tensor."""
    file = copied(tmp, case) / "model.safetensors"
    tensors = {name: each for name, each in (contents(file) | changes).items() if each}
    return write(file, build(tensors, metadata_of(file))).parent


def zeros(dtype, *shape):
    return dtype, shape, bytes(math.prod(shape) * BITS[dtype] // 8)


def dequantized(tmp, source, *before):
    run("convert", source, tmp / "out", *before, "--dequantize", "f32")
    return contents(tmp / "out")


def refusal(tmp, source, *before):
    """What `convert` says, having written nothing."""
    files = set(tmp.rglob("*"))
    done = run("convert", source, tmp / "out", *before, "--dequantize", "bf16", code=None)
    assert done.returncode in (1, 2), done.stdout + done.stderr
    assert set(tmp.rglob("*")) == files
    return done.stderr


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
@pytest.mark.parametrize("case", CASES)
def test_the_plain_model_is_the_librarys(tmp, case, dtype):
    source, out = QUANTIZED / case, tmp / "out"
    assert "warning" not in run("convert", source, out, "--dequantize", dtype.lower()).stderr
    assert_same(contents(out), expected(case, dtype))
    assert "_quantization_metadata" not in (metadata_of(out / "model.safetensors") or {})
    if case.startswith("comfy"):
        assert not (out / "config.json").exists()
        return
    config = {key: value for key, value in config_of(source).items() if "quantization" not in key}
    key = "torch_dtype" if "torch_dtype" in config else "dtype"
    assert config_of(out) == config | {key: ALIASES[dtype]}


@pytest.mark.parametrize("dtype", ["F16", "F64"])
@pytest.mark.parametrize("case", ["fp8-block-ragged", "gptq-4bit-ragged", "mxfp4-experts"])
def test_the_other_dtypes(tmp, case, dtype):
    run("convert", QUANTIZED / case, tmp / "out", "--dequantize", dtype.lower())
    assert_same(contents(tmp / "out"), expected(case, dtype))
    assert config_of(tmp / "out")["dtype"] == ALIASES[dtype]


def tiled(tensor, *counts):
    """Repeated along its first axes."""
    dtype, shape, data = tensor
    values = np.frombuffer(data, f"u{BITS[dtype] // 8}").reshape(shape)
    values = np.tile(values, (*counts, *[1] * (len(shape) - len(counts))))
    return dtype, list(values.shape), values.tobytes()


@pytest.mark.parametrize(
    ("case", "stored_counts", "plain_counts"),
    [
        ("awq-gemm-group-32", (11, 21), (21, 11)),
        ("ct-nvfp4", (53, 9), (53, 9)),
        ("fp8-experts", (1, 21, 9), (1, 21, 9)),
        ("gptq-3bit-asym", (9, 35), (35, 9)),
        ("gptq-4bit-asym-desc-act", (9, 35), (35, 9)),
        ("mlx-3bit", (53, 13), (53, 13)),
        ("mxfp4-experts", (1, 15, 9), (1, 9, 15)),
    ],
)
def test_weights_too_large_for_one_batch(tmp, case, stored_counts, plain_counts):
    """A quantized weight that is tiled stands for the plain one, tiled."""

    def tile(tensors, counts):
        is_weight = {name: len(each[1]) >= len(counts) for name, each in tensors.items()}
        return {n: tiled(each, *counts) if is_weight[n] else each for n, each in tensors.items()}

    stored = tile(contents(QUANTIZED / case), stored_counts)
    for name in [name for name in stored if name.endswith(".g_idx")]:
        groups = np.frombuffer(stored[name][2], "i4")
        groups = np.concatenate([groups + n * (groups.max() + 1) for n in range(stored_counts[0])])
        stored[name] = ("I32", groups.shape, groups.tobytes())
    assert_same(
        dequantized(tmp, with_tensors(tmp, case, stored)), tile(expected(case), plain_counts)
    )


def random_index(chance, shape):
    """As a path spells it, and as NumPy takes it."""
    words, index = [], []
    for size in shape[: chance.randint(1, len(shape))]:
        low, high = sorted(chance.sample(range(size + 1), 2))
        step = chance.choice([1, 1, 2, 7])
        word, each = chance.choice(
            [
                (f"{low}", low),
                (":", slice(None)),
                (f"{low}:{high}:{step}", slice(low, high, step)),
                (f"{low}:{high}", slice(low, high)),
                (f"{low}::-{step}", slice(low, None, -step)),
            ]
        )
        words.append(word)
        index.append(each)
    return ",".join(words), tuple(index)


@pytest.mark.parametrize("case", CASES)
def test_slices_and_byte_ranges_are_parts_of_the_whole(mount, case):
    chance = random.Random(case)
    dtype = chance.choice(["F32", "BF16"])
    # Without direct I/O, the kernel would ask only for whole pages.
    point = mount(QUANTIZED / case, "--direct-io", "--dequantize", dtype.lower())
    for name, tensor in sorted(expected(case, dtype).items()):
        if len(tensor[1]) < 2:
            continue
        whole, data = array(tensor), tensor[2]
        with open(point / "tensors" / name, "rb", buffering=0) as file:
            for _ in range(12):
                start, size = chance.randrange(len(data)), chance.choice([1, 3, 61, 1021, 9001])
                found = os.pread(file.fileno(), size, start)
                assert found == data[start : start + size], (name, start, size)
        for _ in range(8):
            path, index = random_index(chance, whole.shape)
            found = (point / "slices" / name / path).read_bytes()
            assert found == whole[index].tobytes(), (name, path)


@pytest.mark.parametrize("case", SCALES)
def test_weights_and_scales_in_different_shards(tmp, case):
    source = copied(tmp, case)
    tensors, homes = contents(source), {}
    (source / "model.safetensors").unlink()
    for number, name in enumerate(sorted(tensors), 1):
        homes[name] = f"model-{number:05}-of-{len(tensors):05}.safetensors"
        write(source / homes[name], build({name: tensors[name]}))
    write(source / "model.safetensors.index.json", index_of(**homes))
    assert_same(dequantized(tmp, source), expected(case))
    index = json.loads((tmp / "out/model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(expected(case))
    shards = {path.name for path in (tmp / "out").glob("*.safetensors")}
    assert shards == set(index["weight_map"].values())


@pytest.mark.parametrize("case", ["ct-mixed-patterns", "gptq-4bit", "mlx-mixed", "bnb-nf4-conv1d"])
def test_a_rename_may_come_first(tmp, case):
    renamed = {f"x.{name}": tensor for name, tensor in expected(case).items()}
    assert_same(dequantized(tmp, QUANTIZED / case, "--rename", "^", "x."), renamed)


@pytest.mark.parametrize("case", ["bnb-nf4", "fp8-block-ragged", "fp8-tensor", "mxfp4-experts"])
def test_some_schemes_need_no_config(tmp, case):
    source = shutil.copy(QUANTIZED / case / "model.safetensors", tmp / "alone.safetensors")
    assert_same(dequantized(tmp, source), expected(case))


@pytest.mark.parametrize(
    ("case", "file"), [("gptq-4bit", "quantize_config.json"), ("awq-gemm", "quant_config.json")]
)
def test_settings_in_a_file_of_their_own(tmp, case, file):
    source = copied(tmp, case)
    config = config_of(source)
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    (source / file).write_text(json.dumps(settings))
    (source / "config.json").write_text(json.dumps(config))
    assert_same(dequantized(tmp, source), expected(case))
    assert not (tmp / "out" / file).exists()


@pytest.mark.parametrize(("label", "word"), [("gptq_v2", b"\x77"), ("gptq", b"\x88")])
def test_symmetric_gptq_that_states_the_wrong_version(tmp, label, word):
    source = with_settings(tmp, "gptq-4bit", {"checkpoint_format": label, "format": label})
    tensors = contents(source)
    for name, (dtype, shape, data) in tensors.items():
        if name.endswith("qzeros"):
            tensors[name] = (dtype, shape, word * len(data))
    write(source / "model.safetensors", build(tensors))
    assert_same(dequantized(tmp, source), expected("gptq-4bit"))


def test_in_place(tmp):
    source = copied(tmp, "gptq-4bit")
    run("convert", source, source, "--dequantize", "f32")
    assert_same(contents(source), expected("gptq-4bit"))
    assert "quantization_config" not in config_of(source)


@pytest.mark.parametrize(
    ("case", "changes", "word"),
    [
        ("gptq-4bit", {"quant_method": "hqq"}, "hqq"),
        ("fp8-tensor", {"quant_method": "quanto"}, "quanto"),
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-4bit", {"is_marlin_format": True}, "marlin"),
        ("awq-gemm", {"version": "gemv"}, "gemv"),
        ("awq-gemm", {"zero_point": False}, "zero_point"),
        ("ct-pack-4bit", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-int-channel", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("mlx-4bit", {"mode": "mxfp4"}, "mxfp4"),
        ("mlx-4bit", {Q_PROJ: {"bits": 4, "group_size": 16, "mode": "nvfp4"}}, "nvfp4"),
        ("fp8-block-ragged", {"weight_block_size": [0, 128]}, "weight_block_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_settings_are_refused_by_name(tmp, case, changes, word):
    assert word in refusal(tmp, with_settings(tmp, case, changes))


@pytest.mark.parametrize(
    ("case", "changes", "word"),
    [
        ("gptq-4bit", {"qweight": zeros("I32", 40, 24), "qzeros": zeros("I32", 2, 4)}, "5 bits"),
        ("ct-pack-4bit", {"weight_g_idx": zeros("I32", 256)}, "weight_g_idx"),
        ("fp8-block-ragged", {"weight": zeros("I8", 130, 200)}, Q_PROJ),
        ("bnb-int8", {"weight_format": ("U8", [], b"\2")}, "weight_format"),
        ("gptq-4bit", {"weight": zeros("F16", 24, 256)}, f"{Q_PROJ}.weight"),
        ("gptq-4bit-asym-desc-act", {"g_idx": None}, "desc_act"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_tensors_are_refused_by_name(tmp, case, changes, word):
    changes = {f"{Q_PROJ}.{leaf}": tensor for leaf, tensor in changes.items()}
    assert word in refusal(tmp, with_tensors(tmp, case, changes))


@pytest.mark.parametrize("case", SCALES)
@pytest.mark.parametrize("fault", ["missing", "misshapen", "empty", "dropped"])
def test_scales_must_be_there_and_fit(tmp, case, fault):
    name = SCALES[case]
    dtype, shape, _ = contents(QUANTIZED / case)[name]
    if fault == "dropped":
        said = refusal(tmp, QUANTIZED / case, "--drop", name)
    else:
        rows, *rest = shape or [1]
        wrong = {"misshapen": zeros(dtype, rows + 3, *rest), "empty": zeros(dtype, 0, *rest)}
        source = with_tensors(tmp, case, {name: wrong.get(fault)})
        said = refusal(tmp, source)
    assert "gate_up_proj" in said if case == "mxfp4-experts" else "q_proj" in said


@pytest.mark.parametrize(
    ("case", "glob"),
    [
        ("fp8-block-ragged", "*.weight"),
        ("ct-float-channel", "*.weight"),
        ("ct-int-channel", "*.weight"),
        ("ct-nvfp4", "*.weight_packed"),
        ("comfy-old", "*.weight"),
        ("comfy-new-metadata", "*.weight"),
        ("gptq-4bit", "*.qweight"),
        ("bnb-nf4", "*.weight"),
        ("bnb-nf4-bf16-storage", "*.weight"),
        ("bnb-int8", "*.weight"),
        ("mlx-4bit", "*.weight"),
        ("mxfp4-experts", "*_blocks"),
    ],
)
def test_selecting_only_the_codes_first_is_refused(tmp, case, glob):
    assert "dequantize before you select" in refusal(tmp, QUANTIZED / case, "--select", glob)


@pytest.mark.parametrize("case", ["bnb-nf4", "bnb-nf4-bf16-storage"])
def test_codes_that_lost_their_description_are_not_left_behind(tmp, case):
    assert Q_PROJ in refusal(tmp, QUANTIZED / case, "--drop", f"{Q_PROJ}.weight.*")


def test_selecting_a_whole_layer_first_is_fine(tmp):
    layer = {name: each for name, each in expected("gptq-4bit").items() if Q_PROJ in name}
    assert_same(dequantized(tmp, QUANTIZED / "gptq-4bit", "--select", f"{Q_PROJ}.*"), layer)


@pytest.mark.parametrize(
    "case", ["awq-gemm", "ct-int-channel", "ct-nvfp4", "ct-pack-4bit", "gptq-4bit", "mlx-4bit"]
)
def test_other_schemes_are_not_guessed_without_a_config(tmp, case):
    source = copied(tmp, case)
    (source / "config.json").unlink()
    assert "config.json" in refusal(tmp, source)


def test_a_plain_model_has_nothing_to_dequantize(tmp):
    assert "nothing to dequantize" in refusal(tmp, EXAMPLE)


@pytest.mark.parametrize("case", CASES)
def test_info_names_the_scheme_and_counts_the_plain_values(case):
    report = json.loads(run("info", QUANTIZED / case, "--json").stdout)
    schemes, text = report["quantization"], run("info", QUANTIZED / case).stdout
    assert schemes
    assert all(NAMED[case.split("-")[0]] in scheme and scheme in text for scheme in schemes)
    shapes = [shape for _, shape, _ in contents(plain_file(case)).values()]
    assert report["parameters"] == sum(map(math.prod, shapes))


def test_info_on_plain_models_and_unknown_schemes(tmp):
    def schemes(*words):
        return json.loads(run("info", *words, "--json").stdout)["quantization"]

    assert schemes(EXAMPLE) == []
    assert schemes(QUANTIZED / "gptq-4bit", "--dequantize", "bf16") == []
    assert len(schemes(QUANTIZED / "gptq-dynamic")) == 2
    assert schemes(with_settings(tmp, "gptq-4bit", {"quant_method": "hqq"})) == ["hqq"]


@pytest.mark.parametrize("case", ["fp8-block-ragged", "gptq-4bit", "mxfp4-experts", "bnb-nf4"])
def test_diff_dequantizes_either_side(tmp, case):
    quantized = QUANTIZED / case
    metadata = metadata_of(quantized / "model.safetensors")
    plain = write(tmp / "plain.safetensors", build(expected(case), metadata))
    for sides in [(quantized, plain), (plain, quantized)]:
        assert "--dequantize" not in run("diff", *sides, "--dequantize", "f32").stderr
        assert "--dequantize" in run("diff", *sides, code=1).stderr


def test_diff_dequantizes_both_sides():
    sides = [QUANTIZED / "gptq-4bit-v2", QUANTIZED / "gptq-8bit-asym"]
    name = f"{Q_PROJ}.weight"
    a, b = (array(expected(side.name)[name]).astype("f8") for side in sides)
    report = json.loads(run("diff", *sides, "--dequantize", "f32", "--json", code=1).stdout)
    changed = {each["name"]: each for each in report["changed"]}
    assert changed[name]["max_abs_diff"] == pytest.approx(np.abs(a - b).max())


def test_diff_has_no_hint_for_plain_models(tmp):
    run("convert", EXAMPLE, tmp / "b.safetensors", "--cast", "bf16")
    assert "--dequantize" not in run("diff", EXAMPLE, tmp / "b.safetensors", code=1).stderr


@pytest.mark.parametrize(
    ("case", "name"),
    [("awq-gemm", "model.layers.0.mlp.act.scales"), ("fp8-tensor", "x.weight_scale")],
)
def test_a_scale_that_has_no_codes_is_refused(tmp, case, name):
    source = shutil.copytree(QUANTIZED / case, tmp / "source")
    write(source / "model.safetensors", build(contents(source) | {name: ("F32", [1], bytes(4))}))
    assert name in refusal(tmp, source)


def test_fp8_in_a_lone_shard_may_have_its_scale_in_another(tmp):
    shards = [tmp / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write(shards[0], build({"x.weight": ("F8_E4M3", [1, 1], b"8")}))
    write(shards[1], build({"x.weight_scale": ("F32", [], bytes(4))}))
    assert "whole model" in refusal(tmp, shards[0])


def test_weights_are_not_left_beside_a_config_that_calls_them_quantized(tmp):
    folder = shutil.copytree(QUANTIZED / "gptq-4bit", tmp / "source")
    file, edit = folder / "model.safetensors", ["--dequantize", "f16"]
    before = file.read_bytes()
    assert "config.json would stay" in run("convert", file, file, *edit, code=1).stderr
    assert file.read_bytes() == before
    shutil.copy(file, folder / "model.int4.safetensors")
    variant = ["--variant=int4", *edit]
    shared = "would not describe the other weights beside it"
    assert shared in run("convert", folder, folder, *variant, code=1).stderr
    run("convert", folder, tmp / "out", *variant)
    assert "quantization_config" not in (tmp / "out/config.json").read_text()
    assert [it.name for it in (tmp / "out").glob("*.safetensors")] == ["model.int4.safetensors"]
    (folder / "model.int4.safetensors").unlink()
    run("convert", folder, folder, *edit)
    assert "quantization_config" not in (folder / "config.json").read_text()
