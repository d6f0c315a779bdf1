"""What each edit does, in every command that takes edits."""

import fnmatch
import json
import re
import shlex

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save
from support import EXAMPLE, build, contents, index_of, metadata_of, run, shell, status, write
from support.folders import PIPELINE, UNET, folder_of

NAMES = ["h.0.attn.weight", "h.0.attn.bias", "h.1.norm.weight", "h.10.mlp/kernel", "wé", "l[0].w"]
TENSORS = {name: np.arange(3, dtype="f4") + number for number, name in enumerate(NAMES)}


@pytest.fixture
def source(tmp):
    return write(tmp / "in.safetensors", save(TENSORS, {"format": "pt"}))


def converted(source, *edits):
    out = source.with_name("out.safetensors")
    run("convert", source, out, "--force", *edits)
    return out


def old_names(out):
    return {name: NAMES[int(tensor[0])] for name, tensor in load_file(out).items()}


@pytest.mark.parametrize(
    "glob", ["h.*", "*.weight", "h.?.*", "h.[01].*", "h.[!0]*", "**kernel", "w?", "l[[]0].w"]
)
def test_patterns_are_those_of_fnmatch(source, glob):
    expected = {name for name in NAMES if fnmatch.fnmatchcase(name, glob)}
    assert set(load_file(converted(source, "--select", glob))) == expected
    assert set(load_file(converted(source, "--drop", glob))) == set(NAMES) - expected


def test_selects_in_a_row_add_up_and_others_narrow(source):
    both = converted(source, "--select", "*.bias", "--select", "l[0].w")
    assert set(load_file(both)) == {"h.0.attn.bias", "l[0].w"}
    narrowed = converted(source, "--select=h.*", "--drop=*.bias", "--select=*.attn.*")
    assert set(load_file(narrowed)) == {"h.0.attn.weight"}


@pytest.mark.parametrize(
    ("pattern", "new", "in_python"),
    [
        (r"^h\.", "layers.", None),
        ("^", "model.", None),
        (r"\.", "_", None),
        (r"^h\.(\d+)", r"block\1_x", None),
        (r"^h\.(\d+)", "block$1_x", r"block\1_x"),
        (r"^h\.(\d+)", "${1}0", r"\g<1>0"),
        (r"(?P<kind>attn|norm)", r"\g<kind>.$kind.$$", r"\g<kind>.\g<kind>.$"),
        (r"^(?!h\.)", "other.", None),
        (r"(x)?\.bias$", r"\1\.b", r"\1.b"),
    ],
)
def test_renames_are_those_of_re_sub(source, pattern, new, in_python):
    expected = {re.sub(pattern, in_python or new, name): name for name in NAMES}
    assert old_names(converted(source, "--rename", pattern, new)) == expected


def test_edits_apply_in_the_order_written(source):
    edits = ["--rename", "attn", "a", "--drop", "*.a.bias", "--rename", r"\.a\.", ".b."]
    out = converted(source, *edits, "--select", "*.b.*", "--cast", "f16", "--cast", "fp64")
    assert old_names(out) == {"h.0.b.weight": "h.0.attn.weight"}
    assert load_file(out)["h.0.b.weight"].dtype == np.float64


def test_only_and_except_limit_the_cast_before_them(source):
    edits = ["--cast", "f16", "--only", "h.*", "--except", "*norm*", "--except", "*.bias"]
    found = load_file(converted(source, *edits, "--cast", "f64", "--only", "wé"))
    expected = {"h.0.attn.weight": "f2", "h.10.mlp/kernel": "f2", "wé": "f8"}
    for name, tensor in TENSORS.items():
        assert found[name].tobytes() == tensor.astype(expected.get(name, "f4")).tobytes()


def test_metadata(source):
    out = converted(
        source, "--set-metadata", "a=b=c", "--set-metadata=é=", "--unset-metadata=format"
    )
    assert metadata_of(out) == {"a": "b=c", "é": ""}


