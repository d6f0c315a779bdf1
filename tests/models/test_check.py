"""The check that guards every result."""

import json
import os
import shutil

import pytest
import safetfs
import torch
from safetensors.torch import load, load_file, save_file
from support import contents, run, write
from support.folders import change_config, config_of, converted, refused
from support.models import assert_loads_as, saved, tiny

pytestmark = pytest.mark.slow

LAST = "model.layers.3.*"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.fixture
def llama(tmp):
    return saved(tiny(), tmp / "model")


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load(file.read_bytes())), file, {"format": "pt"})
    return folder


@pytest.fixture
def fp8(llama):
    name = "model.layers.0.mlp.up_proj.weight"
    rewrite(
        llama,
        lambda it: (
            it | {name: it[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1)}
        ),
    )
    return change_config(llama, quantization_config={"quant_method": "fp8"})


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (["--drop", LAST], "num_hidden_layers as 4, but the tensors have 3 layers"),
        (["--drop", "model.layers.1.*"], "no layer 1"),
        (["--drop", "model.layers.*"], "have 0 layers"),
        (["--rename", r"layers\.3", "layers.7"], "no layer 3"),
        (["--set-config", "num_hidden_layers=3"], "have 4 layers"),
        (["--unset-config", "num_hidden_layers"], "num_hidden_layers as 32"),
        (["--set-config", "hidden_size=64"], "a size that no tensor has"),
        (["--set-config", 'model_type="gpt2"'], "whose layers have other names"),
        (["--set-config", 'transformers_weights="x.safetensors"'], "names another file"),
        (["--set-config", "vocab_size=40"], "vocab_size as 40"),
        (["--set-config", "tie_word_embeddings=true"], "but they differ"),
        (["--set-config", 'quantization_config={"quant_method": "fp8"}'], "but no tensor is"),
        (["--set-config", 'compression_config={"quant_method": "fp8"}'], "but no tensor is"),
        (["--set-config", f"quantization_config={json.dumps(MODELOPT)}"], "but no tensor is"),
        (["--set-config", "num_key_value_heads=1"], "k_proj.weight 8 rows"),
        (["--set-config", "hidden_size=24"], "input_layernorm.weight 24 rows"),
        (["--set-config", 'rope_scaling={"rope_type": "linear", "factor": 2}'], "rope_theta"),
        (["--set-config", "rope_theta=5"], "sets rope_theta, which transformers would not read"),
        (["--unset-config", "rope_parameters.rope_theta"], "no longer give transformers"),
        (["--set-config", "head_dim=4"], "q_proj.weight 8 rows"),
        (["--set-config", "intermediate_size=32"], "up_proj.weight 32 rows"),
    ],
)
def test_a_config_that_disagrees_is_refused_unless_allowed(llama, edits, cause):
    assert cause in refused(llama, *edits)
    assert cause in refused(llama, *edits, out="model")
    assert cause in refused(llama, *edits, "--force")
    converted(llama, *edits, "--allow", "mismatch")


@pytest.mark.parametrize(
    ("edits", "new_name"),
    [
        (["--drop", "lm_head.weight"], lambda name: name != "lm_head.weight" and name),
        (["--rename", "^", "net."], lambda name: f"net.{name}"),
        (["--rename", "mlp", "ffn"], lambda name: name.replace("mlp", "ffn")),
    ],
)
def test_a_plain_rename_or_drop_is_what_was_asked_for(llama, edits, new_name):
    expected = {new_name(name): it for name, it in contents(llama).items() if new_name(name)}
    assert contents(converted(llama, *edits)) == expected


@pytest.mark.parametrize(
    ("kind", "settings", "change"),
    [
        ("Phi3", {"eos_token_id": 1}, "num_key_value_heads=1"),
        ("Mixtral", {}, "intermediate_size=32"),
        ("Qwen2Moe", EXPERTS, "moe_intermediate_size=16"),
        ("Qwen2Moe", EXPERTS, "shared_expert_intermediate_size=16"),
    ],
)
def test_a_width_that_only_another_tensor_has(tmp, kind, settings, change):
    model = saved(tiny(f"{kind}ForCausalLM", **settings), tmp / "model")
    assert "rows, which it does not have" in refused(model, "--set-config", change)


