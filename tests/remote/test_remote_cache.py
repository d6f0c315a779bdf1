"""Whatever happens to the cache costs only a fetch."""

import json
import mmap
import os
import random
import shutil
import signal
import subprocess

import pytest
from safetensors.numpy import load_file, save
from support import BINARY, disk, eventually, run, shell, write
from support.remote import FILE, MIB, cat, matrix, one_file, sent


@pytest.fixture
def served(web):
    return one_file(web.folder, mebibytes=24).tobytes(), f"{web.url}/{FILE}"


def usage(*options):
    return json.loads(run("cache", "--json", *options).stdout)


def segments(tmp):
    return sorted((tmp / "cache").glob("*/*.[0-9]"))


def start_cat(source, out):
    with open(out, "wb") as file:
        return subprocess.Popen([BINARY, "cat", source, "tensors/w"], stdout=file)


@pytest.mark.parametrize("size", ["500MB", "20GB"])
def test_a_second_mount_fetches_no_data(web, served, mount, tmp, size):
    w, source = served
    for expected in [(web.folder / FILE).stat().st_size + 1, 1]:
        mounted = mount(source, "--cache-size", size)
        assert (mounted / "tensors/w").read_bytes() == w
        run("unmount", mounted)
        assert sent(web) == expected
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp / "cache").rglob("*"))


