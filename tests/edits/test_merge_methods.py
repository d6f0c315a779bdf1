"""--method: its options, and what must hold of any merge. tests/compressors has mergekit."""

import json
import pickle

import numpy as np
import pytest
import safetfs
import torch
from safetensors.numpy import save_file
from support import contents, run
from support.folders import converted, refused
from support.models import assert_loads_as, saved, tiny, tuned, wide

METHODS = ["slerp", "ties", "dare-ties", "dare-linear", "model-stock"]


def checkpoint(**tensors):
    return safetfs.Checkpoint().assign(tensors)


def merged(base, others, method, **settings):
    others = others[:1] if method == "slerp" else others
    density = {} if method in ("slerp", "model-stock") else {"density": 0.4}
    return base.blend(others, method=method, **density | settings)


def normal(seed, shape=(700, 900)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("method", METHODS)
def test_any_range_has_the_same_bytes(tmp, method):
    base, *others = (checkpoint(w=normal(0) + normal(seed)).cast("bf16") for seed in (1, 2, 3))
    merged(base, others, method).save(tmp / "out.safetensors")
    whole = safetfs.Checkpoint(tmp / "out.safetensors")["w"].numpy()
    for index in np.s_[699:], np.s_[5:300:7, 11:], np.s_[::-1, 3]:
        again = pickle.loads(pickle.dumps(merged(base, others, method)))
        assert again["w"][index].numpy().tobytes() == whole[index].tobytes()


def test_dare_drops_independently_and_restores_the_norm():
    zeros, values = np.zeros((700, 900), np.float32), normal(1)
    base, other = checkpoint(a=zeros, b=zeros), checkpoint(a=values, b=values)

    def kept(name, seed, others=(other,)):
        result = base.blend(others, method="dare-linear", density=0.3, seed=seed)[name].numpy()
        assert np.abs(result).sum() == pytest.approx(np.abs(values).sum() / len(others), rel=1e-5)
        return result != 0

    mask = kept("a", 0)
    assert mask.mean() == pytest.approx(0.3, abs=0.003)
    assert mask.mean(0).std() == pytest.approx((0.21 / 700) ** 0.5, rel=0.1)
    neighbours = [np.roll(mask, 1, 0), np.roll(mask, 1, 1)]
    for another in kept("b", 0), kept("a", 1), kept("a", 0, (base, other)), *neighbours:
        assert (mask & another).mean() == pytest.approx(0.09, abs=0.002)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_what_no_one_changed_stays_and_nan_is_refused(method, dtype):
    same = {
        "mask": np.array([0, -np.inf], dtype),
        "zeros": np.zeros(3, dtype),
        "empty": np.zeros(0),
    }
    same |= {"frozen": normal(0, 50).astype(dtype), "scalar": np.array(0.1, dtype)}
    base = checkpoint(**same)
    for name, found in merged(base, [base, base], method).items():
        np.testing.assert_array_equal(found.numpy(), same[name])
    broken = base.assign(
        {"frozen": np.where(np.arange(50) == 7, np.nan, same["frozen"]).astype(dtype)}
    )
    with pytest.raises(safetfs.SafetensorError, match="infinite or NaN"):
        merged(base, [broken, base], method)["frozen"].numpy()


def test_what_follows_the_method_holds_for_all(tmp):
    for seed, name in enumerate("abc"):
        save_file({"w": normal(seed, 99), "left": normal(seed, 9)}, tmp / f"{name}.sft")

    def result(options, code=0):
        words = ["convert", "a.sft", "out.sft", "--force", *options.split()]
        said = run(*words, cwd=tmp, code=code).stderr
        return said if code else contents(tmp / "out.sft")

    own = "--weight 0.7 --density 0.5 --except left"
    shared = result(f"--blend b.sft --blend c.sft --method dare_ties --seed 4 {own}")
    assert shared == result(f"--blend b.sft {own} --blend c.sft {own} --method dare-ties --seed 4")
    assert shared["left"] == contents(tmp / "a.sft")["left"]
    assert result("--blend b.sft --method linear") == result("--blend b.sft")
    for options, said in {
        "--method ties": "after the --blends",
        "--blend b.sft --seed 1": "after the --blends",
        "--blend b.sft --method tise": '"ties"',
        "--blend b.sft --only w --method slerp --only left": "both before and after",
        "--blend b.sft --density 0.5": "no density",
        "--blend b.sft --method ties --density 50": "at most 1",
        "--blend b.sft --method ties --seed 1": "no seed",
        "--blend b.sft --blend c.sft --density 0.5 --method ties": "some have none",
        "--blend b.sft --blend c.sft --method slerp": "one other",
        "--blend b.sft --method model-stock": "two fine-tunes",
        "--blend b.sft --blend c.sft --method model-stock --weight 1": "own weights",
    }.items():
        assert said in result(options, 2)


@pytest.mark.slow
def test_tied_copies_stay_tied_and_a_quantized_other_is_dequantized(tmp):
    base = wide(tie_word_embeddings=True)
    saved(base, tmp / "base")
    (tmp / "base/model.safetensors").unlink()
    torch.save(base.state_dict(), tmp / "base/pytorch_model.bin")
    run("convert", saved(tuned(base, 1), tmp / "tuned"), tmp / "small", "--quantize", "w4a16")
    run("convert", tmp / "small", tmp / "plain", "--dequantize", "f32")
    method = ["--method", "dare-ties", "--density", "0.5"]
    run("convert", tmp / "base", tmp / "expected", "--blend", tmp / "plain", *method)
    found = contents(converted(tmp / "base", "--blend", tmp / "small", *method))
    assert found == contents(tmp / "expected")
    embedding = found["model.embed_tokens.weight"]
    assert found.get("lm_head.weight", embedding) == embedding


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_gguf_is_merged_under_the_bases_names(tmp, name):
    from support.llama_cpp.models import made, make

    base = make(name, tmp / "base", torch.float32)
    run("convert", tmp / "base", tmp / "tuned")
    saved(tuned(base, 1), tmp / "tuned")
    small = made(tmp / "tuned", "q8_0")
    run("convert", small, tmp / "plain", "--dequantize", "f32", "--like", tmp / "base")
    out = converted(tmp / "base", "--blend", small, "--weight", "1")
    assert_loads_as(out, type(base).from_pretrained(tmp / "plain"))


@pytest.mark.slow
def test_other_vocabularies(tmp):
    def with_tokens(name, tokens, **settings):
        folder = saved(tiny(seed=len(tokens), **settings), tmp / name)
        vocabulary = {token: number for number, token in enumerate(tokens)}
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
        return folder

    base = with_tokens("base", "abc")
    for other in with_tokens("larger", "abcd", vocab_size=33), with_tokens("moved", "acb"):
        blend = ["--blend", other, "--method", "slerp"]
        assert "the vocabularies differ" in refused(base, *blend)
        cure = ["--except", "*embed_tokens*", "--except", "lm_head*"]
        run("convert", base, other.with_suffix(".out"), *blend, *cure)
    converted(base, "--blend", with_tokens("renamed", "abx"))
