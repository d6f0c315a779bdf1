"""Remote sources in every command, and how much they fetch."""

import json
import os
import pty
import shutil
import subprocess
import urllib.request

import pytest
from safetensors.numpy import load_file, save
from support import BINARY, contents, index_of, info, run, status, write
from support.remote import (
    FILE,
    INDEX,
    MIB,
    assert_whole_model,
    cat,
    matrix,
    one_file,
    refusal,
    sent,
    sharded,
    write_all,
)
from support.servers.web import Reply


def test_four_rows_and_a_column(web):
    w, source = one_file(web.folder, mebibytes=32), f"{web.url}/{FILE}"
    assert cat(source, "slices/w/5000:5004") == w[5000:5004].tobytes()
    assert len(web.requests) == 3
    assert sent(web) <= 3 * 128 * 1024 + 1
    assert cat(source, "slices/w/:,7") == w[:, 7].tobytes()
    assert len(web.requests) < 40
    assert sent(web) <= 32 * MIB


@pytest.mark.parametrize("cache", ["0", "2MB", "20GB"])
@pytest.mark.parametrize("options", [[], ["--direct-io"]])
def test_a_mount_fetches_each_byte_once(web, mount, cache, options):
    w = one_file(web.folder, mebibytes=24)
    mounted = mount(f"{web.url}/{FILE}", "--cache-size", cache, *options)
    assert (mounted / "slices/w/300:304").read_bytes() == w[300:304].tobytes()
    assert sent(web) < MIB
    assert (mounted / "tensors/w").read_bytes() == w.tobytes()
    assert sent(web) <= 24 * MIB + 128 * 1024


def test_a_glance_at_a_mount_reads_little_ahead(web, mount):
    w = one_file(web.folder, mebibytes=64)
    with open(mount(f"{web.url}/{FILE}") / "tensors/w", "rb", buffering=0) as file:
        for row in [9000, 100, 15000]:
            assert os.pread(file.fileno(), 4096, 4096 * row) == w[row].tobytes()
    assert sent(web) < 2 * MIB


def test_an_index_on_a_web_server(web, mount):
    files = sharded()
    write_all(web.folder / "a b", files)
    source = f"{web.url}/a b/{INDEX}?token=1"
    assert "cannot be listed" in run("convert", source, web.folder / "out").stderr
    assert_whole_model(mount(source), {k: v for k, v in files.items() if k.startswith("model")})
    assert all(request.query == {"token": "1"} for request in web.take())
    (web.folder / "a b/model-00002-of-00003.safetensors").unlink()
    refusal(source, "missing 1 of 3 shards", "model-00002-of-00003")
    refusal(f"{web.url}/a b/", "cannot be listed", "index")


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "http://127.0.0.1:1/x", "%2e%2e/x"])
def test_an_index_never_leads_outside_its_folder(web, name):
    write(web.folder / "x.safetensors", save({"w": matrix(0)}))
    write(web.folder / "m" / INDEX, index_of(w=f"{name}.safetensors"))
    run("info", f"{web.url}/m/{INDEX}", code=1)
    assert all(each.path.startswith("/m/") and "/../" not in each.path for each in web.take())


def test_the_index_of_a_mount_has_addresses(web, mount):
    w = one_file(web.folder, mebibytes=1)
    mounted = mount(f"{web.url}/{FILE}")
    index = json.loads((mounted / "index.json").read_text())
    listed = index["tensors"]["w"]
    assert (index["files"], listed.get("file")) == ({}, None)
    span = f"bytes={listed['offset']}-{listed['offset'] + listed['nbytes'] - 1}"
    request = urllib.request.Request(listed["url"], headers={"Range": span})
    assert urllib.request.urlopen(request).read() == w.tobytes()
    assert cat(mounted) == w.tobytes()


def test_status_counts_what_is_fetched_and_cached(web, mount, tmp):
    one_file(web.folder)
    source = f"{web.url}/{FILE}"
    mounted = mount(source)
    assert status(mounted)["sources"] == [source]
    assert status(mounted)["fetched"] == 128 * 1024
    (mounted / "tensors/w").read_bytes()
    size = (web.folder / FILE).stat().st_size
    assert status(mounted)["fetched"] == size
    assert size <= status(mounted)["cached"] < 1.01 * size
    assert "fetched  12.6 MB\n  cached   12.6 MB" in run("status", mounted).stdout
    run("cache", "--clear")
    assert status(mounted)["cached"] == 0
    assert status(mount(web.folder / FILE))["fetched"] is None


