"""What a config makes of the keys for rotary embeddings, when its file has no others."""

import copy
from typing import Any

from . import configs

MARK = 4321.5
SCALED = {"rope_type": "linear", "factor": MARK}
PROBES = {"rope_theta": MARK, "rope_scaling": SCALED, "rope_parameters": SCALED}
#: The settings that a loader silently has another default for, once a config has any object.
KEPT = "rope_type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"


def _settings(config: Any) -> list[Any]:
    """The rotary settings of a config and of those inside it."""
    found = [getattr(it, "rope_parameters", None) for _, it in configs.walk(config)]
    return [it for it in found if it]


def _is_ignored(config: Any, key: str) -> bool:
    kind = type(config)
    values = copy.deepcopy(configs.NEEDED.get(kind.model_type, {}) | {key: PROBES[key]})
    try:
        made = kind(**values)
    except Exception:
        # The user hears of it.
        return False
    if hasattr(config, "rope_parameters"):
        return str(MARK) not in str(_settings(made))
    # Its model reads a key that it declares, and the rest count only if it hands them on.
    inner = [_settings(it) for it in configs.inner_configs(made).values()]
    return key not in configs.fields_of(kind) and str(MARK) not in str(inner)


def entry(config: Any) -> dict[str, Any]:
    if not _settings(config):
        return {}
    own = getattr(config, "rope_parameters", None) or {}
    ignored = [key for key in PROBES if _is_ignored(config, key)]
    groups = {f"{kind}.": it for kind, it in own.items() if isinstance(it, dict)} or {"": own}
    paths = sorted(start + key for start, it in groups.items() for key in KEPT if key in it)
    return {
        "ignored_rope": ignored,
        "class_rope": paths if "rope_theta" in ignored else [],
        "is_rope_by_layer": "" not in groups,
        "is_rope_scaled": own.get("rope_type", "default") not in ("default", "mrope", "axial"),
    }
