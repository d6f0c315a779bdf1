"""What is private or no part of the model stays out of an output, and stays in its own folder."""

import json
import os
import shutil
from pathlib import Path

import numpy
import pytest
import safetensors.numpy
from support import (
    EXAMPLE,
    QUANTIZED,
    build,
    contents,
    metadata_of,
    run,
    shell,
    status,
    write,
)

SECRET = "dummy-secret"
FLOATS = {"l.weight": ("F32", [2, 2], bytes(16))}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {str(it.relative_to(folder)): it.stat().st_mode & 0o777 for it in folder.rglob("*")}


def adapter(folder):
    folder.mkdir(parents=True, exist_ok=True)
    factors = {"A": numpy.ones((1, 2), "f4"), "B": numpy.ones((2, 1), "f4")}
    tensors = {f"base_model.model.l.lora_{key}.weight": value for key, value in factors.items()}
    write(folder / "adapter_model.safetensors", safetensors.numpy.save(tensors))
    write(folder / "adapter_config.json", b'{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    return folder


@pytest.mark.parametrize("way", ["convert", "mount"])
def test_a_copy_has_the_modes_that_cp_gives(tmp, mount, way):
    source = write(tmp / "in/model.safetensors", build(FLOATS)).parent
    for name in ("config.json", "public", "group", "private/inside"):
        write(source / name, b'{"dtype": "float32"}')
    shell("chmod 600 model.* config.json; chmod 640 group; chmod 700 private; chmod 750 .", source)
    shell("cp -r in copy", tmp)
    if way == "convert":
        run("convert", source, tmp / "out", "--cast", "bf16")
    else:
        point = mount(source, "--output", tmp / "out")
        shell("printf %016d 1 >staging/l.weight; echo '{}' >companions/config.json", point)
        shell("sed -i s/32/16/ companions/group", point)
        run("unmount", point)
    assert modes(tmp / "out") == modes(tmp / "copy")
    assert modes(tmp)["out"] == 0o750


def test_a_file_is_as_private_as_the_most_private_of_its_sources(tmp):
    public = write(tmp / "public.safetensors", build(FLOATS))
    private = write(tmp / "parts/private.safetensors", build(FLOATS))
    private.chmod(0o600)
    public.chmod(0o444)
    run("convert", public, tmp / "out.safetensors")
    run("convert", public, tmp / "blend.safetensors", "--blend", private)
    run("pack", private.parent, tmp / "packed.safetensors")
    found = [modes(tmp)[f"{name}.safetensors"] for name in ("out", "blend", "packed")]
    assert found == [0o644, 0o600, 0o600]


def trained(tmp):
    folder = write(tmp / "run/model.safetensors", build(FLOATS)).parent
    for name in ("wandb/run-1/files/args.json", "runs/a/b", "events.out.tfevents.1", "../data/x"):
        write(folder / name, SECRET.encode())
    write(adapter(folder / "checkpoint-500") / "trainer_state.json", SECRET.encode())
    write(folder / "docs/card.md", b"card")
    write(tmp / "blob", b"{}")
    shell(
        "ln -s ../data .; ln -s wandb/run-1 latest; ln -s docs same; ln -s ../blob c.json", folder
    )
    return folder


def test_logs_checkpoints_and_outside_folders_are_left_out_and_named(tmp, mount):
    source = trained(tmp)
    said = run("convert", source, tmp / "out").stderr
    expected = {"model.safetensors", "c.json", "docs", "docs/card.md", "same", "same/card.md"}
    assert modes(tmp / "out").keys() == modes(mount(source) / "model").keys() == expected
    assert all(f'"{name}"' in said for name in ("checkpoint-500", "data", "latest", "runs"))


def test_a_part_of_the_model_may_be_a_link_to_a_folder_outside(tmp):
    write(tmp / "in/unet/diffusion_pytorch_model.safetensors", build(FLOATS))
    write(tmp / "in/model_index.json", b'{"unet": ["a", "b"], "tokenizer": ["a", "b"]}')
    (tmp / "in/tokenizer").symlink_to(write(tmp / "base/vocab.txt", b"words").parent)
    run("convert", tmp / "in", tmp / "out")
    assert (tmp / "out/tokenizer/vocab.txt").read_bytes() == b"words"


@pytest.mark.parametrize("name", ["checkpoint-500", "adapters/mine"])
def test_a_merge_in_place_removes_nothing(tmp, name):
    folder = trained(tmp)
    adapter(folder / "adapters/mine")
    before, words = modes(tmp), ("convert", folder, folder, "--lora", folder / name, "--json")
    report = json.loads(run(*words, "--dry-run").stdout)
    assert (report["removed_files"], report["changes"]["companions"]) == ([], [])
    run(*words)
    assert {name: mode for name, mode in modes(tmp).items() if name[0] != "."} == before
    assert contents(folder / "model.safetensors")["l.weight"][2] == numpy.ones(4, "f4").tobytes()


def test_an_adapter_that_a_component_s_loader_would_find_is_not_merged_in_place(tmp):
    folder = write(tmp / "in/model_index.json", b'{"text_encoder": ["a", "b"]}').parent
    write(folder / "text_encoder/model.safetensors", build(FLOATS))
    words = ("convert", folder, folder, "--lora", adapter(folder / "text_encoder"))
    assert "which an edit mixes in" in run(*words, code=1).stderr


def test_a_file_is_not_merged_in_place_beside_its_adapter(tmp):
    file = write(adapter(tmp / "m") / "model.safetensors", build(FLOATS))
    said = run("convert", file, file, "--lora", tmp / "m", code=1).stderr
    assert "adapter_config.json would stay" in said
    assert contents(file) == FLOATS


def test_dequantizing_in_place_keeps_the_old_settings_under_another_name(tmp):
    folder = shutil.copytree(QUANTIZED / "gptq-4bit", tmp / "model")
    write(folder / "quantize_config.json", b'{"bits": 4}')
    words = ("convert", folder, folder, "--dequantize", "f32")
    assert f"delete   {folder}/quantize_config.json" in run(*words, "--dry-run").stdout
    assert "quantize_config.json.bak" in run(*words).stderr
    assert (folder / "quantize_config.json.bak").read_bytes() == b'{"bits": 4}'
    assert not (folder / "quantize_config.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["zip", "legacy", "distributed"])
def test_a_pickle_s_plain_values_obey_select_and_drop(tmp, form):
    import torch
    import torch.distributed.checkpoint

    saved = {"state_dict": {"w": torch.ones(2)}, "epoch": 3, "hyper_parameters": {"key": SECRET}}
    source, out = tmp / "last.ckpt", tmp / "out.safetensors"
    if form == "distributed":
        torch.distributed.checkpoint.save(saved, checkpoint_id=source, no_dist=True)
    else:
        torch.save(saved, source, _use_new_zipfile_serialization=form == "zip")
    for edits, expected in [
        (["--select", "state_dict.*", "--rename", r"^state_dict\.", ""], {}),
        (["--select", "state_dict.*", "--select", "epoch"], {"epoch": "3"}),
        (["--drop", "hyper_parameters.*"], {"epoch": "3"}),
        (["--set-metadata", "epoch=4", "--select", "*.w"], {"epoch": "4"}),
    ]:
        run("convert", source, out, "--force", *edits)
        assert metadata_of(out) == {"format": "pt"} | expected


def test_select_leaves_the_metadata_of_safetensors_alone(tmp):
    source = write(tmp / "in.safetensors", build({"a": b"a", "b": b"b"}, {"license": "mit"}))
    run("convert", source, tmp / "out.safetensors", "--select", "a")
    assert metadata_of(tmp / "out.safetensors") == {"license": "mit"}


@pytest.mark.parametrize("way", ["command", "python"])
def test_a_daemon_s_command_line_has_no_password(tmp, web, mount, way):
    import safetfs

    write(tmp / "served/m.safetensors", EXAMPLE.read_bytes())
    url = f"{web.url.replace('//', f'//me:{SECRET}@')}/m.safetensors?signature={SECRET}"

    def words_of(point):
        assert contents(point / "model") == contents(EXAMPLE)
        return Path(f"/proc/{status(point)['pid']}/cmdline").read_text()

    if way == "python":
        with safetfs.mount(url, mount_point=tmp / "mnt") as point:
            assert SECRET not in words_of(point)
    else:
        words = words_of(mount(url, f"--blend={url}", "--only", "embed.*"))
        assert (SECRET in words, words.count(f"{web.url}/m.safetensors")) == (False, 2)


@pytest.mark.parametrize("option", ["--lora", "--blend"])
def test_mount_options_reach_an_adapter_or_a_blend(tmp, hub, mount, monkeypatch, option):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    source = write(tmp / "m.safetensors", build(FLOATS))
    other = tmp / "hub/org/other/main"
    adapter(other) if option == "--lora" else write(other / "model.safetensors", build(FLOATS))
    point = mount(source, option, "hf://org/other", "-o", f"anonymous,cache={tmp}/mine")
    assert len(contents(point / "model")) == 1
    sent = ["authorization" in request.headers for request in hub.take()]
    assert set(sent) == {False}
    assert ((tmp / "mine").exists(), (tmp / "cache").exists()) == (True, False)


def test_new_shards_in_place_are_as_private_as_the_most_private_old_one(tmp):
    write(tmp / "m/model-00001-of-00002.safetensors", build({"a": b"a"})).chmod(0o644)
    write(tmp / "m/model-00002-of-00002.safetensors", build({"b": b"b"})).chmod(0o600)
    run("convert", tmp / "m", tmp / "m", "--max-shard-size=1GB")
    assert (tmp / "m/model.safetensors").stat().st_mode & 0o777 == 0o600


def test_an_unknown_mount_option_is_named_without_its_password(tmp):
    option = "blend=http://user:secret@127.0.0.1:1/m"
    assert "secret" not in run("mount", tmp, tmp / "mnt", "-o", option, code=2).stderr
