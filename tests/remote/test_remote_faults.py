"""Servers that go wrong. A read gives the right bytes, or an error that says what to do."""

import errno
import itertools
import os
import random
import subprocess
import threading
from pathlib import Path

import pytest
import safetfs
from support import BINARY, build, eventually, run, status, write
from support.remote import FILE, MIB, cat, one_file, refusal, sent
from support.servers.tunnel import Tunnel
from support.servers.web import Reply, file_reply

pytestmark = pytest.mark.slow

LOGIN = Reply(200, {"Content-Type": "text/html"}, b"<!doctype html><title>Sign in</title>")


def cut(ending, after):
    def fault(request, reply):
        reply.cut, reply.ending = after, ending

    return fault


def dripping(part):
    def fault(request, reply):
        reply.drips = part

    return fault


def shifted(by, longer_by=0):
    def fault(request, reply):
        span = range(request.span.start + by, request.span.stop + by + longer_by)
        return file_reply(reply.body[0], span)

    return fault


def without(*names):
    def fault(request, reply):
        reply.headers = {name: text for name, text in reply.headers.items() if name not in names}

    return fault


def answering(status, **headers):
    return lambda request, reply: Reply(status, headers)


def whole_file(request, reply):
    return file_reply(reply.body[0], None)


def static_login(request, reply):
    return Reply(206, LOGIN.headers | {"Content-Range": "bytes 0-0/9"}, b"<")


def wrong_length(request, reply):
    reply.body = (reply.body[0], reply.body[1][1:])


# Each with what is said if it never ends.
FAULTS = {
    "reset": (cut("reset", 0), "127.0.0.1"),
    "short body": (cut("close", 0), "hung up"),
    "stall": (cut("stall", 0), "stopped answering"),
    "500": (answering(500), "500"),
    "503": (answering(503), "503"),
    "429": (answering(429), "429"),
    "200": (whole_file, "ranges"),
    "later range": (shifted(1), "another range"),
    "earlier range": (shifted(-4096), "another range"),
    "wrong length": (wrong_length, "another range"),
    "no Content-Range": (without("Content-Range"), "another range"),
    "a trickle": (cut("close", 1), "hung up"),
    "a complaint": (lambda request, reply: Reply(200, body=b'{"error": 1}'), "other than the file"),
    "no ETag": (without("ETag"), "ETag"),
}


def in_the_data(request):
    return request.span.start >= 128 * 1024


@pytest.fixture
def served(web):
    return one_file(web.folder).tobytes(), f"{web.url}/{FILE}"


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_passes_and_one_that_lasts(web, served, name, monkeypatch):
    (w, source), (fault, said), count = served, FAULTS[name], itertools.count()
    web.tamper = lambda it, reply: in_the_data(it) and next(count) < 6 and fault(it, reply)
    assert cat(source) == w
    assert next(count) > 6
    run("cache", "--clear")
    web.tamper = lambda request, reply: in_the_data(request) and fault(request, reply)
    with monkeypatch.context() as patch:
        patch.setenv("SAFETFS_PATIENCE", "0.9")
        refusal(source, source, said, "attempt", command="cat", words=["slices/w/:2000"])
    web.tamper = lambda request, reply: None
    assert cat(source) == w


@pytest.mark.parametrize("cache", ["0", "1GB"])
def test_faults_at_random(web, served, cache):
    (w, source), chance = served, random.Random(1)
    faults = [fault for name, (fault, _) in FAULTS.items() if name != "stall"]
    faults += [cut(ending, chance.randrange(1, 300_000)) for ending in ["reset", "close"] * 8]
    faults += [shifted(0, -1000), shifted(0, 1000)]

    def tamper(request, reply):
        is_fit = in_the_data(request) and len(request.span) > 1000
        return is_fit and chance.random() < 0.6 and chance.choice(faults)(request, reply)

    web.tamper = tamper
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAFETFS_PATIENCE", "15")
        assert cat(source, "tensors/w", "--cache-size", cache) == w