def test_every_command(bucket, mount, tmp):
    folder, source = bucket.folder / "models/m", "s3://models/m"
    write_all(folder, sharded())
    assert info(source)["files"][0] == f"{source}/model-00001-of-00003.safetensors"
    for words in [
        ["ls", "-l", "model"],
        ["cat", "slices/t2/all.stats.json"],
        ["cat", "as/f16/metadata.json"],
    ]:
        assert run(words[0], source, *words[1:]).stdout == run(words[0], folder, *words[1:]).stdout
    run("check", source)
    run("diff", source, folder)
    run("diff", folder, source)
    run("convert", source, tmp / "out")
    assert contents(tmp / "out") == contents(folder)
    assert (tmp / "out/config.json").read_bytes() == (folder / "config.json").read_bytes()
    shutil.copytree(mount(folder) / "tensors", bucket.folder / "models/raw")
    run("diff", "s3://models/raw", folder)
    several = [
        f"{source}/model-00001-of-00003.safetensors",
        folder / "model-00003-of-00003.safetensors",
    ]
    run("convert", *several, tmp / "two.safetensors")
    assert sorted(load_file(tmp / "two.safetensors")) == ["t0", "t2"]


def test_a_mounts_output_has_to_be_local(bucket, tmp):
    one_file(bucket.folder / "models", mebibytes=1)
    source, out = f"s3://models/{FILE}", "s3://models/out?secret"
    said = run("mount", source, tmp / "mnt", "--output", out, code=2).stderr
    assert "not a local path" in said
    assert "secret" not in said


def test_staging_over_a_remote_source(web, mount, tmp):
    w, source, out = one_file(web.folder), f"{web.url}/{FILE}", tmp / "out.safetensors"
    mounted = mount(source, "--output", out)
    with open(mounted / "staging/w", "r+b") as file:
        file.seek(5 * MIB)
        file.write(b"edit")
    run("unmount", mounted, "--keep")
    assert sent(web) < 3 * MIB
    mounted = mount(source, "--output", out)
    expected = w.tobytes()[: 5 * MIB] + b"edit" + w.tobytes()[5 * MIB + 4 :]
    assert (mounted / "staging/w").read_bytes() == expected
    run("cache", "--clear")
    run("unmount", mounted)
    assert load_file(out)["w"].tobytes() == expected


def test_edits_outlast_an_outage_and_never_land_on_another_version(web, mount, tmp):
    w, source, out = one_file(web.folder), f"{web.url}/{FILE}", tmp / "out.safetensors"
    mounted = mount(source, "--output", out)
    with open(mounted / "staging/w", "r+b") as file:
        file.write(b"edit")
    web.tamper = lambda request, reply: Reply(500)
    assert "500" in run("unmount", mounted, code=1).stderr
    assert not out.exists()
    web.tamper = lambda request, reply: None
    (web.folder / FILE).rename(tmp / "old")
    one_file(web.folder, seed=1)
    assert "changed" in run("mount", source, mounted, "--output", out, code=1).stderr
    (tmp / "old").rename(web.folder / FILE)
    run("unmount", mount(source, "--output", out))
    assert load_file(out)["w"].tobytes() == b"edit" + w.tobytes()[4:]


def test_a_long_fetch_shows_progress_on_a_terminal(web, tmp):
    w, web.rate = one_file(web.folder), 1e6
    ours, theirs = pty.openpty()
    with open(tmp / "out", "wb") as out:
        words = [BINARY, "cat", f"{web.url}/{FILE}", "tensors/w"]
        subprocess.run(
            words, stdout=out, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"}
        )
    assert b"fetching" in os.read(ours, 1 << 16)
    assert (tmp / "out").read_bytes() == w.tobytes()
    os.close(ours)
    os.close(theirs)


def test_proxies(web, monkeypatch):
    for proxy, exempt, expected in [
        ("http_proxy", "", 1),
        ("HTTPS_PROXY", "", 0),
        ("ALL_PROXY", "other, 127.0.0.0/8", 0),
    ]:
        one_file(web.folder, mebibytes=1)
        with monkeypatch.context() as patch:
            patch.setenv(proxy, "http://me:secret@127.0.0.1:1")
            patch.setenv("NO_PROXY", exempt)
            said = run("info", f"{web.url}/{FILE}", code=expected).stderr
            assert "secret" not in said
            assert ("the proxy 127.0.0.1:1" in said) == bool(expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("http://", "not valid"),
        ("http://127.0.0.1:port/a?secret", "not valid"),
        ("s3://", "name of a bucket"),
        ("s3://key:secret@models/a", "login or a query"),
        ("s3://models/a/../b", "`..`"),
        ("az://models/a", "AZURE_STORAGE_ACCOUNT"),
        ("s3://key:se/secret@models/a", "login or a query"),
        (" http://127.0.0.1:1/a?secret", "No such file"),
        ("hf://", "hf://ORG/NAME"),
        ("http://127.0.0.1:1/a?secret", "refused"),
    ],
)
def test_mistyped_sources(isolated_env, source, expected):
    assert "secret" not in refusal(source, expected)


def test_an_address_in_the_wrong_place_keeps_its_secrets(web, tmp):
    one_file(web.folder, mebibytes=1)
    source = f"{web.url}/{FILE}?sig=secret"
    for words in [["mount", source, source], ["status", source], ["cat", source, source], [source]]:
        done = run(*words, code=None, cwd=tmp)
        assert (done.returncode > 0, "secret" in done.stderr) == (True, False)
    assert not (tmp / "http:").exists()
