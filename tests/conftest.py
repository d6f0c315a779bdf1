import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

# It reads its settings once, which must not happen in a test that has changed them.
import huggingface_hub.constants  # noqa: F401
import pytest
from support import mounts_under, run
from support.servers.bucket import Bucket
from support.servers.hub import Hub
from support.servers.isolation import NO_CLOUD, isolated
from support.servers.web import Web

pytest.register_assert_rewrite("support.edited_mount", "support.in_place", "support.strace")

# The tests in compressors/ need an environment of their own.
collect_ignore = ["compressors", "fixtures", "fuzz"]
# A test that takes one of these gets the marker `linux`.
LINUX_FIXTURES = {"mount", "root"}


def pytest_configure():
    # A job in the background starts with Ctrl-C ignored, and every test's children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(NO_CLOUD)
    os.environ.pop("STORAGE_EMULATOR_HOST", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if LINUX_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.linux)


@pytest.fixture
def tmp(monkeypatch):
    """A scratch folder that other users can reach, left with no mount in it."""
    folder = Path(tempfile.mkdtemp(prefix="safetfs-test-"))
    folder.chmod(0o755)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / ".state"))
    monkeypatch.setenv("SAFETFS_CACHE", str(folder / ".cache"))
    yield folder
    for point in reversed(mounts_under(folder)):
        if run("unmount", point, "--discard", code=None).returncode and point in mounts_under(
            folder
        ):
            os.system(f"fusermount3 -uz '{point}'")
    assert not mounts_under(folder)
    shutil.rmtree(folder)


@pytest.fixture
def mount(tmp):
    """Mounts a source on a new folder, and returns that."""
    numbers = itertools.count()

    def mount(*words):
        point = tmp / f"mnt{next(numbers)}"
        run("mount", *words[:1], point, *words[1:])
        return point

    return mount


@pytest.fixture
def isolated_env(tmp, monkeypatch):
    """Keeps a test away from real credentials, caches and clouds, and its retries short."""
    environment = isolated(tmp) | {"SAFETFS_PATIENCE": "3"}
    for name in set(os.environ) - set(environment):
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def web(tmp, isolated_env):
    with Web(tmp / "served") as server:
        yield server


@pytest.fixture
def hub(tmp, isolated_env, monkeypatch):
    with Hub(tmp / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def bucket(tmp, isolated_env, monkeypatch):
    with Bucket(tmp / "buckets") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to switch users or mount a disk image")
