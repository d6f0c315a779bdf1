"""What real DeepSpeed saved. `scripts/make-zero` makes the fixture."""

import shutil

import pytest
import safetfs
import torch
from safetensors.torch import load_file, save_file
from support import bytes_read, contents, run, write
from support.containers import assert_same, loaded, refusal
from support.ranks.zero import CASES, FIXTURE


@pytest.fixture
def saved(tmp):
    shutil.unpack_archive(FIXTURE, tmp / "saved", filter="data")
    return tmp / "saved"


@pytest.mark.parametrize("case", CASES)
def test_the_masters_with_frozen_weights_buffers_and_ties(saved, tmp, case):
    run("convert", saved / case, tmp / "out")
    assert {it.name for it in (tmp / "out").iterdir()} == {"config.json", "model.safetensors"}
    found = load_file(tmp / "out/model.safetensors")
    trained = load_file(saved / f"{case}.trained.safetensors")
    assert_same({name: it.to(trained[name].dtype) for name, it in found.items()}, trained)
    assert found["lm_head.weight"].dtype == torch.float32
    if case != "stage1-f32-sums":
        merged = load_file(saved / f"{case}.zero_to_fp32.safetensors")
        # For stage 1, DeepSpeed's own merger loses the frozen weight.
        assert len(found) - len(merged) == case.startswith("stage1")
        assert_same({name: found[name] for name in merged}, merged)


def test_every_way_to_name_the_ranks_gives_the_same(saved, tmp, bucket):
    def converted(*sources):
        run("convert", *sources, tmp / "out.safetensors", "--force")
        return contents(tmp / "out.safetensors")

    folder = shutil.copytree(saved / "stage3-ranks3", tmp / "run/checkpoint-2")
    expected = converted(folder)
    assert converted(folder / "global_step2") == expected != converted(folder / "global_step1")
    assert converted(folder.parent) == expected
    assert converted(*sorted((folder / "global_step2").iterdir(), reverse=True)) == expected
    shutil.copytree(folder, bucket.folder / "models/run")
    assert converted("s3://models/run") == expected
    (folder / "latest").write_bytes(b"\xef\xbb\xbfglobal_step2\r\n")
    assert converted(folder) == expected
    save_file({"x": torch.ones(1)}, write(tmp / "run/final/model.safetensors", b""))
    assert '"checkpoint-2", "final"' in refusal("info", folder.parent)
    save_file({"lm_head.weight": torch.zeros(0)}, folder / "model.safetensors")
    assert converted(folder) == expected
    (folder / "model.safetensors").unlink()
    (folder / "latest").write_text("global_step3")
    assert '"global_step3", which is no folder' in refusal("info", folder)
    (folder / "latest").unlink()
    assert '"global_step1", "global_step2"' in refusal("info", folder)


def test_what_only_looks_like_a_model(saved, tmp):
    folder = saved / "stage3-ranks2"
    save_file({"q.lora_A.weight": torch.zeros(0)}, folder / "adapter_model.safetensors")
    assert "are empty" in refusal("convert", folder, tmp / "out")
    torch.save({"w": torch.ones(2)}, write(tmp / "other/best.pt", b""))
    (tmp / "other/latest").symlink_to("best.pt")
    assert list(loaded(tmp / "other")) == ["w"]


def test_frozen_parameters_that_were_not_saved(saved, tmp):
    folder = saved / "stage2-frozen-left-out"
    assert "--take" in refusal("convert", folder, tmp / "out")
    run("convert", saved / "stage2-ranks2", tmp / "base")
    run("convert", folder, tmp / "out", "--take", tmp / "base")
    assert contents(tmp / "out") == contents(tmp / "base")


def test_one_rank_alone(saved, tmp):
    step = saved / "stage3-ranks2/global_step2"
    said = refusal("info", step / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert "placeholders" in said
    assert "give its folder" in said
    optimizer = step / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    assert "only one rank's share" in refusal("convert", optimizer, tmp / "out")
    # The model file of an earlier stage has whole weights, though rounded.
    whole = saved / "stage2-ranks3/global_step2/mp_rank_00_model_states.pt"
    assert loaded(whole)["module.lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("case", CASES)
def test_any_file_missing_or_from_another_step_is_refused(saved, case):
    for file in sorted((saved / case / "global_step2").iterdir()):
        own = file.read_bytes()
        file.unlink()
        rank = file.name.split("rank_")[1][0]
        assert f"lack rank {rank}, of" in refusal("info", saved / case)
        shutil.copy(saved / case / "global_step1" / file.name, file)
        if "zero" in file.name:
            assert "different steps" in refusal("info", saved / case)
        file.write_bytes(own)


def test_files_that_do_not_belong_together(saved):
    step = saved / "stage3-ranks2/global_step2"
    last = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(step / last, step / last.replace("rank_1", "rank_2"))
    assert "more files" in refusal("info", step)
    (step / last.replace("rank_1", "rank_2")).rename(step / last.replace("rank_00", "rank_01"))
    assert "tensor or pipeline parallelism" in refusal("info", step)
    (step / last.replace("rank_00", "rank_01")).unlink()
    shutil.copy(saved / "stage3-ranks3/global_step2" / f"bf16_{last}", step / last)
    refusal("info", step)


@pytest.mark.linux
def test_moments_are_not_read_and_one_weight_costs_only_its_size(tmp):
    shapes = {"small": torch.Size([4]), "large": torch.Size([1 << 20])}
    for rank in range(2):
        flat = torch.full([2 + (1 << 19)], float(rank))
        state = {"partition_count": 2, "fp32_flat_groups": [flat], "moments": torch.ones(1 << 22)}
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": state}, tmp / f"{name}_optim_states.pt")
        torch.save({"module": {}, "param_shapes": [shapes]}, tmp / f"{name}_model_states.pt")
    safetfs.zeros(1).numpy()
    before = bytes_read()
    model = safetfs.Checkpoint(tmp)
    assert model["small"].numpy().tolist() == [0, 0, 1, 1]
    assert bytes_read() - before < 1 << 20
    model.save(tmp / "out")
    assert bytes_read() - before < 5 << 20
