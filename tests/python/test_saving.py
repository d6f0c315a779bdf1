"""Saving, against safetensors."""

import array
import os
import types

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import safetfs
import torch
from support import EXAMPLE, contents, disk, metadata_of, python, shell

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_numpy_arrays_save_their_logical_values(tmp):
    records = np.array([(1, 2.5), (3, 4.5)], dtype="u1,f8")
    odd = {
        "transposed": GRID.T,
        "reversed": GRID[::-1, :, ::-2],
        "broadcast": np.broadcast_to(GRID[0, 0], (5, 4)),
        "windows": np.lib.stride_tricks.sliding_window_view(np.arange(200_000), 3),
        "big": GRID.astype(">i8").T,
        "complex": (GRID + 1j).astype(">c8"),
        "field": records["f1"],
        "scalar": np.float16(3),
    }
    plain = {name: np.array(a, a.dtype.newbyteorder("<"), order="C") for name, a in odd.items()}
    safetfs.numpy.save_file(odd, tmp / "m", {"k": "v"})
    assert (tmp / "m").read_bytes() == safetensors.numpy.save(plain, {"k": "v"})


def test_torch_views_save_their_logical_values():
    grid = torch.tensor(GRID)
    odd = {
        "t": grid.bfloat16().mT,
        "conj": (grid + 1j).conj(),
        "grad": grid.clone().requires_grad_()[1:, ::2],
    }
    plain = {name: t.detach().resolve_conj().contiguous() for name, t in odd.items()}
    assert safetfs.torch.save(odd) == safetensors.torch.save(plain)


def test_what_cannot_be_saved_leaves_the_old_file(tmp):
    (tmp / "m").write_bytes(b"old")
    freed = torch.ones(1000)
    freed.untyped_storage().resize_(0)
    for tensors, metadata, error in [
        ({"__metadata__": GRID}, None, safetfs.SafetensorError),
        ({"w": GRID.astype(complex)}, None, safetfs.SafetensorError),
        ({"w": np.array([None])}, None, safetfs.SafetensorError),
        ({"w": freed}, None, safetfs.SafetensorError),
        ({"w": [1, 2]}, None, ValueError),
        ({"w": torch.eye(2).to_sparse()}, None, ValueError),
        ({"w": GRID}, {"epoch": 3}, TypeError),
    ]:
        with pytest.raises(error):
            safetfs.numpy.save_file(tensors, tmp / "m", metadata)
    with pytest.raises(safetfs.SafetensorError, match="not a regular file"):
        os.mkfifo(tmp / "pipe") or safetfs.numpy.save_file({}, tmp / "pipe")
    assert (sorted(os.listdir(tmp)), (tmp / "m").read_bytes()) == (["m", "pipe"], b"old")


@pytest.mark.linux
def test_saves_are_atomic_and_durable(tmp):
    save = 'import safetfs; safetfs.serialize_file({}, "m", {})'
    calls = shell(
        f"umask 022; strace -e trace=fsync,renameat2 -qq python -c '{save}' 2>&1", cwd=tmp
    )
    assert [line.split("(")[0] for line in calls.splitlines()] == ["fsync", "renameat2", "fsync"]
    assert ((tmp / "m").stat().st_mode & 0o777, metadata_of(tmp / "m")) == (0o644, {})


def test_saving_over_the_file_that_the_tensors_are_mapped_from(tmp):
    safetfs.numpy.save_file({"w": np.arange(100_000)}, tmp / "m")
    safetfs.numpy.save_file({"v": safetfs.numpy.load_file(tmp / "m")["w"]}, tmp / "m")
    assert np.array_equal(safetensors.numpy.load_file(tmp / "m")["v"], np.arange(100_000))


@pytest.mark.parametrize("dtype", ["float32", "float4_e2m1fn_x2"])
def test_tensor_specs(dtype):
    fields = {
        "dtype": dtype,
        "shape": [6, 4 if dtype == "float32" else 16],
        "data_ptr": GRID.ctypes.data,
    }
    ours, theirs = (m.TensorSpec(**fields, data_len=96) for m in (safetfs, safetensors))
    assert repr(ours) == repr(theirs)
    assert safetfs.serialize({"w": ours}) == safetensors.serialize({"w": theirs})
    with pytest.raises(safetfs.SafetensorError, match="needs 96"):
        safetfs.serialize({"w": safetfs.TensorSpec(**fields, data_len=95)})


