import itertools
import os
import shutil
import signal
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from support import mounts_under, run

from servers.bucket import Bucket
from servers.hub import Hub
from servers.isolation import isolated
from servers.web import Web

# Patterns for "module::test". These tests get the marker `slow`.
SLOW = [
    # They download real models, or build the package.
    "test_real_models::*",
    "test_real_containers::*",
    "test_packaging::test_installed_outside_the_checkout*",
    "test_model_folder::test_transformers_gives_the_same_logits",
    "test_model_folder::test_stock_safe_open*",
    "test_model_folder::test_page_faults_from_many_threads*",
    "test_views::test_tools_on_a_real_model",
    "test_beyond::test_two_ranks_each_read_half",
    "test_reading::test_the_rest_of_the_interface",
    # They repeat an operation many times, or on much data.
    "test_stress::*",
    "test_torch_files::test_pickles_past_the_limits",
    "test_power_cuts::*",
    "test_checksums::test_damage_to_any_byte",
    "test_beyond::test_a_script_that_is_stopped_*",
    "test_crashes::test_a_fault_at_every_step_*",
    "test_in_place::test_a_fault_at_every_step*",
    "test_convert::test_a_fault_at_every_step*",
    "test_diff::test_a_broken_fine_tune",
    "test_staging_files::test_fsx",
    "test_staging_meaning::test_a_fortran_array_is_read_once_*",
    "test_views::test_slow_reads_stall_nothing_*",
    "test_views::test_many_pictures_at_once_all_arrive",
    "test_outputs::test_a_header_over_the_limit_*",
    "test_outputs::test_left_over_sidecars_*",
    "test_outputs::test_a_commit_that_cannot_fit_*",
    "test_folders::test_a_header_over_the_limit_*",
    "test_sources::test_a_listing_too_long_to_sort_at_once",
    "test_sources::test_counts_past_the_limits",
    # They wait for timeouts.
    "test_hangs::*",
    "test_remote_faults::*",
    # They start other people's servers.
    "test_remote_servers::*",
    # They start a Python that imports a large framework.
    "test_gpu::*",
    "test_loaders::*",
    "test_distributed::*",
    "test_remote_python::*",
    "test_reading::test_data_loader_workers_*",
    "test_docs::test_recipe*",
    "test_docs::test_python_examples",
]
# A test is also slow if one of its parameters names a framework that takes long to import.
SLOW_FRAMEWORKS = ["tf", "tensorflow", "paddle"]
# In the files that .github/workflows/test.yml runs on macOS, these tests get the marker `linux`.
LINUX = [
    "test_checkpoint::test_tensors_are_read_only_when_converted",
    "test_checkpoint::test_a_script_that_was_killed_*",
    "test_checkpoint::test_ctrl_c_*",
    "test_checkpoint::test_saving_streams",
    "test_edits::test_a_mount_*",
    "test_picking::test_no_index_costs_*",
    "test_picking::test_a_few_picks_*",
    "test_picking::test_masks_do_not_read_*",
    "test_reading::test_slices_read_only_what_they_need",
    "test_reading::test_mappings",
    "test_reading::test_reading_releases_the_gil_*",
    "test_reading::test_tensors_outlive_their_mount",
    "test_saving::test_saves_are_atomic_and_durable",
    "test_saving::test_writer_keeps_no_tensor",
]
# So does any test that takes one of these.
LINUX_FIXTURES = {"mount", "root"}


def pytest_configure():
    # A job in the background starts with Ctrl-C ignored, and every test's children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def is_listed(item, patterns):
    return any(fnmatchcase(f"{item.path.stem}::{item.originalname}", each) for each in patterns)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.name.partition("[")[2].removesuffix("]").split("-")
        if is_listed(item, SLOW) or any(framework in parameters for framework in SLOW_FRAMEWORKS):
            item.add_marker(pytest.mark.slow)
        if is_listed(item, LINUX) or LINUX_FIXTURES.intersection(item.fixturenames):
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
def apart(tmp, monkeypatch):
    """Keeps a test away from real credentials, caches and clouds, and its retries short."""
    environment = isolated(tmp) | {"SAFETFS_PATIENCE": "3"}
    for name in set(os.environ) - set(environment):
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def web(tmp, apart):
    with Web(tmp / "served") as server:
        yield server


@pytest.fixture
def hub(tmp, apart, monkeypatch):
    with Hub(tmp / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def bucket(tmp, apart, monkeypatch):
    with Bucket(tmp / "buckets") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root, to switch users or mount a disk image")
