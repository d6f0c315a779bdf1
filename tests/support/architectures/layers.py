"""What a layer's behaviour depends on besides its weights: config keys, and its position."""

import functools
import inspect
import re
from typing import Any

import torch

from . import configs

#: Keys that may treat some layers differently from others. Unless a key is known to be harmless or
#: has a rule, layers are not moved while it is set.
SUSPECT = re.compile(
    r"layer|block|depth|interval|period|every|pattern|freq|step|first|last|dense|indices|indexes"
    r"|idx|_types|out_features"
)
HARMLESS = re.compile(
    r"norm|eps|drop|token|mtp|nextn|time_step|_size$|_dim$|_multiplier$|_multiple_of$|_offset$"
    r"|layer_?scale|_act_fn$|base_freq|per_layer_input|_config$|^(segment|prompt)_types$"
    r"|^(block_per_row|altup_active_idx|enable_moe_block|step_kernel|return_last_states)$"
    r"|^(num_random_blocks|num_conv_layers|index_\w+_blocks|initial_prior_\w+|resblock_\w+)$"
    r"|^(audio_frame_step|num_feat_extract_layers|use_weighted_layer_sum|num_adapter_layers)$"
)
RULES = {
    # An entry for each layer, though the default config does not show it.
    "list": "hybrid_override_pattern layer_rope_theta num_attention_heads_per_layer",
    # For each layer, the number of the one whose cache it reads.
    "sources": "kv_source_layers",
    # The numbers of some layers.
    "numbers": "attn_layer_indices cross_attention_layers full_attn_idxs hybrid_layer_ids "
    "local_layer_ids mlp_only_layers moe_layers rope_scaling_layers",
    # How many layers at the start differ from the rest.
    "first": "dense_mlp_idx first_k_dense_replace max_window_layers moe_layer_start_index "
    "num_dense_blocks num_dense_layers num_hash_layers",
    # The number of the last layer of some kind, or -1 for the last of all.
    "last_number": "moe_layer_end_index",
    # The length of a repeating pattern, or the pattern itself.
    "period": "attn_layer_period block_types decoder_sparse_step encoder_sparse_step "
    "expert_layer_period full_attention_interval global_attention_every_n_layers "
    "global_attn_every_n_layers interleave_moe_layer_step layer_group_size moe_layer_freq "
    "moe_layer_interval no_rope_layer_interval prefix_dense_sliding_window_pattern "
    "sliding_window_pattern",
    # GPT-Neo's runs of patterns, such as [[["global", "local"], 6]].
    "runs": "attention_types",
}
RULE_OF = {key: rule for rule, keys in RULES.items() for key in keys.split()}
UNKNOWN = "intermediate_hook_ids", "per_layer_config", "use_prompt", "window_block_indexes"
RULE_OF |= dict.fromkeys(UNKNOWN, "unknown")
#: What a layer's attributes do not show, since the forward pass computes it from the position.
COMPUTED = {"beam": {"depends_on_number": True}}
#: The attributes that only say where a layer is, or that matter only in training.
INCIDENTAL = re.compile(
    r"^_|(^|_)(idx|id|index|number|num)$|drop|^(num|n)_(hidden_)?layers?$|^training$|^p$"
)
LONG = 96


def _plain(value: Any) -> Any:
    return [_plain(it) for it in value] if isinstance(value, list | tuple) else value


def signature(layer: torch.nn.Module) -> str:
    found = [f"{name} {list(it.shape)}" for name, it in layer.state_dict().items()]
    for name, module in layer.named_modules():
        if "drop" not in f"{name} {type(module).__name__}".lower():
            values = [it for it in vars(module).items() if not INCIDENTAL.search(it[0])]
            values = [it for it in values if isinstance(it[1], int | float | str | tuple | None)]
            found.append(f"{name} {type(module).__name__} {values}")
    return "\n".join(found)


def _derived(kind: Any, key: str, settings: dict[str, Any]) -> Any:
    try:
        return _plain(getattr(kind(**settings), key))
    except Exception:
        return None


def _other_values(default: Any) -> list[Any]:
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, int):
        return [default + 1, 1, 2, None]
    return [*range(9), [1]] if default is None else []


@functools.cache
def default_list(kind: Any, key: str, count_key: str) -> dict[str, Any] | None:
    """The list that a config makes when it lacks `key`: a start, then a cycle. That holds while
    the keys of `given` are absent or have those values."""
    whole = _derived(kind, key, {count_key: LONG})
    if not isinstance(whole, list) or len(whole) != LONG:
        return None
    if any(_derived(kind, key, {count_key: count}) != whole[:count] for count in (13, 14)):
        return None
    shapes = [(start, length) for length in range(1, 13) for start in range(13)]
    fits = (it for it in shapes if whole[it[0] : -it[1]] == whole[sum(it) :])
    start, length = next(fits, (0, 0))
    if not length:
        return None
    given = {}
    fields = configs.fields_of(kind)
    for other in sorted({*fields, *configs.undeclared_keys(kind)} - {key, count_key}):
        default = fields.get(other)
        tried = [
            (it, _derived(kind, key, {count_key: LONG, other: it})) for it in _other_values(default)
        ]
        is_ignored = all(found in (whole, None) for _, found in tried)
        if not is_ignored or (
            other not in fields and SUSPECT.search(other) and None in [it for _, it in tried]
        ):
            given[other] = [default, *(value for value, found in tried if found == whole)]
    return {"start": whole[:start], "cycle": whole[start : start + length], "given": given}


