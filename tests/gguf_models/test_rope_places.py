"""A GGUF has the rotary settings that transformers reads, wherever the config keeps them."""

import json

import pytest
import transformers
from safetensors.torch import load_file, save_file
from support.folders import change_config, config_of, refused
from support.llama_cpp.models import LONG, keys, made, make, tensors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")]

ORIGINAL = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLD_LINEAR = {"type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
BASE = {"rope_theta": 70.0}
PLAIN = {"rope_type": "default", "rope_theta": 60.0}
FLAT = [
    {},
    BASE,
    BASE | {"rope_scaling": None},
    BASE | {"rope_parameters": None},
    BASE | {"rope_parameters": {}},
    BASE | {"rope_parameters": PLAIN},
    BASE | {"rope_parameters": LINEAR},
    BASE | {"rope_scaling": LINEAR},
    BASE | {"rope_scaling": OLD_LINEAR},
    BASE | {"rope_scaling": PLAIN},
    BASE | {"rope_scaling": YARN, ORIGINAL: 32},
    BASE | {"rope_scaling": YARN | {ORIGINAL: 16}, ORIGINAL: 32},
]
BOTH = {"rope_scaling": LINEAR, "rope_parameters": YARN}
FULL, SLIDING = "full_attention", "sliding_attention"
BY_LAYER = [
    {"rope_local_base_freq": 50.0},
    {"rope_scaling": LINEAR, "rope_parameters": {FULL: PLAIN, SLIDING: PLAIN}},
    {"rope_scaling": OLD_LINEAR, "rope_parameters": {FULL: PLAIN, SLIDING: PLAIN}},
    BASE | {"rope_parameters": {FULL: LINEAR}},
    BASE | {"rope_parameters": {SLIDING: PLAIN}},
    BASE | {"rope_parameters": {FULL: PLAIN, SLIDING: {"rope_type": "default"}}},
    BASE | {"rope_parameters": {FULL: YARN | {ORIGINAL: 16}, SLIDING: PLAIN}, ORIGINAL: 32},
]
PARTIAL = "partial_rotary_factor"
PARTS = [BASE | {PARTIAL: 0.5}, {PARTIAL: 0.5, "rope_parameters": PLAIN | {PARTIAL: 0.75}}]
PLACES = {
    "llama": [*FLAT, BOTH],
    "gemma2": FLAT,
    "gemma3": FLAT + BY_LAYER,
    "gpt_oss": [*FLAT, BOTH],
    "qwen3_5": FLAT + PARTS,
    "phi3": [*PARTS, {"rope_parameters": LONG | {ORIGINAL: 16}}],
}


def without_rope(config):
    return {key: it for key, it in config.items() if "rope" not in key and key != ORIGINAL}


def rotation(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    file = made(folder)
    found = keys(file) | tensors(file)
    return {name: it for name, it in found.items() if "rope" in name}


def as_loaded(folder, config):
    """The config with each setting in the one place where a loaded model has it."""
    (folder / "config.json").write_text(json.dumps(config))
    loaded = transformers.AutoConfig.from_pretrained(folder)
    # Building the rotary embeddings does this once more.
    loaded.standardize_rope_params()
    return without_rope(config) | {"rope_parameters": loaded.rope_parameters}


@pytest.mark.parametrize("name", PLACES)
def test_each_place(tmp, name):
    make(name, folder := tmp / "model")
    bare = without_rope(config_of(folder))
    bare.pop(PARTIAL, None)
    for settings in PLACES[name]:
        config = bare | settings
        assert rotation(folder, config) == rotation(folder, as_loaded(folder, config)), settings


@pytest.mark.parametrize("inner_type", [{}, {"model_type": "gemma3"}])
def test_a_language_model_takes_none_from_the_config_around_it(tmp, inner_type):
    make("gemma3", folder := tmp / "model")
    text = without_rope(config_of(folder)) | {"rope_scaling": LINEAR}
    expected = rotation(folder, text)
    weights = load_file(folder / "model.safetensors")
    nested = {f"language_model.{name}": it for name, it in weights.items()}
    save_file(nested, folder / "model.safetensors")
    del text["model_type"], text["architectures"]
    outer = {"model_type": "gemma3", "rope_local_base_freq": 50.0, **BASE}
    outer["final_logit_softcapping"] = 1.0
    del text["final_logit_softcapping"]
    assert rotation(folder, outer | {"text_config": text | inner_type}) == expected
    assert "gemma3.final_logit_softcapping" not in keys(made(folder))
    shorter = ["--set-config", "max_position_embeddings=128"]
    assert "text_config.max_position_embeddings" in refused(folder, *shorter, out="out.gguf")
    loaded = transformers.AutoConfig.from_pretrained(folder).text_config.rope_parameters
    assert [loaded[kind]["rope_theta"] for kind in (FULL, SLIDING)] == [1e6, 1e4]


@pytest.mark.parametrize(
    ("more", "cause"), [({FULL: BASE}, "share theirs"), ({"truncate": None}, "true or false")]
)
def test_settings_with_no_clear_meaning_are_refused(tmp, more, cause):
    make("qwen2", folder := tmp / "model")
    change_config(folder, rope_parameters=config_of(folder)["rope_parameters"] | more)
    assert cause in refused(folder, out="out.gguf")
