"""A merge is the whole model that was trained. The judge is that model, unmerged."""

import peft
import pytest
import transformers
from safetensors.torch import load_file
from support import run
from support.folders import config_of, converted, refused
from support.lora import train
from support.models import assert_loads_as, saved, tiny
from support.peft_models import rewrite
from tokenizers import Tokenizer, models
from transformers import AutoModelForSequenceClassification as Classifier

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

MIXTURE = {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2}


def adapted(model, folder, targets=("q_proj",), **options):
    targets = targets if isinstance(targets, str) else list(targets)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, **options)
    model = peft.get_peft_model(model, config)
    train(model)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("is_split", [True, False])
@pytest.mark.parametrize("width", [24, 16, 8], ids=["oblong", "square down", "square gate_up"])
def test_stacked_experts(tmp, is_split, width):
    model = tiny("MixtralForCausalLM", **MIXTURE, intermediate_size=width)
    base = saved(model, tmp / "base", save_original_format=is_split)
    trained = adapted(model, tmp / "adapter", "all-linear")
    assert config_of(tmp / "adapter", "adapter_config.json")["target_parameters"]
    out = converted(base, "--lora", tmp / "adapter")
    assert_loads_as(out, trained, type(model))
    assert (
        load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    )


@pytest.mark.parametrize("chosen", [["gate_up_proj", "down_proj"], ["gate_up_proj"]])
def test_experts_that_are_stored_transposed(tmp, chosen):
    model = tiny("GptOssForCausalLM", **MIXTURE, head_dim=8, intermediate_size=16)
    base = saved(model, tmp / "base")
    parameters = [f"mlp.experts.{name}" for name in chosen]
    trained = adapted(model, tmp / "adapter", target_parameters=parameters)
    assert_loads_as(converted(base, "--lora", tmp / "adapter"), trained, type(model))


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(
    "indices",
    [[9, 4], {"lm_head": [5]}, {"embed_tokens": [4], "lm_head": [6, 7]}],
    ids=["a list", "the head", "each its own"],
)
def test_trained_tokens(tmp, is_tied, indices):
    model = tiny(tie_word_embeddings=is_tied, num_hidden_layers=1)
    base = saved(model, tmp / "base")
    trained = adapted(model, tmp / "adapter", trainable_token_indices=indices)
    assert_loads_as(converted(base, "--lora", tmp / "adapter"), trained, type(model))


def test_two_adapters_that_each_saved_the_embedding_add_up(tmp):
    base, both = saved(tiny(), tmp / "base"), tiny()
    for name, targets in {"a": ["embed_tokens"], "b": ["embed_tokens", "q_proj"]}.items():
        merged = adapted(tiny(), tmp / name, targets).merge_and_unload().state_dict()
        assert any("base_layer" in it for it in load_file(tmp / name / "adapter_model.safetensors"))
        for key, before in tiny().state_dict().items():
            both.state_dict()[key] += merged[key] - before
    assert_loads_as(converted(base, "--lora", tmp / "a", "--lora", tmp / "b"), both)


def tokenizer_of(*added):
    words = {f"w{number}": number for number in range(32)}
    inner = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=inner, eos_token="w2")
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


def test_the_tokenizer_template_and_special_tokens_are_the_adapters(tmp):
    model = tiny("PhiForCausalLM", eos_token_id=2, num_hidden_layers=1)
    base = saved(model, tmp / "base")
    old = tokenizer_of()
    old.chat_template = "old"
    old.save_pretrained(base)
    new = tokenizer_of("<end>", "<tool>")
    new.eos_token, new.chat_template = "<end>", "new"
    model.resize_token_embeddings(len(new), mean_resizing=False)
    trained = adapted(model, tmp / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    new.save_pretrained(tmp / "adapter")

    out = converted(base, "--lora", tmp / "adapter")
    assert_loads_as(out, trained, type(model))
    found = transformers.AutoTokenizer.from_pretrained(out)
    assert (found.get_vocab(), found.chat_template) == (new.get_vocab(), "new")
    assert config_of(out)["eos_token_id"] == found.eos_token_id == 32
    assert config_of(out, "generation_config.json")["eos_token_id"] == [32, 2]
    assert "32 rows" in refused(base, "--lora", tmp / "adapter", "--only", "*.layers.*")

    adapted(type(model).from_pretrained(base), tmp / "later")
    old.save_pretrained(tmp / "later")
    run("convert", base, tmp / "both", "--lora", tmp / "adapter", "--lora", tmp / "later")
    run("convert", out, out, "--lora", tmp / "later")
    for folder in out, tmp / "both":
        found = transformers.AutoTokenizer.from_pretrained(folder)
        assert (found.get_vocab(), found.chat_template) == (new.get_vocab(), "new")


def test_adapters_that_added_different_tokens_are_refused(tmp):
    base = saved(tiny(), tmp / "base")
    tokenizer_of().save_pretrained(base)
    for name in "ab":
        adapted(tiny(), tmp / name)
        tokenizer_of(f"<{name}>").save_pretrained(tmp / name)
    assert "different tokens" in refused(base, "--lora", tmp / "a", "--lora", tmp / "b")


def test_a_bias_follows_the_vocabulary(tmp):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=32, d_model=16, **sizes)
    model = transformers.BartForConditionalGeneration(config)
    model.final_logits_bias.normal_()
    base = saved(model, tmp / "base")
    model = type(model).from_pretrained(base)
    model.resize_token_embeddings(35, mean_resizing=False)
    trained = adapted(model, tmp / "adapter")
    assert_loads_as(converted(base, "--lora", tmp / "adapter"), trained, type(model))


