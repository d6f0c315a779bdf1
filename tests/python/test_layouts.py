"""Rearranging lazy tensors and computing with them, beside NumPy."""

import operator
import pickle
import random

import ml_dtypes
import numpy as np
import pytest
import safetfs
import torch
from safetensors.numpy import load_file, save_file
from support import bytes_read

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
DTYPES = ["float16", "float32", "float64", "int32", "int64"]


def stored(tmp, **arrays):
    save_file(arrays, tmp / "model.safetensors")
    return safetfs.Checkpoint(tmp / "model.safetensors")


def assert_equal(lazy, array):
    found = lazy.numpy()
    assert (found.dtype, found.shape, lazy.shape) == (array.dtype, array.shape, array.shape)
    assert found.tobytes() == array.tobytes()


def random_index(chance, shape):
    def item(size):
        if size and chance.random() < 0.15:
            return chance.randrange(-size, size)
        ends = [chance.choice([None, None, chance.randint(-size, size)]) for _ in range(2)]
        return slice(*ends, chance.choice([None, None, 2, -1, -3]))

    return (*map(item, shape), ...)


def random_step(chance, lazy, array):
    """One operation on each of the two."""
    axis = chance.randrange(-array.ndim, array.ndim) if array.ndim else None
    kind = chance.choice(["permute", "reshape", "index", "split", "join", "astype", "compute"])
    if kind == "permute":
        order = chance.sample(range(array.ndim), array.ndim)
        return chance.choice([(lazy.T, array.T), (lazy.permute(*order), array.transpose(order))])
    if kind == "reshape" and array.size:
        first = chance.choice([n for n in range(1, 9) if array.size % n == 0])
        shape = chance.choice([(first, -1), (-1, 1, first), (-1,)])
        return lazy.reshape(*shape), array.reshape(shape)
    if kind == "split" and array.ndim:
        size = array.shape[axis]
        parts = chance.choice([n for n in range(1, 5) if size % n == 0])
        sections = chance.choice([parts, sorted(chance.choices(range(size + 2), k=2))])
        both = zip(lazy.split(sections, axis), np.split(array, sections, axis), strict=True)
        return chance.choice(list(both))
    if kind == "join" and array.ndim and array.size < 5000:
        zeros = safetfs.zeros(array.shape, array.dtype), np.zeros_like(array)
        parts = chance.choices([(lazy, array), (lazy[::-1], array[::-1]), zeros], k=3)
        ours, theirs = chance.choice([(safetfs.concat, np.concat), (safetfs.stack, np.stack)])
        return ours([it[0] for it in parts], axis), theirs([it[1] for it in parts], axis)
    if kind == "astype":
        dtype = chance.choice(DTYPES)
        return lazy.astype(dtype), array.astype(dtype)
    if kind == "compute" and array.ndim and array.size:
        number = chance.choice([3, -2, 0.75])
        last = (0,) * (array.ndim - 1)
        others = [(number, number), (lazy[last], array[last]), (lazy[..., :1], array[..., :1])]
        others += [(lazy.astype("f32")[::-1], array.astype("float32")[::-1])]
        operands = chance.sample([(lazy, array), chance.choice(others)], 2)
        apply = chance.choice(OPERATORS)
        return tuple(apply(*each) for each in zip(*operands, strict=True))
    index = random_index(chance, array.shape)
    return lazy[index], array[index]


def random_chain(seed, lazy, array):
    chance = random.Random(seed)
    for _ in range(chance.randint(1, 7)):
        with np.errstate(all="ignore"):
            new = random_step(chance, lazy, array)
        # What overflows is an error here, and is tested below.
        if np.all(np.abs(new[1]) < 30_000):
            lazy, array = new[0], np.asarray(new[1])
    return lazy, array


