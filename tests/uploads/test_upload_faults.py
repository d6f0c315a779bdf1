"""Uploads that go wrong: they end with the right bytes, or with the old state and a cure."""

import itertools
import signal
import threading

import pytest
from support import eventually, run
from support.remote import FILE, one_file
from support.servers.bucket import complaint
from support.servers.web import RESET, Reply
from support.uploads import (
    MARKER,
    converted_locally,
    failure,
    first,
    is_completion,
    is_part,
    model_at,
    model_files,
    started,
    version_of,
)

pytestmark = pytest.mark.slow


def is_write(request):
    return request.method not in ("GET", "HEAD")


@pytest.fixture
def source(tmp):
    return model_at(tmp / "source", 2, mebibytes=9)


def test_passing_faults_are_survived(out, source):
    """Every write fails once, in one way or another, before the server sees it."""
    replies = [Reply(RESET), Reply(500), Reply(503), Reply(429, {"Retry-After": "0"})]
    if out.scheme != "hf":
        replies.append(complaint(400, "ExpiredToken"))
    faults, failed = itertools.cycle(replies), set()

    def fail_once(request):
        if not is_write(request) or request.target in failed:
            return None
        failed.add(request.target)
        return next(faults)

    out.server.intercept = out.storage.intercept = fail_once
    run("convert", source, out.url)
    assert len(failed) > len(replies)
    assert out.files() == converted_locally(source)
    assert out.unfinished() == []


def test_a_reset_in_mid_part(out, source):
    out.storage.intercept = hook = first(3, is_part, lambda _: Reply(RESET))
    run("convert", source, out.url)
    assert len(hook.seen) == 3
    assert all(0 < it.received < int(it.headers["content-length"]) for it in hook.seen)
    assert out.files() == converted_locally(source)


def test_a_lost_reply_is_not_taken_for_another_writer(out, source):
    out.put(model_files(1))
    lost = set()

    def lose_once(request, _):
        is_beginning = request.target.endswith(("?uploads", "?uploads="))
        if not is_write(request) or is_beginning or request.target in lost:
            return None
        lost.add(request.target)
        return Reply(RESET)

    out.server.tamper = out.storage.tamper = lose_once
    run("convert", source, out.url, "--force")
    assert version_of(out.files()) == 2
    assert MARKER not in out.files()
    assert out.scheme != "hf" or len(out.server.history["org/model"]) == 1


def test_a_part_that_is_damaged_on_the_way_is_noticed_and_sent_again(out, source, monkeypatch):
    answer, statuses = out.storage.answer, []

    def damage(request):
        request.body = request.body[:-1] + bytes([request.body[-1] ^ 1])
        reply = answer(request)
        statuses.append(reply.status)
        return reply

    hook = first(2, is_part, damage)
    monkeypatch.setattr(out.storage, "answer", lambda request: hook(request) or answer(request))
    run("convert", source, out.url)
    assert statuses == [200 if out.scheme == "hf" else 400] * 2
    assert out.files() == converted_locally(source)


def test_a_200_that_holds_an_error(s3, source, monkeypatch):
    s3.server.intercept = hook = first(2, is_completion, lambda _: complaint(200, "InternalError"))
    run("convert", source, s3.url)
    assert len(hook.seen) == 2
    assert (before := s3.files()) == converted_locally(source)
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    for reply in [complaint(200, "InternalError"), Reply(200, body=b"  ")]:
        s3.server.intercept = first(999, is_completion, lambda _, it=reply: it)
        failure(source, s3.url, "--force")
        assert s3.files() == before
    assert s3.unfinished() == []


def test_a_store_without_conditions(s3, source):
    def is_conditional(request):
        return "if-none-match" in request.headers or "if-match" in request.headers

    s3.server.intercept = first(99, is_conditional, lambda _: complaint(501, "NotImplemented"))
    run("convert", source, s3.url)
    assert s3.files() == converted_locally(source)


