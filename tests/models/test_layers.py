"""`--layers`. The sweep has one list of layers for every architecture."""

import pytest
import safetfs
import transformers
from safetensors.torch import load_file
from support import GPT2, build, real_model, run, tiny_models, write
from support.folders import change_config, config_of, converted, folder_of, refused
from support.models import assert_loads_as, saved, tiny

pytestmark = pytest.mark.slow


def keep(model, stack, numbers):
    """The same surgery in torch."""
    stack._modules = {str(new): stack[old] for new, old in enumerate(numbers)}
    config = model.config.get_text_config()
    config.num_hidden_layers = len(numbers)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[old] for old in numbers]
    return model


@pytest.mark.parametrize(
    ("text", "numbers"), [("0,3", [0, 3]), ("0-2,1-3", [0, 1, 2, 1, 2, 3]), ("3, 0", [3, 0])]
)
def test_layers_are_dropped_repeated_and_moved(tmp, text, numbers):
    model = tiny()
    source = saved(model, tmp / "model", max_shard_size="8kB")
    safetfs.Checkpoint(source).layers(numbers).save(tmp / "python")
    run("convert", source, source, "--layers", text)
    keep(model, model.model.layers, numbers)
    assert_loads_as(source, model)
    assert_loads_as(tmp / "python", model)


@pytest.mark.parametrize("kind", ["Gemma2ForCausalLM", "Gemma3ForCausalLM", "Qwen3ForCausalLM"])
def test_a_published_config_gets_the_list_that_it_only_implied(tmp, kind):
    model = tiny(kind, num_hidden_layers=12, sliding_window=4, head_dim=8)
    source = saved(model, tmp / "model")
    change_config(source, without=["layer_types", "_sliding_window_pattern"])
    out = converted(source, "--layers", "0-2,5-6,9-11")
    assert_loads_as(out, keep(model, model.model.layers, [0, 1, 2, 5, 6, 9, 10, 11]))


def test_a_list_that_cannot_be_told_is_asked_for(tmp):
    source = saved(tiny("Qwen3ForCausalLM", head_dim=8), tmp / "model")
    change_config(source, without=["layer_types"], use_sliding_window=True)
    assert "the config lacks" in refused(source, "--layers", "1-3")


def test_a_real_model(tmp):
    (tmp / "model").symlink_to(real_model(GPT2))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp / "model")
    out = converted(tmp / "model", "--layers", "0-3,8-11")
    assert_loads_as(out, keep(model, model.transformer.h, [0, 1, 2, 3, 8, 9, 10, 11]))


def test_one_of_several_stacks(tmp):
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=3, vocab_size=32)
    model = transformers.T5ForConditionalGeneration(config)
    source = change_config(saved(model, tmp / "model"), without=["num_decoder_layers"])
    said = refused(source, "--layers", "0-1")
    assert '"encoder.block.*", "decoder.block.*"' in said
    assert "first layer differs" in refused(source, "--layers", "1-2", "--only", "encoder.*")
    del model.encoder.block[1]
    assert_loads_as(converted(source, "--layers", "0,2", "--only", "encoder.*"), model)


@pytest.mark.parametrize(
    ("kind", "settings", "layers", "cause"),
    [
        ("LlamaForCausalLM", {}, "0-4", "has no layer 4"),
        ("DiffLlamaForCausalLM", {}, "0,2", "depends on its number"),
        ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}, "1", "scale_attn_by"),
        ("LlamaForCausalLM", {"own_layer_sources": [0, 0, 2, 2]}, "0,2", "own_layer_sources"),
        ("LlamaForCausalLM", {"model_type": "own", "moe_every": 2}, "1-2", "moe_every"),
    ],
)
def test_what_would_compute_something_else_is_refused(tmp, kind, settings, layers, cause):
    source = change_config(saved(tiny(kind), tmp / "model"), ["architectures"], **settings)
    assert cause in refused(source, "--layers", layers)


