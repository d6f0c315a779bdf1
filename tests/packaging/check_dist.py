"""What scripts/dist has built, and the ways to install that compile. scripts/dist runs these."""

import platform
import tarfile
import zipfile

import pytest
from support import ROOT, shell
from support.installing import (
    assert_the_command_works,
    assert_the_module_works,
    commit_working_tree,
    pip_install,
)

pytestmark = pytest.mark.timeout(3600)
TAG = f"manylinux_2_28_{platform.machine()}"


@pytest.fixture
def wheel():
    (path,) = (ROOT / "dist").glob(f"safetfs-*-cp311-abi3-{TAG}.whl")
    return path


@pytest.fixture
def unoptimized(monkeypatch):
    """The wheel has shown that a release builds, and another one would take as long again."""
    monkeypatch.setenv("CARGO_TARGET_DIR", str(ROOT / "target/installs"))
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_DEBUG", "false")


def test_the_wheel_is_portable(wheel):
    said = " ".join(shell(f"auditwheel show {wheel}").split())
    assert f'is consistent with the following platform tag: "{TAG}"' in said


def test_the_library_is_stripped_and_lacks_no_function(wheel, tmp):
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract("safetfs/_native.abi3.so", tmp)
    sections = shell(f"readelf --sections --wide {library}")
    assert ".symtab" not in sections
    assert ".debug_info" not in sections
    # A function that the old glibc lacks is left without a version, which auditwheel overlooks.
    needed = [line.split() for line in shell(f"nm -D --undefined-only {library}").splitlines()]
    unversioned = {name for kind, name in needed if kind == "U" and "@" not in name}
    assert {name for name in unversioned if not name.startswith(("Py", "_Py"))} == set()


def test_the_wheel_needs_no_rust(wheel, tmp):
    pip_install(f"--only-binary :all: {wheel}", tmp)
    assert_the_command_works(tmp)
    assert_the_module_works(tmp)


def test_the_sdist_has_no_tests_or_build_products():
    (path,) = (ROOT / "dist").glob("safetfs-*.tar.gz")
    with tarfile.open(path) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    assert {"Cargo.lock", "LICENSE", "python/safetfs/py.typed"} <= set(names)
    assert [name for name in names if name.startswith(("tests/", "python/tests/"))] == []
    assert [name for name in names if name.endswith((".safetensors", ".so", ".pyc"))] == []


def test_pip_install_from_git(tmp, unoptimized):
    pip_install(f"git+{commit_working_tree(tmp / 'safetfs.git')}", tmp)
    assert_the_command_works(tmp)
    assert_the_module_works(tmp)


def test_cargo_install_from_git(tmp, unoptimized):
    url = commit_working_tree(tmp / "safetfs.git")
    shell(f"cargo install --quiet --locked --root env --git {url} safetfs", cwd=tmp, timeout=3000)
    assert_the_command_works(tmp)