@pytest.mark.parametrize(
    "settings",
    [
        ["rope_theta=5", 'rope_scaling={"rope_type": "linear", "factor": 2}'],
        [f"rope_parameters.{it}" for it in ["rope_theta=5", 'rope_type="linear"', "factor=2"]],
    ],
)
def test_positions_can_be_stretched(llama, settings):
    out = converted(llama, *(f"--set-config={it}" for it in settings))
    assert_loads_as(
        out, tiny(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 5})
    )


def test_a_setting_after_like_is_checked_too(llama):
    assert "32 rows" in refused(llama, "--like", llama, "--set-config", "intermediate_size=32")


def test_a_setting_is_never_lost(llama):
    setting = ["--set-config", "rms_norm_eps=0.5"]
    for earlier in [setting, ["--set-config", 'model_type="mistral"']]:
        assert "after --like" in refused(llama, *earlier, "--like", llama)
    assert "no config to change" in refused(llama, *setting, "--layers", "0", out="one.safetensors")
    assert config_of(converted(llama, "--like", llama, *setting))["rms_norm_eps"] == 0.5


def test_a_setting_that_an_edit_does_not_read_is_not_lost(tmp, llama):
    query = "base_model.model.model.layers.0.self_attn.q_proj"
    width = config_of(llama)["hidden_size"]
    shapes = {"A": (1, width), "B": (width, 1)}
    write(tmp / "lora/adapter_config.json", b'{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    factors = {f"{query}.lora_{name}.weight": torch.ones(it) for name, it in shapes.items()}
    save_file(factors, tmp / "lora/adapter_model.safetensors")
    quantized = converted(llama, "--quantize", "fp8-dynamic")
    for source, *edit in [(llama, "--lora", tmp / "lora"), (quantized, "--dequantize", "bf16")]:
        said = refused(source, "--set-config", "rms_norm_eps=0.5", *edit, out="one.safetensors")
        assert "no config to change" in said
        run("convert", source, tmp / "one.safetensors", "--force", *edit)


def test_a_cast_in_a_mount_corrects_the_config_though_no_tensor_changes(llama):
    change_config(llama, dtype="bfloat16")
    assert json.loads(run("cat", llama, "as/f32/model/config.json").stdout)["dtype"] == "float32"


def test_a_new_model_can_be_allowed_to_mismatch(tmp, llama):
    run("create", tmp / "out", tmp / "mnt", "--allow", "mismatch")
    shutil.copy(change_config(llama, num_hidden_layers=9) / "config.json", tmp / "mnt/companions")
    shutil.copy(llama / "model.safetensors", tmp / "mnt/staging")
    (tmp / "mnt/companions/new.json").touch()
    assert "is empty" in run("unmount", tmp / "mnt", code=1).stderr
    (tmp / "mnt/companions/new.json").unlink()
    run("unmount", tmp / "mnt")
    assert contents(tmp / "out") == contents(llama)


def test_one_file_can_hold_any_part(llama):
    run("convert", llama, llama.parent / "part.safetensors", "--select", LAST)


def test_every_way_out_has_the_same_check(tmp, llama, mount):
    point = mount(llama, "--drop", LAST)
    for folder in point / "model", point / "as/f16/model":
        assert os.listdir(folder) == ["problems.txt"]
        assert "--layers" in (folder / "problems.txt").read_text()
    assert (point / "tensors/lm_head.weight").read_bytes()
    assert "no layer 3" in run("cat", llama, "model/config.json", "--drop", LAST, code=1).stderr
    assert (mount(llama, "--drop", LAST, "--allow=mismatch") / "model/config.json").exists()
    with pytest.raises(safetfs.SafetensorError, match="no layer 3"):
        safetfs.Checkpoint(llama).drop(LAST).save(tmp / "saved")
    safetfs.Checkpoint(llama).drop(LAST).save(tmp / "saved", allow="mismatch")

    point = mount(llama, "--output", tmp / "out")
    for file in (point / "staging").glob(LAST):
        file.unlink()
    assert "no layer 3" in (point / "preview/problems.txt").read_text()
    assert "no layer 3" in run("unmount", point, code=1).stderr
    change_config(point / "companions", num_hidden_layers=3)
    run("unmount", point)
    oracle = tiny()
    del oracle.model.layers[3]
    assert_loads_as(tmp / "out", oracle)


def test_what_the_source_has_wrong_is_reported_and_blocks_nothing(llama):
    change_config(llama, num_hidden_layers=5, vocab_size=33)
    said = run("check", llama, code=1).stderr
    assert "no layer 4" in said
    assert "vocab_size as 33" in said
    converted(llama, "--cast", "bf16")
    assert "no layer 3" in refused(llama, "--drop", LAST)


def test_a_layer_that_predicts_further_tokens_is_no_fault(llama):
    def with_prediction(tensors):
        last = {k.replace(".3.", ".4."): v.clone() for k, v in tensors.items() if ".3." in k}
        return tensors | last | {"model.layers.4.eh_proj.weight": torch.ones(2, 2)}

    run("check", rewrite(llama, with_prediction))
    out = converted(llama, "--layers", "0,3")
    assert "model.layers.2.eh_proj.weight" in load_file(out / "model.safetensors")
    assert "have 4 layers" in refused(llama, "--set-config", "num_hidden_layers=3")


def test_experts_and_labels_are_counted(tmp):
    mixture = saved(tiny("Qwen3MoeForCausalLM", **EXPERTS), tmp / "mixture")
    assert "is for 3" in refused(mixture, "--drop", "*.layers.1.mlp.experts.3.*")
    classifier = saved(tiny("LlamaForSequenceClassification", num_labels=3), tmp / "classifier")
    assert "is for 3" in refused(classifier, "--unset-config", "id2label")


@pytest.mark.parametrize("config", [{"model_type": "own"}, {"_class_name": "Own"}])
def test_an_unknown_architecture_is_held_to_what_its_source_shows(llama, config):
    change_config(llama, without=["model_type", "architectures"], **config)
    assert "no layer 3" in refused(llama, "--drop", LAST)
    assert "vocab_size as 9" in refused(llama, "--set-config", "vocab_size=9")
    change_config(llama, without=["num_hidden_layers"], sizes=[2, 2])
    assert '"model.layers.3" is gone' in refused(llama, "--drop", LAST)


@pytest.mark.parametrize(
    "edits",
    [
        ["--select", "*.weight"],
        ["--rename", "weight_scale_inv", "gain"],
        ["--rename", r"up_proj(\.weight)$", "up$1"],
    ],
)
def test_a_weight_is_not_parted_from_its_scale(fp8, edits):
    assert "parted from their scales" in refused(fp8, *edits, out="o.safetensors")


def test_a_quantized_model_keeps_its_settings(fp8):
    assert "does not say" in refused(fp8, "--unset-config", "quantization_config")
    with pytest.raises(safetfs.SafetensorError, match="parted"):
        safetfs.Checkpoint(fp8).select("*.weight").load()
    assert "quantization_config" not in config_of(converted(fp8, "--dequantize", "f32"))


def test_a_tensor_that_the_index_lists_has_to_be_there_unless_it_is_tied(tmp):
    model = tiny(tie_word_embeddings=True)
    folder = saved(model, tmp / "model", max_shard_size="8kB")
    index = config_of(folder, "model.safetensors.index.json")
    shard = index["weight_map"]["model.norm.weight"]

    def listing(name):
        weight_map = index["weight_map"] | {name: shard}
        return change_config(folder, name="model.safetensors.index.json", weight_map=weight_map)

    assert_loads_as(converted(listing("lm_head.weight")), model)
    assert '"model.lost"' in refused(listing("model.lost"))
    with (
        pytest.warns(safetfs.CheckpointWarning),
        pytest.raises(safetfs.SafetensorError, match="lost"),
    ):
        safetfs.load_state_dict(folder)
    run("convert", folder, tmp / "dropped", "--drop", "model.lost")


def test_companions_are_neither_lost_nor_stale(llama):
    torch.save({"weight": torch.ones(1, 16)}, llama / "sparse_linear.pt")
    torch.save(tiny().state_dict(), llama / "backup.pt")
    torch.save({"state": torch.ones(2)}, llama / "optimizer.pt")
    (llama / "speech_tokenizer").mkdir()
    save_file({"w": torch.ones(2)}, llama / "speech_tokenizer/model.safetensors")
    torch.save({"w": torch.ones(2)}, llama / "model_head.pt")
    saved(tiny(), llama / "best", max_shard_size="8kB")
    (llama / "SHA256SUMS").write_text("0  model.safetensors\n")
    out = converted(llama, "--cast", "bf16")
    weights = {str(it.relative_to(out)) for it in out.rglob("*") if it.suffix != ".json"}
    needed = {"sparse_linear.pt", "speech_tokenizer", "speech_tokenizer/model.safetensors"}
    assert weights == {"model.safetensors", "model_head.pt", "best", *needed}
    file = llama / "model.safetensors"
    assert "config.json would stay" in refused(file, "--cast", "bf16", out=file.name)
    (llama / "tokenizer.json").symlink_to("gone")
    assert "tokenizer.json" in refused(llama)


def test_an_adapter_is_not_lost_split_or_applied_twice(tmp, llama, mount):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    trained = peft.get_peft_model(tiny(), config)
    adapter = saved(trained, tmp / "adapter")
    assert "will not look for" in refused(adapter, "--max-shard-size=64B")
    point = mount(llama, "--lora", adapter, "--output", tmp / "staged")
    shutil.copy(adapter / "adapter_model.safetensors", point / "companions")
    assert "merged already" in run("unmount", point, code=1).stderr
    run("unmount", point, "--discard")
    shutil.copytree(adapter, llama, dirs_exist_ok=True)
    assert "has an adapter" in refused(llama, out="one.safetensors")
    assert "has an adapter" in refused(saved(tiny(), tmp / "other"), "--blend", llama)
    assert "adapter" in refused(llama, "--layers", "1-3")
    assert_loads_as(converted(llama, "--lora", adapter), trained, type(tiny()))


def test_a_folder_gets_the_file_name_that_its_loader_looks_for(tmp, mount):
    model = tiny()
    model.config.save_pretrained(tmp / "run")
    torch.save({"state_dict": model.state_dict()}, tmp / "run/last.ckpt")
    edit = "--rename", r"^state_dict\.", ""
    assert_loads_as(converted(tmp / "run", *edit), model)
    assert_loads_as(mount(tmp / "run", *edit) / "model", model)


def test_a_distributed_checkpoint_reads_its_renamed_tensors(tmp):
    from torch.distributed import checkpoint

    writer = checkpoint.HuggingFaceStorageWriter(str(tmp / "in"))
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save({"old": torch.ones(2)}, storage_writer=writer)
    out = converted(tmp / "in", "--rename", "old", "new")
    state = {"new": torch.zeros(2)}
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load(state, storage_reader=checkpoint.HuggingFaceStorageReader(str(out)))
    assert state["new"].tolist() == [1, 1]


def test_an_overflow_fails_everywhere_unless_allowed(tmp, mount):
    source = tmp / "m.safetensors"
    save_file({"w": torch.tensor([1.0, 70000.0])}, source)
    half = safetfs.Checkpoint(source).cast("f16")
    for read in half.load, half["w"].numpy, lambda: safetfs.load_state_dict(source, dtype="f16"):
        with pytest.raises(safetfs.SafetensorError, match="infinite"):
            read()
    assert half.load(allow="non-finite")["w"].tolist() == [1, float("inf")]
    with pytest.raises(safetfs.SafetensorError, match="infinite"):
        half.save(tmp / "out")
    assert safetfs.load_state_dict(source, dtype="f16", allow=["non-finite"])["w"][1].isinf()
    point = mount(source)
    assert (point / "as/f16/slices/w/0.txt").read_text().strip() == "1.00000000e+00"
    with pytest.raises(OSError, match="Input/output"):
        (point / "as/f16/tensors/w").read_bytes()
    assert (mount(source, "-o", "allow=non-finite") / "as/f16/tensors/w").read_bytes()[
        2:
    ] == b"\0\x7c"
    point = mount(source, "--cast", "f16", "--output", tmp / "o.safetensors")
    assert "infinite" in run("unmount", point, code=1).stderr


def test_a_missing_path_that_looks_like_a_name_on_the_hub(tmp):
    assert "hf://org/name" in run("info", "org/name", code=1, cwd=tmp).stderr
    (tmp / "org").mkdir()
    assert "hf://" not in run("info", "org/name", code=1, cwd=tmp).stderr
    assert json.loads(run("check", "org/name", "--json", code=1, cwd=tmp).stdout)["error"]
