"""How transformers changes stored names and tensors as it loads them."""

import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from transformers import conversion_mapping
from transformers import core_model_loading as loading

#: The operations after which the loaded tensors, end to end, have the bytes of the stored ones.
KEEPS_BYTES = [
    ["MergeModulelist0"],
    ["MergeModulelist0", "Concatenate1"],
    ["ErnieFuseAndSplitTextVisionExperts"],
    ["Concatenate0"],
    ["Chunk0"],
    ["Split0"],
]


def pattern(regex: str) -> list[str]:
    """A regular expression, after some text that every match of it has."""
    parts = _parser.parse(regex)
    text = "".join(chr(value) if kind is _parser.LITERAL else "\n" for kind, value in parts)
    # Classes of all Unicode take long to compile.
    narrow = regex.replace(r"[\w", "[0-9A-Za-z_").replace(r"\w", "[0-9A-Za-z_]")
    return [max(text.split("\n"), key=len), narrow.replace(r"\d", "[0-9]")]


def _source(text: str, any_part: str = r".*\.") -> list[str]:
    ending = r"(?!\w)" if re.search("[a-zA-Z0-9]$", text) else ""
    return pattern(text.replace("*.", any_part) + ending)


def _keeps_bytes(converter: Any) -> bool:
    steps = [f"{type(it).__name__}{getattr(it, 'dim', '')}" for it in converter.operations]
    is_numbered = all("*" in it for it in converter.source_patterns)
    is_plain = not any("(" in it for it in converter.source_patterns)
    is_split = any("*" in it for it in converter.source_patterns)
    stacks = "Merge" in steps[0] or "Experts" in steps[0]
    return steps in KEEPS_BYTES and is_plain and is_numbered == is_split == stacks


def _rename(each: Any) -> list[Any]:
    longest_first = sorted(each.source_patterns, key=len, reverse=True)
    return [[_source(it) for it in longest_first], each.target_patterns[0]]


def name_for(model: Any) -> str | None:
    """The name of the entry that has the conversions of this model itself."""
    for key in type(model).__name__, model.config.model_type:
        if key and conversion_mapping.get_checkpoint_conversion_mapping(key) is not None:
            return f"@{key}"
    return None


def entry(name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"renames": [], "joins": [], "converted": []}
    conversions = conversion_mapping.get_checkpoint_conversion_mapping(name.removeprefix("@"))
    for each in conversions:
        sources, targets = each.source_patterns, each.target_patterns
        if type(each) in (loading.WeightRenaming, loading.PrefixChange):
            found["renames"].append(_rename(each))
        elif isinstance(each, loading.WeightRenaming):
            found["has_unknown_renames"] = True
            found["converted"] += [[_source(it), targets[0]] for it in sources]
        elif _keeps_bytes(each):
            stored = [_source(it, r"(\d+)\.") for it in sources]
            join = {"stored": stored, "loaded": [it.rstrip("$") for it in targets]}
            if "*" in sources[0]:
                join["by_expert"] = [it.rstrip("$").replace("\\", "") for it in sources]
            found["joins"].append(join)
        else:
            found["converted"] += [[_source(it), targets[0]] for it in sources]
    if any("by_expert" in join for join in found["joins"]):
        plain = [each for each in conversions if type(each) is loading.WeightRenaming]
        found["renames_back"] = [_rename(each.reverse_transform()) for each in reversed(plain)]
    return found
