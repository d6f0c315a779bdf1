"""Finding the model types that come back whole from mlx-lm."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import transformers
from mlx_lm import utils

from support.sweep.from_mlx.converting import quantize, save_as_published
from support.sweep.judge import Mismatch, Plan, Subject, convert, describe, some
from support.tiny_models import NAMES, SPECIAL, WIDTH

USUAL = {
    "granite": {"intermediate_size": WIDTH},
    "granitemoe": {"intermediate_size": WIDTH},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_moe": {"decoder_sparse_step": 1},
    "recurrent_gemma": {"num_key_value_heads": 1},
}
# The largest error of 8 bits, as a share of a tensor's largest value.
TOLERANCE = 0.02


def check(subject):
    """Raises unless each tensor comes back in its place, with nearly its values."""
    save_as_published(subject.model, subject.folder / "base")
    quantize(subject.folder / "base", subject.folder / "mlx")
    done = convert(subject, Plan("mlx", ["--dequantize", "f32", "--allow", "mismatch"], None))
    if done.returncode:
        raise Mismatch(done.stderr)
    found = subject.load("out").state_dict()
    if far := [
        name
        for name, it in subject.model.state_dict().items()
        if (found[name] - it).abs().max() > TOLERANCE * it.abs().max()
    ]:
        raise Mismatch(f"tensors differ: {some(far)}")


def whole_types():
    # mlx-lm's models take some of what a tiny one varies for granted.
    for model_type, settings in USUAL.items():
        SPECIAL[model_type] = SPECIAL.get(model_type, {}) | settings
    for name in NAMES:
        model_type = getattr(transformers, name).config_class.model_type
        if not find_spec(f"mlx_lm.models.{utils.MODEL_REMAPPING.get(model_type, model_type)}"):
            continue
        with tempfile.TemporaryDirectory(prefix="safetfs-sweep-") as scratch:
            try:
                check(Subject(name, Path(scratch)))
            # mlx-lm exits if one of its models lacks a library.
            except (Exception, SystemExit) as error:
                print(f"not {model_type}: {describe(error)}", flush=True)
            else:
                yield model_type