def tied():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def test_tied_weights(tmp):
    model, other = tied(), tied()
    with pytest.raises(RuntimeError, match="share memory"):
        safetfs.torch.save(model.state_dict())
    safetfs.torch.save_model(model, tmp / "ours")
    safetensors.torch.save_model(model, tmp / "theirs")
    assert (tmp / "ours").read_bytes() == (tmp / "theirs").read_bytes()
    assert safetfs.torch.load_model(other, tmp / "ours") == (set(), [])
    assert torch.equal(other(torch.ones(3)), model(torch.ones(3)))
    with pytest.raises(RuntimeError, match="Missing"):
        safetfs.torch.load_model(other, EXAMPLE)
    ours, theirs = (
        m.load_model(other, EXAMPLE, strict=False) for m in (safetfs.torch, safetensors.torch)
    )
    assert (ours[0], sorted(ours[1])) == (theirs[0], sorted(theirs[1]))


class OnMps(torch.Tensor):
    """As on MPS, its pointers are those of small buffer objects, and not of its bytes."""

    handles = {}  # noqa: RUF012
    device = torch.device("mps:0")

    def plain(self):
        return self.as_subclass(torch.Tensor)

    def detach(self):
        return self.plain().detach()

    def untyped_storage(self):
        address = self.plain().untyped_storage().data_ptr()
        handle = self.handles.setdefault(address, 0x6000_0000_0000 + 640 * len(self.handles))
        return types.SimpleNamespace(data_ptr=lambda: handle)

    def data_ptr(self):
        return self.untyped_storage().data_ptr() + self.storage_offset() * self.element_size()


def test_on_mps_only_tensors_of_one_storage_can_be_tied(tmp):
    def on_mps(model):
        state = {name: each.as_subclass(OnMps) for name, each in model.state_dict().items()}
        model.state_dict = lambda: state
        return model

    def large():
        model = torch.nn.Sequential(torch.nn.Embedding(999, 64), *tied(), torch.nn.Linear(64, 64))
        model.first, model.second = map(torch.nn.Buffer, torch.randn(2, 500))
        return model

    model, other = large(), on_mps(large())
    expected = {name: each for name, each in model.state_dict().items() if name != "2.weight"}
    safetfs.torch.save_model(on_mps(model), tmp / "m")
    assert (tmp / "m").read_bytes() == safetensors.torch.save(expected, {"2.weight": "1.weight"})
    assert safetfs.torch.load_model(other, tmp / "m") == (set(), [])
    with pytest.raises(RuntimeError, match=r": \[\['1.weight', '2.weight'\]\]"):
        safetfs.torch.save(model.state_dict())


def test_on_the_cpu_separate_storages_can_be_tied():
    tensors = {"all": torch.from_numpy(GRID), "half": torch.from_numpy(GRID[1])}
    with pytest.raises(RuntimeError, match="share memory"):
        safetfs.torch.save(tensors)


class Producer:
    """Speaks only the first version of DLPack."""

    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


def test_writer_takes_any_producer_or_buffer(tmp):
    given = {"torch": torch.tensor(GRID), "jax": jnp.asarray(GRID), "dlpack": Producer(GRID.T)}
    given |= {"bytes": b"abc", "array": array.array("h", [1, -2])}
    with safetfs.Writer(tmp / "m", {"k": "v"}) as writer:
        for name, value in given.items():
            writer.add(name, value)
        with pytest.raises(safetfs.SafetensorError, match="twice"):
            writer.add("jax", GRID)
        assert os.listdir(tmp) == []
    expected = {"torch": GRID, "jax": GRID, "dlpack": GRID.T.copy()}
    expected |= {"bytes": np.frombuffer(b"abc", "u1"), "array": np.array([1, -2], "i2")}
    assert (tmp / "m").read_bytes() == safetensors.numpy.save(expected, {"k": "v"})


def test_a_writer_makes_shards(tmp):
    tensors = {f"w{number}": GRID * number for number in range(5)}
    for size, files in [(200, 4), ("1MB", 1)]:
        with safetfs.Writer(tmp / f"{size}", {"k": "v"}, max_shard_size=size) as writer:
            for name, tensor in tensors.items():
                writer.add(name, tensor)
        assert len(os.listdir(tmp / f"{size}")) == files
        shell(f"safetfs check {size}", tmp)
    second = (tmp / "200/model-00002-of-00003.safetensors").read_bytes()
    assert second == safetensors.numpy.save({n: tensors[n] for n in ("w2", "w3")}, {"k": "v"})
    assert contents(tmp / "200") == contents(tmp / "1MB/model.safetensors")
    with pytest.raises(safetfs.SafetensorError, match="cannot have shards"):
        safetfs.Writer(tmp / "m.safetensors", max_shard_size="1GB")


