"""What the tests of `--lora` share."""

import torch
from safetensors.torch import load_file


def tensors_of(path):
    """The tensors of a file, a model's folder or a pipeline, under the names that safetfs uses."""
    if path.is_file():
        return load_file(path)
    return {
        ".".join([*file.parent.relative_to(path).parts, name]): tensor
        for file in path.rglob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def raw(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def train(model):
    """Moves every trainable parameter, since a new adapter changes nothing."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 8


def assert_merged(found, expected, before):
    """What the oracle changed is close to its result, and the rest has the same bytes as before."""
    assert found.keys() == expected.keys()
    kept = {name for name in found if name in before and raw(before[name]) == raw(expected[name])}
    assert kept != found.keys(), "the oracle changed nothing"
    assert [name for name in kept if raw(found[name]) != raw(before[name])] == []
    changed = {name: found[name] for name in found if name not in kept}
    torch.testing.assert_close(
        changed, {name: expected[name] for name in changed}, rtol=1e-5, atol=2e-6
    )
