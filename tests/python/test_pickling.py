"""A `Checkpoint` as its plan: pickled, sent to another process, or mounted."""

import copy
import json
import os
import pickle
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import safetfs
from support import EXAMPLE, build, mounts_under, python, write
from support.remote import FILE, one_file

GRID = np.arange(24, dtype="f4").reshape(4, 6)
DOWN, UP = np.ones((2, 6), "f4"), np.arange(8, dtype="f4").reshape(4, 2)
LARGE = np.arange(100_000, dtype="f4")


def save(path, **tensors):
    return write(path, safetensors.numpy.save(tensors))


def values(checkpoint):
    return {name: tensor.numpy() for name, tensor in checkpoint.items()}


@pytest.fixture
def edited(tmp, monkeypatch):
    """A checkpoint that every kind of step has gone into, and the values that it should have."""
    save(tmp / "base/model.safetensors", **{"a.weight": GRID, "b": -GRID, "gone": GRID})
    write(tmp / "base/config.json", b'{"dtype": "float32"}')
    write(tmp / "base/vocab.txt", b"a")
    save(tmp / "other.safetensors", **{"a.weight": 3 * GRID, "b": GRID})
    factors = {"base_model.model.a.lora_A.weight": DOWN, "base_model.model.a.lora_B.weight": UP}
    save(tmp / "adapter/adapter_model.safetensors", **factors)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    write(tmp / "adapter/adapter_config.json", json.dumps(config).encode())
    with monkeypatch.context() as patch:
        patch.chdir(tmp)
        other = safetfs.Checkpoint("other.safetensors")
        model = safetfs.Checkpoint("base").drop("gone").blend("other.safetensors")
        model = model.lora("adapter", 0.25).blend(other.rename("^b$", "b"), 0.5, only="b")
    picked = {"rows": other["b"][[3, 0], ::-2], "small": UP, "large": LARGE}
    model = model.assign(picked).rename(r"^(b)$", r"\1ias").cast("f64").with_metadata({"k": "v"})
    expected = {"a.weight": 2 * GRID + UP @ DOWN / 2, "bias": GRID / 2}
    return model, expected | {"rows": GRID[[3, 0], ::-2], "small": UP, "large": LARGE}


def test_a_pickle_gives_the_same_checkpoint_in_another_process(edited, tmp):
    model, expected = edited
    write(tmp / "pickle", pickle.dumps(pickle.loads(pickle.dumps(model))))
    script = """
        import pickle, sys
        pickle.load(open(sys.argv[1], "rb")).save(sys.argv[2])
    """
    python(script, tmp / "pickle", tmp / "out", cwd="/")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp / "out/model.safetensors"), expected)
    assert json.loads((tmp / "out/config.json").read_text()) == {"dtype": "float64"}
    assert safetfs.Checkpoint(tmp / "out").metadata == {"k": "v"}
    part = pickle.loads(pickle.dumps(model["a.weight"][1:, [0, 5]]))
    np.testing.assert_equal(part.numpy(), expected["a.weight"][1:, [0, 5]])


@pytest.mark.linux
def test_it_mounts(edited, tmp):
    model, expected = edited
    with model.mount(tmp / "mnt") as root:
        read = subprocess.check_output(["cat", root / "model/model.safetensors"])
        np.testing.assert_equal(safetensors.numpy.load(read), expected)
        assert json.loads((root / "model/config.json").read_text()) == {"dtype": "float64"}
    assert not mounts_under(tmp)
    with safetfs.Checkpoint().assign({"w": GRID}).mount() as root:
        assert (root / "tensors/w").read_bytes() == GRID.tobytes()
    assert not root.exists()