@pytest.mark.parametrize("labels", [1, 2, 5])
@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "BertModel", "ModernBertForMaskedLM"])
def test_a_new_head_brings_its_class_and_labels(tmp, kind, labels):
    base = saved(tiny(kind, num_hidden_layers=1), tmp / "base")
    model = Classifier.from_pretrained(base, num_labels=labels)
    trained = adapted(model, tmp / "adapter", ["q_proj", "query", "Wqkv"], task_type="SEQ_CLS")
    out = converted(base, "--lora", tmp / "adapter")
    assert config_of(out)["architectures"] == [type(model).__name__]
    assert_loads_as(out, trained, Classifier)


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "DebertaV2ForMaskedLM"])
def test_a_head_needs_the_pooler_that_it_was_trained_on(tmp, kind):
    base = saved(tiny(kind, num_hidden_layers=1), tmp / "base")
    targets = ["query", "query_proj"]
    adapted(Classifier.from_pretrained(base), tmp / "adapter", targets, task_type="SEQ_CLS")
    assert "pooler.dense.weight" in refused(base, "--lora", tmp / "adapter")
    saving = {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]}
    trained = adapted(Classifier.from_pretrained(base), tmp / "whole", targets, **saving)
    assert_loads_as(converted(base, "--lora", tmp / "whole"), trained, Classifier)


def test_the_class_is_the_one_that_the_automatic_loader_takes(tmp):
    config = transformers.XLNetConfig(vocab_size=32, d_model=16, n_layer=1, n_head=2, d_inner=16)
    base = saved(transformers.XLNetLMHeadModel(config), tmp / "base")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(base)
    adapted(model, tmp / "adapter", ["layer_1"], task_type="QUESTION_ANS")
    out = converted(base, "--lora", tmp / "adapter")
    assert config_of(out)["architectures"] == [type(model).__name__]
    assert not any(type(model).from_pretrained(out, output_loading_info=True)[1].values())


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "base_model.model._orig_mod."])
def test_the_prefix_of_a_compiled_model(tmp, wrapper):
    base = saved(tiny(), tmp / "base")
    trained = adapted(tiny(), tmp / "adapter")
    rest = "" if "base_model" in wrapper else "base_model.model."
    file = tmp / "adapter/adapter_model.safetensors"
    rewrite(file, lambda name: name.replace("base_model.model.", wrapper + rest))
    assert_loads_as(converted(base, "--lora", file), trained, transformers.LlamaForCausalLM)


def test_two_adapters_cannot_train_one_token(tmp):
    base = saved(tiny(), tmp / "base")
    for name, indices in {"a": [4, 5], "b": [5], "c": [6]}.items():
        adapted(tiny(), tmp / name, trainable_token_indices=indices)
    assert "would undo" in refused(base, "--lora", tmp / "a", "--lora", tmp / "b")
    converted(base, "--lora", tmp / "a", "--lora", tmp / "c")


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"alpha_pattern": {"lm_head": 20}}], ids=str
)
def test_tied_layers_that_share_factors_and_yet_differ(tmp, options):
    model = tiny(tie_word_embeddings=True)
    base = saved(model, tmp / "base")
    targets = ["embed_tokens", "lm_head"]
    adapted(model, tmp / "adapter", targets, ensure_weight_tying=True, **options)
    assert "kept tied" in refused(base, "--lora", tmp / "adapter")
