"""Changing a config's rotary embeddings, judged by what transformers then makes of that config."""

import functools
import json
import re

import pytest
import transformers
from huggingface_hub.errors import StrictDataclassError
from support import run
from support.folders import folder_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")]

LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 70.0}
LLAMA = {"model_type": "llama"}
GEMMA = {"model_type": "gemma3_text"}
NEOX = {"model_type": "gpt_neox"}
BY_LAYER = {"full_attention": PLAIN, "sliding_attention": PLAIN | {"rope_theta": 60.0}}
PROPORTIONAL = BY_LAYER | {
    "full_attention": PLAIN | {"rope_type": "proportional", "partial_rotary_factor": 0.25}
}
CONTEXT = "max_position_embeddings"
ORIGINAL = "original_max_position_embeddings"
MROPE = {"type": "mrope", "mrope_section": [8, 28, 28]}
CONFIGS = {
    "old": LLAMA | {"rope_theta": 70.0, "rope_scaling": None},
    "old, scaled": LLAMA | {"rope_theta": 70.0, "rope_scaling": LINEAR},
    "new": LLAMA | {"rope_parameters": PLAIN},
    "new, scaled": LLAMA | {"rope_parameters": PLAIN | LINEAR},
    "old, by layer": GEMMA | {"rope_theta": 70.0, "rope_local_base_freq": 60.0},
    "new, by layer": GEMMA | {"rope_parameters": BY_LAYER},
    "proportional": {"model_type": "gemma4_text", "rope_parameters": PROPORTIONAL},
    "omni": {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": {"rope_theta": 70.0}}},
    "nested": {"model_type": "llava", "text_config": LLAMA | {"rope_parameters": PLAIN}},
    "neox": NEOX | {"rotary_emb_base": 70.0, "rope_theta": 70.0, "rotary_pct": 1.0},
    "new neox": NEOX | {"rope_parameters": PLAIN | {"partial_rotary_factor": 1.0}},
    "olmo": {"model_type": "olmo3", "rope_theta": 70.0, "rope_scaling": LINEAR},
    "modernbert": {"model_type": "modernbert", "global_rope_theta": 70.0, "local_rope_theta": 60.0},
    "phi": LLAMA | {"rope_theta": 70.0, ORIGINAL: 30},
    "mrope": {"model_type": "qwen2_vl", "rope_theta": 70.0, "rope_scaling": MROPE},
}
TRAINED = ["rope_theta", "partial_rotary_factor", "mrope_section"]
GROUPS = ["rope_scaling", "rope_parameters"]


def changes(config):
    """Each is the settings, and what they are meant to give some kind of layer."""
    groups = GROUPS + ["rope_parameters.full_attention"] * (GEMMA.items() <= config.items())
    nested = [
        it for it in ["text_config.", "thinker_config.text_config."] if it.split(".")[0] in config
    ]
    for prefix in ["", *nested]:
        for place in ["rope_theta", *(f"{it}.rope_theta" for it in groups)]:
            yield {prefix + place: 5.0}, {"rope_theta": 5.0}
        for group in groups:
            scaled = LINEAR | {"factor": 3.0}
            yield {f"{prefix}{group}.factor": 3.0}, scaled
            yield {f"{prefix}{group}.{key}": it for key, it in scaled.items()}, scaled
            yield {prefix + group: scaled}, scaled
            yield {prefix + group: {"type": "linear", "factor": 3.0}}, scaled
            yield {prefix + group: scaled, f"{prefix}rope_theta": 5.0}, scaled | {"rope_theta": 5.0}


def setting(settings):
    return [f"--set-config={key}={json.dumps(it)}" for key, it in settings.items()]


def model_with(config, tmp):
    return folder_of(tmp / "model", {"config.json": config, "model.safetensors": "w"})


def taken(folder):
    rope = transformers.AutoConfig.from_pretrained(folder).get_text_config().rope_parameters
    return [rope[kind] for kind in BY_LAYER if kind in rope] or [rope]


def has_effect(meant, source, out):
    before, after = taken(source), taken(out)
    kept = [key for key in TRAINED if key not in meant]
    old, new = ([[it.get(key) for key in kept] for it in each] for each in (before, after))
    return old == new and any(meant.items() <= it.items() for it in after)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_change_is_refused_just_if_it_would_not_have_its_effect(tmp, name):
    source = model_with(CONFIGS[name], tmp)
    for number, (settings, meant) in enumerate(changes(CONFIGS[name])):
        words = setting(settings)
        out = tmp / str(number)
        run("convert", source, out, *words, "--allow", "mismatch")
        try:
            is_right = has_effect(meant, source, out)
        except (KeyError, StrictDataclassError):
            is_right = False
        done = run("convert", source, tmp / "out", *words, "--dry-run", code=None)
        assert done.returncode == (0 if is_right else 1), (words, done.stderr)


@pytest.mark.parametrize(
    ("name", "change", "cure"),
    [
        ("new", "rope_theta=5", "is rope_parameters.rope_theta;"),
        ("new, by layer", "rope_theta=5", "is rope_parameters.full_attention.rope_theta or"),
        ("nested", "rope_theta=5", "is text_config.rope_parameters.rope_theta;"),
        ("neox", "rope_theta=5", "is rotary_emb_base;"),
        ("old, scaled", "rope_parameters.factor=5", "is rope_scaling.factor;"),
        ("old, scaled", 'rope_scaling.type="yarn"', "is rope_scaling.rope_type,"),
        ("new, scaled", "rope_scaling=null", "is rope_parameters.rope_type,"),
        ("proportional", "rope_scaling.factor=2", "takes rope_parameters.full_attention.factor"),
        ("proportional", "rope_scaling=null", "hint: a longer context takes rope_parameters.full"),
        ("neox", "partial_rotary_factor=0.5", "is rotary_pct;"),
        ("phi", f"rope_scaling.{ORIGINAL}=60", f"is {ORIGINAL};"),
    ],
)
def test_the_hint_names_the_key_that_is_read(tmp, name, change, cure):
    source = model_with(CONFIGS[name], tmp)
    assert cure in run("convert", source, tmp / "out", "--set-config", change, code=1).stderr


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({CONTEXT: 64}, {"rope_scaling": YARN, CONTEXT: 256}),
        ({CONTEXT: 64, "rope_scaling": YARN}, {CONTEXT: 256}),
        ({CONTEXT: 128, "rope_scaling": YARN | {ORIGINAL: 64}}, {"rope_scaling": YARN}),
    ],
)
def test_yarn_keeps_the_trained_context(tmp, config, settings):
    convert, words = ["convert", model_with(LLAMA | config, tmp)], setting(settings)
    said = run(*convert, tmp / "out", *words, code=1).stderr
    assert f"set rope_scaling.{ORIGINAL} to 64 too" in said
    run(*convert, tmp / "forced", *words, "--allow", "mismatch")
    assert taken(tmp / "forced")[0][ORIGINAL] != 64
    run(*convert, tmp / "out", *words, *setting({f"rope_scaling.{ORIGINAL}": 64}))
    assert taken(tmp / "out")[0][ORIGINAL] == 64


