"""Configs with unusual sizes, so that a model built from one shows which key decides what."""

import copy
import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import transformers

COUNT = re.compile(r"(^|_)(layers|layer|depth|blocks)$")
NOT_COUNT = re.compile(
    r"dense|sparse|window|shared|mtp|nextn|hash|every|per_|scale|select|feature|output_layer$"
    r"|random|prior|index|mem_|conv|input_layers|output_layers|recurrent|extract"
)
#: What each key that sizes an axis counts.
SIZES = {
    "vocabulary": re.compile(r"^((decoder|encoder|src|tgt)_)?vocab_size$|^n_words$"),
    "experts": re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$"),
}
#: Keys that can stand in for `vocab_size`, where a config has them.
OTHER_VOCABULARIES = re.compile(r"^(padded_vocab_size|embedding_size|decoder_vocab_size)$")
LABELS = 23
#: The parts of the composite models that have no default ones.
COMPOSITES = {
    "encoder-decoder": "bert",
    "speech-encoder-decoder": "wav2vec2",
    "vision-encoder-decoder": "vit",
}


#: What some default configs lack for a model to be built from them.
NEEDED: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
}


def default_of(kind: Any) -> Any:
    if kind.model_type not in COMPOSITES:
        return kind(**copy.deepcopy(NEEDED.get(kind.model_type, {})))
    encoder = transformers.AutoConfig.for_model(COMPOSITES[kind.model_type])
    return kind.from_encoder_decoder_configs(encoder, transformers.BertConfig())


def fields_of(kind: Any) -> dict[str, Any]:
    """Each declared key with its default. That is None if the config derives it."""
    found = {it.name: it.default for it in dataclasses.fields(kind)}
    return {key: None if it is dataclasses.MISSING else it for key, it in found.items()}


def undeclared_keys(kind: Any) -> list[str]:
    """The keys that a config reads from its keyword arguments."""
    return re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(kind))


def value_of(config: Any, key: str) -> Any:
    """Unlike `getattr`, this does not raise for a key that can vary by layer."""
    return vars(config).get(config.attribute_map.get(key, key))


def inner_configs(config: Any) -> dict[str, Any]:
    values = {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: it for key, it in values.items() if isinstance(it, transformers.PreTrainedConfig)}


def walk(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A config and those inside it, each with the prefix of its keys."""
    yield path, config
    for key, inner in inner_configs(config).items():
        yield from walk(inner, f"{path}{key}.")


def count_keys(config: Any) -> list[str]:
    """The keys that may count layers."""
    keys = [key for key in fields_of(type(config)) if COUNT.search(key)]
    keys = [key for key in keys if not NOT_COUNT.search(key)]
    return [key for key in keys if type(value_of(config, key)) is int]


def size_keys(config: Any) -> dict[str, str]:
    """What each key that may size an axis counts."""
    keys = [key for key in fields_of(type(config)) if type(value_of(config, key)) is int]
    return {key: what for key in keys for what, pattern in SIZES.items() if pattern.search(key)}


def spellings(config: Any, key: str) -> list[str]:
    """The key, and the others under which a config file may give it."""
    own = config.attribute_map.get(key, key)
    others = {own, *(other for other, it in config.attribute_map.items() if it == own)}
    return [key, *sorted(others - {key})]


def _resized(config: Any, counts: Iterator[int] | None, steps: Iterator[int]) -> dict[str, Any]:
    values: dict[str, Any] = config.to_dict()
    fields = fields_of(type(config))
    for key in count_keys(config) if counts else []:
        old, count = value_of(config, key), next(counts or iter(()))
        values[config.attribute_map.get(key, key)] = count
        for other, value in list(values.items()):
            if isinstance(value, list | tuple) and len(value) == old > 1 and "token" not in other:
                values[other] = [value[at % old] for at in range(count)]
                if fields.get(other) is None and other not in NEEDED.get(config.model_type, {}):
                    del values[other]
    if counts:
        # These fit only the default number of layers.
        values.pop("per_layer_config", None)
        values |= {"num_kv_shared_layers": 0} if "num_kv_shared_layers" in values else {}
        if "attention_types" in values:
            values["attention_types"] = [[["global"], values["num_layers"]]]
    for key, what in size_keys(config).items():
        values[config.attribute_map.get(key, key)] += next(steps) * (8 if what == "experts" else 1)
    for key, inner in inner_configs(config).items():
        values[key] = _resized(inner, counts, steps)
    return values


def resized(config: Any, least_layers: int | None, keeps_sizes: bool = False) -> Any:
    """A copy in which no two sizes are alike, and the stacks have `least_layers` layers and up.
    With None they keep their counts."""
    counts = None if least_layers is None else iter(range(least_layers, 1000))
    steps = itertools.repeat(0) if keeps_sizes else itertools.count(37, 6)
    values = _resized(config, counts, steps)
    values.pop("label2id", None)
    values["id2label"] = {label: str(label) for label in range(LABELS)}
    return type(config).from_dict(values)