def test_the_command(served, tmp, monkeypatch):
    assert usage() == {"folder": str(tmp / "cache"), "used": 0, "limit": 20 * 10**9, "freed": None}
    cat(served[1])
    assert 24 * MIB < usage()["used"] < 25 * MIB
    assert run("cache").stdout == f"{tmp}/cache\n  used     25.2 MB of 20.0 GB\n"
    mine = write(tmp / "cache/mine.0", b"not the cache's")
    assert usage("--clear")["freed"] > 24 * MIB
    assert (usage()["used"], mine.exists()) == (0, True)
    monkeypatch.delenv("SAFETFS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp / "xdg"))
    monkeypatch.setenv("SAFETFS_CACHE_SIZE", "0")
    assert (usage()["folder"], usage()["limit"]) == (str(tmp / "xdg/safetfs"), 0)
    assert cat(served[1]) == served[0]
    assert not (tmp / "xdg").exists()
    monkeypatch.setenv("SAFETFS_CACHE_SIZE", "lots")
    assert "SAFETFS_CACHE_SIZE" in run("info", served[1], code=2).stderr


def test_a_mount_takes_a_relative_cache_as_an_option(served, tmp):
    run("mount", served[1], "mnt", "-o", "cache=here,cache_size=5GB,anonymous", cwd=tmp)
    assert (tmp / "mnt/tensors/w").read_bytes() == served[0]
    assert usage("--cache", tmp / "here")["used"] > 24 * MIB


@pytest.mark.parametrize("limit", [1, 200_000, 3_000_000, 20_000_000])
def test_it_stays_within_its_size(web, served, limit):
    assert cat(served[1], "tensors/w", "--cache-size", limit) == served[0]
    assert usage()["used"] <= limit
    assert sent(web) < 25 * MIB


def test_a_small_cache_may_lose_what_was_read_ahead(web, served, mount, monkeypatch):
    """Under direct I/O, a steady reader's bytes are read two requests before it asks for them."""
    w, source = served
    monkeypatch.setenv("SAFETFS_CACHE_SIZE", "500MB")
    path = mount(source, "--direct-io") / "tensors/w"
    # An aligned buffer makes each read one request.
    with open(path, "rb", buffering=0) as file, mmap.mmap(-1, MIB) as buffer:
        for number in range(24):
            assert file.readinto(buffer) == MIB
            assert buffer[:] == w[number * MIB : (number + 1) * MIB]
            usage(*["--clear"] * (number == 10))
    fetched = [request.span for request in web.take() if len(request.span) > 1]
    assert sum(map(len, fetched)) == (web.folder / FILE).stat().st_size


def test_damage(web, served, tmp):
    (w, source), chance = served, random.Random(0)
    cat(source)
    for damage in [
        lambda file: os.pwrite(file.fileno(), b"wrong", chance.randrange(4096, 5000)),
        lambda file: os.pwrite(file.fileno(), chance.randbytes(4096), 0),
        lambda file: os.pwrite(file.fileno(), bytes(4096), 8192),
        lambda file: file.truncate(chance.randrange(9000)),
    ]:
        for path in [*segments(tmp), *(tmp / "cache").glob("*/tally")]:
            with open(path, "r+b") as file:
                damage(file)
        assert cat(source) == w
        assert cat(source) == w
        web.take()
        assert (cat(source), sent(web)) == (w, 1)


def test_it_is_deleted_in_use(served, mount, tmp):
    w, source = served
    with open(mount(source, "--direct-io") / "tensors/w", "rb", buffering=0) as file:
        for offset in range(0, len(w), MIB):
            assert file.read(MIB) == w[offset : offset + MIB]
            if offset % (5 * MIB) == 0:
                shutil.rmtree(tmp / "cache", ignore_errors=True)
    assert usage()["used"] > 0


@pytest.mark.parametrize("kind", ["full", "read-only", "a file", "another user's"])
def test_one_that_cannot_be_written(web, served, tmp, root, kind):
    with disk(tmp / "disk", "ext4", "16M") as folder:
        if kind == "read-only":
            shell(f"mount -o remount,ro {folder}")
        elif kind == "a file":
            write(folder / "cache", b"")
        elif kind == "another user's":
            (folder / "cache/v1-0").mkdir(parents=True)
            os.chown(folder / "cache/v1-0", 1, 1)
        done = run("cat", served[1], "tensors/w", "--cache", folder / "cache", text=False)
        assert done.stdout == served[0]
        assert done.stderr.count(b"not being cached") == 1
        assert sent(web) < 25 * MIB
        assert kind != "another user's" or not os.listdir(folder / "cache/v1-0")


@pytest.fixture
def small_disk(tmp, root, isolated_env, monkeypatch):
    """It holds the cache, and has room for one copy of what is served but not for two."""
    with disk(tmp / "disk", "ext4", "48M") as folder:
        monkeypatch.setenv("SAFETFS_CACHE", str(folder / "cache"))
        yield folder


@pytest.mark.parametrize("case", ["empty", "full", "an option", "not in use", "a local source"])
def test_it_gives_way_to_an_output(web, served, small_disk, monkeypatch, case):
    (w, source), out = served, small_disk / FILE
    if case != "empty":
        cat(source)
        assert shutil.disk_usage(small_disk).free < len(w)
    options = []
    if case in ["an option", "not in use"]:
        monkeypatch.setenv("SAFETFS_CACHE", str(web.folder / "other"))
        options = ["--cache", small_disk / "cache", *["--cache-size=0"] * (case == "not in use")]
    if case == "a local source":
        source = web.folder / FILE
    before = usage("--cache", small_disk / "cache")["used"]
    assert run("convert", source, out, "--dry-run", *options).stderr == ""
    assert usage("--cache", small_disk / "cache")["used"] >= before
    run("convert", source, out, *options)
    assert load_file(out)["w"].tobytes() == w


def test_it_gives_way_to_staged_edits_and_their_commit(web, small_disk, mount):
    w = one_file(web.folder, mebibytes=14)
    one_file(web.folder / "other", seed=1, mebibytes=32)
    cat(f"{web.url}/other/{FILE}")
    assert shutil.disk_usage(small_disk).free < w.nbytes
    mounted = mount(f"{web.url}/{FILE}", "--output", small_disk / FILE)
    with open(mounted / "staging/w", "r+b") as file:
        file.write((-w).tobytes())
    run("unmount", mounted)
    assert (load_file(small_disk / FILE)["w"] == -w).all()


def test_it_stays_if_that_would_not_help(web, served, small_disk, tmp):
    cat(served[1])
    one_file(tmp / "large", mebibytes=48)
    assert "No space" in run("convert", tmp / "large" / FILE, small_disk / FILE, code=1).stderr
    write(tmp / "small" / FILE, save({"w": matrix(0)}))
    run("convert", tmp / "small" / FILE, small_disk / FILE)
    assert usage()["used"] > 24 * MIB


def test_processes_share_the_work(web, served, tmp):
    web.rate = 3e6
    readers = [start_cat(served[1], tmp / str(number)) for number in range(4)]
    assert [reader.wait() for reader in readers] == [0] * 4
    assert all((tmp / str(number)).read_bytes() == served[0] for number in range(4))
    assert sent(web) == (web.folder / FILE).stat().st_size + 4


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP])
def test_one_of_them_is_killed_or_stopped(web, served, tmp, sign):
    web.rate = 1e6
    first = start_cat(served[1], tmp / "first")
    try:
        eventually(lambda: sum(request.sent for request in web.requests) > 6 * MIB)
        second = start_cat(served[1], tmp / "second")
        first.send_signal(sign)
        assert second.wait(100) == 0
    finally:
        first.kill()
        first.wait()
    assert (tmp / "second").read_bytes() == cat(served[1]) == served[0]