@pytest.mark.parametrize("storage", ["local", "remote", "torch", "deflated"])
def test_random_compositions_and_their_slices(tmp, web, storage):
    array = np.random.default_rng(0).normal(0, 9, (4, 6, 10)).astype(np.float32)
    model = stored(tmp, x=array)
    if storage == "remote":
        web.folder.mkdir()
        model.save(web.folder / "model.safetensors")
        model = safetfs.Checkpoint(f"{web.url}/model.safetensors")
    elif storage == "torch":
        torch.save({"x": torch.from_numpy(np.asfortranarray(array))}, tmp / "model.pt")
        model = safetfs.Checkpoint(tmp / "model.pt")
    elif storage == "deflated":
        np.savez_compressed(tmp / "model.npz", x=array)
        model = safetfs.Checkpoint(tmp / "model.npz")
    seeds = [f"{storage}{number}" for number in range(400)]
    results = {seed: random_chain(seed, model["x"], array) for seed in seeds}
    for seed, (lazy, expected) in results.items():
        assert_equal(lazy, expected)
        index = random_index(random.Random(seed), expected.shape)
        assert_equal(lazy[index], expected[index])
    ported = model.assign({seed: lazy for seed, (lazy, _) in results.items()})
    pickle.loads(pickle.dumps(ported)).save(tmp / "out.safetensors")
    found = load_file(tmp / "out.safetensors")
    assert [seed for seed in seeds if found[seed].tobytes() != results[seed][1].tobytes()] == []


@pytest.mark.linux
def test_large_tensors_are_read_only_when_saved_or_mounted(tmp):
    array = np.random.default_rng(0).normal(size=(1500, 3 * 1100)).astype(np.float32)
    model = stored(tmp, x=array)
    before = bytes_read()
    q, k, v = model["x"].T.split(3)
    made = {"q": q, "qk": safetfs.concat([q, k]), "kv": safetfs.concat([k, v], 1) * 2}
    made["heads"] = v.reshape(11, 2, 50, -1).transpose(1, 2).reshape(v.shape)
    ported = model.assign(made).drop("x")
    assert bytes_read() - before < 1 << 20
    q, k, v = np.split(array.T, 3)
    expected = {"q": q, "qk": np.concat([q, k]), "kv": np.concat([k, v], 1) * 2}
    expected["heads"] = v.reshape(11, 2, 50, -1).swapaxes(1, 2).reshape(v.shape)
    ported.save(tmp / "out.safetensors")
    with ported.mount() as root:
        for found in map(load_file, [tmp / "out.safetensors", root / "model/model.safetensors"]):
            np.testing.assert_equal(found, expected)


@pytest.mark.linux
def test_transposes_of_reshaped_transposes_read_the_source_once(tmp):
    array = np.arange(12 << 20, dtype=np.float32).reshape(4096, -1)
    lazy = stored(tmp, x=array)["x"]
    before = bytes_read()
    assert_equal(*(it.T.reshape(2048, -1).T.reshape(1024, -1).T for it in (lazy, array)))
    assert bytes_read() - before < 4 * array.nbytes


def test_a_function_of_a_large_transpose_runs_once(tmp):
    array, calls = np.arange(12 << 20, dtype=np.float32).reshape(4096, -1), []
    model = safetfs.Checkpoint().assign({"x": stored(tmp, x=array)["x"].T})
    mapped = model.map(lambda name, values: calls.append(name) or values + 1)
    assert_equal(mapped["x"].T, array + 1)
    assert calls == ["x"]


def test_transpose_swaps_two_axes_or_takes_an_order(tmp):
    array = np.arange(24).reshape(2, 3, 4)
    lazy = stored(tmp, x=array)["x"]
    assert_equal(lazy.transpose(0, -1), array.swapaxes(0, -1))
    assert_equal(lazy[0].transpose(0, 1), array[0].T)
    assert_equal(lazy[0].transpose((0, 1)), array[0])
    assert_equal(lazy.transpose(1, 2, 0), array.transpose(1, 2, 0))
    assert_equal(lazy.transpose(), array.T)


def test_half_floats_keep_their_dtype_and_round_once(tmp):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    lazy = safetfs.Checkpoint().assign({"x": values})["x"]
    assert torch.equal((np.sqrt(3072) * lazy).torch(), (values.float() * 3072**0.5).bfloat16())
    assert torch.equal((lazy - lazy[::-1]).torch(), values - values.flip(0))
    assert torch.equal((-lazy).torch(), -values)
    assert (lazy + lazy.astype(torch.float16)).dtype == "F32"
    assert (lazy * lazy.astype(bool)).dtype == "BF16"
    assert isinstance(np.ones(1000) + lazy.astype("f32"), np.ndarray)


