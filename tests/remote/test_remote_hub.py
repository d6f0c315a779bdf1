"""Sources on an imitation of the Hub, and the secrecy of tokens."""

import json
import os
import time
from pathlib import Path

import pytest
from support import info, python, run, status, write
from support.remote import (
    FILE,
    MIB,
    assert_whole_model,
    cat,
    one_file,
    refusal,
    sent,
    sharded,
    write_all,
)
from support.servers.web import Reply, Web

SOURCE = "hf://org/name"


@pytest.fixture
def main(hub):
    return hub.folder / "org/name/main"


def test_four_rows_take_five_requests(hub, main):
    w = one_file(main)
    write(main / "config.json", b"{}")
    assert cat(SOURCE, "slices/w/2000:2004") == w[2000:2004].tobytes()
    assert len(hub.requests + hub.storage.requests) == 5
    assert sent(hub.storage) <= 3 * 128 * 1024


def test_a_paged_repository_with_companions(hub, main, mount):
    files, hub.page_size = sharded(), 2
    write_all(main, files)
    mounted = mount(SOURCE)
    assert_whole_model(mounted, files)
    url = json.loads((mounted / "index.json").read_text())["tensors"]["t0"]["url"]
    name = "model-00001-of-00003.safetensors"
    assert url == f"{hub.url}/org/name/resolve/{hub.commit_of(main)}/{name}"


@pytest.mark.parametrize(
    ("folder", "source"),
    [
        ("org/name/main/sub dir", "hf://org/name/sub dir"),
        ("org/name/main/sub dir", f"https://huggingface.co/org/name/blob/main/sub%20dir/{FILE}"),
        ("org/name/v1", f"https://hf.co/org/name/resolve/v1/{FILE}?download=true"),
        ("org/name/v1", "{hub}/org/name/tree/v1"),
        ("org/name/main", "https://huggingface.co/org/name"),
        ("org/name/refs%2Fpr%2F3", f"hf://org/name@refs/pr/3/{FILE}"),
        ("datasets/org/name/main", "hf://datasets/org/name/"),
        ("spaces/org/name/a%2Fb", "hf://spaces/org/name@a%2Fb"),
        ("org/name/main", "hf://old/name"),
    ],
)
def test_ways_to_name_it(hub, folder, source):
    w, hub.renamed = one_file(hub.folder / folder, mebibytes=1), {"old/name": "org/name"}
    source = source.format(hub=hub.url)
    assert cat(source) == w.tobytes()
    assert cat(info(source)["files"][0]) == w.tobytes()


def test_a_mount_stays_at_its_commit(hub, main, mount):
    w = one_file(main)
    mounted, commit = mount(SOURCE), hub.commit_of(main)
    hub.commits[commit] = main.rename(main.with_name("earlier"))
    hub.storage.generation += 1
    newer = one_file(main, seed=1)
    assert (mounted / "tensors/w").read_bytes() == w.tobytes()
    assert cat(SOURCE) == newer.tobytes()


def test_an_address_is_used_until_it_expires(hub, main):
    w = one_file(main, mebibytes=48)

    def expire(request, reply):
        hub.storage.generation = 1 + min(len(hub.storage.requests) // 8, 2)

    hub.storage.tamper = expire
    assert cat(SOURCE) == w.tobytes()
    assert 2 <= [request.method for request in hub.requests].count("HEAD") <= 3


def test_storage_that_always_refuses(hub, main):
    one_file(main)
    hub.storage.tamper = lambda request, reply: Reply(403, body=request.target.encode())
    assert "signed" not in refusal(SOURCE, SOURCE, hub.storage.url, "403")


@pytest.mark.parametrize("header", ["X-Repo-Commit", "X-Linked-Etag"])
def test_a_mirror_that_serves_another_version(hub, main, header):
    one_file(main)
    hub.tamper = lambda request, reply: reply.headers.update({header: "0" * 40})
    refusal(SOURCE, "replaced")


def test_refusals(hub, main, monkeypatch):
    one_file(main, mebibytes=1)
    refusal("hf://org/other", "hf://org/other", "does not exist, or is private", "HF_TOKEN")
    refusal(f"{SOURCE}@v9", 'no revision "v9"')
    refusal(f"{SOURCE}/absent", "absent", "no such file")
    hub.gated = {"org/name"}
    refusal(SOURCE, "gated", f"{hub.url}/org/name", "hf auth login")
    hub.private = {"org/name"}
    refusal(SOURCE, "private", "hf auth login")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf_wrong" not in refusal(SOURCE, "refused your token")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong\nmore")
    assert "hf_wrong" not in refusal(SOURCE, "HF_TOKEN has characters")
    monkeypatch.delenv("HF_TOKEN")
    write(Path(os.environ["HF_HOME"], "token"), b"\xef\xbb\xbfhf_right\r\n")
    assert info(SOURCE)["files"]
    hub.take()
    refusal(SOURCE, "private", words=["--anonymous"])
    assert not any("authorization" in request.headers for request in hub.take())


