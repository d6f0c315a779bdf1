"""Installing safetfs as a user does, and using what was installed."""

import shutil
import subprocess
import sys

from . import EXAMPLE, ROOT, contents, shell, write
from .servers.web import Web

COMMAND = """
    test -z "$(command -v cargo rustc)"
    test "$(command -v safetfs)" = "$PWD/env/bin/safetfs"
    safetfs mount "$1" mnt
    cp mnt/tensors/embed.weight mounted
    safetfs unmount mnt
    safetfs convert "$1" converted.safetensors --drop step
    safetfs cat "$2" tensors/embed.weight >remote
"""
MODULE = """
import sys, safetfs
assert safetfs.__file__.startswith(sys.prefix)
with safetfs.mount(sys.argv[1]) as root:
    for source in (root, sys.argv[2]):
        sys.stdout.buffer.write(safetfs.safe_open(source, "np").get_tensor("embed.weight"))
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
    return f"file://{repository}"


def pip_install(package, folder):
    """Into `folder/env`, which gets nothing else but what the package depends on."""
    shell(f"{sys.executable} -m venv --without-pip env", cwd=folder)
    install = f"{sys.executable} -m pip --python env/bin/python install --quiet --no-compile"
    shell(f"{install} {package}", cwd=folder, timeout=3000)


def without_rust(folder, *command):
    """Runs a command on a local and a remote source, with next to nothing but `folder/env`."""
    tools = folder / "tools"
    if not tools.exists():
        tools.mkdir()
        for name in ("bash", "cp", "fusermount3"):
            (tools / name).symlink_to(shutil.which(name))
    source = write(folder / "served" / EXAMPLE.name, EXAMPLE.read_bytes())
    with Web(source.parent) as web:
        done = subprocess.run(
            [*command, source, f"{web.url}/{source.name}"],
            cwd=folder,
            env={"PATH": f"{folder}/env/bin:{tools}", "HOME": str(folder)},
            capture_output=True,
            timeout=120,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_the_command_works(folder):
    without_rust(folder, "bash", "-euc", COMMAND, "bash")
    expected = contents(EXAMPLE)
    del expected["step"]
    assert contents(folder / "converted.safetensors") == expected
    assert (folder / "mounted").read_bytes() == expected["embed.weight"][2]
    assert (folder / "remote").read_bytes() == expected["embed.weight"][2]


def assert_the_module_works(folder):
    found = without_rust(folder, "python", "-c", MODULE)
    assert found == 2 * contents(EXAMPLE)["embed.weight"][2]
