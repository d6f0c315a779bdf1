"""The whole table: which entries it has, and its text."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from . import classes, conversions, model_types

PATH = Path(__file__).parents[3] / "src/model/architectures.json"
VERSION = "!transformers"
#: The conversions of every model.
LEGACY = "@legacy"
#: Members whose contents are data, in which an empty value counts.
VERBATIM = {"axes", "cycle", "defaults", "given", "start", "when_untied"}


def _without_empty(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_empty(it) for it in value]
    if not isinstance(value, dict):
        return value
    members = {k: v if k in VERBATIM else _without_empty(v) for k, v in value.items()}
    return {k: v for k, v in members.items() if v}


def _classes_of(kind: Any) -> list[Any]:
    package = __import__(kind.__module__.rpartition(".")[0], fromlist=["_"])
    names = [
        it for it in dir(package) if package._class_to_module.get(it, "").startswith("modeling_")
    ]
    found = [getattr(package, it) for it in names if not it.endswith("PreTrainedModel")]
    found = [it for it in found if isinstance(it, type)]
    found = [it for it in found if issubclass(it, transformers.PreTrainedModel)]
    return [it for it in found if it.config_class is kind]


def entries_of(model_type: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The entries of a model type and its classes, and why any of them could not be made."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    found: dict[str, Any] = {}
    failures = {}
    with warnings.catch_warnings(action="ignore"):
        try:
            kind = CONFIG_MAPPING[model_type]
            found[model_type] = model_types.entry(kind)
            waiting = _classes_of(kind)
        except Exception as error:
            return {}, {model_type: repr(error)}
        for each in waiting:
            try:
                found[each.__name__] = classes.entry(each)
            except Exception as error:
                failures[each.__name__] = repr(error)
    names = {name for it in found.values() for _, name in it.get("conversions", [])}
    found |= {name: conversions.entry(name) for name in [*names, LEGACY]}
    return json.loads(json.dumps({k: _without_empty(v) for k, v in found.items()})), failures


def text_of(parts: Iterable[dict[str, Any]]) -> str:
    """One JSON object with a member on each line, sorted, so that it can be searched unparsed."""
    entries = {VERSION: transformers.__version__} | {k: v for it in parts for k, v in it.items()}
    lines = [f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in entries.items()]
    return "{\n" + ",\n".join(sorted(lines)) + "\n}\n"
