"""Lists and masks, against NumPy and torch."""

import math
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetfs
import torch
from safetfs import _picking
from support import BITS, build, bytes_read, write

DTYPES = {"U8": "u1", "BF16": ml_dtypes.bfloat16, "F32": "f4", "C64": "c8"}


def view_of(tmp_path, array, framework="np"):
    safetfs.numpy.save_file({"w": array}, tmp_path / "m")
    return safetfs.safe_open(tmp_path / "m", framework).get_slice("w")


def noise(shape, dtype):
    generator = np.random.default_rng(0)
    if dtype == "F4":
        return generator.integers(0, 16, shape, "u1").view(ml_dtypes.float4_e2m1fn)
    width = np.dtype(DTYPES[dtype]).itemsize
    return generator.integers(0, 256**width, shape, f"u{width}").view(DTYPES[dtype])


@pytest.fixture(params=["gathered", "in memory"])
def route(request, monkeypatch):
    is_gathered = request.param == "gathered"
    monkeypatch.setattr(_picking, "_PLACE_BYTES", 0 if is_gathered else 1 << 60)
    monkeypatch.setattr(_picking, "_MOST_IN_MEMORY", -1)


def random_index(choose, shape):
    """With at least one list or mask. Some are wrong."""
    numbers = np.random.default_rng(choose.getrandbits(32))
    count = choose.choice([0, 1, 2, 4, 4, 6])

    def bound(size):
        return choose.choice([None, None, choose.randint(-size - 2, size + 2), -(10**30)])

    def integers(size, shape):
        reach = max(1, size + (choose.random() < 0.05))
        return numbers.integers(-reach, reach, shape)

    def listed(size):
        array = integers(size, choose.choice([count, count, 1, (3, 1), (2, count)]))
        return choose.choice([array, array.tolist(), array.astype("i1").T, abs(array).astype("u8")])

    items, axis, forced = [], 0, choose.randrange(len(shape))
    while axis < len(shape):
        size, taken = shape[axis], 1
        kind = choose.choice(["list", "mask", *["slice", "slice", "integer"] * (axis != forced)])
        if kind == "mask":
            taken = choose.randint(1, len(shape) - axis)
            sizes = [each + (choose.random() < 0.02) for each in shape[axis : axis + taken]]
            mask = numbers.random(sizes) < choose.choice([0, 0.1, 0.5, 1])
            items.append(choose.choice([mask, mask.tolist(), np.asfortranarray(mask)]))
        elif kind == "list":
            items.append(listed(size))
        elif kind == "slice":
            items.append(slice(bound(size), bound(size), choose.choice([None, 2, -1, -3, 10**30])))
        else:
            items.append(choose.choice([int, np.int64, np.array])(integers(size, ())))
        axis += taken
    start = choose.randint(0, len(items))
    end = choose.choice([start, start, min(start + 1, len(items))])
    items[start:end] = choose.choice([[...], [], []])
    if choose.random() < 0.3:
        items.insert(choose.randint(0, len(items)), None)
    return tuple(items) if any(np.ndim(item) for item in items) else random_index(choose, shape)


@pytest.mark.parametrize("dtype", [*DTYPES, "F4"])
@pytest.mark.parametrize("shape", [(10,), (6, 4), (5, 4, 3, 6), (2, 1, 3), (3, 0, 2)])
def test_any_index_follows_numpy(tmp_path, route, shape, dtype):
    array, choose = noise(shape, dtype), random.Random(f"{shape}{dtype}")
    view = view_of(tmp_path, array)
    for _ in range(400):
        index = random_index(choose, shape)
        try:
            expected = array[index]
        except IndexError:
            expected = None
        if expected is None or (dtype == "F4" and expected.size % 2):
            with pytest.raises(safetfs.SafetensorError) as caught:
                view[index]
            assert isinstance(caught.value, IndexError)
            continue
        found = view[index]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), index
        assert found.tobytes() == expected.tobytes(), index