def test_a_writer_needs_room_once_and_survives_a_full_disk(tmp, root):
    """The widest dtype goes first, so the data is moved out of the order in which it came."""
    random = np.random.default_rng(0)
    tensors = {
        kind: random.integers(0, 256, 60_000_000, "u1").view(kind) for kind in ("u1", "i8", "i2")
    }
    with disk(tmp / "small", "ext4", "280M") as small:
        writer = safetfs.Writer(small / "m")
        for name, tensor in tensors.items():
            writer.add(name, tensor)
        shell("head -c 1G /dev/zero > filler || truncate -s -20M filler", small)
        with pytest.raises(OSError, match="No space"):
            writer.close()
        (small / "filler").unlink()
        writer.close()
        assert (small / "m").read_bytes() == safetensors.numpy.save(tensors)
        assert sorted(os.listdir(small)) == ["lost+found", "m"]


@pytest.mark.parametrize("max_shard_size", [None, "10MB"])
def test_a_writer_does_not_finish_without_the_data_that_it_had_moved(tmp, max_shard_size):
    script = f"""
        import os, resource, sys, pathlib, numpy, pytest, safetfs
        out, limit = pathlib.Path(sys.argv[1]), resource.RLIMIT_FSIZE
        writer = safetfs.Writer(out, max_shard_size={max_shard_size!r})
        writer.add("a", numpy.ones(5_000_000, "u1"))
        writer.add("b", numpy.ones(50_000_000, "u1"))
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (40_000_000, before[1]))
        with pytest.raises(OSError, match="keep .*/.safetfs-"): writer.close()
        resource.setrlimit(limit, before)
        [hidden] = out.parent.iterdir()
        first = min(hidden.iterdir()) if hidden.is_dir() else hidden
        first.rename(out.with_name("aside"))
        with pytest.raises(safetfs.SafetensorError, match="is gone"): writer.close()
        assert not out.exists()
        out.with_name("aside").rename(first)
        writer.close()
    """
    python(script, tmp / "m")
    found = {name: data for name, (_, _, data) in contents(tmp / "m").items()}
    assert found == {"a": b"\1" * 5_000_000, "b": b"\1" * 50_000_000}


def test_a_writer_that_fails_writes_nothing(tmp):
    with pytest.raises(KeyError), safetfs.Writer(tmp / "m") as writer:  # noqa: PT012
        writer.add("w", GRID)
        raise KeyError
    assert os.listdir(tmp) == []


@pytest.mark.linux
def test_writer_keeps_no_tensor(tmp):
    script = """
        import sys, safetfs, numpy
        with safetfs.Writer(sys.argv[1]) as writer:
            for n in range(60):
                writer.add(str(n), numpy.full(5_000_000, n, "u1"))
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(python(script, tmp / "m")) < 150_000
    assert contents(tmp / "m")["59"][2] == bytes([59]) * 5_000_000


@pytest.mark.linux
@pytest.mark.parametrize(
    "call",
    ['safetfs.numpy.save_file({"w": sparse}, path)', 'safetfs.Writer(path).add("w", sparse)'],
)
def test_ctrl_c_stops_saving_a_sparse_view(tmp, call):
    """The view is less than one chunk long. Page faults count how much of its source is touched."""
    script = f"""
        import mmap, os, resource, sys, threading, numpy, safetfs.numpy
        path, pages = sys.argv[1], 1 << 20
        # Each thread ends the step that it is on, so more cores would touch more in the same time.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        memory = mmap.mmap(-1, pages << 12, mmap.MAP_PRIVATE, mmap.PROT_READ)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        sparse = numpy.frombuffer(memory, "u1")[::4096]
        def faults(): return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        def interrupt():
            while faults() < start + 20_000: threading.Event().wait(0.001)
            os.kill(os.getpid(), 2)
        start = faults()
        threading.Thread(target=interrupt).start()
        try: {call}
        except KeyboardInterrupt: print((faults() - start) / pages)
    """
    assert float(python(script, tmp / "m")) < 0.7


def test_a_signal_handler_cannot_deadlock_a_writer(tmp):
    script = """
        import signal, sys, numpy, safetfs
        writer = safetfs.Writer(sys.argv[1])
        writer.add("small", numpy.ones(1))
        signal.signal(signal.SIGALRM, lambda *_: writer.close())
        huge = numpy.broadcast_to(numpy.ones(1000), (1_000_000, 1000))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try: writer.add("huge", huge)
        except safetfs.SafetensorError as error: print(error)
        writer.close()
    """
    assert "signal handler" in python(script, tmp / "m")
    assert list(contents(tmp / "m")) == ["small"]
