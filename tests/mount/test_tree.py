"""What docs/tree.md promises, through the kernel."""

import errno
import hashlib
import json
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file
from support import BITS, EXAMPLE, build, bytes_read, raw_files, run, shell, status, write

MODES = pytest.mark.parametrize("mode", [[], ["--direct-io"]], ids=["cached", "direct"])


def test_every_dtype(tmp, mount):
    noise = random.Random(0).randbytes
    data = build({name: (name, [3, 8], noise(3 * bits)) for name, bits in BITS.items()})
    root = mount(write(tmp / "m", data))
    expected = dict(deserialize(data))
    assert len(expected) == 22
    for name, tensor in expected.items():
        assert (root / "tensors" / name).read_bytes() == tensor["data"]
        assert (root / "slices" / name / "-1,4:").read_bytes() == tensor["data"][-BITS[name] // 2 :]
        sidecar = json.loads((root / f"tensors/{name}.json").read_text())
        assert sidecar == {"dtype": name, "shape": [3, 8], "nbytes": len(tensor["data"])}


def test_names(tmp, mount):
    long = "é/" * 100
    cut = "é%2F" * 42 + "%~" + hashlib.sha256(long.encode()).hexdigest()[:32]
    files = {"a/b": "a%2Fb", "w": "w", "w.json": "w%2Ejson", "": "%", ".": "%2E", "x~": "x%7E"}
    files |= {"\x1b[2J\n": "%1B[2J%0A", "重み": "重み", "n" * 244: "n" * 244, long: cut}
    source = write(tmp / "m", build({name: file.encode() for name, file in files.items()}))
    root = mount(source)
    assert raw_files(root / "tensors") == {file: file.encode() for file in files.values()}
    assert sorted(os.listdir(root / "slices")) == sorted(files.values())
    index = json.loads((root / "index.json").read_text())["tensors"]
    for name, file in files.items():
        assert index[name]["path"] == f"tensors/{file}"
        assert run("cat", source, f"slices/{file}/all").stdout == file
        sidecar = json.loads((root / f"tensors/{file}.json").read_text())
        assert sidecar.get("name") == (long if name == long else None)
    assert not (root / "tensors/a%2fb").exists()


def test_index_says_where_the_bytes_are(tmp, mount):
    tensors = {f"t{n}": str(n).encode() for n in range(700)}
    source = write(tmp / "m", build(tensors, {"k": "v"}))
    root = mount(source)
    index = json.loads((root / "index.json").read_text())
    facts = source.stat()
    seconds, rest = divmod(facts.st_mtime_ns, 10**9)
    identity = {"size": facts.st_size, "mtime": seconds, "mtime_nsec": rest, "inode": facts.st_ino}
    assert (index["version"], index["files"]) == (1, {str(source): identity})
    found = {
        name: Path(at["file"]).read_bytes()[at["offset"] :][: at["nbytes"]]
        for name, at in index["tensors"].items()
    }
    assert found == tensors
    assert len(os.listdir(root / "tensors")) == 1401
    for path in ("metadata.json", "tensors/__metadata__.json"):
        assert json.loads((root / path).read_text()) == {"k": "v"}


def random_index(generator, shape):
    def item(size):
        def bound():
            return generator.choice(["", generator.randint(-size - 2, size + 2)])

        if generator.random() < 0.2:
            return str(generator.randrange(-size, size))
        return f"{bound()}:{bound()}:{generator.choice(['', '', 2, 7, -1, -3])}"

    count = generator.randint(1, len(shape))
    if generator.random() < 0.3:
        return ",".join(["...", *map(item, shape[-count:])])
    return ",".join(map(item, shape[:count]))


@MODES
def test_slices_are_numpy_s(tmp, mount, mode):
    shapes = {"a": (7,), "b": (5, 6, 7, 3), "c": (300, 5000), "d": (4, 300, 700)}
    arrays = {name: np.arange(np.prod(s), dtype=np.int32).reshape(s) for name, s in shapes.items()}
    save_file(arrays, tmp / "m")
    root, generator = mount(tmp / "m", *mode), random.Random(1)
    for name in list(arrays) * 100:
        index = random_index(generator, shapes[name])
        expected = eval(f"array[{index}]", {"array": arrays[name]})
        path, data = root / "slices" / name / index, expected.tobytes()
        sidecar = {"dtype": "I32", "shape": list(expected.shape), "nbytes": len(data)}
        assert json.loads(Path(f"{path}.json").read_text()) == sidecar, index
        with open(path, "rb") as file:
            offset, length = (generator.randint(0, len(data) + 9) for _ in range(2))
            assert os.pread(file.fileno(), length, offset) == data[offset:][:length], index
            assert file.read() == data, index


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        ("[0]", "not an index"),
        ("None", "not an index"),
        ("1:2:3:4", "not an index"),
        ("4", "out of range for axis 0 of size 4"),
        ("0,-7.json", "out of range for axis 1"),
        ("0,0,0", "too many indices"),
        ("::0", "step cannot be zero"),
        ("...,...", "one ellipsis"),
        (":,1:3", "cuts through a byte"),
    ],
)
def test_an_impossible_slice_is_absent_and_says_why(tmp, mount, index, reason):
    source = write(tmp / "m", build({"w": ("F4", [4, 6], bytes(12))}))
    root = mount(source)
    with pytest.raises(FileNotFoundError):
        (root / "slices/w" / index).stat()
    assert reason in Path(status(root)["log"]).read_text()
    assert reason in run("cat", source, f"slices/w/{index}", code=1).stderr


