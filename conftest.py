import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import mounts_under, run


@pytest.fixture
def tmp(monkeypatch):
    """A scratch folder that other users can reach, left with no mount in it."""
    folder = Path(tempfile.mkdtemp(prefix="safetfs-test-"))
    folder.chmod(0o755)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / ".state"))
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
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to switch users or mount a disk image")
