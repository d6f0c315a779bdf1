"""Remote sources, from servers on loopback. The servers count the requests and the bytes."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from huggingface_hub import hf_hub_download
from support.servers import real
from support.servers.bucket import Bucket
from support.servers.hub import Hub
from support.servers.isolation import isolated
from support.servers.web import Web

from . import harness
from .harness import BINARY, TENSOR, heading, mounted, output, race, ratios, row, run

FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
HUB, S3 = "hf://org/model", f"s3://models/model/{FILE}"
MIB = 1 << 20


def cold(job: Callable[[], float]) -> Callable[[], float]:
    def timed() -> float:
        run(BINARY, "cache", "--clear")
        return job()

    return timed


def load(loader: str, source: object, cache_size: str = "20GB") -> tuple[float, float]:
    """Its seconds, and the MiB that it took besides the tensors."""
    with patch.dict(os.environ, SAFETFS_CACHE_SIZE=cache_size):
        said = output(sys.executable, "-m", "benchmarks.remote_loaders", loader, source)
    seconds, spare = said.split()[-2:]
    return float(seconds), float(spare)


def traffic(*servers: Web) -> tuple[int, int]:
    requests = [request for server in servers for request in server.take()]
    return len(requests), sum(request.sent for request in requests)


def small_reads(hub: Hub) -> None:
    heading("From the Hub with a cold cache, opening included", "Read", "Requests", "Fetched")
    for label, index in [("Four rows", "25000:25004"), ("A column of 50,265 rows", ":,7")]:
        traffic(hub, hub.storage)
        cold(partial(run, BINARY, "cat", HUB, f"slices/{TENSOR}/{index}"))()
        count, size = traffic(hub, hub.storage)
        row(label, str(count), f"{size / MIB:.2f} MiB")


def many_shards(hub: Hub, bucket: Bucket, web: Web) -> None:
    """As many shards and tensors as DeepSeek-V3 has."""
    folder = hub.folder / "org/large/main"
    homes: dict[str, str] = {}
    folder.mkdir(parents=True)
    for shard in range(163):
        file = f"model-{shard + 1:05}-of-00163.safetensors"
        names = [f"model.layers.{shard}.mlp.experts.{n}.down_proj.weight" for n in range(564)]
        harness.sparse_checkpoint(folder / file, dict.fromkeys(names, (2048, 3584)))
        homes |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}, indent=2))
    shutil.copytree(folder, bucket.folder / "models/large", copy_function=os.link)
    sources = [folder, "hf://org/large", "s3://models/large", f"{web.url}/org/large/main/{INDEX}"]
    servers = [hub, hub.storage, bucket, web]
    heading(
        "`info` of 163 shards and 91,932 tensors, at 50 ms a request", "From", "Time", "Requests"
    )
    for label, source in zip(["A local folder", "The Hub", "S3", "HTTP"], sources, strict=True):
        with slowed(servers, 0.05):
            job = cold(partial(run, BINARY, "info", source))
            (seconds,) = race({label: job}).values()
            traffic(*servers)
            job()
        row(label, f"{seconds:.2f} s", str(traffic(*servers)[0]))


@contextmanager
def slowed(servers: list[Web], delay: float, rate: float = float("inf")) -> Iterator[None]:
    for server in servers:
        server.delay, server.rate = delay, rate
    yield
    for server in servers:
        server.delay, server.rate = 0, float("inf")


def slow_connections(hub: Hub, scratch: Path, size: int) -> None:
    peaks: dict[str, float] = {}

    def through_mount(name: str, job: Callable[[Path], float], cache_size: str) -> float:
        with mounted(HUB, scratch / "mnt", "--cache-size", cache_size) as point:
            seconds = job(point / "model")
            peaks[name] = max(peaks.get(name, 0), harness.memory(harness.daemon(point)))
        (scratch / "copy").unlink(missing_ok=True)
        return seconds

    def direct(name: str, cache_size: str) -> float:
        seconds, spare = load("load_file", HUB, cache_size)
        peaks[name] = max(peaks.get(name, 0), spare)
        return seconds

    def one_connection() -> float:
        """Scaled up from a fiftieth of the file."""
        address = f"{hub.url}/org/model/resolve/main/{FILE}"
        signed = output("curl", "-sIo", "/dev/null", "-w", "%{redirect_url}", address)
        return 50 * run("curl", "-sf", "-r", f"0-{size // 50}", signed)

    readers: dict[str, Callable[[Path], float]] = {
        "`cp` from a mount": lambda model: run("cp", model / FILE, scratch / "copy"),
        "`from_pretrained` on a mount": lambda model: load("from_pretrained", model)[0],
    }
    jobs: dict[str, Callable[[], float]] = {"One connection, by curl": one_connection}
    for cache_size, suffix in [("20GB", ""), ("0", ", no cache")]:
        for label, reader in readers.items():
            jobs[label + suffix] = cold(partial(through_mount, label + suffix, reader, cache_size))
        jobs[f"`load_file`{suffix}"] = cold(partial(direct, f"`load_file`{suffix}", cache_size))
    with slowed([hub, hub.storage], 0.03, 10e6):
        times = race(jobs)
    title = "The whole model, at 30 ms a request and 10 MB/s a connection"
    heading(title, "Reader", "MB/s", "Connections' worth", "Memory")
    for name, seconds in times.items():
        worth = times["One connection, by curl"] / seconds
        peak = f"{peaks[name]:.0f} MiB" if name in peaks else ""
        row(name, f"{size / seconds / 1e6:.0f}", f"{worth:.1f}", peak)


def rclone_read(url: str, point: Path) -> float:
    remote = f":s3,provider=SeaweedFS,env_auth=true,endpoint='{url}':models/model"
    point.mkdir(exist_ok=True)
    cache = point.with_name("rclone-cache")
    words = [str(real.program("rclone")), "mount", "-q", "--config=", f"--cache-dir={cache}"]
    words += [remote, str(point)]
    # It cannot take a file of certificates along with its own transport, and needs none.
    environment = {name: text for name, text in os.environ.items() if name != "AWS_CA_BUNDLE"}
    with subprocess.Popen(words, env=environment) as process:
        try:
            while not (point / FILE).exists() and process.poll() is None:
                time.sleep(0.05)
            return run("cat", point / FILE)
        finally:
            process.terminate()
            process.wait()
            shutil.rmtree(cache, ignore_errors=True)


def real_s3(scratch: Path, local: Path) -> None:
    def ours(cache_size: str) -> float:
        with mounted(S3, scratch / "mnt", "--cache-size", cache_size) as point:
            return run("cat", point / "model" / FILE)

    (scratch / "s3").mkdir()
    with real.s3(scratch / "s3") as store:
        store.put(S3.removeprefix("s3://"), local.read_bytes())
        os.environ.update(AWS_ENDPOINT_URL=store.url, AWS_REGION="us-east-1")
        os.environ.update(RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        server = "SeaweedFS" if real.program("weed") else "our own S3"
        columns = [
            "runai-model-streamer",
            "safetfs",
            "With no cache",
        ]
        heading(f"A whole load from {server}", "Job", *columns)
        loads = {
            "runai": lambda: load("runai", S3)[0],
            "cached": cold(lambda: load("load_file", S3)[0]),
            "uncached": lambda: load("load_file", S3, "0")[0],
        }
        ratios("Into torch", race(loads))
        columns = ["`rclone mount`", "safetfs", "With no cache"]
        heading(f"A first read through a mount of {server}", "Job", *columns)
        theirs = partial(rclone_read, store.url, scratch / "rclone")
        reads: dict[str, Callable[[], float]] = {
            "rclone": theirs,
            "cached": cold(partial(ours, "20GB")),
            "uncached": partial(ours, "0"),
        }
        ratios("`cat`", race(reads))


def main(scratch: Path) -> None:
    folder = scratch / "hub/org/model/main"
    folder.mkdir(parents=True)
    shutil.copy(harness.model(), folder / FILE)
    shutil.copy(hf_hub_download(harness.MODEL, "config.json"), folder)
    with (
        Hub(scratch / "hub") as hub,
        Bucket(scratch / "buckets") as bucket,
        Web(hub.folder) as web,
        patch.dict(os.environ, isolated(scratch), clear=True),
    ):
        os.environ.update(HF_ENDPOINT=hub.url, AWS_ENDPOINT_URL=bucket.url)
        small_reads(hub)
        many_shards(hub, bucket, web)
        slow_connections(hub, scratch, (folder / FILE).stat().st_size)
        real_s3(scratch, folder / FILE)