def test_all_mistakes_are_named_together(tmp, source):
    out = write(tmp / "out.safetensors", b"precious")
    edits = ["--drop", "h.0.atn.bias", "--drop", "norm", "--rename", r"\.(weight|bias)$", ""]
    edits += ["--rename", "^nothing", "", "--cast=f16", "--except=zzz", "--unset-metadata=formt"]
    said = run("convert", source, out, *edits, code=1).stderr
    for expected in [
        "there are 7 mistakes",
        'did you mean "h.0.attn.bias"',
        'try "*norm*"',
        '"h.0.attn.bias" and "h.0.attn.weight" would both be named "h.0.attn"',
        'matches "^nothing"',
        'matches "zzz"',
        'did you mean "format"',
        "already exists",
    ]:
        assert expected in said
    assert sorted(path.name for path in tmp.iterdir()) == ["in.safetensors", "out.safetensors"]
    assert out.read_bytes() == b"precious"


@pytest.mark.parametrize(
    ("edits", "code", "said"),
    [
        (["--rename", "(", ""], 2, "not a regular expression"),
        (["--rename", "(h)", "$2"], 2, "has no group 2"),
        (["--rename", "(h)", "$10"], 2, "${1}0"),
        (["--select", "[a"], 2, "not a pattern"),
        (["--cast", "int8"], 2, "give bf16"),
        (["--only", "h.*"], 2, "after a --cast"),
        (["--cast", "f16", "--drop", "wé", "--except", "h.*"], 2, "after a --cast"),
        (["--set-metadata", "key"], 2, "KEY=VALUE"),
        (["--rename", "wé", "__metadata__"], 1, "cannot be named"),
        (["--drop", "*"], 1, "no tensor is left"),
    ],
)
def test_refusals(tmp, source, edits, code, said):
    assert said in run("convert", source, tmp / "out", *edits, code=code).stderr
    assert list(tmp.iterdir()) == [source]


def test_a_rename_follows_into_tied_names(tmp):
    def model(*names):
        layers = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in names})
        layers[names[1]].weight = layers[names[0]].weight
        return layers

    source, saved = tmp / "in.safetensors", model("embed", "head")
    safetensors.torch.save_model(saved, source, {"note": "embed"})
    out = converted(source, "--rename", "^", "new_")
    assert metadata_of(out) == {"note": "embed", "new_head.weight": "new_embed.weight"}
    loaded = model("new_embed", "new_head")
    safetensors.torch.load_model(loaded, out)
    assert torch.equal(loaded.new_head.weight, saved.head.weight)
    assert "lm.weight" in metadata_of(converted(source, "--rename", "head", "lm"))
    assert "would both be" in run("info", source, "--rename", "head", "embed", code=1).stderr
    out = converted(source, "--drop", "embed.*")
    assert contents(out) == {"head.weight": contents(source)["embed.weight"]}
    assert metadata_of(out) == {"note": "embed"}


def test_a_tie_never_passes_to_another_tensor(tmp):
    tensors, metadata = {"embed": b"e", "x": b"x"}, {"head": "embed", "k": "v"}
    source = write(tmp / "in.safetensors", build(tensors, metadata))
    assert "would both be" in run("info", source, "--rename", "x", "head", code=1).stderr
    for dropped, kept in [("embed", "head"), ("head", "embed")]:
        out = converted(source, "--drop", dropped, "--rename", "x", dropped)
        values = {name: each[2] for name, each in contents(out).items()}
        assert (metadata_of(out), values) == ({"k": "v"}, {dropped: b"x", kept: b"e"})
    assert metadata_of(converted(source, "--select", "embed")) == metadata
    folder = folder_of(tmp / "in", {"model_index.json": PIPELINE, UNET: source.read_bytes()})
    command = ("convert", folder, tmp / "out", "--rename", "embed", "e")
    assert 'ties "unet.head"' in run(*command, code=1).stderr
    assert not (tmp / "out").exists()
    run(*command, "--allow", "mismatch")
    assert "warning" not in run("convert", folder, tmp / "less", "--drop", "unet.x").stderr
    assert metadata_of(tmp / "less" / UNET) == metadata


def test_a_dropped_tensor_leaves_no_stale_tie_in_a_pipeline(tmp):
    unet = build({"embed": b"e", "x": b"x"}, {"head": "embed"})
    folder = folder_of(tmp / "in", {"model_index.json": PIPELINE, UNET: unet})
    done = run("convert", folder, tmp / "out", "--drop", "unet.embed", code=1)
    assert 'ties "unet.head"' in done.stderr
    assert not (tmp / "out").exists()


