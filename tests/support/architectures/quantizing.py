"""What keeps transformers from running a class with some of its layers quantized."""

import functools
import inspect
import re
from typing import Any

import torch
import transformers
from transformers import conversion_mapping
from transformers.core_model_loading import WeightConverter

USE = re.compile(r"\b[a-z_]+\.([\w.]+)\.weight\b(?!\.device|\.requires_grad)(\.dtype)?")


@functools.cache
def _weights_used_by(kind: Any) -> tuple[str, ...]:
    """How the paths end of the modules whose weights this one's own code uses."""
    if not kind.__module__.startswith("transformers"):
        return ()
    methods = [it for name, it in vars(kind).items() if not re.search("init|tie|resize", name)]
    found = []
    for function in filter(inspect.isfunction, map(inspect.unwrap, methods)):
        source = inspect.getsource(function)
        # Code that knows of quantizing does not cast to the dtype of codes.
        uses = [path for path, dtype in USE.findall(source) if not (dtype and "quant" in source)]
        found += [f".{path}" for path in uses]
    return tuple(found)


def _with_owners(name: str, modules: dict[str, Any]) -> list[Any]:
    """The module of this name, and those around it from the inside out."""
    parts = name.split(".")
    return [modules[".".join(parts[:end])] for end in range(len(parts), -1, -1)]


def not_linear(modules: dict[str, Any]) -> list[str]:
    """The matrices that a quantized layer cannot stand in for. Names alone show most embeddings."""

    def is_ordinary(name: str) -> bool:
        own, *owners = map(type, _with_owners(name, modules))
        is_used = any(f".{name}".endswith(_weights_used_by(it)) for it in owners)
        return own is torch.nn.Linear and not is_used

    ranks = {name: getattr(getattr(it, "weight", None), "ndim", 0) for name, it in modules.items()}
    names = [name for name, rank in ranks.items() if rank == 2 and "emb" not in name.split(".")[-1]]
    return [f"{name}.weight" for name in names if not is_ordinary(name)]


def not_packed(modules: dict[str, Any]) -> list[str]:
    """The weights that initializing looks for by name, as it does even after loading."""

    def is_looked_for(name: str) -> bool:
        owners = _with_owners(name, modules)
        model = next(it for it in owners if isinstance(it, transformers.PreTrainedModel))
        weight = owners[0]._parameters.pop("weight")
        try:
            for module in owners[: owners.index(model) + 1]:
                model._init_weights(module)
        except Exception as error:
            return isinstance(error, AttributeError) and "'weight'" in str(error)
        finally:
            owners[0]._parameters["weight"] = weight
        return False

    layers = [name for name, it in modules.items() if type(it) is torch.nn.Linear]
    layers = [name for name in layers if "weight" in modules[name]._parameters]
    examples = {re.sub(r"\d+\.", "", name): name for name in layers}
    return [f"{name}.weight" for name in examples.values() if is_looked_for(name)]


def splits_weights(model: Any) -> bool:
    """Whether it has a rule that makes several weights of one, which cannot be given scales."""
    rules = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    return any(
        len(it.source_patterns) == 1 < len(it.target_patterns)
        and it.source_patterns[0].endswith(".weight")
        for it in rules
        if isinstance(it, WeightConverter)
    )
