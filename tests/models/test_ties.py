"""Tied weights, as one tensor with several names."""

import pytest
import safetfs
import torch
import transformers
from safetensors.torch import load_file, save_model
from support import metadata_of, run
from support.folders import change_config, config_of, converted, refused
from support.models import assert_loads_as, saved, tiny

pytestmark = pytest.mark.slow

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 32}


def tied(seed=0):
    return tiny(seed=seed, tie_word_embeddings=True)


@pytest.fixture(params=["safetensors", "bin"])
def source(request, tmp):
    """A tied model that stores one name, or both."""
    if request.param == "safetensors":
        return saved(tied(), tmp / "model")
    tied().config.save_pretrained(tmp / "model")
    torch.save(tied().state_dict(), tmp / "model/pytorch_model.bin")
    return tmp / "model"


def with_head(model, values):
    model.lm_head.weight = torch.nn.Parameter(values)
    return model


def test_dropping_the_stored_name_keeps_the_values(source):
    out = converted(source, "--drop", EMBEDDING)
    assert EMBEDDING not in load_file(out / "model.safetensors")
    assert_loads_as(out, tied())


def test_so_does_a_tie_in_the_metadata(tmp):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in "abc"})
    model.b.weight = model.c.weight = model.a.weight
    save_model(model, tmp / "m.safetensors")
    out = converted(tmp / "m.safetensors", "--drop", "a.weight") / "m.safetensors"
    [(alias, stored)] = metadata_of(out).items()
    assert {alias, stored} == {"b.weight", "c.weight"}
    assert torch.equal(load_file(out)[stored], model.a.weight)


def test_a_commit_leaves_no_tie_to_nothing(tmp, mount):
    save_model(tied(), tmp / "m.safetensors")
    point = mount(tmp / "m.safetensors", "--output", tmp / "o.safetensors")
    (point / "staging" / HEAD).unlink()
    assert "to tensors that are gone" in run("unmount", point, code=1).stderr


def test_a_filter_reaches_the_tensor_by_any_name(source):
    out = converted(source, "--cast", "bf16", "--except", HEAD)
    tensors = load_file(out / "model.safetensors")
    assert {name for name, it in tensors.items() if it.dtype == torch.float32} - {HEAD} == {
        EMBEDDING
    }
    assert config_of(out)["tie_word_embeddings"]


def test_assigning_the_head_unties_it(source):
    values = torch.randn(32, 16)
    edited = safetfs.Checkpoint(source).assign({HEAD: values})
    edited.save(source.with_name("out"))
    assert edited.config["tie_word_embeddings"] is False
    assert_loads_as(source.with_name("out"), with_head(tied(), values))


def test_untying_in_the_config_stores_the_head(source):
    out = converted(source, "--set-config", "tie_word_embeddings=false")
    assert HEAD in load_file(out / "model.safetensors")
    assert_loads_as(out, tied())


def test_a_commit_of_a_new_head_needs_the_config_to_follow(tmp, mount):
    import numpy as np

    point = mount(saved(tied(), tmp / "model"), "--output", tmp / "out")
    np.save(point / f"staging/{HEAD}.npy", np.ones((32, 16), "f4"))
    assert "but they differ" in run("unmount", point, code=1).stderr
    change_config(point / "companions", tie_word_embeddings=False)
    run("unmount", point)
    assert_loads_as(tmp / "out", with_head(tied(), torch.ones(32, 16)))


@pytest.mark.parametrize("is_other_tied", [True, False])
def test_a_blend_unties_only_if_the_other_is_untied(source, is_other_tied):
    other = tiny(seed=1, tie_word_embeddings=is_other_tied)
    ours, theirs, mean = tied().state_dict(), other.state_dict(), tiny()
    mean.load_state_dict({name: (ours[name] + theirs[name]) / 2 for name in ours})
    out = converted(source, "--blend", saved(other, source.with_name("other")))
    assert config_of(out)["tie_word_embeddings"] is is_other_tied
    assert_loads_as(out, mean)


def test_copies_that_differ_are_not_tied(tmp):
    source = change_config(saved(tiny(), tmp / "model"), tie_word_embeddings=True)
    out = converted(source, "--cast", "bf16", "--only", HEAD)
    assert load_file(out / "model.safetensors")[EMBEDDING].dtype == torch.float32


def test_untying_uses_the_architectures_names_and_settings(tmp):
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**T5))
    source = change_config(saved(t5, tmp / "t5"), without=["scale_decoder_outputs"])
    values = torch.randn(32, 16)
    safetfs.Checkpoint(source).assign({HEAD: values}).save(tmp / "untied")
    assert_loads_as(tmp / "untied", with_head(t5, values))

    bert = tiny("BertForMaskedLM")
    out = converted(saved(bert, tmp / "bert"), "--set-config", "tie_word_embeddings=false")
    assert "cls.predictions.decoder.bias" in load_file(out / "model.safetensors")
    assert_loads_as(out, bert)


def test_untying_is_refused_where_no_config_can_say_it(tmp):
    config = transformers.SwitchTransformersConfig(**T5, num_decoder_layers=1, num_experts=2)
    switch = saved(transformers.SwitchTransformersForConditionalGeneration(config), tmp / "switch")
    unknown = change_config(saved(tied(), tmp / "own"), without=["architectures"], model_type="own")
    for source in switch, unknown:
        assert "no config that unties" in refused(
            source, "--set-config", "tie_word_embeddings=false"
        )
