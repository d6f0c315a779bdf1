"""The real CUDA code, against a stand-in for the driver."""

import ctypes.util
import json
import os
import random
import subprocess
import sys

import pytest
from support import BINARY, EXAMPLE, ROOT, build, python, run, shell, write

pytestmark = pytest.mark.slow

NOISE = random.Random(0).randbytes
TENSORS = {"large": NOISE(9_000_001), "empty": b""} | {
    f"small{n}": NOISE(n * 99) for n in range(1, 40)
}


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    source = ROOT / "tests/support/cuda_stand_in.c"
    compiler = f"cc -shared -fPIC -Wall -Werror -Wl,-soname,libcuda.so.1 {source}"
    shell(
        f"{compiler} -O1 -o libcuda.so.1; mkdir stubs; {compiler} -DSTUB -o stubs/libcuda.so",
        folder,
    )
    return folder


class Driver:
    def __init__(self, library, tmp):
        self.source = write(tmp / "m.safetensors", build(TENSORS))
        self.file = tmp / "report.json"
        self.variables = {
            **os.environ,
            "LD_LIBRARY_PATH": str(library),
            "STAND_IN_REPORT": str(self.file),
        }

    def env(self, **switches):
        return self.variables | {
            f"STAND_IN_{name.upper()}": value for name, value in switches.items()
        }

    def export(self, *words, code=0, **switches):
        done = run(
            "export", self.source, "--device", "cuda:1", *words, code=code, env=self.env(**switches)
        )
        assert self.report()["leaks"] == 0
        return done

    def python(self, script, *words, **switches):
        said = python(script, self.source, *words, env=self.env(**switches))
        assert self.report()["leaks"] == 0
        return said

    def report(self):
        return json.loads(self.file.read_text())


@pytest.fixture
def driver(library, tmp):
    return Driver(library, tmp)


@pytest.mark.parametrize(
    ("limit", "size"), [("64KiB", 1 << 16), ("4MiB", 4 << 20), ("256MiB", 256 << 20)]
)
def test_export_stays_within_its_host_memory(driver, limit, size):
    report = json.loads(driver.export("--verify", "--json", "--host-memory", limit).stdout)
    assert (report["tensors"], report["nbytes"]) == (41, sum(map(len, TENSORS.values())))
    assert 0 < driver.report()["pinned_peak"] <= size


def test_export_of_paths_and_mounts(driver, mount):
    assert (
        "verified" in driver.export("slices/large/::-3", "model/m.safetensors", "--verify").stdout
    )
    driver.source = mount(EXAMPLE) / "as/f32"
    assert "1.1 kB to cuda:1" in driver.export("--verify").stdout
    driver.source = driver.source.parents[1]
    assert "pinned memory" in driver.export("--verify", "--pinned").stdout
    assert driver.report()["copies"] == 0


def test_a_missing_wait_would_be_noticed(driver):
    words = ("tensors/large", "--verify", "--host-memory=64KiB")
    driver.export(*words)
    assert "differs from its source" in driver.export(*words, code=1, no_wait="9").stderr


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        ("cuInit:1:100", "the driver sees 0"),
        ("cuInit:1:803", "DRIVER_MISMATCH"),
        ("cuDevicePrimaryCtxRetain:1:2", "open a context"),
        ("cuMemAlloc_v2:7:2", "bytes of device memory"),
        ("cuMemHostAlloc:2:2", "bytes of pinned host memory"),
        ("cuStreamCreate:2:2", "create a stream"),
        ("cuMemcpyHtoDAsync_v2:5:700", "ILLEGAL_ADDRESS"),
        ("cuStreamSynchronize:6:719", "copy to the device"),
        ("cuMemcpyDtoH_v2:2:700", "copy to the host"),
    ],
)
def test_a_failure_is_an_error_and_frees_everything(driver, fail, message):
    said = driver.export("--verify", "--host-memory=2MiB", code=1, fail=fail).stderr
    assert message in said
    assert "hint: " in said


def test_a_read_error_or_ctrl_c_midway(driver):
    midway = {"raise": "cuMemcpyHtoDAsync_v2:3:2"}
    assert "interrupted" in driver.export("--host-memory=64KiB", code=1, **midway).stderr
    script = """
        import os, sys, safetfs
        os.environ["SAFETFS_HOST_MEMORY"] = "64KiB"
        with safetfs.mount(sys.argv[1]) as root:
            try: safetfs.read(root / "tensors/large", "cuda:0")
            except KeyboardInterrupt: print("stopped")
    """
    assert driver.python(script, **midway) == "stopped\n"
    said = driver.export(
        "--host-memory=64KiB", code=1, run=f"truncate -s 99 {driver.source}", **midway
    )
    assert "truncated" in said.stderr


def test_devices_that_are_not_there(driver):
    assert (
        "no device cuda:2" in run("export", EXAMPLE, "--device=2", code=1, env=driver.env()).stderr
    )
    assert "only on macOS" in run("export", EXAMPLE, "--device=mps", code=1).stderr
    run("export", EXAMPLE, "--device=tpu", code=2)
    if not ctypes.util.find_library("cuda"):
        assert "no CUDA driver" in run("export", EXAMPLE, "--device=cuda", code=1).stderr


