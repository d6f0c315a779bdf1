"""Casts that know the model, and edits of its config."""

import json

import pytest
import safetfs
import torch
from safetensors.torch import load, load_file, save_file
from support import EXAMPLE, build, contents, metadata_of, run, write
from support.folders import config_of, converted, refused
from support.models import saved, tiny

pytestmark = pytest.mark.slow

BIAS = "model.layers.3.mlp.gate.e_score_correction_bias"
FP8 = torch.float8_e4m3fn


def test_every_cast_is_the_same_one(tmp):
    tensors = {
        BIAS: torch.rand(4),
        "model.norm.weight": torch.rand(64),
        "plain.weight": torch.rand(2, 2).to(FP8),
        "scaled.weight": torch.rand(2, 2).to(FP8),
        "scaled.weight_scale": torch.rand(1),
    }
    source = write(
        tmp / "m/config.json", b'{"model_type": "deepseek_v3", "dtype": "float32"}'
    ).parent
    save_file(tensors, source / "model.safetensors")
    cast = {name: tensors[name].bfloat16() for name in ("model.norm.weight", "plain.weight")}
    served = run("cat", source, "as/bf16/model/model.safetensors", text=False).stdout
    for found in [
        load_file(converted(source, "--cast", "bf16") / "model.safetensors"),
        load(served),
        safetfs.load_state_dict(source, dtype=torch.bfloat16),
        safetfs.Checkpoint(source).cast("bf16").load(),
    ]:
        torch.testing.assert_close(dict(found), tensors | cast, rtol=0, atol=0)
    assert "bfloat16" in run("cat", source, "as/bf16/model/config.json").stdout
    assert safetfs.Checkpoint(source).cast("bf16", only="*_bias")[BIAS].dtype == "BF16"


def test_bf16_with_f32_norms_from_bf16(tmp):
    source = saved(tiny().bfloat16(), tmp / "model")
    said = run("info", source, "--cast", "bf16", "--except", "*norm*").stderr
    assert "changes nothing" in said
    assert "--cast f32 --only" in said
    out = converted(source, "--cast", "f32", "--only", "*norm*")
    for name, tensor in load_file(out / "model.safetensors").items():
        assert tensor.dtype == (torch.float32 if "norm" in name else torch.bfloat16)
    assert config_of(out)["dtype"] == "bfloat16"


def test_the_config_changes_only_where_it_is_told_to(tmp):
    text = '{\n  "a": 1,\n  "inner": {"b": 2, "c": Infinity},\n  "gone": true\n}\n'
    write(tmp / "m/model.safetensors", build({"w": b"x"}))
    source = write(tmp / "m/config.json", text.encode()).parent
    edits = ["--set-config", 'inner.b="x=y"', "--unset-config", "gone", "--set-config", "a=[1, 2]"]
    expected = '{\n  "a": [1, 2],\n  "inner": {"b": "x=y", "c": Infinity}\n}\n'
    assert (converted(source, *edits) / "config.json").read_text() == expected
    assert 'did you mean "gone"' in refused(source, "--unset-config", "gonee")
    assert "is not an object" in refused(source, "--set-config", "a.b=1")
    assert "no config to change" in refused(
        source, "--set-config=a=2", "--rename", "w", "v", out="o.safetensors"
    )
    for value, hint in ("gelu", """'"gelu"'"""), ("True", "write true"), ("{a: 1}", "quotes"):
        assert hint in run("info", source, "--set-config", f"a={value}", code=2).stderr


def test_none_never_brings_back_a_default(tmp):
    source = saved(tiny("MistralForCausalLM", note="x"), tmp / "model")
    config = safetfs.Checkpoint(source).with_config({"sliding_window": None, "note": None}).config
    assert config["sliding_window"] is None
    assert "note" not in config


def test_a_config_can_be_made_from_nothing(tmp):
    model = tiny()
    config = json.loads(model.config.to_json_string())
    safetfs.Checkpoint().assign(model.state_dict()).with_config(config).save(tmp / "out")
    found = type(model).from_pretrained(tmp / "out")
    torch.testing.assert_close(found.state_dict(), model.state_dict())
    assert safetfs.Checkpoint(EXAMPLE).config == {}


def test_globs_have_lists_and_ranges(tmp):
    names = {f"h.{number}.{part}": b"x" for number in range(12) for part in "qkv"}
    source = write(tmp / "m.safetensors", build(names, {"ss_a": "1", "ss_b": "2", "format": "pt"}))
    out = converted(source, "--select", "h.{0,9..11}.{q,v}", "--unset-metadata", "ss_*")
    assert set(contents(out)) == {f"h.{n}.{part}" for n in (0, 9, 10, 11) for part in "qv"}
    assert metadata_of(out / "m.safetensors") == {"format": "pt"}
    assert "write {8..11}" in refused(source, "--drop", "h.[8-11].*")
