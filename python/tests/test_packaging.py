"""The package as users install it."""

import os
import sys

import pytest
from support import RESNET, ROOT, real_model, shell

CHECK = """
import sys, safetfs
assert safetfs.__file__.startswith(sys.prefix)
with safetfs.mount(sys.argv[1]) as root:
    print(safetfs.safe_open(root, "np").get_tensor("fc.weight").shape)
"""


def commit_working_tree(repository):
    """Makes a new repository of the checkout as it is now, since an installer clones only HEAD."""
    script = f"""
        git init --quiet --bare {repository}
        export GIT_DIR={repository} GIT_WORK_TREE={ROOT}
        git add --all
        git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false \\
            commit --quiet --no-verify --message 'The working tree'
    """
    shell(script, cwd=ROOT)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp, way):
    # The checkout's own build folder and profile, so that only this crate is compiled again.
    quickly = "--profile dev --config profile.dev.package.safetfs.opt-level=0"
    build = f"export CARGO_TARGET_DIR={ROOT}/target MATURIN_PEP517_ARGS='{quickly}'"
    if way == "wheel":
        shell(f"maturin build --quiet --out {tmp}/dist", cwd=ROOT, timeout=600)
        assert "-abi3-" in os.listdir(tmp / "dist")[0]
        package = "dist/*.whl"
    else:
        commit_working_tree(tmp / "safetfs.git")
        package = f"git+file://{tmp}/safetfs.git"
    (tmp / "check.py").write_text(CHECK)
    script = f"""
        {build}
        {sys.executable} -m venv --without-pip env
        uv pip install --quiet --system-certs --python env/bin/python {package}
        env/bin/python check.py {real_model(RESNET)}
        env/bin/safetfs mount {real_model(RESNET)} mnt
        wc -c <mnt/tensors/fc.bias
        env/bin/safetfs unmount mnt
    """
    assert shell(script, cwd=tmp, timeout=600) == "(1000, 512)\n4000\n"


def test_the_command_needs_no_python():
    assert "pyo3" not in shell("cargo tree --locked --edges normal,build", cwd=ROOT)