def test_the_toolkit_s_stub_does_not_hide_the_driver(driver, library):
    driver.variables["LD_LIBRARY_PATH"] = f"{library}/stubs:{library}"
    assert "verified" in driver.export("--verify").stdout
    if not ctypes.util.find_library("cuda"):
        driver.variables["LD_LIBRARY_PATH"] = f"{library}/stubs"
        assert "`stubs` folder" in driver.export(code=1, no_driver="1").stderr


def test_memory_is_freed_only_after_every_device_has_finished(driver, mount):
    """The stand-in aborts on any other free."""
    script = """
        import sys, safetfs
        path = sys.argv[2] + "/tensors/small9"
        kept = safetfs.read(path, "cuda:1")
        safetfs.read(path, "cuda:0"), safetfs.read(path, pinned=True)
        del kept
    """
    driver.python(script, mount(driver.source))


def test_the_rust_example(driver):
    command = [BINARY.parent / "examples/export", EXAMPLE, "cuda:0"]
    assert "step: I64 [] at 0x5a" in subprocess.check_output(command, env=driver.env(), text=True)
    assert driver.report()["leaks"] == 0


def test_read_gives_device_and_pinned_tensors(driver, mount, tmp):
    script = """
        import sys, numpy, safetfs
        path = sys.argv[2] + "/slices/large/5::2"
        tensor, pinned = safetfs.read(path, 1), safetfs.read(path, pinned=True)
        assert (tensor.__dlpack_device__(), tensor.device) == ((2, 1), "cuda:1")
        assert pinned.__dlpack_device__() == (1, 0)
        tensor.__dlpack__(stream=7, copy=True)
        expected = open(path, "rb").read()
        assert numpy.from_dlpack(tensor, device="cpu").tobytes() == bytes(pinned) == expected
        with safetfs.Writer(sys.argv[3]) as writer:
            writer.add("w", tensor)
        del tensor, pinned
    """
    driver.python(script, mount(driver.source), tmp / "out")
    assert (tmp / "out").read_bytes().endswith(TENSORS["large"][5::2])


@pytest.mark.parametrize("version", ["None", "(1, 0)"])
def test_capsules_free_their_memory_exactly_once(driver, mount, version):
    """The stand-in counts allocations, and aborts on a second free."""
    script = f"""
        import ctypes, sys, numpy, safetfs
        live = ctypes.CDLL("libcuda.so.1").stand_in_blocks
        class Once:
            def __init__(self, **place):
                tensor = safetfs.read(sys.argv[2] + "/tensors/small9", **place)
                self.capsule = tensor.__dlpack__(max_version={version})
            def __dlpack__(self, **_):
                return self.capsule
        Once(device="cuda:0"), Once(device="cuda:0")
        ring = live()
        unused = Once(pinned=True)
        assert live() == ring + 1
        del unused
        consumed = numpy.from_dlpack(Once(pinned=True))
        assert live() == ring + 1
        del consumed
        try: numpy.from_dlpack(Once(device="cuda:0"))
        except (BufferError, RuntimeError): print("refused")
        assert live() == ring
    """
    assert driver.python(script, mount(driver.source)) == "refused\n"


def test_torch_s_own_allocations_are_filled_on_its_stream(driver):
    """torch has no GPU here, so host tensors stand in for its allocations."""
    script = """
        import sys, types, safetensors.torch, safetfs, torch
        expected = safetensors.torch.load_file(sys.argv[1])
        empty, devices = torch.empty, set()
        torch.empty = lambda *shape, device, **rest: devices.add(device) or empty(*shape, **rest)
        torch.cuda.current_stream = lambda index: types.SimpleNamespace(cuda_stream=70 + index)
        state = safetfs.load_state_dict(sys.argv[1], device="cuda:1")
        for ours in (safetfs.torch.load_file(sys.argv[1], 1), state):
            assert all(torch.equal(ours[name], expected[name]) for name in expected)
        with safetfs.safe_open(sys.argv[1], "pt", "cuda:1") as file:
            assert torch.equal(file.get_slice("large")[9::4], expected["large"][9::4])
        print(*devices)
    """
    assert driver.python(script) == "cuda:1\n"
    assert driver.report()["callers_stream"] == 71


def test_gpu_check_of_remote_gguf_and_edited_sources(driver, tmp):
    """Host tensors stand in for torch's allocations here too."""
    script = """
        import pathlib, sys, types, torch
        sys.path.insert(0, sys.argv[2])
        from support.gpu_check import computed
        require, empty = computed.require, torch.empty
        computed.require = lambda *words: require(*words[:-1], "cpu")
        torch.empty = lambda *shape, device, **rest: empty(*shape, **rest)
        torch.cuda.current_stream = lambda index: types.SimpleNamespace(cuda_stream=70)
        computed.compare_cases(pathlib.Path(sys.argv[3]), "cuda:0")
    """
    said = driver.python(script, ROOT / "tests", tmp)
    assert said.count("every byte matches") == 15
    assert driver.report()["copies"] >= 10


def test_gpu_check_on_the_cpu(tmp):
    said = shell(
        f"{sys.executable} scripts/gpu-check --device cpu --size 0.05 --rounds 1 --folder {tmp}",
        ROOT,
    )
    assert "every byte matches, and so do slices" in said
    assert "GGUF: every byte matches" in said
    assert "An FP8 output: off by" in said
    assert "| cold |" in said
