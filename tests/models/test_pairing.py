"""The edits that pair two checkpoints, and `diff`."""

import json
import pickle
import shutil

import pytest
import safetfs
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import GPT2, diff, real_model, run, write
from support.folders import change_config, config_of, converted, refused
from support.models import assert_loads_as, saved, tiny, wide

pytestmark = pytest.mark.slow

EXPERTS = {"num_local_experts": 11, "num_hidden_layers": 1}


@pytest.fixture
def base(tmp):
    folder = saved(tiny(), tmp / "base")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def ckpt(tmp, state, **others):
    torch.save({"state_dict": state, **others}, tmp / "last.ckpt")
    return tmp / "last.ckpt"


@pytest.mark.parametrize("prefix", ["", "net.", "module._orig_mod.", "model.model."])
def test_like_finds_the_model_under_any_prefix(tmp, base, prefix):
    trained = tiny(seed=1)
    others = {"optimizer": {"exp_avg": torch.ones(2)}, "hyper_parameters": {"token": "secret"}}
    source = ckpt(tmp, trained.state_dict(prefix=prefix), **others)
    said = run("convert", source, tmp / "out", "--like", base).stderr
    assert 'left out: "optimizer.exp_avg"' in said
    assert_loads_as(tmp / "out", trained)
    assert (tmp / "out/tokenizer.json").exists()
    assert b"secret" not in (tmp / "out/model.safetensors").read_bytes()


def test_like_on_a_real_model_from_a_distributed_checkpoint(tmp, mount):
    from torch.distributed import checkpoint

    trained = transformers.AutoModelForCausalLM.from_pretrained(real_model(GPT2))
    trained.transformer.ln_f.weight.data *= 2
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save({"app": {"model": trained.state_dict()}}, checkpoint_id=tmp / "run/step-5")
    point = mount(tmp / "run", "--like", real_model(GPT2))
    assert_loads_as(point / "model", trained)
    assert transformers.AutoTokenizer.from_pretrained(point / "model")("a b").input_ids


def test_like_sets_the_dtype_and_unties_a_head_that_was_trained_apart(tmp):
    base = saved(tiny(tie_word_embeddings=True), tmp / "base")
    trained = tiny(seed=1).bfloat16()
    edited = safetfs.Checkpoint(ckpt(tmp, trained.state_dict())).like(base)
    pickle.loads(pickle.dumps(edited)).save(tmp / "out")
    assert (edited.config["dtype"], edited.config["tie_word_embeddings"]) == ("bfloat16", False)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp / "out")
    torch.testing.assert_close(found.state_dict(), trained.state_dict())


def test_like_refuses_what_does_not_fit(tmp, base):
    state = tiny(seed=1).state_dict()
    ema = {f"ema.{name}": it + 1 for name, it in state.items()}
    lacking = {name: it for name, it in state.items() if name != "model.norm.weight"}
    for tensors, cause in [
        (state | ema, '"state_dict.ema.'),
        (lacking, "give --take before --like"),
        (state | {"v_head.weight": torch.ones(2)}, "no place for"),
        (state | {"lm_head.weight": torch.ones(33, 16)}, "other shapes"),
    ]:
        assert cause in refused(ckpt(tmp, tensors), "--like", base)
    out = converted(ckpt(tmp, lacking), "--take", base, "--like", base)
    assert_loads_as(out, tiny(seed=1))
    assert "give a new folder" in refused(out, "--like", base, out="out")


def test_take_puts_back_what_was_lost_and_replaces_only_what_is_asked_for(tmp, base):
    extra = {"mtp.layers.0.input_layernorm.weight": torch.full([16], 7.0)}
    original = load_file(base / "model.safetensors")
    original = {name: it.clone() for name, it in original.items()}
    save_file(original | extra, base / "model.safetensors")
    tuned = tiny(seed=1)
    source = saved(tuned, tmp / "tuned")
    found = load_file(converted(source, "--take", base) / "model.safetensors")
    torch.testing.assert_close(found, tuned.state_dict() | extra)
    taken = safetfs.Checkpoint(source).take(base, only="model.layers.{1,3}.*").load()
    layers = {k: v for k, v in original.items() if ".1." in k or ".3." in k}
    torch.testing.assert_close(dict(taken), tuned.state_dict() | layers)
    assert "nothing is taken" in run("info", base, "--take", source).stderr


