"""staging/ is an ordinary flat directory."""

import errno
import mmap
import os
import random
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import EXAMPLE, build, contents, kill, metadata_of, run, shell, spool_of, write

TINY = contents(EXAMPLE)
STEP = TINY["step"]
EMBED = np.arange(128, dtype=np.float32).reshape(16, 8)


def f32(array):
    return "F32", list(array.shape), array.astype(np.float32).tobytes()


@pytest.fixture
def staging(tmp, mount):
    return mount(EXAMPLE, "--output", tmp / "out.safetensors") / "staging"


def committed(staging):
    run("unmount", staging.parent)
    return staging.parents[1] / "out.safetensors"


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("cp -p step copy; cp ../tensors/step.json copy.json", {"copy": STEP}),
        ("mv step a%2Fb", {"step": None, "a/b": STEP}),
        ("mv step .x; mv .x step; chmod 0 step; touch step", {}),
        ("rm step", {"step": None}),
        (
            "printf Z | dd of=step bs=1 seek=7 conv=notrunc",
            {"step": ("I64", [], STEP[2][:7] + b"Z")},
        ),
        (
            "truncate -s 64 embed.weight; sed -i s/16,/2,/ embed.weight.json",
            {"embed.weight": f32(EMBED[:2])},
        ),
        (
            "jq '.shape = [128]' embed.weight.json >t; mv t embed.weight.json;"
            "mv embed.weight flat; mv embed.weight.json flat.json",
            {"embed.weight": None, "flat": f32(EMBED.ravel())},
        ),
        (
            "cp ../slices/embed.weight/::2 ../../e; mv ../../e embed.weight;"
            "cp ../slices/embed.weight/::2.json embed.weight.json",
            {"embed.weight": f32(EMBED[::2])},
        ),
        (
            "vim -u NONE -N -es -c 'set backup bkc=no bsk=' -c '%s/I64/U64/' -c wq step.json",
            {"step": ("U64", *STEP[1:])},
        ),
        ("rm step; truncate -s 1 embed.weight; rsync -a ../tensors/ .", {}),
        ("rm step; tar -C ../tensors -c . | tar x", {}),
    ],
)
def test_tools(staging, script, changes):
    shell(script, cwd=staging)
    out = committed(staging)
    assert contents(out) == {name: t for name, t in (TINY | changes).items() if t is not None}
    assert metadata_of(out) == {"format": "pt"}


def test_numpy_and_safetensors_write_there(staging):
    np.save(staging / "saved.npy", EMBED)
    save_file({"imported": EMBED}, staging / "more.safetensors", {"from": "import"})
    mapped = np.memmap(staging / "embed.weight", np.float32, "r+")
    mapped[5] = -1
    expected = f32(np.array(mapped).reshape(16, 8))
    del mapped
    np.lib.format.open_memmap(staging / "mapped.npy", "w+", np.float32, (16, 8))[:] = EMBED
    out = committed(staging)
    added = dict.fromkeys(["saved", "imported", "mapped"], f32(EMBED))
    assert contents(out) == TINY | added | {"embed.weight": expected}
    assert metadata_of(out) == {"format": "pt", "from": "import"}


def test_it_is_flat(staging):
    for make in (os.mkdir, os.mkfifo, lambda path: os.symlink("step", path)):
        with pytest.raises(PermissionError):
            make(staging / "new")
    with pytest.raises(OSError, match=os.strerror(errno.ENAMETOOLONG)):
        (staging / ("n" * 256)).touch()


def test_a_small_edit_stores_little(tmp, mount):
    out = tmp / "out.safetensors"
    point = mount(write(tmp / "m", build({"w": bytes(50_000_000)})), "--output", out)
    shell("printf abc | dd of=w bs=1 seek=30000000 conv=notrunc,fsync; mv w v", point / "staging")
    assert int(shell(f"du -sk {spool_of(out)}").split()[0]) < 200