def test_only_what_is_needed_is_read(tmp, mount):
    save_file({"w": np.zeros((500, 20_000), np.float32)}, tmp / "m")
    root = mount(tmp / "m")
    pid = status(root)["pid"]
    shell(f"ls -lR {root}; stat {root}/slices/w/::2")
    assert bytes_read(pid) < 100_000
    for index in ("7", ":,5:9", "::100,:1000"):
        before = bytes_read(pid)
        data = (root / "slices/w" / index).read_bytes()
        assert len(data) <= bytes_read(pid) - before < len(data) + 10_000


@MODES
def test_mmap_and_many_readers(tmp, mount, mode):
    data = random.Random(2).randbytes(5_000_001)
    root = mount(write(tmp / "m", build({"w": data})), *mode)

    def read(job):
        (path, expected), flags = job
        with open(root / path, "rb") as file:
            with mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ) as mapped:
                assert mapped[:] == expected
            return file.read() == expected

    files = [("tensors/w", data), ("slices/w/::-1", data[::-1]), ("metadata.json", b"{}\n")]
    jobs = [(file, flags) for file in files for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, jobs * 3))


def assert_read_only(root):
    file = root / "tensors/step"
    for change in (
        lambda: file.write_bytes(b""),
        lambda: open(file, "r+b").close(),
        lambda: os.truncate(file, 0),
        lambda: file.chmod(0o600),
        lambda: file.rename(root / "tensors/other"),
        file.unlink,
        (root / "new").touch,
        (root / "new").mkdir,
        (root / "slices").rmdir,
        lambda: (root / "new").symlink_to("x"),
        lambda: os.link(file, root / "new"),
    ):
        with pytest.raises(OSError, match="Read-only"):
            change()
    assert not os.access(file, os.W_OK)


def test_read_only(tmp, mount):
    assert_read_only(mount(EXAMPLE))
    assert_read_only(mount(EXAMPLE, "--output", tmp / "out"))


def test_sizes_and_times_suit_ordinary_tools(tmp, mount):
    data = random.Random(3).randbytes(3_000_000)
    source = write(tmp / "m", build({"w": data}))
    os.utime(source, ns=(0, 1_600_000_000_123_456_789))
    root = mount(source)
    assert (root / "tensors/w").stat().st_mtime_ns == 1_600_000_000_123_456_789
    assert 3_000_000 < int(shell(f"du -sB1 {root}").split()[0]) < 3_100_000
    shell(f"tar -cS -C {root}/slices/w all | tar -x", cwd=tmp)
    assert (tmp / "all").read_bytes() == data


@MODES
@pytest.mark.parametrize("change", ["truncate -s 100 m", "printf x | dd of=m seek=1 conv=notrunc"])
def test_a_source_changed_in_place_gives_errors(tmp, mount, mode, change):
    os.utime(write(tmp / "m", build({"seen": bytes(9000), "unseen": bytes(9000)})), (0, 0))
    root = mount(tmp / "m", *mode)
    (root / "tensors/seen").read_bytes()
    with open(root / "tensors/unseen", "rb") as opened_before:
        shell(change, cwd=tmp)
        paths = [root / "tensors/seen", root / "slices/seen/::2"]
        for read in (opened_before.read, *(path.read_bytes for path in paths)):
            with pytest.raises(OSError, match=os.strerror(errno.EIO)):
                read()
    assert "after it was opened" in Path(status(root)["log"]).read_text()


def test_a_source_written_through_a_new_mapping_gives_errors(tmp, mount):
    os.utime(write(tmp / "m", build({"w": bytes(9000)})), (0, 0))
    root = mount(tmp / "m")
    with open(tmp / "m", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-1] = 1
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            (root / "tensors/w").read_bytes()


@pytest.mark.parametrize("change", ["rm m", "mv other m", "mv m elsewhere", "chmod 400 m"])
def test_a_source_replaced_or_deleted_is_still_served(tmp, mount, change):
    write(tmp / "other", build({"w": b"new"}))
    root = mount(write(tmp / "m", build({"w": b"old"})))
    shell(change, cwd=tmp)
    assert (root / "tensors/w").read_bytes() == b"old"


def test_reading_ahead_follows_a_reader_that_changes_its_pace(tmp, mount):
    generator = random.Random(4)
    data = generator.randbytes(6_000_003)
    root = mount(write(tmp / "m", build({"w": data})), "--direct-io")
    with open(root / "tensors/w", "rb", buffering=0) as file:
        for _ in range(60):
            size = generator.choice([1 << 16, 1 << 17, 100_001, 1 << 20])
            file.seek(generator.choice([file.tell(), generator.randrange(len(data))]))
            for _ in range(generator.randrange(8)):
                expected = data[file.tell() :][:size]
                assert file.read(size) == expected


@MODES
@pytest.mark.parametrize("block", ["4097", "1M", "5M"])
def test_a_reader_can_ask_for_direct_io(tmp, mount, mode, block):
    data = random.Random(5).randbytes(6_000_003)
    root = mount(write(tmp / "m", build({"w": data})), *mode)
    shell(f"dd if={root}/tensors/w of=copy bs={block} iflag=direct", cwd=tmp)
    assert (tmp / "copy").read_bytes() == data


def test_root_widens_the_read_ahead_of_its_own_mount(mount, root):
    device = mount(EXAMPLE).stat().st_dev
    assert Path(f"/sys/class/bdi/0:{os.minor(device)}/read_ahead_kb").read_text() == "512\n"