@pytest.mark.parametrize("part", ["head", "body"])
@pytest.mark.parametrize("what", ["a file", "a listing", "credentials"])
def test_a_server_that_drips(bucket, web, monkeypatch, what, part):
    one_file(bucket.folder / "models", mebibytes=1)
    monkeypatch.setenv("SAFETFS_PATIENCE", "0.9")
    slow = Reply(200, body=bytes(MIB), drips=part)
    if what == "a file":
        bucket.tamper = lambda it, reply: it.span and in_the_data(it) and dripping(part)(it, reply)
    elif what == "a listing":
        bucket.tamper = lambda request, reply: slow
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", web.url)
        web.tamper = lambda request, reply: slow
    refusal("s3://models", "too slowly", command="cat", words=["tensors/w"])


def test_a_drip_through_a_proxy_and_tls(isolated_env, tmp, monkeypatch):
    with Tunnel(tmp, "slow.invalid") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(proxy.issuer))
        proxy.tamper = lambda request, reply: Reply(200, drips="head")
        refusal(f"https://slow.invalid/{FILE}", "too slowly")


def test_a_broken_reply_is_resumed_from_its_last_byte(web, served):
    (w, source), web.tamper = served, cut("close", 100_001)
    assert cat(source) == w
    assert sent(web) == (web.folder / FILE).stat().st_size + 1


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (whole_file, "does not serve ranges"),
        (without("ETag", "Last-Modified"), "no ETag or Last-Modified"),
        (lambda request, reply: LOGIN, "login page"),
        (lambda request, reply: reply.headers.update({"Content-Encoding": "gzip"}), "compressed"),
        (answering(302, Location="/again"), "circle"),
        (answering(302, Location="file:///etc/passwd"), "not valid"),
        (answering(401), "401"),
        (answering(404), "404"),
    ],
)
def test_servers_that_cannot_be_used(web, served, fault, said):
    web.tamper = fault
    refusal(served[1], served[1], said)


def test_a_small_file_needs_no_ranges_and_a_date_will_do(web):
    w = one_file(web.folder, mebibytes=2)

    def simple(request, reply):
        reply = whole_file(request, reply)
        del reply.headers["ETag"]
        return reply

    web.tamper = simple
    assert cat(f"{web.url}/{FILE}") == w.tobytes()


@pytest.mark.parametrize("hidden", [[], ["ETag"]])
@pytest.mark.parametrize("cache", ["0", "1GB"])
def test_a_file_that_is_replaced_in_mid_read(web, served, mount, hidden, cache):
    (w, source), web.tamper = served, without(*hidden)
    os.utime(web.folder / FILE, (1, 1))
    mounted = mount(source, "--cache-size", cache)
    with open(mounted / "tensors/w", "rb", buffering=0) as file:
        assert file.read(1000) == w[:1000]
        newer = one_file(web.folder, seed=1)
        with pytest.raises(OSError, match="Input/output"):
            file.read()
    with pytest.raises(OSError, match="Input/output"):
        (mounted / "slices/w/0").read_bytes()
    assert f"{source}: it was replaced" in Path(status(mounted)["log"]).read_text()
    assert cat(source) == newer.tobytes()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda request, reply: LOGIN, "login page"),
        (static_login, "login page"),
        (answering(404), "no longer there"),
    ],
)
def test_a_mount_recovers_when_its_server_does(web, served, mount, fault, said):
    w, source = served
    mounted, web.tamper = mount(source), fault
    with pytest.raises(OSError, match="Input/output") as caught:
        (mounted / "tensors/w").read_bytes()
    assert caught.value.errno == errno.EIO
    assert said in Path(status(mounted)["log"]).read_text()
    web.tamper = lambda request, reply: None
    assert (mounted / "tensors/w").read_bytes() == w