@pytest.mark.parametrize(
    ("reply", "cure"),
    [(Reply(500), "try again later"), (complaint(400, "ExpiredToken"), "they have expired")],
)
def test_a_lasting_fault_leaves_the_old_state(s3, source, reply, cure, monkeypatch):
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    s3.put(before := model_files(1))
    s3.server.intercept = first(9999, is_part, lambda _: reply)
    failure(source, s3.url, "--force", expected=[cure])
    assert s3.files() == before
    assert s3.unfinished() == []


def test_the_hubs_addresses_are_renewed_when_they_expire(hf, source):
    def expire(_):
        hf.storage.generation += 1

    hf.storage.intercept = first(1, is_part, expire)
    run("convert", source, hf.url)
    assert (before := hf.files()) == converted_locally(source)
    hf.storage.intercept = first(99, is_part, expire)
    said = failure(source, hf.url, "--force", "--set-metadata", "a=b", expected=["403"])
    assert "Signature" not in said
    assert hf.files() == before


def test_a_source_that_changes_in_the_store(s3, tmp):
    files = [model_files(version, shards=1, mebibytes=16)[FILE] for version in [1, 2]]
    s3.put({FILE: files[0]})
    s3.server.intercept = first(
        1, lambda it: it.method == "POST", lambda _: s3.put({FILE: files[1]})
    )
    failure(
        f"{s3.url}/{FILE}", f"{s3.url}/new.safetensors", expected=["replaced after it was opened"]
    )
    assert s3.files() == {FILE: files[1]}
    assert s3.unfinished() == []


def test_a_local_source_that_changes(out, tmp):
    one_file(tmp / "source")

    def change(_):
        with (tmp / "source" / FILE).open("r+b") as file:
            file.seek(-1, 2)
            file.write(b"x")

    out.server.intercept = first(1, is_write, change)
    failure(tmp / "source", out.url)
    assert out.files() == {}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_leaves_the_old_state_and_a_rerun_no_parts(out, source, how):
    out.put(before := model_files(1))
    released = threading.Event()
    out.storage.intercept = hook = first(1, is_part, lambda _: released.wait(30) and Reply(RESET))
    process = started(source, out.url, "--force")
    eventually(lambda: hook.seen)
    process.send_signal(how)
    process.communicate(timeout=10)
    released.set()
    assert process.returncode != 0
    assert out.files() == before
    assert bool(out.unfinished()) == (how == signal.SIGKILL and out.scheme == "s3")
    run("convert", source, out.url, "--force")
    assert version_of(out.files()) == 2
    assert out.unfinished() == []


def test_ctrl_c_ends_the_retries_of_any_request(out, source):
    busy = Reply(429, {"Retry-After": "100"})
    out.server.intercept = hook = first(
        999, lambda it: it.method in ("POST", "PUT"), lambda _: busy
    )
    process = started(source, out.url)
    eventually(lambda: hook.seen)
    process.send_signal(signal.SIGINT)
    assert "interrupted" in process.communicate(timeout=30)[1]


def test_expired_credentials_are_named_when_a_reply_has_no_body(s3, source, monkeypatch):
    s3.server.intercept = first(2, lambda _: True, lambda _: complaint(400, "ExpiredToken"))
    run("convert", source, f"{s3.url}/{FILE}")
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    s3.server.intercept = lambda _: complaint(400, "ExpiredToken")
    failure(source, f"{s3.url}/{FILE}", "--force", expected=["they have expired"])


def test_no_blob_is_deleted_while_it_has_blocks_to_commit(az, source):
    """Azure would drop them, though Azurite does not."""
    az.put(model_files(1))
    run("convert", source, az.url, "--force")
    requests = az.server.take()
    staged = {it.path for it in requests if it.query.get("comp") == "block"}
    deleted = {it.path for it in requests if it.method == "DELETE"}
    assert staged
    assert any(it.endswith("/config.json") for it in deleted)
    assert not staged & deleted