@pytest.mark.parametrize("edit", [["--take"], ["--blend", "--weight", "1"]], ids=str)
def test_a_fine_tune_of_gpt2_is_repaired_from_the_published_base(tmp, edit):
    base = real_model(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    weight = model.transformer.h[7].mlp.c_fc.weight.data
    good = weight.clone()
    weight.fill_(torch.nan)
    source = saved(model, tmp / "tuned")
    weight.copy_(good)
    assert_loads_as(converted(source, edit[0], base, *edit[1:], "--only", "*h.7.*"), model)


def test_fused_and_split_experts_are_the_same_tensors(tmp):
    one, other = (tiny("MixtralForCausalLM", seed, **EXPERTS) for seed in (0, 1))
    split = saved(one, tmp / "split")
    fused = saved(one, tmp / "fused", save_original_format=False)
    report = diff(split, fused)
    assert (report["changed"], report["renamed_and_changed"]) == ([], [])
    assert report["added"] == list(report["renamed"].values()) == ["model.layers.0.mlp.gate.weight"]
    out = converted(fused, "--blend", saved(other, tmp / "other"), "--weight", "1")
    assert_loads_as(out, other)


def test_diff_sees_configs_templates_and_companion_weights(tmp, base):
    other = shutil.copytree(base, tmp / "other")
    change_config(
        other, ["dtype"], torch_dtype="float32", transformers_version="4", _name_or_path="x"
    )
    (base / "chat_template.jinja").write_text("{{ a }}")
    (other / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ a }}"}))
    assert diff(base, other, code=0)["configs"] == {}

    change_config(other, rope_parameters={"rope_theta": 5, "rope_type": "default"})
    change_config(other, name="generation_config.json", top_k=3)
    (base / "chat_template.jinja").write_text("{{ b }}")
    torch.save({"w": torch.ones(1)}, other / "sparse_linear.pt")
    report = diff(base, other)
    assert report["configs"] == {
        "chat_template": {"default": {"old": "{{ b }}", "new": "{{ a }}"}},
        "config.json": {"rope_parameters.rope_theta": {"old": 10000, "new": 5}},
        "generation_config.json": {"top_k": {"old": None, "new": 3}},
    }
    assert report["companion_weights"] == ["sparse_linear.pt"]
    assert "top_k: nothing -> 3" in run("diff", base, other, code=1).stdout


def test_diff_edits_its_first_side_and_sees_through_a_tie(tmp):
    model = tiny(tie_word_embeddings=True)
    source = saved(model, tmp / "model")
    edits = "--cast", "bf16", "--layers", "1-2"
    diff(source, converted(source, *edits), *edits, code=0)
    both = shutil.copytree(source, tmp / "both")
    state = {name: it.clone() for name, it in model.state_dict().items()}
    save_file(state, both / "model.safetensors", {"format": "pt"})
    diff(source, both, code=0)
    save_file(state | {"lm_head.weight": torch.ones(32, 16)}, both / "model.safetensors")
    assert [it["name"] for it in diff(source, both)["changed"]] == ["lm_head.weight"]
    assert config_of(both)["tie_word_embeddings"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_like_finds_a_head_beside_the_prefix(tmp, is_tied):
    trained = tiny(seed=1)
    state = trained.model.state_dict(prefix="backbone.") | trained.lm_head.state_dict(
        prefix="lm_head."
    )
    base = saved(tiny(tie_word_embeddings=is_tied), tmp / "base")
    assert_loads_as(converted(ckpt(tmp, state), "--like", base), trained)


@pytest.mark.parametrize("root", ["trainable_params", "state_dict.model", "state_dict.net"])
def test_a_checkpoint_of_only_the_trained_tensors(tmp, base, root):
    model = tiny()
    model.model.layers[2] = tiny(seed=1).model.layers[2]
    moments = {f"optimizer_states.{number}.exp_avg": torch.ones(2) for number in range(99)}
    state = model.model.layers[2].state_dict(prefix=f"{root}.model.layers.2.")
    torch.save(state | moments, tmp / "last.ckpt")
    assert_loads_as(converted(tmp / "last.ckpt", "--take", base, "--like", base), model)


def test_like_keeps_the_weights_that_were_trained_beside_the_model(tmp, base):
    tuned = saved(tiny(seed=1), tmp / "tuned")
    torch.save({"w": torch.zeros(1)}, base / "sparse_linear.pt")
    assert "sparse_linear.pt" in refused(tuned, "--like", base)
    torch.save({"w": torch.ones(1)}, tuned / "sparse_linear.pt")
    assert torch.load(converted(tuned, "--like", base) / "sparse_linear.pt")["w"] == 1


def test_take_puts_back_a_head_that_a_loader_would_tie_unasked(tmp):
    config = transformers.T5Config(
        d_model=16, d_kv=8, d_ff=24, num_layers=1, vocab_size=32, tie_word_embeddings=False
    )
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(32, 16))
    flan = saved(model, tmp / "flan")
    run("convert", flan, tmp / "lost", "--drop", "lm_head.weight")
    assert "lacks" in refused(tmp / "lost", "--like", flan)
    assert_loads_as(converted(tmp / "lost", "--take", flan), model)