@pytest.mark.parametrize(
    ("weight", "dtype", "scales"),
    [
        ("m.weight", "F8_E4M3", ["m.weight_scale_inv", "m.input_scale", "attn.k_scale"]),
        ("m.weight", "F8_E4M3", ["m.scale_weight"]),
        ("m.weight_packed", "U8", ["m.weight_scale", "m.weight_global_scale"]),
        ("m.weight", "I8", ["m.SCB", "m.weight_zero_point"]),
        ("m.qweight", "I32", ["m.scales"]),
        ("m.W_q", "U8", ["m.scale", "m.zero"]),
        ("m.weight._data", "I8", ["m.weight._scale", "m.input_scale"]),
        ("m.weight._data._data", "U8", ["m.weight._scale", "m.weight._shift"]),
        ("m._weight_qdata", "I8", ["m._weight_scale"]),
        ("m.weight", "U32", ["m.scales", "m.biases"]),
        ("m.up_proj", "F8_E4M3", ["m.up_proj_scale"]),
        ("m.weight.quant_state.bitsandbytes__nf4", "U8", ["m.weight", "m.weight.absmax"]),
    ],
)
def test_a_cast_leaves_what_belongs_to_a_quantized_weight(tmp, weight, dtype, scales):
    third = ("F32", [1], np.float32(1 / 3).tobytes())
    plain = ["m.bias", "m.up_proj_bias", "norm.scale", "logit_scale", "m.lora.weight"]
    tensors = {weight: (dtype, [1 if "32" in dtype else 4], b"abcd")}
    tensors |= dict.fromkeys(scales + plain, third)
    found = contents(converted(write(tmp / "in.safetensors", build(tensors)), "--cast", "f16"))
    assert found == tensors | dict.fromkeys(plain, ("F16", [1], np.float16(1 / 3).tobytes()))


