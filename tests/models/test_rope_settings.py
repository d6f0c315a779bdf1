"""Changing a config's rotary embeddings, judged by what transformers then makes of that config."""

import json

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
ORIGINAL = "original_max_position_embeddings"
MROPE = {"type": "mrope", "mrope_section": [8, 28, 28]}
CONFIGS = {
    "old": LLAMA | {"rope_theta": 70.0, "rope_scaling": None},
    "old, scaled": LLAMA | {"rope_theta": 70.0, "rope_scaling": LINEAR},
    "new": LLAMA | {"rope_parameters": PLAIN},
    "new, scaled": LLAMA | {"rope_parameters": PLAIN | LINEAR},
    "old, by layer": GEMMA | {"rope_theta": 70.0, "rope_local_base_freq": 60.0},
    "new, by layer": GEMMA | {"rope_parameters": BY_LAYER},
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
    for prefix in ["", "text_config."] if "text_config" in config else [""]:
        for place in ["rope_theta", *(f"{it}.rope_theta" for it in groups)]:
            yield {prefix + place: 5.0}, {"rope_theta": 5.0}
        for group in groups:
            scaled = LINEAR | {"factor": 3.0}
            yield {f"{prefix}{group}.factor": 3.0}, scaled
            yield {f"{prefix}{group}.{key}": it for key, it in scaled.items()}, scaled
            yield {prefix + group: scaled}, scaled
            yield {prefix + group: {"type": "linear", "factor": 3.0}}, scaled
            yield {prefix + group: scaled, f"{prefix}rope_theta": 5.0}, scaled | {"rope_theta": 5.0}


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
    source = folder_of(tmp / "model", {"config.json": CONFIGS[name], "model.safetensors": "w"})
    for number, (settings, meant) in enumerate(changes(CONFIGS[name])):
        words = [f"--set-config={key}={json.dumps(it)}" for key, it in settings.items()]
        out = tmp / str(number)
        run("convert", source, out, *words, "--allow", "mismatch")
        try:
            is_right = has_effect(meant, source, out)
        except (KeyError, StrictDataclassError):
            is_right = False
        done = run("convert", source, tmp / "out", *words, "--dry-run", code=None)
        assert done.returncode == (0 if is_right else 1), (words, done.stderr)


@pytest.mark.parametrize(
    ("name", "setting", "cure"),
    [
        ("new", "rope_theta=5", "is rope_parameters.rope_theta;"),
        ("new, by layer", "rope_theta=5", "is rope_parameters.full_attention.rope_theta or"),
        ("nested", "rope_theta=5", "is text_config.rope_parameters.rope_theta;"),
        ("neox", "rope_theta=5", "is rotary_emb_base;"),
        ("old, scaled", "rope_parameters.factor=5", "is rope_scaling.factor;"),
        ("old, scaled", 'rope_scaling.type="yarn"', "is rope_scaling.rope_type;"),
        ("new, scaled", "rope_scaling=null", "is rope_parameters.rope_type;"),
        ("neox", "partial_rotary_factor=0.5", "is rotary_pct;"),
        ("phi", f"rope_scaling.{ORIGINAL}=60", f"is {ORIGINAL};"),
    ],
)
def test_the_hint_names_the_key_that_is_read(tmp, name, setting, cure):
    source = folder_of(tmp / "model", {"config.json": CONFIGS[name], "model.safetensors": "w"})
    assert cure in run("convert", source, tmp / "out", "--set-config", setting, code=1).stderr