def test_yarn_alone_takes_the_context_that_is_there(tmp):
    source = model_with(LLAMA | {CONTEXT: 64}, tmp)
    run("convert", source, tmp / "out", *setting({"rope_scaling": YARN}))
    assert taken(tmp / "out")[0][ORIGINAL] == 64


@pytest.mark.parametrize(
    ("config", "words", "place"),
    [
        (
            CONFIGS["new, scaled"],
            ["--set-config=rope_parameters.rope_theta=5.0"],
            "rope_parameters",
        ),
        (
            {"model_type": "llava", "text_config": CONFIGS["old, scaled"]},
            [],
            "text_config.rope_scaling",
        ),
        ({"model_type": "gpt_oss", "rope_scaling": YARN}, [], "rope_scaling"),
        (
            {"model_type": "gpt_oss", "rope_scaling": YARN},
            ["--unset-config=rope_scaling"],
            "rope_scaling",
        ),
        ({"model_type": "gpt_oss"}, [], "rope_scaling"),
    ],
)
def test_scaling_that_null_does_not_end(tmp, config, words, place):
    convert = ["convert", model_with(config, tmp)]
    words = ["--set-config=rope_scaling=null", *words]
    assert f"is {place}.rope_type," in run(*convert, tmp / "out", *words, code=1).stderr
    run(*convert, tmp / "forced", *words, "--allow", "mismatch")
    assert taken(tmp / "forced")[0]["rope_type"] != "default"
    run(*convert, tmp / "out", *setting({f"{place}.rope_type": "default"}))
    assert taken(tmp / "out")[0]["rope_type"] == "default"


@pytest.mark.parametrize(
    ("config", "path"),
    [(GEMMA, f"rope_scaling.{ORIGINAL}"), ({"model_type": "phi3", CONTEXT: 64}, ORIGINAL)],
)
def test_the_trained_context_goes_where_it_is_read(tmp, config, path):
    scaling = YARN
    if config is not GEMMA:
        scaling = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    convert = ["convert", model_with(config, tmp), tmp / "out"]
    convert += setting({"rope_scaling": scaling, CONTEXT: 256})
    assert f"set {path} to" in run(*convert, code=1).stderr
    [other] = {ORIGINAL, f"rope_scaling.{ORIGINAL}"} - {path}
    assert "would not read" in run(*convert, *setting({other: 64}), code=1).stderr
    run(*convert, *setting({path: 64}))
    assert taken(tmp / "out")[0][ORIGINAL] == 64


@pytest.mark.parametrize("family", ["deepseek_v4", "ergo", "laguna", "zaya"])
def test_the_hint_names_a_kind_of_layer_that_is_there(tmp, family):
    config = saved(family)
    convert = ["convert", model_with(config, tmp), tmp / "out"]
    said = run(*convert, "--set-config=rope_scaling=null", code=1).stderr
    kind = re.search(r"takes rope_parameters\.(\w+)\.", said)[1]
    assert kind in config["rope_parameters"]
    run(*convert, *setting({f"rope_parameters.{kind}.{key}": it for key, it in LINEAR.items()}))
    after = transformers.AutoConfig.from_pretrained(tmp / "out").rope_parameters
    assert LINEAR.items() <= after[kind].items()


