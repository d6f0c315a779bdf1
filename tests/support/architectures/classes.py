"""The entry of a model class, from what instances of it look like."""

import copy
import functools
import inspect
import re
from typing import Any

import torch
import transformers
from transformers import conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

from . import configs, conversions, layers, quantizing

FEW_LAYERS = 2
#: The least layer counts of the two models that are compared.
MANY_LAYERS = 12, 9


def build(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config), dtype=torch.bfloat16)


def _build_resized(
    kind: Any, config: Any, least_layers: int | None, keeps_sizes: bool = False
) -> Any:
    try:
        return build(kind, configs.resized(config, least_layers, keeps_sizes))
    except Exception:
        return None


@functools.cache
def _can_stand_alone(kind: Any) -> bool:
    try:
        config = configs.default_of(kind.config_class)
        return (_build_resized(kind, config, FEW_LAYERS) or build(kind, config)) is not None
    except Exception:
        return False


def _is_under(name: str, modules: Any) -> bool:
    return any(name == it or name.startswith(f"{it}.") for it in modules)


def parts_of(model: Any) -> dict[str, tuple[Any, str]]:
    """The models inside this one that have entries of their own, with the keys of their configs."""
    inner = configs.inner_configs(model.config)
    found: dict[str, tuple[Any, str]] = {}
    for name, module in model.named_modules():
        is_public = getattr(transformers, type(module).__name__, None) is type(module)
        if not (name and is_public and isinstance(module, transformers.PreTrainedModel)):
            continue
        keys = [key for key, it in inner.items() if type(it) is type(module.config)]
        keys = [key for key in keys if len(keys) == 1 or key.removesuffix("_config") in name]
        kind: Any = type(module)
        if _is_under(name, found) or not _can_stand_alone(kind):
            continue
        if name == model.base_model_prefix and type(module.config) is type(model.config):
            found[name] = module, ""
        elif len(keys) == 1:
            found[name] = module, keys[0]
    return found


def _own_modules(model: Any) -> dict[str, Any]:
    parts = parts_of(model)
    named = model.named_modules(remove_duplicate=False)
    return {name: it for name, it in named if not _is_under(name, parts)}


def _own_models(model: Any) -> dict[str, Any]:
    modules = _own_modules(model).items()
    return {name: it for name, it in modules if isinstance(it, transformers.PreTrainedModel)}