def _is_for(key: str, count_key: str, config: Any) -> bool:
    """Whether a key can concern the stack that `count_key` counts, where a config has several."""
    sides = [{"encoder", "decoder"} & set(it.split("_")) for it in (key, count_key)]
    return len(configs.count_keys(config)) == 1 or not all(sides) or sides[0] == sides[1]


def suspect_keys(config: Any) -> list[str]:
    keys = {*configs.fields_of(type(config)), *configs.undeclared_keys(type(config))}
    keys -= {it for key in configs.count_keys(config) for it in configs.spellings(config, key)}
    suspects = {key for key in keys if SUSPECT.search(key) and not HARMLESS.search(key)}
    return sorted(suspects | (keys & set(RULE_OF)))


def rules(model: Any, pair: list[Any], count_key: str) -> dict[str, Any]:
    """The keys that concern a stack. `pair` is its config with two different counts."""
    config = pair[0]
    kind: Any = type(config)
    source = inspect.getsource(inspect.getmodule(type(model)))  # type: ignore[arg-type]
    fields = configs.fields_of(kind)

    def is_list_for(key: str, count_key: str) -> bool:
        values = [(configs.value_of(it, key), getattr(it, count_key)) for it in pair]
        return all(isinstance(it, list | tuple) and len(it) == count for it, count in values)

    found = {}
    for key in sorted({*vars(config), *suspect_keys(config)}):
        is_list = is_list_for(key, count_key) and RULE_OF.get(key) not in ("numbers", "unknown")
        if is_list and not key.startswith("_"):
            rule = "sources" if RULE_OF.get(key) == "sources" else "list"
            found[key] = {"rule": rule, "is_derived": True}
            found[key]["derived"] = default_list(kind, key, count_key)
        elif key in suspect_keys(config) and _is_for(key, count_key, config):
            if any(is_list_for(key, it) for it in configs.count_keys(config) if it != count_key):
                continue
            rule = RULE_OF.get(key, "unknown")
            is_shared = len(configs.count_keys(config)) > 1 and rule != "period"
            found[key] = {
                "rule": "unknown" if is_shared else rule,
                "default": _plain(fields.get(key)),
                "only_derives_lists": not re.search(rf'[."]{key}\b', source),
            }
    return found


def _kind(config: Any, found: dict[str, Any], at: int) -> str:
    """What the keys in `found` say of a layer."""
    facts = []
    has_lists = any(each.get("is_derived") for each in found.values())
    for key, each in found.items():
        value = configs.value_of(config, key)
        if each["rule"] == "list" and isinstance(value, list | tuple | str):
            facts.append(value[at % len(value)])
        elif each["rule"] == "sources" and value:
            facts.append((value[at] == at, at in value[at + 1 :]))
        elif each["rule"] == "numbers" and value:
            facts.append(at in value)
        elif each["rule"] == "first" and isinstance(value, int):
            facts.append(at < value)
        elif each["rule"] == "period" and value and not (has_lists and each["only_derives_lists"]):
            facts.append(at % (value if isinstance(value, int) else len(value)))
    return repr(facts)


def position(pair: list[Any], found: dict[str, Any], signatures: list[list[str]]) -> dict[str, Any]:
    """The least that has to be said of a layer's position, besides the keys in `found`, to explain
    why the layers' `signatures` differ. They are those of the two configs in `pair`."""

    def explains(period: int, first: bool, last: bool, count: bool) -> bool:
        seen: dict[Any, str] = {}
        for config, stack in zip(pair, signatures, strict=True):
            for at, own in enumerate(stack):
                place = at % period if period else at
                ends = first and at == 0, last and at == len(stack) - 1
                key = _kind(config, found, at), place, ends, count and len(stack)
                if seen.setdefault(key, own) != own:
                    return False
        return True

    ends = [(False, False), (True, False), (False, True), (True, True)]
    tried = [(period, *it, False) for period in (1, 2, 3, 4, 0) for it in ends]
    period, first, last, count = next((it for it in tried if explains(*it)), (0, *ends[0], True))
    return {
        "period": period if period > 1 else None,
        "depends_on_number": period == 0,
        "depends_on_count": count,
        "first_differs": first,
        "last_differs": last,
    }