@pytest.mark.parametrize("layers", ["", "3-1", "a", "0-99999", "-1", "1,,2"])
def test_a_malformed_list(tmp, layers):
    run("convert", tmp, tmp / "out", f"--layers={layers}", code=2)


def test_with_no_config_the_names_decide(tmp):
    source = write(tmp / "m.safetensors", build({f"h.{n}.w": bytes([n]) for n in range(11)}))
    found = load_file(converted(source, "--layers", "10,1") / "m.safetensors")
    assert {name: it.item() for name, it in found.items()} == {"h.0.w": 10, "h.1.w": 1}


def test_quantization_settings_follow(tmp):
    source = saved(tiny(), tmp / "model")
    ignored = ["lm_head", "model.layers.1.mlp.up_proj", "model.layers.3.mlp.up_proj"]
    settings = {"quant_method": "other", "ignore": ignored}
    change_config(source, quantization_config=settings)
    found = config_of(converted(source, "--layers", "0,3,3"))["quantization_config"]["ignore"]
    assert found == ["lm_head", "model.layers.1.mlp.up_proj", "model.layers.2.mlp.up_proj"]
    change_config(source, quantization_config=settings | {"ignore": [r"re:.*layers\.3\..*"]})
    assert "pick layers by number" in refused(source, "--layers", "0,3")


