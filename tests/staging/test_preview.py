"""preview/ shows what a commit would write now."""

import json
import mmap
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import (
    build,
    bytes_read,
    contents,
    eventually,
    kill,
    metadata_of,
    raw_files,
    run,
    shell,
    spool_of,
    status,
    write,
)

SOURCE = {"f": ("F32", [2], b"ffffFFFF"), "i": ("I32", [2], b"iiiiIIII"), "u": b"u" * 9000}


@pytest.fixture
def source(tmp):
    write(tmp / "in/config.json", b"{}")
    return write(tmp / "in/model.safetensors", build(SOURCE, {"format": "pt"}))


@pytest.fixture(params=["out.safetensors", "out", "in/model.safetensors", "in"])
def out(tmp, request):
    return tmp / request.param


@pytest.fixture
def point(mount, source, out):
    return mount(source.parent, "--output", out)


def test_it_is_what_a_commit_writes(point, out):
    shell(
        """mv f g; rm i; printf X | dd of=u bs=1 seek=5000 conv=notrunc
        printf ab > new; echo '{"dtype": "I16", "shape": []}' > new.json
        echo '{"note": "é"}' > __metadata__.json""",
        point / "staging",
    )
    preview = point / "preview"
    assert sorted(os.listdir(preview)) == [
        "index.json",
        "metadata.json",
        "model",
        "slices",
        "tensors",
    ]
    assert sorted(os.listdir(preview / "model")) == ["config.json", "model.safetensors"]
    assert json.loads((preview / "metadata.json").read_text()) == {"note": "é"}
    assert list(json.loads((preview / "index.json").read_text())["tensors"]) == ["g", "u", "new"]
    assert (preview / "slices/u/4999:5002").read_bytes() == b"uXu"
    shown, raw = contents(preview / "model"), raw_files(preview / "tensors")
    for _ in range(2):
        run("commit", point)
        assert contents(out) == shown == contents(preview / "model")
    assert raw == {name: data for name, (_, _, data) in shown.items()}
    assert metadata_of(preview / "model/model.safetensors") == {"note": "é"}
    with pytest.raises(OSError, match="Read-only"):
        (preview / "tensors/g").write_bytes(b"")


def test_it_follows_each_change_at_once(point):
    staging, tensors, choose = point / "staging", point / "preview/tensors", random.Random(0)
    expected = {name: data for name, (_, _, data) in contents(point / "model").items()}
    name = "u"
    for step in range(150):
        if choose.random() < 0.3:
            (staging / name).rename(staging / f"u{step}")
            expected[f"u{step}"], name = expected.pop(name), f"u{step}"
        elif choose.random() < 0.5:
            expected[name] = choose.randbytes(9000)
            (staging / name).write_bytes(expected[name])
        else:
            with (staging / name).open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                mapped[step] = step
                expected[name] = mapped[:]
        assert raw_files(tensors) == expected


@pytest.mark.parametrize(
    "later",
    [
        "head -c 9000 /dev/zero > u",
        "printf Y | dd of=u bs=1 seek=10 conv=notrunc",
        "truncate -s 10 u; truncate -s 9000 u",
        "head -c 9000 /dev/zero > .new; mv .new u",
        "rm u",
        "printf Y | dd of=u bs=1 seek=10 conv=notrunc; safetfs commit ..; rm u; safetfs commit ..",
    ],
)
def test_an_open_or_mapped_file_keeps_its_bytes(point, out, later):
    data = random.Random(0).randbytes(9000)
    (point / "staging/u").write_bytes(data)
    opened = (point / "preview/tensors/u").open("rb", 0)
    with (point / "preview/model/model.safetensors").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with opened, mapped:
        shell(f"{later}; sync .", point / "staging")
        now = raw_files(point / "preview/tensors").get("u")
        assert now == raw_files(point / "staging").get("u") != data
        if "dd" in later and now:
            assert now == data[:10] + b"Y" + data[11:]
        assert os.fstat(opened.fileno()).st_size == 9000
        assert opened.read() == data
        assert data in mapped[:]
    spool = out / ".safetfs.spool" if out.name == "in" else spool_of(out)
    eventually(lambda: len(os.listdir(spool / "data")) <= (now is not None))