@pytest.mark.parametrize("dtype", [name for name, bits in BITS.items() if bits >= 8])
def test_lists_and_masks_of_every_dtype(tmp_path, route, dtype):
    data = random.Random(0).randbytes(3 * BITS[dtype])
    path = write(tmp_path / "m", build({"w": (dtype, [6, 4], data)}))
    view = safetfs.safe_open(path, "np").get_slice("w")
    array = np.frombuffer(data, f"u{BITS[dtype] // 8}").reshape(6, 4)
    for index in [[4, 0, 4], np.s_[:, [3, 1]], array % 2 == 0]:
        assert view[index].tobytes() == array[index].tobytes()


@pytest.mark.parametrize("dtype", ["F32", "F4"])
def test_indices_larger_than_any_buffer(tmp_path, route, dtype):
    array, numbers = noise((700, 3, 1502), dtype), np.random.default_rng(1)
    view, rows = view_of(tmp_path, array), numbers.permutation(700)
    for index in [
        rows,
        np.s_[rows, ::-1, 1::5],
        np.s_[..., numbers.permutation(1502)],
        np.s_[rows, :, rows],
        np.repeat(numbers.random((700, 3, 751)) < 0.1, 2, axis=2),
        tuple(numbers.integers(size, size=50_000) for size in array.shape),
    ]:
        assert view[index].tobytes() == array[index].tobytes()


def test_what_is_not_an_index(tmp_path):
    view = view_of(tmp_path, np.ones((3, 3)))
    for bad in (1.5, "a", [0.5], np.array([]), [None], [10**30], ([0], [0], [0]), ([0], ..., ...)):
        with pytest.raises(IndexError):
            view[bad]
    packed = write(tmp_path / "m", build({"w": ("F6_E2M3", [2, 4], bytes(6))}))
    with pytest.raises(safetfs.SafetensorError, match="F6_E2M3"):
        safetfs.safe_open(packed, "np").get_slice("w")[[0]]


def random_torch_index(choose, shape):
    """Some are wrong."""
    numbers = np.random.default_rng(choose.getrandbits(32))
    count, has_ellipsis = choose.choice([0, 1, 2, 2, 3]), choose.random() < 0.4

    def integers(size, shape):
        reach = max(1, size + (choose.random() < 0.03))
        return numbers.integers(-reach, reach, shape)

    items, axis = [], 0
    while axis < len(shape):
        size, taken = shape[axis], 1
        kind = choose.choice(["list", "list", "mask", "slice", "slice", "integer", "integer"])
        if kind == "mask":
            taken = choose.randint(1, min(2, len(shape) - axis))
            sizes = [each + (choose.random() < 0.02) for each in shape[axis : axis + taken]]
            mask = numbers.random(sizes) < choose.choice([0, 0.3, 0.5, 1])
            arrays = [mask, mask.astype("u1") * 3]
            # Beside an ellipsis, torch miscounts the axes of a mask that is not its own tensor.
            others = [] if taken > 1 and has_ellipsis else [mask.tolist(), *arrays]
            items.append(choose.choice([*others, *map(torch.tensor, arrays)]))
        elif kind == "list":
            array = integers(size, choose.choice([count, count, 1, (3, 1), (2, count)]))
            tensor = torch.tensor(array)
            items.append(
                choose.choice([array, array.tolist(), array.tolist(), tensor, tensor.int()])
            )
        elif kind == "slice":
            ends = [choose.choice([None, None, choose.randint(-size - 2, size + 2)]) for _ in "ab"]
            items.append(slice(*ends, choose.choice([None, 2])))
        else:
            form = choose.choice([int, int, np.int64, torch.tensor])
            items.append(form(int(integers(size, ()))))
        axis += taken
    start = choose.randint(0, len(items))
    end = choose.choice([start, start, min(start + 1, len(items))])
    items[start:end] = [...] if has_ellipsis else []
    for _ in range(choose.choice([0, 0, 1, 2])):
        items.insert(choose.randint(0, len(items)), None)
    if len(items) == 1 and choose.random() < 0.5:
        return items[0]
    # torch takes a short list for a tuple, unless it holds only numbers.
    return items if choose.random() < 0.15 else tuple(items)


