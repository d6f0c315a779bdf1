"""Remote sources from Python."""

import re
import shutil
import signal
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy
import safetfs
import safetfs.numpy
from support import ROOT, disk, eventually, python, shell, write
from support.remote import FILE, MIB, cat, matrix, one_file, sent, sharded, write_all

pytestmark = pytest.mark.slow


def test_every_way_in(hub, tmp):
    write_all(hub.folder / "org/name/main", sharded())
    source, expected = "hf://org/name", {f"t{number}": matrix(number) for number in range(3)}
    np.testing.assert_equal(safetfs.numpy.load_file(source), expected)
    with safetfs.safe_open(source, "np", anonymous=True) as file:
        for index in [np.s_[3:9, ::-2], np.s_[[200, 1, 7]], np.s_[:, [5, 1]]]:
            np.testing.assert_equal(file.get_slice("t1")[index], matrix(1)[index])
    np.testing.assert_equal(safetfs.load_state_dict(source, framework="np"), expected)
    safetfs.Checkpoint(source).save(tmp / "out.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp / "out.safetensors"), expected)
    with safetfs.mount(source, anonymous=True) as mounted:
        np.testing.assert_equal(safetfs.numpy.load_file(mounted), expected)
    with pytest.raises(FileNotFoundError, match="does not exist, or is private"):
        safetfs.safe_open("hf://org/other", "np")


@pytest.mark.parametrize("way", ["save_file", "Writer"])
def test_the_cache_gives_way_to_a_save(web, root, tmp, monkeypatch, way):
    one_file(web.folder, mebibytes=32)
    w = one_file(tmp / "other", mebibytes=14)
    with disk(tmp / "disk", "ext4", "48M") as folder:
        monkeypatch.setenv("SAFETFS_CACHE", str(folder / "cache"))
        cat(f"{web.url}/{FILE}")
        assert shutil.disk_usage(folder).free < w.nbytes
        if way == "Writer":
            with safetfs.Writer(folder / FILE) as writer:
                writer.add("w", w)
        else:
            safetfs.numpy.save_file({"w": w}, folder / FILE)
        np.testing.assert_equal(safetensors.numpy.load((folder / FILE).read_bytes()), {"w": w})


def test_scattered_rows_fetch_only_their_blocks(web):
    w, rows = one_file(web.folder, mebibytes=64), [9000, 3, 16000, 5000]
    with safetfs.safe_open(f"{web.url}/{FILE}", "np") as file:
        np.testing.assert_equal(file.get_slice("w")[rows], w[rows])
    assert sent(web) < MIB


@pytest.mark.parametrize("cache", ["0", "20GB"])
def test_data_loader_workers_read_after_a_fork(bucket, monkeypatch, cache):
    one_file(bucket.folder / "models", mebibytes=32)
    monkeypatch.setenv("SAFETFS_CACHE_SIZE", cache)
    bucket.rate = 2e6
    script = """
        import sys, threading, safetensors.torch, safetfs, torch
        rows = safetfs.safe_open("s3://models", "pt").get_slice("w")

        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 32
            def __getitem__(self, number): return rows[256 * number]

        # The workers are forked while this process has requests under way.
        busy = threading.Thread(target=lambda: rows[:])
        busy.start()
        loader = torch.utils.data.DataLoader(
            Rows(), 4, num_workers=2, multiprocessing_context="fork"
        )
        found = torch.cat(list(loader))
        busy.join()
        expected = safetensors.torch.load_file(sys.argv[1])["w"]
        assert torch.equal(found, expected[::256]) and torch.equal(rows[:], expected)
    """
    python(script, bucket.folder / "models" / FILE)


@pytest.mark.parametrize("cache", ["0", "20GB"])
def test_each_rank_fetches_its_own_rows(bucket, monkeypatch, cache):
    weights = {
        f"{n}.{kind}_proj.weight": matrix(n, 8) / 2**31 for n in range(3) for kind in ["up", "down"]
    }
    write(bucket.folder / "models" / FILE, safetensors.numpy.save(weights))
    monkeypatch.setenv("SAFETFS_CACHE_SIZE", cache)
    command = f"GLOO_SOCKET_IFNAME=lo {sys.executable} examples/tensor_parallel.py s3://models"
    totals = [float(total) for total in re.findall(r"sums to (\S+)", shell(command, ROOT))]
    assert totals == pytest.approx([weights["0.up_proj.weight"].sum()] * 2, rel=1e-5)
    spans = sorted((it.span for it in bucket.requests if it.span), key=lambda span: span.start)
    assert sum(map(len, spans)) == pytest.approx(3 * 16 * MIB, rel=0.04)
    if cache != "0":
        assert all(one.stop <= other.start for one, other in pairwise(spans))


@pytest.mark.parametrize("stalls_from", [0, MIB])
def test_ctrl_c_ends_a_wait_for_the_network(web, monkeypatch, stalls_from):
    one_file(web.folder)
    monkeypatch.setenv("SAFETFS_PATIENCE", "3000")

    def stall(request, reply):
        if request.span.start >= stalls_from:
            reply.cut, reply.ending = 0, "stall"

    web.tamper = stall
    script = f"import safetfs.numpy; safetfs.numpy.load_file('{web.url}/{FILE}')"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        eventually(lambda: any(request.span.start >= stalls_from for request in web.requests))
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
