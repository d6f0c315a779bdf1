"""Remote outputs, to servers on loopback. A relay in front of SeaweedFS counts the bytes."""

import hashlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import safetfs
from distributed import Client, LocalCluster
from support.servers import real
from support.servers.discarding import Discarding
from support.servers.isolation import isolated
from support.servers.relay import Relay
from support.servers.web import Link

from . import harness
from .harness import BINARY, heading, race, ratios, row, run

FILE = "model.safetensors"
SOURCE, OUT = f"s3://models/{FILE}", f"s3://out/{FILE}"
#: Bytes a second for each worker.
LINK_RATE = 40e6


def measured(*words: object) -> tuple[float, float]:
    """A command's seconds, and its peak memory in MiB."""
    start = time.perf_counter()
    command = ["/usr/bin/time", "-f", "%M", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{words} failed: {done.stderr}")
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024


def empty_output(store: real.ObjectStore) -> None:
    """Makes the bucket anew, since SeaweedFS is slow to free the room of deleted objects."""
    with suppress(store.client.exceptions.NoSuchBucket):
        for key in keys_of_output(store):
            store.client.delete_object(Bucket="out", Key=key)
        store.client.delete_bucket(Bucket="out")
    store.client.create_bucket(Bucket="out")
    store.put("out/ready", bytes(9 << 20))


def keys_of_output(store: real.ObjectStore) -> list[str]:
    return [each["Key"] for each in store.client.list_objects_v2(Bucket="out").get("Contents", [])]


def digest_of(store: real.ObjectStore, key: str) -> str:
    return hashlib.sha256(store.client.get_object(Bucket="out", Key=key)["Body"].read()).hexdigest()


def against_two_steps(store: real.ObjectStore, scratch: Path, model: Path) -> None:
    staged = scratch / FILE
    remote = f":s3,provider=SeaweedFS,env_auth=true,endpoint='{store.url}':out/{FILE}"
    peaks = []

    def ours(source: object, edits: list[str]) -> float:
        empty_output(store)
        seconds, peak = measured(BINARY, "convert", source, OUT, *edits)
        peaks.append(peak)
        return seconds

    def in_two_steps(upload: Callable[[], object], source: object, edits: list[str]) -> float:
        empty_output(store)
        staged.unlink(missing_ok=True)
        start = time.perf_counter()
        run(BINARY, "convert", source, staged, "--cache-size=0", *edits)
        upload()
        return time.perf_counter() - start

    by_rclone = partial(run, real.program("rclone"), "--config=", "copyto", staged, remote)
    by_boto3 = partial(store.client.upload_file, str(staged), "out", FILE)
    columns = ["`convert`, then rclone", "`convert`, then boto3", "`convert` to S3", "Its memory"]
    heading("To SeaweedFS", "Job", *columns)
    for label, source, edits in [
        ("A local file, renamed", model, ["--rename", "^model", "m"]),
        ("From S3, cast to BF16", SOURCE, ["--cast", "bf16"]),
    ]:
        peaks.clear()
        jobs: dict[str, Callable[[], float]] = {
            "rclone": partial(in_two_steps, by_rclone, source, edits),
            "boto3": partial(in_two_steps, by_boto3, source, edits),
            "ours": partial(ours, source, edits),
        }
        ratios(label, race(jobs), f"{max(peaks):.0f} MiB")
    staged.unlink(missing_ok=True)


def slow_connections(scratch: Path, model: Path) -> None:
    size = model.stat().st_size
    sample = scratch / "sample"
    sample.write_bytes(bytes(size // 50))
    with Discarding(scratch) as server, patch.dict(os.environ, AWS_ENDPOINT_URL=server.url):
        server.delay, server.rate = 0.03, 10e6

        def ours() -> float:
            server.size = None
            return run(BINARY, "convert", model, OUT)

        part = f"{server.url}/models/sample?partNumber=1"
        times = race({"one": lambda: 50 * run("curl", "-sfT", sample, part), "ours": ours})
    heading("At 30 ms a request and 10 MB/s a connection", "Writer", "MB/s", "Connections' worth")
    for label, name in [("One connection, by curl", "one"), ("`convert`", "ours")]:
        row(label, f"{size / times[name] / 1e6:.0f}", f"{times['one'] / times[name]:.1f}")


def within_a_bucket(store: real.ObjectStore, size: int) -> None:
    heading("Within a bucket", "Edit", "Sent", "Fetched", "Time")
    for edit in [["--rename", "^model", "m"], ["--set-metadata", "step=12"]]:
        empty_output(store)
        with Relay(store.url) as relay, patch.dict(os.environ, AWS_ENDPOINT_URL=relay.url):
            seconds = run(BINARY, "convert", SOURCE, OUT, *edit)
            requests = relay.take()
        counts = [sum(it.received for it in requests), sum(it.sent for it in requests)]
        row(f"`{edit[0]}`", *(f"{count / size:.2%}" for count in counts), f"{seconds:.1f} s")


def use_endpoint(url: str) -> None:
    os.environ["AWS_ENDPOINT_URL"] = url


@contextmanager
def capped_workers(store: real.ObjectStore, count: int, scratch: Path) -> Iterator[Client]:
    """A Dask cluster in which each worker has a link of its own."""
    with ExitStack() as stack:
        options = {
            "host": "127.0.0.1",
            "dashboard_address": "127.0.0.1:0",
            "local_directory": scratch,
        }
        cluster = LocalCluster(n_workers=count, threads_per_worker=1, **options)
        client = stack.enter_context(Client(stack.enter_context(cluster)))
        for worker in client.nthreads():
            relay = stack.enter_context(Relay(store.url))
            relay.uplink = Link(LINK_RATE)
            client.run(use_endpoint, relay.url, workers=[worker])
        yield client


def workers(store: real.ObjectStore, scratch: Path, model: Path) -> None:
    checkpoint = safetfs.Checkpoint(model).cast("bf16")
    written = {}

    def save(client: Client, count: int) -> float:
        empty_output(store)
        start = time.perf_counter()
        checkpoint.save("s3://out/model", "110MB", executor=client.get_executor())
        seconds = time.perf_counter() - start
        keys = [key for key in keys_of_output(store) if key.startswith("model/")]
        written[count] = {key: digest_of(store, key) for key in keys}
        return seconds

    with capped_workers(store, 1, scratch) as one, capped_workers(store, 2, scratch) as two:
        times = race({"one": partial(save, one, 1), "two": partial(save, two, 2)})
    title = f"Dask workers, each with {LINK_RATE / 1e6:.0f} MB/s"
    heading(title, "Objects", "One worker", "Two, as a multiple of its speed", "The same bytes")
    speed, is_same = times["one"] / times["two"], written[1] == written[2]
    row(str(len(written[1])), f"{times['one']:.1f} s", f"{speed:.2f}x", str(is_same))


def main(scratch: Path) -> None:
    if not real.program("weed"):
        raise SystemExit("the suite needs SeaweedFS, which scripts/bench installs with micromamba")
    model = harness.model()
    (scratch / "s3").mkdir()
    with (
        patch.dict(os.environ, isolated(scratch), clear=True),
        real.s3(scratch / "s3") as store,
    ):
        os.environ.update(AWS_ENDPOINT_URL=store.url, AWS_REGION="us-east-1")
        store.put(SOURCE.removeprefix("s3://"), model.read_bytes())
        against_two_steps(store, scratch, model)
        slow_connections(scratch, model)
        within_a_bucket(store, model.stat().st_size)
        workers(store, scratch, model)