def test_an_edit_made_under_an_open_preview_outlasts_a_crash(tmp, source):
    command = ("mount", source, tmp / "mnt", "--output", tmp / "out.safetensors")
    run(*command)
    shell("printf A | dd of=u bs=1 seek=8192 conv=notrunc", tmp / "mnt/staging")
    held = os.open(tmp / "mnt/preview/tensors/u", os.O_RDONLY)
    shell("printf B | dd of=u conv=notrunc; sync u", tmp / "mnt/staging")
    os.close(held)
    run("status", tmp / "mnt")
    kill(tmp / "mnt", signal.SIGKILL)
    run(*command)
    run("unmount", tmp / "mnt")
    assert contents(tmp / "out.safetensors")["u"][2] == b"B" + b"u" * 8191 + b"A" + b"u" * 807


def test_a_reader_never_sees_two_edits_mixed(point):
    is_done, seen = threading.Event(), set()

    def read():
        while not is_done.is_set():
            try:
                with (point / "preview/tensors/u").open("rb", 0) as file:
                    data = b"".join(iter(lambda: file.read(3000), b""))
            except OSError:
                continue
            assert data == data[:1] * 9000
            seen.add(data[0])

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for value in range(60):
                with (point / "staging/u").open("r+b" if value % 2 else "wb") as file:
                    file.write(bytes([value]) * 9000)
                eventually(lambda v=value: v in seen or any(each.done() for each in readers))
        finally:
            is_done.set()
    assert [reader.result() for reader in readers] == [None] * 3


def test_problems_replace_it_and_stop_every_command(tmp, point, source):
    shell("mv f i", point / "staging")
    [problem] = status(point)["pending"]["problems"]
    assert os.listdir(point / "preview") == ["problems.txt"]
    text = (point / "preview/problems.txt").read_text()
    assert text == f"i: {problem['problem']}\n  hint: {problem['cure']}\n"
    for folder in [point / "staging", point / "preview"]:
        for words in [
            ("check", folder),
            ("cat", folder, "tensors/i"),
            ("diff", source, folder),
            ("pack", folder, tmp / "packed.safetensors"),
        ]:
            done = run(*words, code=None)
            assert done.returncode, words
            assert problem["problem"] in done.stdout + done.stderr, words
    shell("rm i.json", point / "staging")
    assert contents(point / "preview/model")["i"] == SOURCE["f"]


def test_a_file_that_is_being_written_is_a_problem(point):
    with (point / "staging/u").open("r+b"):
        assert "u: is open for writing" in (point / "preview/problems.txt").read_text()
    assert not (point / "preview/problems.txt").exists()


def test_as_a_source_staging_means_the_preview(tmp, point, source):
    shell("mv f g; printf X | dd of=u conv=notrunc", point / "staging")
    shell("safetfs cat staging model/model.safetensors > ../exported.safetensors", point)
    run("pack", point / "staging", tmp / "packed.safetensors")
    expected = {"g": SOURCE["f"], "i": SOURCE["i"], "u": ("U8", [9000], b"X" + b"u" * 8999)}
    assert (
        contents(tmp / "exported.safetensors") == contents(tmp / "packed.safetensors") == expected
    )
    run("diff", tmp / "exported.safetensors", point / "staging")
    assert "g" in run("diff", source, point / "staging", code=1).stdout


def test_looking_reads_and_copies_no_tensor_data(tmp, mount):
    save_file({"a": np.zeros(1 << 22, "f4"), "b": np.zeros(2, "f4")}, tmp / "m.safetensors")
    point = mount(tmp / "m.safetensors", "--output", tmp / "out.safetensors")
    shell("mv a z", point / "staging")
    np.save(point / "staging/big.npy", np.ones(1 << 22, "f4"))
    shell("sync staging", point)
    pid, spool = status(point)["pid"], spool_of(tmp / "out.safetensors")
    read, stored = bytes_read(pid), shell(f"du -s {spool}")
    shell("ls -lR preview; cat preview/index.json", point)
    assert bytes_read(pid) - read < 1 << 20
    assert shell(f"du -s {spool}") == stored
    assert load_file(point / "preview/model/m.safetensors")["big"].sum() == 1 << 22