def indexed(tensor, index):
    try:
        return tensor[index]
    except IndexError:
        return None


# torch warns of uint8 masks, and of a list in place of a tuple.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "shape", [(10,), (6, 4), (5, 4, 3, 6), (2, 1, 3), (2, 3, 2, 3, 2), (3, 0, 2)]
)
def test_any_index_for_torch_follows_torch(tmp_path, route, shape):
    tensor, choose = torch.arange(math.prod(shape)).reshape(shape), random.Random(f"{shape}")
    view = view_of(tmp_path, tensor.numpy(), "pt")
    for _ in range(1000):
        index = random_torch_index(choose, shape)
        found, expected = (indexed(each, index) for each in (view, tensor))
        if found is not None and expected is not None:
            assert (found.shape, found.tolist()) == (expected.shape, expected.tolist()), index
        elif expected is not None:
            # torch does not check a list's bounds if the result is empty.
            assert expected.numel() == 0, index
            with pytest.raises(safetfs.SafetensorError, match="out of range"):
                view[index]
        elif found is not None:
            # Like NumPy, safetfs lets an empty mask pass for an axis of any size.
            assert tensor.numel() == 0, index


def test_torch_masks_never_become_lists(tmp_path, monkeypatch):
    tensor = torch.arange(60.0).reshape(6, 10)
    view = view_of(tmp_path, tensor.numpy(), "pt")
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    for index in (tensor % 7 < 2, torch.tensor([5, -2]), (..., tensor[0] > 3)):
        assert torch.equal(view[index], tensor[index])


def reads():
    with open("/proc/self/io") as file:
        return int(file.read().split()[5])


@pytest.mark.linux
def test_no_index_costs_much_more_than_the_tensor(tmp_path):
    array, numbers = noise((2048, 2048), "F32"), np.random.default_rng(1)
    view = view_of(tmp_path, array)
    for index in [
        *(numbers.random(array.shape) < share for share in (0.02, 0.5, 1)),
        np.s_[:, numbers.permutation(2048)],
        tuple(numbers.integers(2048, size=(2, 100_000))),
    ]:
        before = bytes_read(), reads()
        tracemalloc.start()
        found = view[index]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert bytes_read() - before[0] < 2 * array.nbytes
        assert reads() - before[1] < 1000
        assert peak < 1.5 * array.nbytes
        assert found.tobytes() == array[index].tobytes()


@pytest.mark.linux
@pytest.mark.parametrize("dtype", ["F32", "F4"])
def test_a_few_picks_read_only_themselves(tmp_path, dtype):
    array = noise((200, 40_000), dtype)
    view, mask = view_of(tmp_path, array), np.zeros(array.shape, bool)
    mask[::50, 7] = True
    for index in ([199, 3, 77], mask[:, 7], mask, np.s_[:, [5, 20_001]], ([1, 90], [3, 3])):
        before = bytes_read()
        assert view[index].tobytes() == array[index].tobytes()
        assert bytes_read() - before < array[index].nbytes + 5000
    before = bytes_read()
    view[[20, 3], ::2]
    assert bytes_read() - before < array[:2].nbytes + 5000


@pytest.mark.linux
def test_masks_do_not_read_far_ahead_of_a_transform(tmp_path, monkeypatch):
    monkeypatch.setattr("safetfs._state_dict._BATCH_BYTES", 1)
    array, read = noise((1 << 20,), "U8"), []
    safetfs.numpy.save_file(dict.fromkeys("abcdefgh", array), tmp_path / "m")
    before = bytes_read()
    safetfs.load_state_dict(
        tmp_path / "m",
        "np",
        slices=lambda *_: array > 99,
        transform=lambda *_: read.append(bytes_read() - before),
    )
    assert read[0] < 3 * array.nbytes