@pytest.mark.parametrize(
    "refused",
    [
        Reply(402, {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "1 TB in 30 days"}),
        Reply(403, {"X-Error-Message": "Access to this resource is disabled."}),
        Reply(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request is pending"}),
        Reply(400, body=b'{"error": "That revision is ambiguous"}'),
        Reply(500, body=b'{"errors": [{"message": "We are working on it"}]}'),
    ],
)
def test_a_refusal_has_the_hubs_own_words(hub, refused):
    hub.tamper = lambda request, reply: refused
    script = """
        import huggingface_hub as hub
        try: hub.model_info("org/name")
        except hub.errors.HfHubHTTPError as error: print(error.server_message)
    """
    words = python(script).strip()
    assert words != "None"
    refusal(SOURCE, f"the Hub says: {words}")


def test_the_hubs_words_for_a_file_leave_out_the_token(hub, main, monkeypatch):
    one_file(main, mebibytes=1)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    refused = Reply(403, {"X-Error-Message": f"{hub.token} may not read gated repositories"})
    hub.tamper = lambda request, reply: "/resolve/" in request.path and refused
    assert hub.token not in refusal(SOURCE, "may not read gated repositories")


def test_what_is_not_supported_is_named(hub, monkeypatch):
    refusal(f"hf://buckets/org/name/{FILE}", "buckets are not supported", "hf buckets cp")
    refusal(f"https://huggingface.co/buckets/org/name/resolve/{FILE}", "buckets are not supported")
    monkeypatch.setenv("HF_OIDC_RESOURCE", "org/name")
    refusal(SOURCE, "HF_OIDC_RESOURCE", "hf auth token")
    assert hub.requests == []


def test_a_token_that_is_renewed_is_read_again(hub, main, mount):
    w, hub.private = one_file(main), {"org/name"}
    file = Path(os.environ["HF_HOME"], "token")
    write(file, hub.token.encode())
    mounted = mount(SOURCE)
    hub.token = "hf_renewed"
    file.write_text(hub.token)
    hub.storage.generation += 1
    assert (mounted / "tensors/w").read_bytes() == w.tobytes()


def test_a_public_mount_takes_up_no_token_later(hub, main, mount):
    w, mounted = one_file(main), mount(SOURCE)
    write(Path(os.environ["HF_HOME"], "token"), hub.token.encode())
    hub.storage.generation += 1
    assert (mounted / "tensors/w").read_bytes() == w.tobytes()
    assert not any("authorization" in request.headers for request in hub.requests)


def test_a_rate_limit_is_waited_out(hub, main):
    w, times = one_file(main, mebibytes=1), []

    def limit(request, reply):
        times.append(time.monotonic())
        return Reply(429, {"RateLimit": '"api";r=0;t=2'}) if len(times) == 1 else None

    hub.tamper = limit
    done = run("cat", SOURCE, "tensors/w", text=False)
    assert done.stdout == w.tobytes()
    assert b"wait of 2 s" in done.stderr
    assert times[1] - times[0] >= 2
    hub.tamper = lambda request, reply: Reply(429, {"Retry-After": "3600"})
    refusal(f"{SOURCE}@other", "3600 s", "HF_TOKEN")


def test_offline_what_is_cached_still_opens(hub, main, monkeypatch):
    w = one_file(main)
    assert cat(SOURCE, "slices/w/9:20") == w[9:20].tobytes()
    hub.tamper = lambda request, reply: Reply(502)
    done = run("cat", SOURCE, "slices/w/9:20", text=False)
    assert (done.stdout, b"as it was cached" in done.stderr) == (w[9:20].tobytes(), True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.take(), hub.storage.take()
    assert cat(SOURCE, "slices/w/10") == w[10].tobytes()
    refusal(SOURCE, "HF_HUB_OFFLINE", command="cat", words=["tensors/w"])
    refusal("hf://org/other", "HF_HUB_OFFLINE")
    assert hub.take() + hub.storage.take() == []


@pytest.mark.parametrize("has_links", [True, False])
def test_what_the_hubs_client_has_downloaded_is_not_fetched(
    hub, main, monkeypatch, mount, has_links
):
    w = one_file(main)
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", str(not has_links))
    python(f"import huggingface_hub as hub; hub.hf_hub_download('org/name', '{FILE}')")
    assert sent(hub.storage) > 12 * MIB
    assert next(Path(os.environ["HF_HOME"]).rglob(FILE)).is_symlink() == has_links
    assert (mount(SOURCE) / "model" / FILE).read_bytes() == (main / FILE).read_bytes()
    run("cache", "--clear")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cat(SOURCE) == w.tobytes()
    assert hub.storage.take() == []


def test_offline_the_later_of_two_known_commits_is_taken(hub, main, monkeypatch):
    one_file(main)
    info(SOURCE)
    newer = one_file(main, seed=1)
    python(f"import huggingface_hub as hub; hub.hf_hub_download('org/name', '{FILE}')")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cat(SOURCE) == newer.tobytes()


def test_names_in_a_listing_lead_nowhere_else(hub, main, tmp):
    one_file(main, mebibytes=1)
    names = ["../../../out", "/etc/passwd", "a/../../b", "a//b", "nul\0", "x" * 300, ".", ""]

    def add_names(request, reply):
        if "/tree/" in request.path:
            extra = [{"type": "file", "path": it, "size": 1, "oid": "../../x"} for it in names]
            reply.body = json.dumps(json.loads(reply.body) + extra).encode()

    hub.tamper = add_names
    run("convert", SOURCE, tmp / "copy")
    assert os.listdir(tmp / "copy") == [FILE]
    assert sorted(os.listdir(tmp)) == ["cache", "copy", "hub"]


def test_a_next_page_elsewhere_gets_no_token(hub, main, monkeypatch):
    one_file(main, mebibytes=1)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with Web(main) as other:
        link = {"Link": f'<{other.url}/page>; rel="next"'}
        hub.tamper = lambda request, reply: reply.headers.update(link)
        run("info", SOURCE, code=1)
        assert ["authorization" in request.headers for request in other.take()] == [False]


@pytest.mark.parametrize("kind", ["hub", "web"])
def test_secrets_reach_only_their_own_origin(hub, main, web, mount, tmp, monkeypatch, kind):
    one_file(main)
    if kind == "hub":
        source, home, hub.private = SOURCE, hub, {"org/name"}
        monkeypatch.setenv("HF_TOKEN", hub.token)
    else:
        source, home = web.url.replace("//", "//me:hf_right@") + f"/{FILE}?key=hf_right", web
        signed = f"{hub.storage.url}/org/name/main/{FILE}?Signature=signed-1"
        web.tamper = lambda request, reply: Reply(302, {"Location": signed})
    mounted = mount(source, "--output", tmp / "out.safetensors", "-o", "allow_other")
    (mounted / "staging/w").rename(mounted / "staging/v")
    (mounted / "staging/w.json").rename(mounted / "staging/v.json")
    assert mounted.stat().st_mode & 0o077 == 0
    hub.storage.tamper = lambda request, reply: Reply(403, body=request.target.encode())
    with pytest.raises(OSError, match=r"Input/output|Permission denied"):
        (mounted / "tensors/w").read_bytes()
    assert "403" in Path(status(mounted)["log"]).read_text()

    files = [mounted / "index.json", mounted / ".safetfs", Path("/proc/self/mountinfo")]
    for folder in [".state", "cache", ".out.safetensors.spool"]:
        files += [path for path in (tmp / folder).rglob("*") if path.is_file()]
    seen = [file.read_bytes() + bytes(file) for file in files]
    commands = [["status"], ["status", "--json"], ["info", source, "--json"], ["check", source]]
    commands += [["cat", source, "tensors/w"], ["diff", source, main], ["unmount", mounted]]
    for words in commands:
        done = run(*words, code=None, text=False)
        seen.append(done.stdout + done.stderr)
    for secret in [b"hf_right", b"signed-1", b"bWU6aGZfcmlnaHQ"]:
        assert not any(secret in text for text in seen)
    assert all("authorization" in request.headers for request in home.requests)
    assert not any(
        "authorization" in it.headers or "hf_right" in repr(it) for it in hub.storage.requests
    )