@pytest.mark.parametrize("keeps_time", [False, True])
@pytest.mark.parametrize(
    "name", ["base/model.safetensors", "other.safetensors", "adapter/adapter_model.safetensors"]
)
def test_a_pickle_is_pinned_to_its_files(edited, tmp, name, keeps_time):
    saved, before = pickle.dumps(edited[0]), (tmp / name).stat()
    write(tmp / "new", (tmp / name).read_bytes()[:-24] + bytes(24)).replace(tmp / name)
    if keeps_time:
        os.utime(tmp / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(safetfs.SafetensorError, match="has changed since the checkpoint was"):
        len(pickle.loads(saved))


@pytest.mark.parametrize(
    "name", ["adapter/adapter_config.json", "base/config.json", "base/vocab.txt"]
)
def test_a_pickle_is_pinned_to_configs_and_not_to_logs(edited, tmp, name):
    saved = pickle.dumps(edited[0])
    write(tmp / "base/eval_results.json", b"{}")
    assert len(pickle.loads(saved)) == len(edited[1])
    write(tmp / "new", (tmp / name).read_bytes() + b" ").replace(tmp / name)
    # An error in unpickling itself would make a process pool hang.
    unpickled = pickle.loads(saved)
    with pytest.raises(safetfs.SafetensorError, match="has changed since the checkpoint was"):
        unpickled.save(tmp / "out")


@pytest.mark.linux
def test_many_tensors_share_their_checkpoint(tmp):
    source = save(tmp / "m.safetensors", **{str(number): GRID + number for number in range(100)})
    model = safetfs.Checkpoint(source).assign({"large": LARGE})
    saved = pickle.dumps({name: tensor[1] for name, tensor in model.items()})
    assert len(saved) < 1.5 * LARGE.nbytes
    before, rows = len(os.listdir("/proc/self/fd")), pickle.loads(saved)
    np.testing.assert_equal(values(rows), {name: each[1] for name, each in values(model).items()})
    assert len(os.listdir("/proc/self/fd")) <= before + 1


def test_a_pickle_has_no_weights_and_no_secrets(web):
    expected = one_file(web.folder, mebibytes=1)
    url = web.url.replace("://", "://me:hunter2@") + f"/{FILE}?signature=swordfish"
    saved = pickle.dumps(safetfs.Checkpoint(url).blend(url))
    assert (b"hunter2" in saved, b"swordfish" in saved, len(saved) < 2000) == (False, False, True)
    np.testing.assert_equal(pickle.loads(saved)["w"].numpy(), expected)


def test_arrays_that_were_replaced_are_not_kept():
    model = safetfs.Checkpoint()
    for step in range(20):
        model = model.assign({"w": LARGE + step}).with_metadata({"step": str(step)})
    for _ in range(2):
        saved = pickle.dumps(model)
        assert len(saved) < 1.1 * LARGE.nbytes
        model = pickle.loads(saved)
    np.testing.assert_equal(values(model), {"w": LARGE + 19})


def test_a_long_plan_grows_no_faster_than_its_steps():
    model = safetfs.Checkpoint().assign({"w": GRID})
    for _ in range(101):
        model = model.assign({"w": model["w"][::-1]})
    for _ in range(30_000):
        model = model.with_metadata({"k": "v"})
    np.testing.assert_equal(values(pickle.loads(pickle.dumps(model))), {"w": GRID[::-1]})


def test_packed_values_are_picked_again(tmp):
    source = write(tmp / "m.safetensors", build({"w": ("F4", [4, 2], bytes([1, 2, 3, 4]))}))
    picked = safetfs.Checkpoint().assign({"w": safetfs.Checkpoint(source)["w"][[3, 1]]})
    pickle.loads(pickle.dumps(picked)).save(tmp / "out.safetensors")
    assert (tmp / "out.safetensors").read_bytes()[-2:] == bytes([4, 2])


def test_one_from_an_open_file_can_be_copied_and_not_pickled():
    with open(EXAMPLE, "rb") as file:
        model = safetfs.Checkpoint(file).drop("step")
    assert list(copy.copy(model)) == list(copy.deepcopy(model)) == list(model)
    with pytest.raises(TypeError, match="names and patterns are strings"):
        model.assign({1: GRID})
    with pytest.raises(safetfs.SafetensorError, match="open the checkpoint by its path"):
        pickle.dumps(model)


@pytest.mark.parametrize(
    "name", ["tekken.json", "params.json", "additional_chat_templates/a.jinja"]
)
def test_a_pickle_is_pinned_to_all_that_a_loader_reads(tmp, name):
    write(tmp / "model/model.safetensors", EXAMPLE.read_bytes())
    write(tmp / "model" / name, b"{}")
    saved = pickle.dumps(safetfs.Checkpoint(tmp / "model").drop("step"))
    write(tmp / "model" / name, b"{ }")
    with pytest.raises(safetfs.SafetensorError, match="has changed since the checkpoint was"):
        pickle.loads(saved).save(tmp / "out")
