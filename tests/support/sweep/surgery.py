"""The oracle of `--layers`: removes layers from a model in memory.

A stack is named by the path of the module that holds its layers and loops over them. The kept
layers are the same objects, with their old index and their old config, so they behave as before.
Only that module learns of the new positions.
"""

import copy
import os

import torch
from safetensors.torch import load_file
from torch import nn

from support.tiny_models import LAYER_COUNTS, LAYERS, Unusable, outputs

KEPT, KEPT_AS_OPTION = [0, 2, 3, 5], "0,2-3,5"
# Of several stacks, the first whose path has one of these is cut.
PREFERRED = ["language_model", "global_transformer", "decoder", "text_model", "git.encoder"]


def outer_lists(module, path=""):
    """Each list of modules with weights that is in no other list, with the path of its holder."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from outer_lists(child, f"{path}.{name}".lstrip("."))
        elif len(child) > 1 and next(child.parameters(), None) is not None:
            yield path, child


def main_stack(model):
    stacks = [path for path, layers in outer_lists(model) if len(layers) == LAYERS]
    if not stacks:
        raise Unusable(f"it has no list of {LAYERS} layers")
    return next((path for word in PREFERRED for path in stacks if word in path), stacks[0])


def has_other_stacks(model, stack):
    return any(path != stack for path, _ in outer_lists(model))


def stored_glob(model, stack, folder):
    """A glob for the saved names of a stack. They can differ from its path, so values find them."""
    lists = [each for path, each in outer_lists(model) if path == stack and len(each) == LAYERS]
    weights = [weight for layers in lists for weight in layers[-1].parameters()]
    last = f".{LAYERS - 1}."
    prefixes = [
        name.partition(last)[0].replace(".", "/")
        for name, tensor in load_file(folder / "model.safetensors").items()
        if last in name and any(torch.equal(tensor, weight) for weight in weights)
    ]
    if not prefixes:
        raise Unusable(f"no saved name is that of a layer in {stack}")
    return os.path.commonpath(prefixes).replace("/", ".") + ".*"


def with_kept_layers(model, stack):
    """A copy of the model that has only the layers `KEPT` in that stack."""
    model = copy.deepcopy(model)
    holder = model.get_submodule(stack)
    for name, child in list(holder.named_children()):
        if isinstance(child, nn.ModuleList) and len(child) == LAYERS:
            setattr(holder, name, nn.ModuleList(kept(child)))
    shorten(vars(holder))
    # XLM loops by a count of its own. Its config sizes a cache, which the old indexes must fit.
    if hasattr(holder, "config") and not hasattr(holder, "layer_norm1"):
        holder.config = copy.copy(holder.config)
        shorten(vars(holder.config))
    move_positions(holder)
    # ESM predicts contacts from the attention of each layer.
    for name, module in model.named_modules():
        if name.endswith("contact_head.regression"):
            keep_parts(module, axis=1)
    if not outputs(model).isfinite().all():
        raise Unusable("its outputs are not finite")
    return model


def kept(per_layer):
    return [per_layer[index] for index in KEPT]


def kept_before(index):
    return sum(each < index for each in KEPT)


def keep_parts(module, axis):
    """Cuts a weight that has a part for each layer along that axis."""
    module.weight = nn.Parameter(torch.cat(kept(module.weight.chunk(LAYERS, axis)), axis))


def shorten(attributes):
    for name, value in attributes.items():
        if name in LAYER_COUNTS and value == LAYERS:
            attributes[name] = len(KEPT)
        elif isinstance(value, list | tuple) and len(value) == LAYERS:
            attributes[name] = kept(value)


def move_positions(holder):
    """Updates the rest of what a few architectures look up by a layer's position."""
    config = getattr(holder, "config", None)
    if getattr(config, "is_heterogeneous", False):
        overrides = config._heterogeneity_spec.per_layer_overrides
        config.per_layer_config = {KEPT.index(i): overrides[i] for i in overrides if i in KEPT}
    # Gemma 3n and 4 have two tensors with a part for each layer.
    if hasattr(holder, "embed_tokens_per_layer"):
        keep_parts(holder.embed_tokens_per_layer, axis=1)
        keep_parts(holder.per_layer_model_projection, axis=0)
    if hasattr(holder, "first_kv_shared_layer_idx"):
        holder.first_kv_shared_layer_idx = kept_before(holder.first_kv_shared_layer_idx)
    # Dory and Inkling repeat a range of their layers.
    if hasattr(config, "n_recurrent_layers"):
        start = kept_before(config.n_input_layers)
        end = kept_before(config.n_input_layers + config.n_recurrent_layers)
        config.n_input_layers, config.n_recurrent_layers = start, end - start
        config.n_output_layers = len(KEPT) - end
    if hasattr(config, "loop_layer_index_start"):
        config.loop_layer_index_start = kept_before(config.loop_layer_index_start)
        config.loop_layer_index_end = kept_before(config.loop_layer_index_end)
    # NeoMME, Mllama and Kolibri list the layers that have a special role.
    roles = [(holder, "value_embedding_layers"), (holder, "cross_attention_layers")]
    for owner, name in [*roles, (config, "index_layers")]:
        if hasattr(owner, name):
            setattr(owner, name, [KEPT.index(i) for i in getattr(owner, name) if i in KEPT])
    # Zamba 2 finds a layer's adapter by the position that the loop passes to it.
    for module in holder.modules():
        if hasattr(module, "layer_dic"):
            module.layer_dic = {KEPT.index(i): n for i, n in module.layer_dic.items() if i in KEPT}
