"""Long chains of edits and slices. The expected values come from NumPy, one step at a time."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import safetfs
from support import bytes_read, run, write
from support.containers import refusal

LIMIT = 500
NAME = "l.weight"


def saved(path, tensors):
    return write(path, safetensors.numpy.save(tensors))


def weight(columns=6, odd=0.0):
    values = np.random.default_rng(0).random((4, columns), "f4") + 1
    values[0, 1] = odd
    return values


def adapter(folder, shape, is_dora=False, is_transposed=False):
    """It adds 1/64 to every value. As DoRA, it then gives each row or column the length 1."""
    rows, columns = shape[::-1] if is_transposed else shape
    tensors = {
        "A.weight": np.full((1, columns), 1 / 64, "f4"),
        "B.weight": np.ones((rows, 1), "f4"),
    }
    tensors |= {"magnitude_vector": np.ones(rows, "f4")} if is_dora else {}
    named = {f"base_model.model.l.lora_{name}": value for name, value in tensors.items()}
    saved(folder / "adapter_model.safetensors", named)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "use_dora": is_dora}
    config["fan_in_fan_out"] = is_transposed
    write(folder / "adapter_config.json", json.dumps(config).encode())
    return folder


def normalized(values, axis):
    return (values / np.linalg.norm(values.astype("f8"), axis=axis, keepdims=True)).astype("f4")


def steps(kind, tmp, values):
    """The first checkpoint, an edit, and what that does to an array."""
    base = safetfs.Checkpoint(saved(tmp / "base.safetensors", {NAME: values}))
    merged = adapter(tmp / "adapter", values.shape, kind != "lora", kind == "dora of columns")
    other = {"F32": "f64", "F64": "f32"}
    return base, *{
        "cast": (lambda it: it.cast(other[it[NAME].dtype]), lambda it: it),
        "blend": (lambda it: it.blend(base, 0.25), lambda it: 0.75 * it + 0.25 * values),
        "replacing blend": (lambda it: it.blend(base, 1.0), lambda it: values),
        "lora": (lambda it: it.lora(merged), lambda it: it + 1 / 64),
        "dora": (lambda it: it.lora(merged), lambda it: normalized(it + 1 / 64, 1)),
        "dora of columns": (lambda it: it.lora(merged), lambda it: normalized(it + 1 / 64, 0)),
        "slice": (lambda it: it.assign({NAME: it[NAME][::-1]}), lambda it: it[::-1]),
    }[kind]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "kind", ["cast", "blend", "replacing blend", "lora", "dora", "dora of columns", "slice"]
)
def test_the_longest_chain_fits_half_a_stack_and_a_longer_is_refused(tmp, kind):
    # DoRA would spread an infinity over its row or column, which is refused.
    expected = weight(odd=0.0 if "dora" in kind else -np.inf)
    chain, edit, change = steps(kind, tmp, expected)
    for _ in range(LIMIT):
        chain, expected = edit(chain), change(expected)
    with pytest.raises(safetfs.SafetensorError, match=r"(?s)more than 500 edits.*hint: save"):
        edit(chain)
    last = [chain]
    del chain
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(lambda: last.pop()[NAME][:].numpy()).result()
    finally:
        threading.stack_size(usual)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.linux
@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["blend", "lora", "dora"])
def test_each_edit_reads_its_inputs_once(tmp, kind, odd):
    """The rows are long, so that a batch could end within one. Casts have batches of their own."""
    values, count = weight(50_001, odd), 8
    chain, edit, _ = steps(kind, tmp, values)
    for _ in range(count):
        chain = edit(chain).cast("f64").cast("f32")
    before = bytes_read()
    chain.load("np", allow="non-finite" if kind == "dora" else ())
    inputs = {"blend": count * values.nbytes}.get(kind, count * values[0].nbytes)
    assert bytes_read() - before < 1.1 * (values.nbytes + inputs)


@pytest.mark.parametrize("kind", ["blend", "replacing blend", "lora", "dora", "dora of columns"])
def test_only_new_infinities_are_overflows(tmp, kind):
    """DoRA spreads a NaN over its row or column. A blend takes one from the other checkpoint."""
    chain, edit, change = steps(kind, tmp, weight(odd=np.nan))
    if "dora" not in kind:
        edit(edit(chain)).save(tmp / "quiet.safetensors")
    if kind != "lora":
        start = chain.assign({NAME: weight()}) if "blend" in kind else chain
        out = tmp / "out.safetensors"
        with pytest.raises(safetfs.SafetensorError, match="would become infinite or NaN"):
            edit(start).save(out)
        assert not out.exists()
        edit(start).save(out, allow="non-finite")
        np.testing.assert_allclose(
            safetensors.numpy.load_file(out)[NAME], change(start[NAME].numpy()), rtol=1e-5
        )


def test_an_overflow_in_a_tensor_that_is_taken_can_be_allowed(tmp):
    base, edit, change = steps("dora", tmp, weight(odd=np.nan))
    taken, out = base.take(edit(base), only=NAME), tmp / "out.safetensors"
    with pytest.raises(safetfs.SafetensorError, match="would become infinite or NaN"):
        taken.save(out)
    taken.save(out, allow="non-finite")
    expected = change(weight(odd=np.nan))
    np.testing.assert_allclose(safetensors.numpy.load_file(out)[NAME], expected, rtol=1e-5)


def test_an_input_that_is_used_twice_counts_twice(tmp):
    chain = safetfs.Checkpoint(saved(tmp / "base.safetensors", {NAME: weight()}))
    for _ in range(8):
        chain = chain.blend(chain)
    np.testing.assert_equal(chain[NAME].numpy(), weight())
    with pytest.raises(safetfs.SafetensorError, match="more than 500"):
        chain.blend(chain)


def test_slices_of_slices(tmp):
    tensor = safetfs.Checkpoint(saved(tmp / "base.safetensors", {NAME: weight()}))[NAME]
    for _ in range(LIMIT):
        tensor = tensor[::-1]
    np.testing.assert_equal(tensor[1].numpy(), weight()[1])
    with pytest.raises(safetfs.SafetensorError, match="more than 500"):
        tensor[::-1][::-1]


def test_one_blend_of_thousands(tmp):
    base = safetfs.Checkpoint(saved(tmp / "base.safetensors", {NAME: weight()}))
    base.blend([base] * 30_000).save(tmp / "out.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp / "out.safetensors")[NAME], weight())


def test_in_a_mount(tmp, mount):
    source, pair = saved(tmp / "m", {"w": weight()}), ["--cast", "f64", "--cast", "f32"]
    assert "more than 500 edits" in refusal("mount", source, tmp / "refused", *pair * 1500)
    root = mount(source, *pair * (LIMIT // 2))
    np.testing.assert_equal(np.load(root / "slices/w/::-1.npy"), weight()[::-1])
    # The cast of as/ is an edit like the others.
    with pytest.raises(OSError, match="Input/output error"):
        np.load(root / "as/f16/slices/w/::-1.npy")
    run("unmount", root)
    root = mount(source, *(pair * (LIMIT // 2))[:-2])
    np.testing.assert_equal(np.load(root / "as/f16/slices/w/::-1.npy"), weight()[::-1].astype("f2"))
    run("unmount", root)
