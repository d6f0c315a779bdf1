"""The files that real FSDP ranks saved, as verl saves them."""

import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, contents, metadata_of, run, shell
from support.containers import assert_same, loaded, refusal
from support.models import logits
from support.ranks import TINY, fsdp, llama
from transformers import LlamaForCausalLM

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    shell(f"PYTHONPATH={ROOT}/tests {sys.executable} -m support.ranks.fsdp {folder}")
    return folder


@pytest.fixture
def actor(saved, tmp):
    return shutil.copytree(saved / "ranks3", tmp / "step/actor")


def file_of(folder, rank, kind="model"):
    return next(folder.glob(f"{kind}_world_size_*_rank_{rank}.pt"))


def test_each_mesh_gives_the_model_that_was_sharded(saved, tmp):
    for name in ["ranks1", "ranks2", "ranks3", "hybrid", "tensor-parallel"]:
        model = llama(TINY | {"intermediate_size": 14} if name == "tensor-parallel" else TINY)
        assert "warning" not in run("convert", saved / name, tmp / name).stderr
        assert {it.name for it in (tmp / name).iterdir()} == {"config.json", "model.safetensors"}
        assert_same(load_file(tmp / name / "model.safetensors"), model.state_dict())
        found, report = LlamaForCausalLM.from_pretrained(tmp / name, output_loading_info=True)
        assert not report["missing_keys"]
        assert torch.equal(logits(found), logits(model))


def test_placements_on_two_axes_and_sharded_tensors(saved, tmp, mount):
    matrices = fsdp.matrices()
    run("convert", saved / "placements", tmp / "out.safetensors")
    assert_same(load_file(tmp / "out.safetensors"), {f"model.{n}": t for n, t in matrices.items()})
    assert metadata_of(tmp / "out.safetensors") == {"format": "pt", "step": "7"}
    part = np.load(mount(saved / "placements") / "slices/model.grid/3:7,::-2.npy")
    assert np.array_equal(part, matrices["grid"].numpy()[3:7, ::-2])
    for ranks in [1, 2, 3]:
        assert_same(loaded(saved / f"sharded-tensor{ranks}"), {"rows": matrices["rows"]})


def test_every_way_to_name_the_ranks_gives_the_same(saved, actor, tmp, bucket):
    def converted(*sources):
        run("convert", *sources, tmp / "out.safetensors", "--force")
        return contents(tmp / "out.safetensors")

    expected = converted(actor)
    torch.save({"generator": torch.get_rng_state()}, actor.parent / "data.pt")
    assert converted(actor.parent) == expected
    assert converted(*(file_of(actor, rank) for rank in [2, 0, 1])) == expected
    assert converted(file_of(saved / "ranks1", 0)) == expected
    shutil.copytree(actor, bucket.folder / "models/actor")
    assert converted("s3://models/actor") == expected
    for rank in range(3):
        file_of(actor, rank).rename(actor / f"weights-rank{rank}.pth")
    assert converted(actor) == expected
    (actor / "weights-rank2.pth").unlink()
    assert "a rank is missing" in refusal("info", actor)
    shutil.copytree(saved / "ranks2", actor.parent / "critic")
    assert '"actor", "critic"' in refusal("info", actor.parent)


def test_one_rank_alone_and_a_missing_rank(actor):
    said = refusal("info", file_of(actor, 1))
    assert "only one rank's piece" in said
    assert "give the folder" in said
    file_of(actor, 2).unlink()
    assert "lack rank 2, of 3" in refusal("info", actor)
    shutil.copy(file_of(actor, 0), actor / "model_world_size_3_rank_2.pt")
    assert "lacks the piece" in refusal("info", actor)


def test_ranks_of_different_steps(saved, actor, tmp):
    for kind in ["model", "extra_state"]:
        shutil.copy(file_of(saved / "ranks3-later", 1, kind), actor)
    assert 'different steps: "lr_scheduler.last_epoch"' in refusal("info", actor)
    shutil.copy(file_of(saved / "ranks2", 0), actor)
    assert "several saves" in refusal("info", actor)


def test_a_save_that_stopped_in_a_ranks_extra_state(actor, tmp):
    file = file_of(actor, 1, "extra_state")
    file.write_bytes(file.read_bytes()[:100])
    assert "different steps" in refusal("convert", actor, tmp / "out")


def test_replicas_have_to_agree(saved, tmp):
    folder = shutil.copytree(saved / "hybrid", tmp / "hybrid")
    shutil.copy(file_of(saved / "hybrid-later", 3), folder)
    assert "should be replicas" in refusal("info", folder)
    for rank in range(2):
        state = {"weight": torch.ones(3), "running_mean": torch.full([3], rank)}
        torch.save(state, tmp / f"model_world_size_2_rank_{rank}.pt")
    out = tmp / "hybrid/out.safetensors"
    assert 'disagree on tensors that each has whole: "running_mean"' in refusal("convert", tmp, out)
    run("convert", tmp, out, "--allow", "mismatch")
    assert load_file(out)["running_mean"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("name", "cause"), [("partial2", "Partial"), ("strided2", "strips")])
def test_a_placement_that_cannot_be_joined(saved, name, cause):
    said = refusal("info", saved / name)
    assert cause in said
    assert "full_state_dict" in said


def test_a_damaged_piece(actor, tmp):
    file = file_of(actor, 0)
    values = llama(TINY).model.layers[1].mlp.up_proj.weight[0].detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))
    assert "does not match its checksum" in refusal("convert", actor, tmp / "out")


def test_a_folder_that_would_not_load_is_refused(saved, actor, tmp):
    def save_with(rename):
        for rank in range(3):
            state = {rename(name): it for name, it in llama(TINY).state_dict().items()}
            state.pop(None, None)
            torch.save(state, file_of(actor, rank))

    save_with(lambda name: f"policy.{name}")
    assert "would not find its layers" in refusal("convert", actor, tmp / "out")
    run("convert", saved / "ranks2", tmp / "base")
    run("convert", actor, tmp / "out", "--like", tmp / "base")
    assert contents(tmp / "out") == contents(tmp / "base")
    save_with(lambda name: name.replace(".mlp.", "._orig_mod.mlp."))
    run("convert", actor, tmp / "compiled")
    assert contents(tmp / "compiled") == contents(tmp / "base")
    save_with(lambda name: name.replace("q_proj", "q_proj.base_layer"))
    assert "adapter that is not merged" in refusal("convert", actor, tmp / "other")
    save_with(lambda name: None if "layers.0" in name else name)
    assert "no layer 0" in refusal("convert", actor, tmp / "other")