def test_take_knows_a_quantized_weight_by_its_module(tmp):
    codes = {"qweight": torch.ones(1, 8).int(), "scales": torch.ones(1, 8)}
    save_file({f"h.0.up.{name}": it for name, it in codes.items()}, tmp / "gptq.safetensors")
    save_file({"h.0.up.weight": torch.ones(8, 8), "lost": torch.ones(1)}, tmp / "plain.safetensors")
    taken = safetfs.Checkpoint(tmp / "gptq.safetensors").take(tmp / "plain.safetensors")
    assert set(taken) == {"h.0.up.qweight", "h.0.up.scales", "lost"}


def test_classifiers_with_other_labels_are_not_mixed(tmp):
    one, other = (
        saved(
            tiny("LlamaForSequenceClassification", id2label=dict(enumerate(labels))), tmp / labels
        )
        for labels in ("ab", "ba")
    )
    assert "other labels" in refused(one, "--blend", other)
    assert "other labels" in refused(one, "--take", other, "--only", "score.*")
    assert "other labels" in refused(one, "--drop", "score.*", "--take", other)
    converted(one, "--blend", other, "--except", "score.*")


@pytest.mark.parametrize("is_tied", [True, False])
def test_take_from_a_file_of_heads_alone(tmp, is_tied):
    model = tiny(tie_word_embeddings=is_tied)
    source = saved(model, tmp / "model")
    heads = {"lm_head.weight": torch.randn(32, 16), "mtp.fc.weight": torch.ones(1)}
    save_file(heads, tmp / "heads.safetensors")
    edited = safetfs.Checkpoint(source) if is_tied else safetfs.Checkpoint(source).drop("lm_head.*")
    found = edited.take(tmp / "heads.safetensors", only=list(heads)).load()
    torch.testing.assert_close(dict(found), model.state_dict() | heads)


def test_a_full_copy_does_not_win_over_the_few_tensors_that_were_trained(tmp, base):
    trained = tiny(seed=1).model.layers[3].state_dict(prefix="model.model.layers.3.")
    source = ckpt(tmp, trained | tiny(seed=2).state_dict(prefix="ref_model."))
    assert "could be" in refused(base, "--take", source, "--only", "*layers.3.*")


@pytest.mark.parametrize("root", ["draft.model.", "mtp.model.", "other.model."])
def test_a_module_with_layers_of_its_own_is_not_the_model(tmp, base, root):
    tensors = tiny(seed=1).model.layers[0].state_dict(prefix=f"{root}layers.0.")
    tensors[root.replace("model.", "fc.weight")] = torch.ones(1)
    save_file(tensors, tmp / "module.safetensors")
    found = safetfs.Checkpoint(base).take(tmp / "module.safetensors").load()
    torch.testing.assert_close(dict(found), tiny().state_dict() | tensors)


def test_diff_selects_experts_by_the_names_of_either_side(tmp):
    model = tiny("MixtralForCausalLM", **EXPERTS)
    split = saved(model, tmp / "split")
    model.model.layers[0].mlp.experts.gate_up_proj.data += 1
    fused = saved(model, tmp / "fused", save_original_format=False)
    for sides in [(split, fused), (fused, split)]:
        for glob in ["*gate_up_proj*", "*.w1.*"]:
            assert not diff(*sides, "--select", glob)["same"]
        assert diff(*sides, "--select", "*.w2.*", code=0)["same"]
    edits = ["--rename", r"experts\.1\.", f"experts.{2**64 - 1}.", "--experts", "fused"]
    assert "the experts lack" in refused(split, *edits)


def test_diff_reads_every_config_and_chat_template(tmp, base):
    other = shutil.copytree(base, tmp / "other")
    for folder, text in [(base, b"A"), (other, b"B")]:
        write(folder / "tokenizer/chat_template.jinja", text)
    expected = {"tokenizer/chat_template": {"default": {"old": "A", "new": "B"}}}
    assert diff(base, other)["configs"] == expected
    (other / "generation_config.json").write_text('{"top_k": 2')
    assert "generation_config.json" in run("diff", base, other, code=2).stderr


def test_diff_dequantizes_what_it_has_quantized(tmp):
    model = saved(wide(), tmp / "model")
    edits = ["--quantize", "fp8-dynamic"]
    assert diff(model, converted(model, *edits), *edits, "--dequantize", "f32", code=0)["same"]


def test_diff_warns_of_the_files_that_it_cannot_compare(tmp, base):
    other = shutil.copytree(base, tmp / "other")
    for folder, text in [(base, b"1"), (other, b"2")]:
        write(folder / "eval/config.json", b"[%s]" % text)
        write(folder / "chat_template.jinja", b"same")
        write(folder / "chat_template.json", b'{"chat_template": "%s"}' % text)
    assert '"eval/config.json", "chat_template.json"' in run("diff", base, other).stderr
    (base / "chat_template.json").unlink()
    assert '"chat_template.json"' in run("diff", base, other).stderr