def test_a_config_that_a_killed_run_took_away_comes_back(s3, tmp, monkeypatch):
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    s3.put(before := model_files(1))
    source, killed = model_at(tmp / "source", 1, shards=1), []
    s3.server.intercept = first(1, is_completion, lambda _: killed[0].kill() or Reply(RESET))
    killed.append(started(source, s3.url, "--force"))
    killed[0].communicate()
    assert "config.json" not in s3.files()
    run("convert", source / FILE, s3.url, "--force")
    assert s3.files()["config.json"] == before["config.json"]
    assert version_of(s3.files()) == 1


def test_a_killed_upload_into_its_sources_folder_can_be_run_again(s3, tmp, monkeypatch):
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    s3.put(model_files(1))
    words, killed = [s3.url, f"{s3.url}/copy"], []
    s3.server.intercept = first(1, is_completion, lambda _: killed[0].kill() or Reply(RESET))
    killed.append(started(*words))
    killed[0].communicate()
    run("info", s3.url)
    failure(s3.url, tmp / "out", expected=["/copy", "an upload is changing it"])
    run("convert", *words)
    files = {name.removeprefix("copy/"): it for name, it in s3.files().items() if "/" in name}
    assert version_of(files) == 1
    run("convert", s3.url, tmp / "out")


def test_an_interrupted_replacement_still_needs_force(s3, tmp, monkeypatch):
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    s3.put({FILE: b"old"})
    source = model_at(tmp / "source", 1, shards=1) / FILE

    def is_unmarking(request):
        return request.method == "DELETE" and request.path.endswith(MARKER)

    s3.server.intercept = first(1, is_unmarking, lambda _: complaint(403, "AccessDenied"))
    failure(source, s3.url, "--force", expected=["same command again"])
    failure(source, s3.url, expected=["--force"])


def test_a_second_ctrl_c_does_not_wait_for_a_silent_server(s3, source):
    released = threading.Event()
    s3.server.intercept = hook = first(99, is_write, lambda _: released.wait(60) and Reply(RESET))
    process = started(source, f"{s3.url}/{FILE}")
    eventually(lambda: hook.seen)
    eventually(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    released.set()
    process.communicate()
    assert process.returncode == 130


def is_step(request):
    """Whether it changes what a listing shows."""
    return is_completion(request) or (request.method in ("PUT", "DELETE") and not request.query)


@pytest.mark.parametrize(
    ("old", "new", "is_killed"),
    [(0, 2, True), (2, 2, True), (0, 2, False), (1, 1, False)],
)
def test_a_stop_at_any_step_of_publishing_shows_no_mix_and_a_rerun_finishes(
    s3, tmp, monkeypatch, old, new, is_killed
):
    monkeypatch.setenv("SAFETFS_PATIENCE", "3")
    source, force = model_at(tmp / "source", 2, new), ["--force"] if old else []
    before, folder, prefix = model_files(1, old) if old else {}, s3.url, s3.prefix
    for stop in itertools.count():
        url, s3.prefix = f"{folder}/{stop}", f"{prefix}{stop}/"
        s3.put(before)
        steps, processes = itertools.count(), []

        def intercept(request, steps=steps, processes=processes, stop=stop):
            step = next(steps) if is_step(request) else -1
            if step >= stop and is_killed:
                eventually(lambda: processes)
                processes[0].kill()
            is_refused = step == stop or (step > stop and is_killed)
            return complaint(403, "AccessDenied") if is_refused else None

        s3.server.intercept = intercept
        processes.append(started(source, url, *force))
        said = processes[0].communicate()[1]
        # What a killed writer had sent may still be on its way to the store.
        eventually(lambda: not s3.server.handlers)
        s3.server.intercept = lambda _: None
        if processes[0].returncode == 0:
            break
        files = s3.files()
        version_of(files)
        if MARKER in files:
            assert "interrupted" in run("info", url, code=1).stderr
            assert is_killed or (old and "run the same command again" in said)
        else:
            assert files == before
        run("convert", source, url, *force)
        assert version_of(s3.files()) == 2
        assert len(s3.files()) == len(model_files(2, new))
        assert s3.unfinished() == []
    assert stop > 4
