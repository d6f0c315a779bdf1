"""`map`, `rename` with a function, and `diff`."""

import json
import pickle
import threading

import numpy as np
import pytest
import safetfs
import torch
from safetensors.numpy import load_file, save_file
from support import EXAMPLE, contents, python, run
from support.folders import config_of
from support.models import assert_loads_as, saved, tiny

MODEL = safetfs.Checkpoint(EXAMPLE)


def doubled(_, array):
    return array * 2


def test_map_runs_once_for_each_tensor_on_the_callers_thread(tmp):
    arrays = {
        f"t{n}": np.full(size, n, np.float32) for n, size in enumerate([5 << 20, 3, 9 << 20] * 2)
    }
    save_file(arrays | {"other": np.ones(2)}, tmp / "model.safetensors")
    calls = []

    def function(name, array):
        calls.append((name, threading.get_ident()))
        array += 1
        return array

    mapped = safetfs.Checkpoint(tmp / "model.safetensors").map(function, only="t*")
    assert calls == []
    mapped.save(tmp / "out.safetensors")
    expected = {name: array + 1 for name, array in arrays.items()} | {"other": np.ones(2)}
    np.testing.assert_equal(load_file(tmp / "out.safetensors"), expected)
    np.testing.assert_equal(dict(mapped.load("np")), expected)
    assert sorted(calls) == sorted(2 * [(name, threading.get_ident()) for name in arrays])
    # Each of these is needed for every row, and they are more than the cache first holds.
    wide = safetfs.stack([mapped["t0"], mapped["t3"], mapped["t2"][: 5 << 20]], axis=1)
    assert wide.numpy()[-1].tolist() == [1, 4, 3]
    assert len(calls) < 24


@pytest.mark.linux
def test_map_holds_one_tensor_at_a_time(tmp):
    script = """
    import sys, numpy, safetfs
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
    model = safetfs.Checkpoint().assign({str(n): safetfs.zeros(10 << 20) for n in range(10)})
    before = peak()
    model.map(lambda name, array: array + 1).save(sys.argv[1])
    print(peak() - before)
    """
    assert int(python(script, tmp / "out.safetensors")) < 3 * 40


def test_what_goes_wrong_in_a_map_reaches_the_caller_and_writes_nothing(tmp):
    def fails(name, array):
        raise KeyError(name)

    def saving(function, **options):
        MODEL.map(function, only="embed.weight").save(tmp / "out.safetensors", **options)

    with pytest.raises(KeyError, match=r'while mapping "embed\.weight"'):
        saving(fails)
    with pytest.raises(TypeError, match="gave None"):
        saving(lambda name, array: None)
    for wrong in [lambda name, array: array.T, lambda name, array: array.astype(int)]:
        with pytest.raises(safetfs.SafetensorError, match="keeps each shape and dtype"):
            saving(wrong)
    with pytest.raises(safetfs.SafetensorError, match="would become infinite or NaN"):
        saving(lambda name, array: array * np.nan)
    assert not [path for path in tmp.iterdir() if "out" in path.name]
    saving(lambda name, array: array * np.nan, allow="non-finite")
    with pytest.raises(safetfs.SafetensorError, match="no tensor"):
        MODEL.map(doubled, only="nothing*")


def test_a_map_pickles_with_its_function_and_cannot_be_mounted():
    mapped = MODEL.map(doubled, only="embed.*").map(doubled, only="embed.*", framework="pt")
    expected = MODEL["embed.weight"].numpy() * 4
    for copy in [mapped, pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(mapped))))]:
        assert np.array_equal(copy["embed.weight"], expected)
        assert np.array_equal(pickle.loads(pickle.dumps(copy["embed.weight"].T)), expected.T)
    with pytest.raises(safetfs.SafetensorError, match="holds a map"), mapped.mount():
        pass


def test_a_random_function_never_gives_a_mixture_of_two_draws(tmp):
    model = safetfs.Checkpoint().assign({"w": np.ones((512, 2048)), "g": np.ones(2048)})
    noisy = model.map(lambda name, array: array + np.random.rand(*array.shape), only="g")
    noisy.assign({"w": noisy["w"] * noisy["g"]}).save(tmp / "out.safetensors")
    found = load_file(tmp / "out.safetensors")
    assert (found["w"] == found["g"]).all()
    noisy = model.map(lambda name, array: array + np.random.rand(*array.shape))
    noisy.save(tmp / "out.safetensors", force=True)
    with pytest.raises(safetfs.SafetensorError, match="other values"):
        noisy.load("np")


def test_map_does_not_take_codes_for_weights():
    codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
    model = safetfs.Checkpoint().assign({"a.weight": codes, "a.weight_scale": torch.ones(1)})
    with pytest.raises(safetfs.SafetensorError, match="dequantize"):
        model.map(doubled)
    with pytest.raises(safetfs.SafetensorError, match="dequantize"):
        model.map(doubled, only="*weight*")
    assert model.map(doubled, only="*scale")["a.weight_scale"].numpy() == [2]


@pytest.mark.slow
@pytest.mark.parametrize("only", ["*", "lm_head.weight", "model.*"])
def test_map_keeps_the_companions_and_unties_what_it_parts(tmp, only):
    model = tiny(tie_word_embeddings=True)
    (saved(model, tmp / "model") / "tokenizer.json").write_text("{}")
    safetfs.Checkpoint(tmp / "model").map(doubled, only=only).save(tmp / "out")
    oracle = tiny(tie_word_embeddings=False)
    start = only.rstrip("*")
    oracle.load_state_dict(
        {n: t * (1 + n.startswith(start)) for n, t in model.state_dict().items()}
    )
    assert_loads_as(tmp / "out", oracle)
    assert config_of(tmp / "out")["tie_word_embeddings"] == (only == "*")
    assert (tmp / "out/tokenizer.json").exists()


def test_rename_takes_a_function(tmp):
    swapped = {"a": "b", "b": "a"}
    save_file({"a": np.ones(1), "b": np.zeros(1)}, tmp / "model.safetensors", {"tied": "a"})
    model = safetfs.Checkpoint(tmp / "model.safetensors")
    renamed = pickle.loads(pickle.dumps(model.rename(lambda name: swapped.get(name, name.upper()))))
    assert (renamed["b"].numpy(), renamed.metadata) == ([1], {"TIED": "b"})
    with pytest.raises(safetfs.SafetensorError, match='would both be named "c"'):
        model.rename(lambda name: "c")
    with pytest.raises(TypeError, match="gave None"):
        model.rename(swapped.get)
    with pytest.raises(TypeError, match="its replacement"):
        model.rename("a")


def test_diff_gives_the_commands_report(tmp):
    edited = MODEL.map(doubled, only="embed.weight").rename("layers", "blocks")
    edited.save(tmp / "out.safetensors")
    assert contents(tmp / "out.safetensors") != contents(EXAMPLE)
    report = json.loads(run("diff", EXAMPLE, tmp / "out.safetensors", "--json", code=1).stdout)
    assert safetfs.diff(EXAMPLE, edited) == safetfs.diff(MODEL, tmp / "out.safetensors") == report
    assert [pair["name"] for pair in report["changed"]] == ["embed.weight"]
    assert safetfs.diff(MODEL, edited, only="embed.*", rtol=1)["same"]
    assert not safetfs.diff(MODEL, edited, only="embed.*", rtol=0.9)["same"]
