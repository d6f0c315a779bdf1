"""What arrives in each kind of remote output, and what is refused before anything is sent."""

import json
import os
import signal

import numpy as np
import pytest
import safetensors.numpy
import safetfs
import torch
import transformers
from support import entry, eventually, frame, python, run, write
from support.gguf_files import save_gguf
from support.models import assert_loads_as, logits, saved, tiny, wide
from support.remote import FILE, MIB, matrix, one_file, write_all
from support.servers import real
from support.servers.bucket import complaint
from support.servers.discarding import Discarding
from support.servers.web import Reply
from support.uploads import (
    converted_locally,
    failure,
    files_in,
    first,
    is_part,
    model_at,
    model_files,
    started,
)

pytestmark = pytest.mark.slow


def traffic(server):
    requests = server.take()
    return sum(it.received for it in requests), sum(it.sent for it in requests)


def test_a_model_loads_and_has_the_bytes_of_a_local_output(out, tmp):
    model = tiny(vocab_size=100_000)
    source = saved(model, tmp / "source")
    write_all(source, {"empty": b"", "sub folder/é +%41#&?.txt": b"odd"})
    said = run("convert", source, out.url, "--max-shard-size", "7MB").stderr
    assert f"wrote {out.url}: " in said
    assert out.files() == converted_locally(source, "--max-shard-size", "7MB")
    assert out.unfinished() == []
    write_all(tmp / "back", out.files())
    assert_loads_as(tmp / "back", model)
    run("diff", source, out.url)


def test_from_the_hub_to_s3_as_fp8_with_no_disk_and_one_fetch(s3, hf, tmp):
    model = wide(hidden_size=1024, intermediate_size=4096).bfloat16()
    source = saved(model, tmp / "source")
    hf.put(files_in(source))
    said = run("convert", hf.url, s3.url, "--quantize", "fp8").stderr
    assert "quantized 14 weights" in said
    assert not [path for name in ["cache", ".state"] for path in (tmp / name).rglob("*")]
    assert traffic(hf.storage)[1] < 1.25 * (source / FILE).stat().st_size
    assert s3.files() == converted_locally(source, "--quantize", "fp8")
    write_all(tmp / "back", s3.files())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp / "back")
    ours, theirs = (logits(it).float().flatten() for it in (loaded, model))
    assert torch.cosine_similarity(ours, theirs, 0) > 0.98
    run("convert", hf.url, s3.url, "--force", "--cache-size", "1GB")
    assert sum(map(len, files_in(tmp / "cache").values())) > MIB


def test_a_gguf_as_one_file_or_a_set(out, tmp):
    source = tmp / "source.gguf"
    save_gguf(source, {f"t{n}": matrix(n).view(np.float32)[:64] for n in range(3)})
    (tmp / "local").mkdir()
    for name, words in [("one.gguf", []), ("set.gguf", ["--max-shard-size", "300KB"])]:
        for folder in [out.url, tmp / "local"]:
            run("convert", source, f"{folder}/{name}", *words)
    assert len(out.files()) == 4
    assert out.files() == files_in(tmp / "local")
    again = [source, f"{out.url}/set.gguf", "--max-shard-size", "300KB"]
    failure(*again, expected=["already exists"])
    if out.scheme != "hf":
        failure(*again, "--force", expected=["some old and some new"])
    failure(source, f"{out.url}/set-00002-of-00003.gguf", "--force", expected=["one shard"])


@pytest.mark.parametrize("edit", [["--rename", "^w$", "renamed"], ["--set-metadata", "step=12"]])
def test_s3_copies_what_has_not_changed(s3, tmp, edit):
    one_file(tmp / "source", mebibytes=40)
    s3.put(files_in(tmp / "source"))
    words = ["convert", f"{s3.url}/{FILE}", f"{s3.url}/new.safetensors", *edit]
    (planned,) = json.loads(run(*words, "--dry-run", "--json").stdout)["files"]
    assert planned["nbytes_to_send"] == 5 * MIB
    assert "send     5.2 MB, and the server copies 36.7 MB" in run(*words, "-n").stdout
    assert {it.method for it in s3.server.take()} == {"GET", "HEAD"}
    run(*words)
    assert max(traffic(s3.server)) < 5.5 * MIB
    expected = converted_locally(tmp / "source", *edit)[FILE]
    assert s3.files()["new.safetensors"] == expected

    def is_copy(request):
        return "x-amz-copy-source" in request.headers

    s3.server.intercept = first(99, is_copy, lambda _: complaint(501, "NotImplemented"))
    run(*words, "--force")
    assert traffic(s3.server)[0] > 40 * MIB
    assert s3.files()["new.safetensors"] == expected


def test_a_dry_run_lists_the_objects_and_changes_nothing(out, tmp):
    out.put(old := model_files(1, shards=3))
    source = model_at(tmp / "source", 2, shards=1)
    report = json.loads(run("convert", source, out.url, "--force", "-n", "--json").stdout)
    sizes = {name: len(data) for name, data in converted_locally(source).items()}
    assert {it["path"]: it["nbytes_to_send"] for it in report["files"]} == {
        f"{out.url}/{name}": size for name, size in sizes.items()
    }
    assert set(report["removed_files"]) == {f"{out.url}/{it}" for it in old if it not in sizes}
    assert {it.method for it in out.server.take()} <= {"GET", "HEAD"}