@pytest.mark.parametrize("stages", [False, True])
def test_nothing_but_reads_waits_for_a_stalled_server(web, served, mount, tmp, monkeypatch, stages):
    # A command that waited for the network would outlast its own time limit.
    monkeypatch.setenv("SAFETFS_PATIENCE", "3000")
    mounted = mount(served[1], *(["--output", tmp / "out.safetensors"] if stages else []))
    web.tamper = cut("stall", 0)
    paths = [mounted / f"slices/w/{100 * number}:" for number in range(1, 25)]
    readers = [subprocess.Popen(["cat", path], stdout=subprocess.DEVNULL) for path in paths]
    eventually(lambda: len(web.requests) >= 12)
    if stages:
        (mounted / "staging/w").rename(mounted / "staging/v")
        (mounted / "staging/w.json").rename(mounted / "staging/v.json")
    assert "w.json" in subprocess.check_output(["ls", "-lR", mounted], text=True, timeout=60)
    assert (status(mounted)["state"], status(mounted)["pending_error"]) == ("serving", None)
    for reader in readers:
        reader.kill()
        reader.wait(60)
    run("unmount", mounted, *(["--keep"] if stages else []))


def test_a_reader_that_leaves_stops_its_read_ahead(web, mount):
    one_file(web.folder, mebibytes=96)
    mounted, web.rate = mount(f"{web.url}/{FILE}"), 4e6
    with open(mounted / "tensors/w", "rb") as file:
        file.read(4 * MIB)
    before = threading.active_count()
    run("unmount", mounted)
    eventually(lambda: threading.active_count() <= before)
    assert sent(web) < 64 * MIB


def test_ctrl_c_ends_a_conversion_that_waits(web, served, tmp, monkeypatch):
    monkeypatch.setenv("SAFETFS_PATIENCE", "3000")
    web.tamper = lambda request, reply: in_the_data(request) and cut("stall", 0)(request, reply)
    with subprocess.Popen([BINARY, "convert", served[1], tmp / "out.safetensors"]) as process:
        eventually(lambda: len(web.requests) > 3)
        process.send_signal(2)
        assert process.wait(60) != 0
    assert not list(tmp.glob("*out*"))


@pytest.fixture
def twins(web):
    """Two models that a server gives the same tag, as nginx does for one size and second."""
    models = [one_file(web.folder / name, seed).tobytes() for seed, name in enumerate("ab")]
    for name in "ab":
        os.utime(web.folder / name / FILE, (1, 1))
    web.tamper = without("ETag")
    return models


def test_edits_are_not_resumed_on_a_twin(web, twins, mount, tmp):
    out = tmp / "out.safetensors"
    mounted = mount(f"{web.url}/a/{FILE}", "--output", out)
    with open(mounted / "staging/w", "r+b") as file:
        file.write(b"edit")
    run("unmount", mounted, "--keep")
    assert "changed" in run("mount", f"{web.url}/b/{FILE}", mounted, "--output", out, code=1).stderr


def test_a_redirect_that_moves_to_a_twin(web, twins, mount):
    def lead_to(name):
        moved = Reply(302, {"Location": f"/{name}/{FILE}"})
        web.tamper = lambda it, reply: moved if it.path == "/latest" else without("ETag")(it, reply)

    lead_to("a")
    mounted = mount(f"{web.url}/latest")
    lead_to("b")
    with pytest.raises(OSError, match="Input/output"):
        (mounted / "tensors/w").read_bytes()
    assert cat(f"{web.url}/latest") == twins[1]


def test_threads_share_one_wait_for_a_stalled_hub(hub, mount):
    one_file(hub.folder / "org/name/main", mebibytes=64)
    mounted = mount("hf://org/name")
    hub.storage.generation += 1
    hub.tamper = lambda request, reply: hub.stopping.wait() and None
    with pytest.raises(OSError, match="Input/output"):
        (mounted / "slices/w/all.stats.json").read_bytes()
    assert len(hub.requests) < 16


def test_a_failure_that_passes_is_not_remembered(web):
    write(web.folder / FILE, build({"w": ("F32", [1], bytes(4))}))
    write(web.folder / "config.json", b'{"model_type": "llama"}')
    opened = safetfs.Checkpoint(f"{web.url}/{FILE}")
    web.intercept = lambda request: Reply(503, {}, b"") if "config" in request.path else None
    opened.cast("f16")
    assert not [it for it in web.take() if "config" in it.path and it.sent]
    web.intercept = lambda _: None
    opened.cast("f16")
    assert [it for it in web.take() if "config" in it.path and it.sent]