def test_a_removed_file_stays_usable_while_open(tmp, mount):
    source = write(tmp / "m.safetensors", build({"a": b"old", "b": b"new"}))
    point = mount(source, "--output", source)
    with open(point / "staging/a", "r+b", buffering=0) as file:
        os.rename(point / "staging/b", point / "staging/a")
        run("commit", point)
        file.write(b"c")
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), 9, 0) == b"cld"
    run("unmount", point)
    assert contents(source) == {"a": ("U8", [3], b"new")}


@pytest.mark.slow
def test_fsx(tmp, staging):
    weights = "close_open truncate fsync invalidate posix_fadvise posix_fallocate copy_file_range"
    write(tmp / "fsx.toml", b"[weights]\n" + b" = 1\n".join(weights.encode().split()) + b" = 1\n")
    said = shell(f"fsx -f fsx.toml -N 10000 -S 1 -P . {staging}/embed.weight", cwd=tmp)
    assert "All operations completed A-OK" in said


def random_operation(generator):
    names = ["a", "b", "c", ".d", "e~"]
    name, other = generator.choice(names), generator.choice(names)
    offset, data = generator.randrange(30_000), generator.randbytes(generator.randrange(1, 9000))

    def with_file(flags, action):
        def operation(folder):
            descriptor = os.open(folder / name, flags)
            try:
                return action(descriptor)
            finally:
                os.close(descriptor)

        return operation

    def through_mapping(descriptor):
        with mmap.mmap(descriptor, 0) as mapped:
            mapped[offset % len(mapped)] = data[0]

    def from_the_daemon(descriptor):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return os.pread(descriptor, len(data), offset // 3)

    creation = generator.choice([0, 0, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_TRUNC, os.O_APPEND])
    return generator.choice(
        [
            *[with_file(os.O_WRONLY | creation, lambda file: os.pwrite(file, data, offset))] * 4,
            *[with_file(os.O_RDONLY, from_the_daemon)] * 2,
            with_file(os.O_RDWR, through_mapping),
            lambda folder: os.truncate(folder / name, offset),
            lambda folder: os.rename(folder / name, folder / other),
            lambda folder: os.unlink(folder / name) if offset % 3 == 0 else None,
        ]
    )


def attempt(operation, folder):
    try:
        return operation(folder)
    except (OSError, ValueError) as error:
        return type(error)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("seed", range(8))
def test_random_operations_match_an_ordinary_directory(tmp, seed):
    """With commits in place, and kills, between them."""
    generator = random.Random(seed)
    source = write(tmp / "m.safetensors", build({n: generator.randbytes(20_000) for n in "abc"}))
    command = ("mount", source, tmp / "mnt", "--output", source)
    run(*command)
    staging, model = tmp / "mnt/staging", tmp / "model"
    shutil.copytree(staging, model)
    for _ in range(12):
        for _ in range(generator.randrange(25)):
            operation = random_operation(generator)
            assert attempt(operation, staging) == attempt(operation, model)
        tensors = {name: data for name, data in files_of(model).items() if name in "abc"}
        if tensors and generator.random() < 0.6:
            for folder in (staging, model):
                for name in "abc":
                    (folder / f"{name}.json").unlink(missing_ok=True)
                for name, data in tensors.items():
                    write(folder / f"{name}.json", b'{"dtype": "U8", "shape": [%d]}' % len(data))
            run("commit", tmp / "mnt")
            assert {name: tensor[2] for name, tensor in contents(source).items()} == tensors
        if generator.random() < 0.5:
            kill(tmp / "mnt", signal.SIGKILL)
            run(*command)
        assert files_of(staging) == files_of(model)


def test_fallocate_during_write_back_keeps_what_was_written(tmp, mount):
    names, half = [f"t{number}" for number in range(600)], b"A" * 32768
    source = write(tmp / "m", build(dict.fromkeys(names, bytes(65536))))
    point = mount(source, "--output", tmp / "o.safetensors")
    for name in names:
        descriptor = os.open(point / "staging" / name, os.O_WRONLY | os.O_TRUNC)
        os.write(descriptor, half)
        # This starts write-back, as the kernel may at any time.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.posix_fallocate(descriptor, 0, 4096)
        os.write(descriptor, half)
        os.close(descriptor)
    run("unmount", point)
    found = contents(tmp / "o.safetensors")
    assert [name for name in names if found[name][2] != half * 2] == []