def test_huggingface_hub_agrees_with_the_imitation_and_reads_ours(hf, tmp, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    model = tiny(vocab_size=100_000)
    source = saved(model, tmp / "source", max_shard_size="7MB")
    run("convert", source, hf.url)
    assert hf.server.private == {"org/model"}
    assert len(hf.server.history["org/model"]) == 1
    hf.server.large_files.clear()
    script = """
        import sys, huggingface_hub as hub
        source, back = sys.argv[1:]
        hub.create_repo("org/theirs", private=True)
        hub.upload_folder(repo_id="org/theirs", folder_path=source)
        for name in ["theirs", "model"]:
            hub.snapshot_download(f"org/{name}", local_dir=f"{back}/{name}")
    """
    python(script, source, tmp / "back")
    assert files_in(source).items() <= files_in(tmp / "back/theirs").items()
    assert_loads_as(tmp / "back/model", model)
    run("diff", "hf://org/theirs", hf.url)


def test_the_hub_is_not_sent_what_it_has_and_takes_a_large_file_whole(hf, tmp):
    one_file(tmp / "source", mebibytes=30)
    hf.server.chunk_size = 1 << 30
    run("convert", tmp / "source", f"{hf.url}/a")
    assert [it.method for it in hf.storage.take()] == ["PUT"]
    run("convert", tmp / "source", f"{hf.url}/b")
    assert hf.storage.take() == []
    assert hf.files() == {
        f"{it}/{FILE}": converted_locally(tmp / "source", name=it)[FILE] for it in "ab"
    }


def test_a_function_that_gives_other_values_each_time_is_refused_on_the_hub(hf, tmp):
    tensors = {name: np.zeros(1 << 18, np.float32) for name in "abc"}
    write(tmp / FILE, safetensors.numpy.save(tensors))
    random = np.random.default_rng(0)
    noisy = safetfs.Checkpoint(tmp / FILE).map(lambda _, it: random.random(it.shape, it.dtype))
    with pytest.raises(safetfs.SafetensorError, match="when it was read again"):
        noisy.save(hf.url)
    assert hf.files() == {}


def sparse(path, size):
    write(path, frame({"w": entry("U8", [size], 0, size)}))
    os.truncate(path, path.stat().st_size + size)
    return path


def test_a_terabyte_is_sent_in_parts_that_fit_the_limits(tmp, isolated_env, monkeypatch):
    """From a disk only its first parts are waited for. From the bucket, all of it is copied."""
    with Discarding(tmp) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        source = sparse(tmp / "sparse" / FILE, 10**12)
        process = started(source, f"s3://models/{FILE}")
        eventually(lambda: len(server.parts) >= 2)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.communicate()[1]
        (size,) = set(server.parts.values())
        assert source.stat().st_size / 10_000 <= size <= 5 << 30
        assert "DELETE" in [it.method for it in server.take()]
        run(
            "convert",
            f"s3://sparse/{FILE}",
            "s3://models/renamed.safetensors",
            "--rename",
            "w",
            "v",
        )
        assert 10**12 < server.size < 10**12 + 10**4


def test_a_file_too_large_for_the_hub_is_refused_at_once(hf, tmp):
    failure(sparse(tmp / FILE, 10**12), hf.url, expected=["50.0 GB", "--max-shard-size"])
    assert not hf.branch.exists()


def test_no_permission_is_found_before_anything_is_sent(s3, hf, az, tmp, monkeypatch):
    source = model_at(tmp / "source", 1, mebibytes=1)
    az.server.intercept = first(99, lambda it: it.method == "PUT", lambda _: complaint(403, "No"))
    failure(source, az.url, expected=["may write"])
    s3.server.intercept = first(9, lambda it: it.method == "DELETE", lambda _: complaint(403, "No"))
    failure(source, s3.url, expected=["delete"])
    s3.server.intercept = first(1, lambda it: it.method == "HEAD", lambda _: Reply(403))
    failure(source, f"{s3.url}/{FILE}", "--force", expected=["permissions to read"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", real.READER)
    failure(source, f"{s3.url}/{FILE}", expected=["AccessDenied", "may write"])
    hf.server.read_only = {"org", "org/model"}
    failure(source, hf.url, expected=["rights to create", "token that may write"])
    hf.put({".gitattributes": b""})
    failure(source, hf.url, expected=["write token"])
    monkeypatch.delenv("HF_TOKEN")
    failure(source, hf.url, expected=["hf auth login"])
    assert not any(is_part(it) for each in [s3, hf, az] for it in each.storage.take())


def test_the_hubs_refusals_come_before_the_weights(hf, tmp):
    source = model_at(tmp / "source", 1)
    write(source / "README.md", b"---\nbase_model: /data/base\n---\n")
    failure(source, hf.url, expected=["README.md", "not a valid model id"])
    assert not hf.branch.exists()
    (source / "README.md").unlink()
    hf.server.tamper = lambda *_: hf.server.private.clear()
    failure(source, hf.url, expected=["is public"])
    assert hf.storage.take() == []


def test_outputs_that_cannot_be_written(s3, hf, tmp):
    source = model_at(tmp / "source", 1)
    for address, code, expected in [
        ("gs://models/out", 2, "gcloud storage cp"),
        ("https://me:secret@127.0.0.1:1/out?secret", 2, "s3://, az:// or hf://"),
        ("s3://models/a/../b", 2, "`..`"),
        ("s3://models/out.bin", 2, "does not write .bin"),
        ("s3://absent/out", 1, "bucket's name"),
        ("hf://model", 2, "hf://ORG/NAME"),
        ("hf://org/model@branch", 1, "makes no branch"),
    ]:
        assert "secret" not in failure(source, address, expected=[expected], code=code)
    s3.put({"file": b"mine"})
    failure(source, f"{s3.url}/file", "--force", expected=["it is a file"])