def _ties(model: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, module in _own_models(model).items():
        before = getattr(module.config, "tie_word_embeddings", False)
        module.config.tie_word_embeddings = True
        prefix = f"{name}." if name else ""
        ties = module.get_expanded_tied_weights_keys()
        found |= {prefix + tied: prefix + origin for tied, origin in ties.items()}
        module.config.tie_word_embeddings = before
    names = model.state_dict()
    found = {tied: origin for tied, origin in found.items() if tied in names and origin in names}
    # Which layers share their weights depends on more of the config than the table has.
    return {tied: origin for tied, origin in found.items() if not re.search(r"\.\d+\.", tied)}


def _stored_names(model: Any, ties: dict[str, str]) -> dict[str, str]:
    """The names under which tied weights are saved, where those are other names."""
    loading = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    renames = [it.reverse_transform() for it in loading[::-1] if type(it) is WeightRenaming]
    found = {name: apply_renamings(name, renames) for name in sorted({*ties, *ties.values()})}
    return {name: stored for name, stored in found.items() if stored != name}


def _shares_layers(model: Any) -> bool:
    ties = [it._tied_weights_keys or {} for it in _own_models(model).values()]
    return any("layer" in name and "norm" not in name for each in ties for name in each)


def _sizes(model: Any) -> list[dict[str, Any]]:
    counted = {configs.LABELS: ("labels", ["num_labels"])}
    for path, config in configs.walk(model.config):
        others = [key for key in vars(config) if configs.OTHER_VOCABULARIES.search(key)]
        for key, what in configs.size_keys(config).items():
            size = getattr(config, key)
            alike = [
                it for it in others if what == "vocabulary" and getattr(config, it) in (None, size)
            ]
            keys = [path + it for it in dict.fromkeys([*configs.spellings(config, key), *alike])]
            counted[size] = what, counted.get(size, (what, []))[1] + keys
    parts = parts_of(model)
    found: dict[int, dict[str, int]] = {}
    for name, tensor in model.state_dict().items():
        axes = [axis for axis, size in enumerate(tensor.shape) if size in counted]
        if len(axes) == 1 and not _is_under(name, parts):
            pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
            found.setdefault(tensor.shape[axes[0]], {})[pattern] = axes[0]
    return [
        {"what": counted[size][0], "keys": counted[size][1], "axes": axes}
        for size, axes in found.items()
    ]


def _confirmed(sizes: list[dict[str, Any]], plain: Any) -> list[dict[str, Any]]:
    """Leaves out the axes that had a key's value only by chance: in `plain` they do not."""
    shapes = {re.sub(r"(?<=\.)\d+(?=\.)", "*", k): v.shape for k, v in plain.state_dict().items()}
    inner = dict(configs.walk(plain.config))
    for size in sizes:
        path, dot, key = size["keys"][0].rpartition(".")
        value = getattr(inner[path + dot], key)
        axes = size["axes"].items()
        size["axes"] = {k: v for k, v in axes if k not in shapes or shapes[k][v] == value}
    return [it for it in sizes if it["axes"]]


def _lists(model: Any) -> dict[str, Any]:
    kinds = torch.nn.ModuleList | torch.nn.Sequential
    named = _own_modules(model).items()
    return {k: v for k, v in named if isinstance(v, kinds) and not re.search(r"\.\d+(\.|$)", k)}


def _stacks(pair: list[Any]) -> list[dict[str, Any]]:
    """The stacks of layers, from two models that have different numbers of them. With one model
    twice, their layers can be counted and are not to be moved."""
    lists = [_lists(it) for it in pair]
    inner = [dict(configs.walk(it.config)) for it in pair]
    found = []
    for path, config in inner[0].items():
        both = [it[path] for it in inner]
        for key in configs.count_keys(config):
            counts = [getattr(it, key) for it in both]
            names = [it for it in lists[0] if [len(each.get(it, ())) for each in lists] == counts]
            if not names or (counts[0] == counts[1] and pair[0] is not pair[1]):
                continue
            rules = layers.rules(pair[0], both, key)
            signatures = [
                ["\n".join(layers.signature(each[it][at]) for it in names) for at in range(count)]
                for each, count in zip(lists, counts, strict=True)
            ]
            position = layers.position(both, rules, signatures)
            position["depends_on_count"] |= _has_axis_of_layers(pair, counts, names)
            position["depends_on_number"] |= _shares_layers(pair[0])
            if pair[0] is pair[1]:
                position |= {"depends_on_count": True, "depends_on_number": True}
            position |= layers.COMPUTED.get(config.model_type, {})
            has_weights = [it for it in names if lists[0][it][0].state_dict()]
            spellings = configs.spellings(config, key)
            stack = {"modules": has_weights, "config": path, "keys": spellings, "rules": rules}
            found += [stack | position] if has_weights else []
    return found


def _has_axis_of_layers(pair: list[Any], counts: list[int], stacks: list[str]) -> bool:
    first, second = (it.state_dict() for it in pair)
    names = [it for it in first if it in second and not _is_under(it, stacks)]
    sizes = [
        it for name in names for it in zip(first[name].shape, second[name].shape, strict=False)
    ]
    gap = counts[0] - counts[1]
    return any(a != b and (a - b == gap or a * counts[1] == b * counts[0]) for a, b in sizes)


def _patterns(model: Any, attribute: str) -> list[list[str]]:
    """Those that the model has, and its parts do not."""
    inherited = {
        it for part, _ in parts_of(model).values() for it in getattr(part, attribute) or ()
    }
    own = sorted(set(getattr(model, attribute) or ()) - inherited)
    is_glob = attribute.startswith("_keep")
    return [conversions.pattern(it.replace("*", ".*") if is_glob else it) for it in own]


def _scales_while_tied(model: Any) -> bool:
    return "tie_word_embeddings" in inspect.getsource(inspect.unwrap(type(model).forward))


def _pair(kind: Any, config: Any) -> list[Any]:
    pair = [_build_resized(kind, config, count, keeps_sizes=True) for count in MANY_LAYERS]
    return [build(kind, config)] * 2 if None in pair else pair


def _made_in_f32(model: Any) -> list[list[str]]:
    """The tensors that are F32 in a model of BF16 because its constructor says so."""
    parts = parts_of(model)
    names = [name for name, it in model.state_dict().items() if it.dtype == torch.float32]
    return _with_any_numbers([it for it in names if not _is_under(it, parts)])


def _with_any_numbers(names: list[str]) -> list[list[str]]:
    patterns = {re.sub(r"\d+", r"\\d+", re.escape(it)) + "$" for it in names}
    return [conversions.pattern(it) for it in sorted(patterns)]


def _head(model: Any) -> list[str]:
    """The weights that a classifier has and a language model of its type may lack."""
    if not re.search(
        "For(Sequence|Token)Classification$|ForQuestionAnswering$", type(model).__name__
    ):
        return []
    base = f"{model.base_model_prefix}."
    names = [name for name, _ in model.named_parameters() if name.endswith(".weight")]
    if not any(name.startswith(base) for name in names):
        return []
    return [it for it in names if not it.startswith(base) or it.startswith(f"{base}pooler.")]


def entry(kind: Any) -> dict[str, Any]:
    """It raises if the class cannot be built."""
    config = configs.default_of(kind.config_class)
    model = _build_resized(kind, config, FEW_LAYERS)
    stacks = _stacks(_pair(kind, config)) if model is None or _lists(model) else []
    # Two layers may all be of one kind, and lack the experts that later ones have.
    model = _build_resized(kind, config, MANY_LAYERS[1]) if stacks else model
    model = _build_resized(kind, config, None) if model is None else model
    sizes = [] if model is None else _sizes(model)
    model = build(kind, config) if model is None else model
    if any(it["what"] == "experts" for it in sizes):
        sizes = _confirmed(sizes, build(kind, config))
    parts = parts_of(model)
    named = {name: conversions.name_for(it) for name, it in _own_models(model).items()}
    ties = _ties(model)
    modules = _own_modules(model)
    return {
        "model_type": config.model_type,
        "prefix": model.base_model_prefix,
        "parts": [
            {"module": name, "config": key, "class": type(part).__name__}
            for name, (part, key) in parts.items()
        ],
        "conversions": [[name, it] for name, it in named.items() if it],
        "head": _head(model),
        "ties": ties,
        "stored_names": _stored_names(model, ties),
        "needs_ties": bool(ties) and _scales_while_tied(model),
        "f32": _patterns(model, "_keep_in_fp32_modules_strict") + _made_in_f32(model),
        "not_f16": _patterns(model, "_keep_in_fp32_modules"),
        "not_linear": _with_any_numbers(quantizing.not_linear(modules)),
        "not_packed": _with_any_numbers(quantizing.not_packed(modules)),
        "takes_no_scales": _shares_layers(model) or quantizing.splits_weights(model),
        "unused": _patterns(model, "_keys_to_ignore_on_load_unexpected")
        + _patterns(model, "_keys_to_ignore_on_save"),
        "stacks": stacks,
        "sizes": sizes,
    }