@pytest.mark.parametrize(
    ("dtype", "to", "largest", "too_large"),
    [
        (torch.float32, torch.float16, 65519.0, 65520.0),
        (torch.bfloat16, torch.float16, 65280.0, 65536.0),
        (torch.float32, torch.bfloat16, 3.396e38, 3.397e38),
        (torch.float64, torch.float32, 3.4e38, 3.5e38),
        (torch.float64, torch.bfloat16, 3.39e38, 1e300),
    ],
)
def test_overflow_is_refused_unless_allowed(tmp, dtype, to, largest, too_large):
    values = {"fits": [largest, -torch.inf, torch.nan], "over": [0.0] * 40_000 + [-too_large]}
    tensors = {name: torch.tensor(each, dtype=dtype) for name, each in values.items()}
    assert (tensors["fits"].to(to)[0].isfinite(), tensors["over"].to(to)[-1].isinf()) == (
        True,
        True,
    )
    source = write(tmp / "in.safetensors", safetensors.torch.save(tensors))
    out = tmp / "out.safetensors"
    assert (
        '"over" would become infinite' in run("convert", source, out, "--cast", to, code=1).stderr
    )
    assert not out.exists()
    converted(source, "--cast", to, "--select", "fits")
    found = safetensors.torch.load_file(converted(source, "--cast", to, "--allow", "non-finite"))
    expected = {name: each.to(to) for name, each in tensors.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_cast_updates_the_dtype_in_the_config_and_nothing_else(tmp):
    config = (
        '{\r\n\t"torch_dtype" : "float32", "limit": [0.0, Infinity], "text": {"dtype":"float32"},'
        ' "quantization_config": {"bnb_4bit_compute_dtype": "float32"}, "é": "float32"}'
    )
    source = folder_of(
        tmp / "in", {"model.safetensors": save(TENSORS), "config.json": config.encode()}
    )
    run("convert", source, tmp / "most", "--cast", "bf16", "--except", "*norm*")
    assert (tmp / "most/config.json").read_bytes().decode() == config.replace(
        "float32", "bfloat16", 2
    )
    run("convert", source, tmp / "few", "--cast", "bf16", "--only", "*norm*")
    assert (tmp / "few/config.json").read_bytes() == config.encode()


def test_casting_a_variant_leaves_the_config_of_the_plain_weights(tmp):
    files = dict.fromkeys(["model.safetensors", "model.fp16.safetensors"], save(TENSORS))
    folder = folder_of(tmp / "in", files | {"config.json": {"dtype": "float32"}})
    run("convert", folder, folder, "--variant=fp16", "--cast=f16")
    assert json.loads((folder / "config.json").read_text()) == {"dtype": "float32"}
    assert load_file(folder / "model.fp16.safetensors")["wé"].dtype == np.float16


def test_each_component_of_a_pipeline_has_its_own_config(tmp):
    files = {
        "model_index.json": PIPELINE,
        UNET: save(TENSORS),
        "text/model.safetensors": save(TENSORS),
    }
    files |= {f"{part}/config.json": {"dtype": "float32"} for part in ("unet", "text")}
    run("convert", folder_of(tmp / "in", files), tmp / "out", "--cast=f16", "--only=text.*")
    dtypes = [
        json.loads((tmp / f"out/{part}/config.json").read_text()) for part in ("unet", "text")
    ]
    assert dtypes == [{"dtype": "float32"}, {"dtype": "float16"}]
    said = run("convert", tmp / "in", tmp / "new", "--rename", "^unet", "u", code=1).stderr
    assert "belong to no component" in said


def test_every_command_shows_the_same_result(tmp, mount, source):
    edits = ["--select", "h.0.*", "--rename", r"^h\.0\.", "", "--cast", "f16", "--set-metadata=k=v"]
    out, point = converted(source, *edits), mount(source, *edits)
    assert run("info", source, *edits).stdout == run("info", out).stdout
    assert run("ls", source, "tensors", *edits).stdout == run("ls", out, "tensors").stdout
    expected = TENSORS["h.0.attn.bias"].astype("f2").tobytes()
    assert run("cat", source, "tensors/attn.bias", *edits, text=False).stdout == expected
    assert (point / "tensors/attn.bias").read_bytes() == expected
    assert (point / "model/in.safetensors").read_bytes() == out.read_bytes()
    run("diff", point, out)
    assert "no tensor matches" in run("export", source, "--device=mps", "--drop=x", code=1).stderr
    assert "no tensor matches" in run("mount", source, tmp / "never", "--drop=x", code=1).stderr
    assert not (tmp / "never").exists()


@pytest.mark.linux
def test_a_mount_stages_the_edited_checkpoint(tmp):
    one, two = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    ones = np.ones(2, "f4")
    files = {one: save({"a": ones, "b": ones}), two: save({"c": ones, "d": ones})}
    files |= {"model.safetensors.index.json": index_of(a=one, b=one, c=two, d=two)}
    source = folder_of(tmp / "in", files | {"config.json": {"dtype": "float32"}})
    command = ("mount", source, tmp / "mnt", "--output", tmp / "out")
    edits = ("--drop", "a", "--rename", "c(x?)$", "z$1", "--cast", "f16")
    run(*command, *edits)
    shell("mv staging/b staging/y; echo > companions/notes", tmp / "mnt")
    pending = status(tmp / "mnt")["pending"]
    assert (pending["renamed"], pending["companions"]) == ({"b": "y"}, ["notes"])
    run("unmount", tmp / "mnt", "--keep")
    for other in [(), edits[:2]]:
        assert f"mount with {shlex.join(edits)} to" in run(*command, *other, code=1).stderr
    run(*command, *edits)
    run("unmount", tmp / "mnt")
    half = ("F16", [2], ones.astype("f2").tobytes())
    assert contents(tmp / "out" / one) == {"y": half}
    assert contents(tmp / "out" / two) == {"z": half, "d": half}
    assert json.loads((tmp / "out/config.json").read_text()) == {"dtype": "float16"}


@pytest.mark.linux
def test_a_mount_with_edits_cannot_replace_its_source(tmp):
    source = write(tmp / "in/model.safetensors", EXAMPLE.read_bytes())
    for each in (source, source.parent):
        said = run("mount", each, tmp / "mnt", "--output", each, "--drop", "step", code=2).stderr
        assert "safetfs convert" in said


@pytest.mark.parametrize(
    ("option", "typed", "hint"),
    [
        ("--cast", "bfloat", 'did you mean "bfloat16"'),
        ("--dequantize", "fb16", 'did you mean "f16"'),
        ("--cast", "fp8", "use --quantize"),
        ("--quantize", "iq4_x", 'did you mean "iq4_xs"'),
        ("--quantize", "fp8-dyn", 'did you mean "fp8-dynamic"'),
    ],
)
def test_a_mistyped_type_or_scheme_names_the_nearest(tmp, option, typed, hint):
    assert hint in run("convert", EXAMPLE, tmp / "out", option, typed, code=2).stderr
