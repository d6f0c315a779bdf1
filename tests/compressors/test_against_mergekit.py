"""--method, against mergekit."""

import pytest
import torch
from support import compressors
from support.folders import converted
from support.models import assert_loads_as, saved, tuned, wide


def merged(tmp, method, tunes, spread=0.01, **settings):
    """The base, our merge of its fine-tunes, and mergekit's."""
    base, options, others = wide(), [], {}
    for seed, own in enumerate(tunes, 1):
        others[folder := saved(tuned(base, seed, spread), tmp / str(seed))] = own
        options += ["--blend", folder, *(it for k, v in own.items() for it in (f"--{k}", v))]
    options += ["--method", method]
    if "t" in settings.get("parameters", {}):
        options += ["--weight", settings["parameters"]["t"]]
    ours = converted(saved(base, tmp / "base"), *options)
    settings |= {"merge_method": method.replace("-", "_"), "dtype": "float32"}
    compressors.merge(tmp / "base", others, tmp / "theirs", **settings)
    return base, *(type(base).from_pretrained(it) for it in (ours, tmp / "theirs"))


def each(density, *weights):
    return [{"weight": weight, "density": density} for weight in weights]


CASES = {
    "ties": ("ties", [*each(0.3, 0.5, 1.0), *each(0.6, 0.7)], {}),
    "ties of all": ("ties", each(1.0, 1.0, -0.4), {}),
    "dare's signs": ("dare-ties", each(1.0, 0.5, 0.3, 0.6), {}),
    "dare's sum": ("dare-linear", each(1.0, 0.5, 0.3), {}),
    "slerp": ("slerp", [{}], {"parameters": {"t": 0.3}}),
    "slerp of near": ("slerp", [{}], {"parameters": {"t": 0.8}, "spread": 1e-4}),
    "model-stock": ("model-stock", [{}, {}, {}], {}),
    "model-stock of near": ("model-stock", [{}, {}], {"spread": 2e-5}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_agrees(tmp, case):
    method, parameters, settings = CASES[case]
    _, ours, theirs = merged(tmp, method, parameters, **settings)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=2e-7)
    assert_loads_as(tmp / "out", theirs)


@pytest.mark.parametrize("method", ["dare-ties", "dare-linear"])
def test_dare_has_its_statistics(tmp, method):
    base, *both = merged(tmp, method, each(0.3, 0.6, 0.5))
    flat = [torch.cat([it.data.flatten() for it in model.parameters()]) for model in (base, *both)]
    ours, theirs = (it - flat[0] for it in flat[1:])
    for measure in torch.count_nonzero, torch.linalg.norm, lambda it: it.abs().sum():
        assert measure(ours).item() == pytest.approx(measure(theirs).item(), rel=0.01)
