"""`--experts`, beside what transformers saves in each form. The sweep tries every mixture."""

import json

import pytest
import safetfs
import torch
from safetensors.torch import load_file, save_file
from support import contents, run
from support.folders import change_config, converted, refused
from support.models import assert_loads_as, saved, tiny

pytestmark = pytest.mark.slow

EXPERT = "model.layers.1.block_sparse_moe.experts"


def mixtral(seed=0):
    # With more than ten experts, the order of their names is not that of their numbers.
    return tiny("MixtralForCausalLM", seed, num_local_experts=12, num_hidden_layers=2)


@pytest.fixture
def forms(tmp):
    model = mixtral()
    return {
        "split": saved(model, tmp / "split", max_shard_size="20KB"),
        "fused": saved(model, tmp / "fused", save_original_format=False),
    }


@pytest.mark.parametrize(("source", "form"), [("split", "fused"), ("fused", "split")])
def test_each_form_is_what_transformers_saves(forms, mount, source, form):
    out = converted(forms[source], "--experts", form)
    assert contents(out) == contents(forms[form])
    assert_loads_as(out, mixtral())
    assert contents(mount(forms[source], "--experts", form) / "model") == contents(out)
    said = run("convert", out, out.with_name("again"), "--experts", form).stderr
    assert f"{form} already" in said
    run("convert", out, out, "--experts", source)
    assert contents(out) == contents(forms[source])


def test_the_two_forms_diff_and_blend(forms, tmp):
    other = saved(mixtral(seed=1), tmp / "other")
    for first, second in [forms.values(), reversed(forms.values())]:
        report = json.loads(run("diff", first, second, "--json", code=None).stdout)
        assert report["changed"] == report["renamed_and_changed"] == []
        assert not [name for name in report["added"] + report["removed"] if "experts" in name]
    assert "experts.down_proj" in run("diff", forms["fused"], other, code=1).stdout
    mean, theirs = mixtral(), mixtral(seed=1).state_dict()
    mean.load_state_dict({n: (t + theirs[n]) / 2 for n, t in mean.state_dict().items()})
    assert_loads_as(converted(forms["fused"], "--blend", other), mean)


def test_many_experts_are_no_long_chain(tmp):
    model = tiny("MixtralForCausalLM", num_local_experts=300, num_hidden_layers=1)
    source = safetfs.Checkpoint(saved(model, tmp / "model"))
    there_and_back = source.cast("f64").experts("fused").experts("split").experts("fused")
    there_and_back.cast("f32").save(tmp / "out")
    assert_loads_as(tmp / "out", model)


def test_experts_that_do_not_stack_are_refused(tmp):
    folder = saved(mixtral(), tmp / "model")
    tensors = load_file(folder / "model.safetensors")

    def said_of(changes):
        kept = {name: it for name, it in (tensors | changes).items() if it is not None}
        save_file(kept, folder / "model.safetensors", {"format": "pt"})
        return refused(folder, "--experts", "fused")

    assert "experts.3.w3.weight" in said_of({f"{EXPERT}.3.w3.weight": None})
    assert "as the other experts are" in said_of({f"{EXPERT}.3.w1.weight": torch.ones(16, 24)})
    assert "has no place" in said_of({f"{EXPERT}.3.w1.bias": torch.ones(24)})
    assert "the same expert" in said_of({f"{EXPERT}.down_proj": torch.ones(12, 16, 24)})
    codes = torch.ones(24, 16).to(torch.float8_e4m3fn)
    fp8 = {f"{EXPERT}.3.w1.weight": codes, f"{EXPERT}.3.w1.weight_scale_inv": torch.ones(1, 1)}
    assert "--dequantize" in said_of(fp8)
    change_config(folder, model_type="homemade", architectures=["Homemade"])
    assert "architecture is unknown" in said_of({})
    assert "no experts" in refused(saved(tiny(), tmp / "dense"), "--experts", "split")


def test_layers_that_transformers_passes_over_are_converted_too(forms):
    stack = torch.rand(12, 16, 24)
    model = safetfs.Checkpoint(forms["fused"]).assign({"mtp.0.mlp.experts.down_proj": stack})
    [name] = model.experts("split").select("mtp.*.experts.11.w2.weight")
    assert torch.equal(model.experts("split")[name].torch(), stack[11])


def test_a_form_that_transformers_cannot_load_is_refused(tmp):
    model = tiny("GptOssForCausalLM", num_local_experts=4, head_dim=8)
    said = refused(saved(model, tmp / "model"), "--experts", "split")
    assert "cannot load GptOssForCausalLM with its experts split" in said
