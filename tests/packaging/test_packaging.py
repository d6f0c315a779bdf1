"""The package as users install it. check_dist.py has the checks that compile it anew."""

import pytest
from support import ROOT, shell
from support.installing import assert_the_command_works, assert_the_module_works, pip_install


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_installed_outside_the_checkout(tmp):
    # After `maturin develop`, this has nothing to compile.
    shell(f"maturin build --quiet --locked --out {tmp}/dist", cwd=ROOT, timeout=600)
    (wheel,) = (tmp / "dist").glob("*-abi3-*.whl")
    pip_install(wheel, tmp)
    assert_the_command_works(tmp)
    assert_the_module_works(tmp)


def test_the_command_needs_no_python():
    assert "pyo3" not in shell("cargo tree --locked --edges normal,build", cwd=ROOT)