def saved(family):
    return transformers.AutoConfig.for_model(family).to_dict()


def loaded(folder, path=""):
    config = transformers.AutoConfig.from_pretrained(folder)
    return functools.reduce(getattr, filter(None, path.split(".")), config).rope_parameters


@pytest.mark.parametrize(
    ("family", "inner", "wrong"),
    [
        ("dia", "decoder_config", "rope_theta"),
        ("colpali", "vlm_config.text_config", "rope_theta"),
        ("t5gemma", "encoder", "encoder.rope_theta"),
        ("qwen2_5_omni", "talker_config", "talker_config.rope_theta"),
    ],
)
def test_each_model_inside_has_its_own_settings(tmp, family, inner, wrong):
    convert = ["convert", model_with(saved(family), tmp)]
    said = run(*convert, tmp / "out", *setting({wrong: 5.0}), code=1).stderr
    assert inner in said.partition("hint:")[2]
    run(*convert, tmp / "forced", *setting({wrong: 5.0}), "--allow", "mismatch")
    assert loaded(tmp / "forced", inner)["rope_theta"] != 5
    run(*convert, tmp / "out", *setting({f"{inner}.rope_parameters.rope_theta": 5.0}))
    assert loaded(tmp / "out", inner)["rope_theta"] == 5


@pytest.mark.parametrize(
    ("family", "place"),
    [("cohere2_moe", "rope_parameters"), ("step3p5", "rope_parameters.full_attention")],
)
def test_a_class_that_ignores_rope_scaling(tmp, family, place):
    convert, words = ["convert", model_with(saved(family), tmp)], setting({"rope_scaling": LINEAR})
    assert f"takes {place}.rope_type" in run(*convert, tmp / "out", *words, code=1).stderr
    run(*convert, tmp / "forced", *words, "--allow", "mismatch")
    assert taken(tmp / "forced")[0]["rope_type"] == "default"
    run(*convert, tmp / "out", *setting({f"{place}.{key}": it for key, it in LINEAR.items()}))
    assert LINEAR.items() <= taken(tmp / "out")[0].items()


@pytest.mark.parametrize("key", ["rope_theta", "rope_parameters.rope_theta"])
def test_settings_that_are_left_to_the_class(tmp, key):
    source = model_with({"model_type": "apertus"}, tmp)
    meant = loaded(source) | {"rope_theta": 5.0}
    assert "AutoConfig" in run("convert", source, tmp / "out", *setting({key: 5.0}), code=1).stderr
    run("convert", source, tmp / "forced", *setting({key: 5.0}), "--allow", "mismatch")
    assert loaded(tmp / "forced") != meant
    run("convert", source, tmp / "out", *setting({"rope_parameters": meant}))
    assert loaded(tmp / "out") == meant


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("moonshine_streaming", {"rope_parameters": PLAIN}),
        ("mellum", {"rope_parameters.full_attention": PLAIN}),
    ],
)
def test_none_of_the_class_s_settings_is_lost(tmp, family, settings):
    source = model_with({"model_type": family}, tmp)
    assert "only some" in run("convert", source, tmp / "out", *setting(settings), code=1).stderr
    run("convert", source, tmp / "out", *setting({"rope_parameters": loaded(source)}))
    assert loaded(tmp / "out") == loaded(source)


@pytest.mark.parametrize(
    ("family", "key", "inner"),
    [
        ("qwen3_vl", "vision_config", {"model_type": "qwen3_vl"}),
        ("dia", "decoder_config", {"rope_parameters": PLAIN}),
        ("gemma4", "text_config", {}),
    ],
)
def test_an_inner_config_need_not_give_its_type(tmp, family, key, inner):
    convert = ["convert", model_with({"model_type": family, key: inner}, tmp)]
    words = setting({f"{key}.rope_theta": 5.0})
    run(*convert, tmp / "forced", *words, "--allow", "mismatch")
    run(*convert, tmp / "out", *words, code=int(loaded(tmp / "forced", key).get("rope_theta") != 5))


@pytest.mark.parametrize(
    ("config", "key", "cause"),
    [
        (CONFIGS["new"], "rope_parameters.full_attention.rope_theta", "which all share"),
        ({"model_type": "fuyu", "rope_theta": 70.0}, "rope_parameters.rope_theta", "not read"),
    ],
)
def test_another_family_s_spelling_is_refused(tmp, config, key, cause):
    convert = ["convert", model_with(config, tmp)]
    assert cause in run(*convert, tmp / "out", *setting({key: 5.0}), code=1).stderr


def test_a_flat_file_can_take_the_kinds_of_layer_that_its_class_has(tmp):
    source = model_with({"model_type": "deepseek_v4", "rope_theta": 70.0}, tmp)
    meant = loaded(source)
    meant["compress"]["rope_theta"] = 5.0
    run("convert", source, tmp / "out", *setting({"rope_parameters": meant}))
    assert loaded(tmp / "out") == meant