def test_whispers_alignment_heads_follow(tmp):
    sizes = {"d_model": 8, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(**sizes, encoder_ffn_dim=8, decoder_ffn_dim=8)
    source = saved(transformers.WhisperForConditionalGeneration(config), tmp / "model")
    change_config(source, name="generation_config.json", alignment_heads=[[1, 0], [3, 1]])
    out = converted(source, "--layers", "0,3", "--only", "*.decoder.*")
    assert config_of(out, "generation_config.json")["alignment_heads"] == [[1, 1]]


def test_a_flat_config_of_a_multimodal_model_stays_flat(tmp):
    model = tiny_models.build(
        next(it for it in tiny_models.NAMES if it.startswith("Qwen2") and "VL" in it)
    )
    source = saved(model, tmp / "model")
    text = config_of(source)["text_config"]
    change_config(source, ["text_config"], **{k: v for k, v in text.items() if k != "model_type"})
    run("check", source)
    assert "at the top" in refused(source, "--set-config", "text_config.rms_norm_eps=0.1")
    out = converted(source, "--layers", "0,2", "--only", "model.layers.*")
    assert "text_config" not in config_of(out)
    assert_loads_as(out, keep(model, model.model.language_model.layers, [0, 2]))


def multimodal(tmp, family, text_type):
    model = tiny_models.build(f"{family}ForConditionalGeneration")
    source = saved(model, tmp / "model")
    text = config_of(source)["text_config"] | {"model_type": text_type}
    return model, change_config(source, text_config=text)


@pytest.mark.parametrize("text_type", ["gemma3", "gemma2", "own"])
def test_a_language_model_whose_type_the_loader_ignores_is_still_a_stack(tmp, text_type):
    model, source = multimodal(tmp, "Gemma3", text_type)
    assert "2 stacks" in refused(source, "--layers", "0,2")
    out = converted(source, "--layers", "0,2", "--only", "*language_model*")
    assert_loads_as(out, keep(model, model.model.language_model.layers, [0, 2]))


def test_the_vision_tower_is_not_pruned_in_place_of_an_unknown_language_model(tmp):
    _, source = multimodal(tmp, "Llava", "own")
    for only in [[], ["--only", "*.layers.*"]]:
        assert "language_model" in refused(source, "--layers", "0,2", *only)
    one_layer = ["--drop", "language_model.*.[1-5].*", "--allow", "mismatch"]
    assert "language_model" in refused(converted(source, *one_layer), "--layers", "0,2")


def test_the_copy_in_an_old_clip_s_config_follows(tmp):
    source = saved(tiny_models.build("CLIPModel"), tmp / "model")
    change_config(source, text_config_dict=config_of(source)["text_config"])
    activation = ["--set-config", 'text_config.hidden_act="relu"']
    out = converted(source, "--layers", "0-2", "--only", "text_model*", *activation)
    model, report = transformers.CLIPModel.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert model.config.text_config.hidden_act == "relu"
    assert "sets both" in refused(source, "--set-config", "text_config_dict.num_hidden_layers=3")


@pytest.mark.parametrize(
    ("special", "right", "wrong"),
    [
        ([5], "0-2,5", "0-2"),
        ([4, 5], "0-5", "0-4"),
        ([0, 1], "0-3", "1-4"),
        ([1, 3, 5], "0-1", "0-2"),
    ],
)
def test_an_unknown_model_may_count_its_layers_from_the_end(tmp, special, right, wrong):
    tensors = {f"h.{n}.w": bytes(2 if n in special else 1) for n in range(6)}
    source = folder_of(tmp / "model", {"config.json": {"num_layers": 6}})
    write(source / "model.safetensors", build(tensors))
    assert "has other tensors" in refused(source, "--layers", wrong)
    converted(source, "--layers", right)


def test_a_layer_goes_on_sharing_the_same_layer_s_indexer(tmp):
    kind = transformers.GlmMoeDsaForCausalLM
    config = tiny_models.tiny_config(kind.config_class)
    config.indexer_types = ["full", "shared", "shared"] * 2
    source = saved(kind(config), tmp / "model")
    assert "keep layer 3" in refused(source, "--layers", "0-2,4-5")
    assert "keep layer 0" in refused(source, "--layers", "1-5")
    out = converted(source, "--layers", "0,2-3,5")
    assert not any(kind.from_pretrained(out, output_loading_info=True)[1].values())
    assert config_of(out)["indexer_types"] == ["full", "shared"] * 2


def test_a_layer_goes_on_reading_the_same_layer_s_cache(tmp):
    kind = transformers.MistralLarge4ForConditionalGeneration
    config = tiny_models.tiny_config(kind.config_class).to_dict()
    config["text_config"]["kv_source_layers"] = [0, 1, 2, 2, 4, 5]
    source = saved(kind(kind.config_class.from_dict(config)), tmp / "model")
    only = ["--only", "layers.*"]
    out = converted(source, "--layers", "0,2-3,2-3,5", *only)
    model, report = kind.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert model.config.text_config.kv_source_layers == [0, 1, 1, 3, 3, 5]
    assert "keep layer 2" in refused(source, "--layers", "0,3", *only)


def test_a_list_for_something_else_is_left_alone(tmp):
    sizes = {"conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2, "num_hidden_layers": 7}
    source = saved(tiny("Wav2Vec2Model", **sizes), tmp / "model")
    out = converted(source, "--layers", "0-3", "--only", "encoder.layers.*")
    assert transformers.AutoConfig.from_pretrained(out).conv_dim == [4] * 7


def test_a_threshold_that_has_no_effect_is_no_obstacle(tmp):
    model = tiny("Qwen2ForCausalLM", max_window_layers=2)
    source = change_config(saved(model, tmp / "model"), without=["layer_types"])
    assert_loads_as(converted(source, "--layers", "3,0"), keep(model, model.model.layers, [3, 0]))


def test_moved_layers_are_not_blended_with_those_that_had_their_numbers(tmp):
    source, other = saved(tiny(), tmp / "model"), saved(tiny(seed=1), tmp / "other")
    assert "that the source lacks" in refused(source, "--layers", "0,3", "--blend", other)
    converted(source, "--layers", "0-1", "--blend", other)


def test_other_copies_are_not_left_under_a_new_config(tmp):
    source = saved(tiny(), tmp / "model")
    saved(tiny().half(), source, variant="fp16")
    saved(tiny(), source)
    assert "model.fp16.safetensors" in refused(source, "--layers", "0-1", out="model")
    mixed = saved(tiny("Gemma2ForCausalLM", head_dim=8), tmp / "mixed")
    (mixed / "pytorch_model.bin").touch()
    assert "pytorch_model.bin" in refused(mixed, "--layers", "0,2,1,3", out="mixed")
    run("check", converted(source, "--variant", "fp16", "--layers", "0-1"))