def test_narrow_dtypes_move_as_they_are():
    for dtype in [ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn]:
        array = (np.arange(12).reshape(4, 3) / 2).astype(dtype)
        lazy = safetfs.Checkpoint().assign({"x": array})["x"]
        assert_equal(safetfs.concat([lazy, lazy], 1).T, np.concat([array, array], 1).T)
        assert_equal(lazy.astype("f32") * 2, array.astype(np.float32) * 2)
        with pytest.raises(ValueError, match="convert them first"):
            lazy * 2


def test_a_value_that_does_not_fit_is_an_error(tmp):
    model = stored(tmp, x=np.array([0, 300, np.inf], np.float16), n=np.array([100], np.int8))
    x, n = model["x"], model["n"]
    assert_equal(x + 1, np.array([1, 301, np.inf], np.float16))
    for lazy in [x * 300, 1 / x, (x.astype("f32") * 300).astype("f16").T]:
        with pytest.raises(safetfs.SafetensorError, match="would become infinite"):
            lazy.numpy()
        assert np.isinf(lazy.numpy(allow="non-finite")).sum() > 0
        with pytest.raises(safetfs.SafetensorError, match='of "y" would become'):
            model.assign({"y": lazy}).save(tmp / "out.safetensors", force=True)
        model.assign({"y": lazy}).save(tmp / "out.safetensors", force=True, allow="non-finite")
    for lazy in [n + 28, x[:2].astype("u8"), x.astype(int), (-n).astype("u64")]:
        with pytest.raises(safetfs.SafetensorError, match="does not fit"):
            lazy.numpy()


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda x: x.reshape(4, -1), "cannot be reshaped"),
        (lambda x: x.reshape(7), "product is 6"),
        (lambda x: x.permute(0, 0), "each axis once"),
        (lambda x: x.transpose(0, 2), "no axis 2"),
        (lambda x: x.split(2, axis=1), "2 equal parts"),
        (lambda x: safetfs.concat([x, x.T]), "other axes"),
        (lambda x: safetfs.concat([x, x.astype("f16")]), "astype"),
        (lambda x: safetfs.concat([]), "no tensors"),
        (lambda x: safetfs.stack([x, x[:1]]), "cannot be stacked"),
        (lambda x: x + x.T, "broadcast"),
        (lambda x: x.astype("float8_e4m3fn"), "cannot be converted"),
        (lambda x: safetfs.zeros((1 << 40, 1 << 40)), "larger than any file"),
    ],
)
def test_mistakes_are_found_at_once(mistake, said):
    with pytest.raises(ValueError, match=said):
        mistake(safetfs.zeros((2, 3)))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + 1,
        lambda x: x + x,
        lambda x: x.T[::-1],
        lambda x: safetfs.concat(x.split(2, 1), 1),
    ],
)
def test_a_chain_ends_before_it_takes_the_stack_or_for_ever(step):
    def extend(chain):
        for _ in range(600):
            chain.append(step(chain[-1]))

    chain = [safetfs.zeros((2, 2)) + 1]
    with pytest.raises(safetfs.SafetensorError, match="more than 500"):
        extend(chain)
    assert chain[-1].numpy().min() >= 1


def test_an_overflow_that_one_read_allows_is_not_kept_for_the_next(tmp):
    model = stored(tmp, w=np.full((4, 4), 1e30, np.float32))
    with np.errstate(over="ignore"):
        for tensor in [(model["w"] * 1e30).T, model.map(lambda _, it: it * 1e30)["w"]]:
            assert np.isinf(tensor.numpy(allow="non-finite")).all()
            with pytest.raises(safetfs.SafetensorError, match="infinite"):
                tensor.numpy()


def test_an_overflow_can_be_allowed_in_a_tensor_taken_from_a_blend(tmp):
    model = stored(tmp, w=np.full((4, 4), 1e30, np.float32))
    tensor = model.blend(model.assign({"w": np.zeros((4, 4), np.float32)}), -1e20)["w"]
    assert np.isinf(tensor.numpy(allow="non-finite")).all()


def test_a_list_leaves_a_tensor_lazy(tmp):
    values = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    order = np.random.default_rng(0).permutation(1024)
    picked = stored(tmp, w=values)["w"][:, order]
    assert len(pickle.dumps(picked)) < values.nbytes / 100
    assert np.array_equal(picked.numpy(), values[:, order])


def test_a_whole_that_cannot_be_held_is_an_error():
    nested = safetfs.zeros((2**24, 2**24)).T.reshape(2**23, -1).T
    with pytest.raises(MemoryError):
        nested[0, :2].numpy()
