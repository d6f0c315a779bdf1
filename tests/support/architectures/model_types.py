"""The entry of a `model_type`: its config's defaults, and the classes that it stands for."""

import dataclasses
from typing import Any

from transformers.models.auto import modeling_auto

from . import configs, layers, rope

#: The tasks whose class is assumed for a config that names none, the likeliest first.
TASKS = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM"
TIE = "tie_word_embeddings"


def _class_in(mapping: str, model_type: str) -> str | None:
    found: str | tuple[str, ...] | None = getattr(
        modeling_auto, f"MODEL_{mapping}MAPPING_NAMES"
    ).get(model_type)
    return found[0] if isinstance(found, tuple) else found


def _untying(config: Any) -> dict[str, Any]:
    """What a config does when its file says that nothing is tied."""
    inner = {key: it.to_dict() for key, it in configs.inner_configs(config).items()}

    def made(is_tied: bool) -> Any:
        values = {key: it | {TIE: is_tied} if TIE in it else it for key, it in inner.items()}
        return type(config)(**values, **{TIE: is_tied}).to_dict()

    try:
        tied, untied = made(True), made(False)
    except Exception:
        # It allows only one of the two.
        return {}
    changed = [key for key in tied if tied[key] != untied.get(key) and key not in (TIE, *inner)]
    return {
        "is_always_tied": bool(untied.get(TIE)),
        "when_untied": {it: tied[it] for it in changed},
    }


def _is_fixed(config: Any, key: str) -> bool:
    """Whether the inner config at `key` keeps its class when its file names another type."""
    values = config.to_dict()
    values[key]["model_type"] = "bert" if values[key].get("model_type") == "gpt2" else "gpt2"
    try:
        made = type(config).from_dict(values)
    except Exception:
        return False
    return type(getattr(made, key)) is type(getattr(config, key))


def _is_nullable(field: Any) -> bool:
    """Whether null means something else than a missing key."""
    return field.default not in (None, dataclasses.MISSING) and "None" in str(field.type)


def entry(kind: Any) -> dict[str, Any]:
    config = configs.default_of(kind)
    fields = configs.fields_of(kind)
    keys = [*configs.count_keys(config), *configs.size_keys(config)]
    classes = [_class_in(f"FOR_{task}_", kind.model_type) for task in TASKS]
    base = _class_in("", kind.model_type)
    inner = configs.inner_configs(config)
    return {
        "class": next(filter(None, classes), base),
        "base_class": base,
        "causal_class": classes[-1],
        # A negative number picks a layer from the end, and counts nothing.
        "defaults": {k: fields[k] for k in keys if fields[k] is not None and fields[k] >= 0},
        "inner_types": {key: it.model_type for key, it in inner.items()},
        "fixed_inner": [key for key in inner if _is_fixed(config, key)],
        "layer_keys": layers.suspect_keys(config) if inner else [],
        "nullable": [it.name for it in dataclasses.fields(kind) if _is_nullable(it)],
        "is_tied": bool(getattr(config, TIE, False)),
        **_untying(config),
        **rope.entry(config),
    }
