"""Checkpoints that torch.distributed saved from four ranks."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import safetfs
import torch
from safetensors.torch import load_file, save_file
from support import info, metadata_of, run, save_distributed, shell
from support.containers import assert_same, flattened, loaded, refusal

pytestmark = pytest.mark.slow

EXPECTED = flattened({"model": save_distributed.state()})
FORMS = ["distcp", "per_rank", "inside", "safetensors"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    shell(f"GLOO_SOCKET_IFNAME=lo {sys.executable} {save_distributed.__file__} {folder}")
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_convert_consolidates_it(saved, tmp, mount, form):
    assert "warning" not in run("convert", saved / form, tmp / "out").stderr
    assert [path.name for path in (tmp / "out").iterdir()] == ["model.safetensors"]
    assert_same(load_file(tmp / "out/model.safetensors"), EXPECTED)
    values = {} if form == "safetensors" else {"progress.step": "7", "progress.name": "run"}
    assert metadata_of(tmp / "out/model.safetensors") == {"format": "pt"} | values
    mounted = mount(saved / form)
    for name in ["model.rows", "model.columns", "model.grid"]:
        part = np.load(mounted / f"slices/{name}/140:160,::-3.npy")
        assert np.array_equal(part, EXPECTED[name].numpy()[140:160, ::-3])
    assert "does not write" in refusal("convert", saved / form, saved / form)


@pytest.mark.parametrize("form", FORMS)
def test_from_a_bucket(saved, bucket, form):
    shutil.copytree(saved / form, bucket.folder / "models/step")
    assert_same(loaded("s3://models/step"), EXPECTED)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_damaged_piece(saved, bucket, tmp, is_remote):
    folder = shutil.copytree(saved / "distcp", bucket.folder / "models/step")
    file, values = folder / "__0_0.distcp", EXPECTED["model.columns"][1, :9].numpy().tobytes()
    assert file.read_bytes().count(values) == 1
    file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))
    source = "s3://models/step" if is_remote else folder
    assert "does not match its checksum" in refusal("convert", source, tmp / "out")
    assert not (tmp / "out").exists()


def test_the_ranks_files_given_one_by_one(saved, tmp):
    files = sorted((saved / "safetensors").glob("*.safetensors"))
    run("convert", *files, tmp / "out.safetensors")
    assert_same(load_file(tmp / "out.safetensors"), EXPECTED)
    assert "two pieces" in refusal("info", *files, files[0])
    assert info(files[1])["tensors"]["model.grid"]["shape"] == [151, 515]
    assert "only one rank's pieces" in run("info", files[1]).stderr


def test_other_torch_files_do_not_hide_it(saved, tmp):
    torch.save({"rng": torch.ones(3)}, shutil.copytree(saved / "distcp", tmp / "in") / "meta.pt")
    assert_same(loaded(tmp / "in"), EXPECTED)


def test_ranks_that_saved_different_values_under_one_name(saved, tmp):
    said = refusal("convert", saved / "own", tmp / "out")
    assert re.search(r'lack tensors that cannot be read.*: "own"\n', said)
    assert 'the first counts: "rank"' in said


def test_a_missing_piece_is_named(saved, tmp):
    for form in ["distcp", "per_rank", "safetensors"]:
        shutil.copytree(saved / form, tmp / form)
    data = tmp / "distcp/__2_0.distcp"
    assert "give its folder" in refusal("info", data)
    data.write_bytes(data.read_bytes()[:-10])
    assert "__2_0.distcp is truncated: 10 bytes missing" in refusal("info", data.parent)
    data.unlink()
    assert 'missing "__2_0.distcp", which has a piece of "model.' in refusal("info", data.parent)
    (data.parent / ".metadata").unlink()
    assert "no .metadata" in refusal("info", data.parent)
    (tmp / "per_rank/__3.metadata").unlink()
    assert "lacks the piece [" in refusal("info", tmp / "per_rank")
    next((tmp / "safetensors").glob("shard-00002-*")).unlink()
    assert "lacks the piece [" in refusal("info", tmp / "safetensors")


def save_ranks(folder, whole, ranks):
    """As DCP saves the rows of `whole` in its safetensors form."""
    folder.mkdir()
    for rank in range(ranks):
        pieces = {name: it.chunk(ranks)[rank].clone() for name, it in whole.items()}
        starts = {name: [rank * len(it.chunk(ranks)[0]), 0] for name, it in whole.items()}
        listed = json.dumps({name: {"saved_offsets": it} for name, it in starts.items()})
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(pieces, folder / name, {"DCP_SHARDING_INFO": listed})
    return folder


def test_ranks_that_do_not_say_how_many_they_are(tmp):
    def converts(folder, *options):
        shutil.rmtree(tmp / "out", ignore_errors=True)
        done = run("convert", folder, tmp / "out", *options, code=None)
        assert done.returncode == 0 or "ranks" in done.stderr
        return done.returncode == 0

    assert converts(save_ranks(tmp / "uneven", {"w": torch.ones(11, 2)}, 3))
    even = save_ranks(tmp / "even", {"lm_head.weight": torch.ones(12, 2)}, 3)
    assert [converts(even, *it) for it in [[], ["--ranks=4"], ["--ranks=3"]]] == [0, 0, 1]
    assert safetfs.Checkpoint(even, ranks=3).load()["lm_head.weight"].shape == (12, 2)
    with pytest.raises(safetfs.SafetensorError, match="--ranks 3"):
        safetfs.load_state_dict(even)
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": 12}
    (even / "config.json").write_text(json.dumps(config))
    assert converts(even)
    for last in [3, 2]:
        next(even.glob(f"shard-{last:05}-*")).unlink()
        assert not converts(even)


def test_a_part_of_the_ranks_is_never_taken_for_the_model(tmp):
    ranks = save_ranks(tmp / "ranks", {"w": torch.ones(12, 2)}, 3)
    first, out = min(ranks.iterdir()), tmp / "out.safetensors"
    assert "--ranks" in refusal("convert", first, out)
    assert "--ranks is 3" in refusal("convert", first, out, "--ranks=3")
    run("convert", first, tmp / "alone.safetensors", "--ranks=1")
    save_file({"more": torch.ones(1)}, tmp / "more.safetensors")
    assert "--ranks" in refusal("convert", ranks, tmp / "more.safetensors", out)
    assert "--ranks is 4" in refusal("convert", ranks, tmp / "more.safetensors", out, "--ranks=4")
    (tmp / "above").mkdir()
    ranks.rename(tmp / "above/step")
    run("convert", tmp / "above", out, "--ranks=3")
    assert load_file(out)["w"].shape == (12, 2)


@pytest.mark.parametrize("corner", [[], [0, 0, 0]])
def test_an_empty_piece_with_a_corner_of_another_length(tmp, corner):
    ranks = save_ranks(tmp / "ranks", {"w": torch.ones(4, 2)}, 2)
    listed = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": corner}})}
    save_file(
        {"w": torch.ones(0, 2)}, ranks / min(ranks.iterdir()).name.replace("1", "3", 1), listed
    )
    assert info(ranks)["tensors"]["w"]["shape"] == [4, 2]


def test_adapters_that_are_named_by_rank_are_no_ranks(tmp):
    (tmp / "model/loras").mkdir(parents=True)
    for name in ["a.pt", "b.pt", "loras/style_rank8.pt"]:
        torch.save({"w": torch.ones(2)}, tmp / "model" / name)
    assert "ambiguous" in refusal("convert", tmp / "model", tmp / "out.safetensors")


def test_a_file_of_placeholders_is_no_model(tmp):
    save_file({"a.weight": torch.ones(0)}, tmp / "model.safetensors")
    assert "ZeRO-3" in refusal("convert", tmp / "model.safetensors", tmp / "out.safetensors")


def test_a_source_named_as_a_map_of_scales_is_not_ignored(tmp):
    torch.save({"a": torch.ones(2)}, tmp / "m.pt")
    torch.save({"b": torch.ones(2)}, tmp / "m_map.pt")
    assert set(info(tmp / "m.pt", tmp / "m_map.pt")["tensors"]) == {"a", "b"}
