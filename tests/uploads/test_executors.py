"""`save(executor=)`: workers write the shards, and the caller publishes them."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import safetfs
from distributed import Client, LocalCluster
from support.models import assert_loads_as, saved, tiny
from support.remote import write_all
from support.servers import real
from support.servers.bucket import SECRET
from support.uploads import converted_locally, is_part, model_at, model_files

pytestmark = pytest.mark.slow


class Pickling(ThreadPoolExecutor):
    """It keeps what another kind of executor would send."""

    def __init__(self):
        super().__init__(2)
        self.pickles = []

    def submit(self, *call):
        self.pickles.append(pickle.dumps(call))
        function, *words = pickle.loads(self.pickles[-1])
        return super().submit(function, *words)


def test_each_shard_is_one_task_with_no_secret(out, tmp):
    out.put(model_files(1, shards=3))
    source = model_at(tmp / "source", 2, shards=3, mebibytes=9)
    with Pickling() as executor:
        safetfs.Checkpoint(source).save(out.url, force=True, executor=executor)
    assert len(executor.pickles) == 3
    for secret in [SECRET, real.AZURE_KEY, "hf_right", "Signature"]:
        assert not any(secret.encode() in it for it in executor.pickles)
    assert len(out.files()) == len(converted_locally(source))
    assert safetfs.diff(source, out.url)["same"]


def test_a_dask_worker_that_dies_costs_only_its_shard(s3, tmp):
    model = tiny(vocab_size=40_000, hidden_size=64, intermediate_size=4096)
    source = saved(model, tmp / "source")
    expected = converted_locally(source, "--max-shard-size", "6MB")
    shards = [name for name in expected if name.endswith(".safetensors")]
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp / "dask",
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        victims = list(client.run(os.getpid).values())[:1]

        def kill_one(request):
            if is_part(request) and len(s3.server.requests) > len(expected) + 6 and victims:
                os.kill(victims.pop(), 9)

        s3.server.intercept = kill_one
        safetfs.Checkpoint(source).save(s3.url, "6MB", executor=client)
    assert not victims
    firsts = [it.path for it in s3.server.take() if it.query.get("partNumber") == "1"]
    assert len(shards) <= sum(it.endswith(".safetensors") for it in firsts) <= len(shards) + 1
    assert len(shards) > 3
    assert s3.files() == expected
    assert s3.unfinished() == []
    write_all(tmp / "back", s3.files())
    assert_loads_as(tmp / "back", model)


def test_the_caller_goes_on_when_a_process_pool_breaks(s3, tmp):
    source = model_at(tmp / "source", 1, shards=3, mebibytes=1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        victims = [pool.submit(os.getpid).result()]

        def kill(request):
            if is_part(request) and "00002-of" in request.path and victims:
                os.kill(victims.pop(), 9)

        s3.server.intercept = kill
        with pytest.warns(UserWarning, match="lost a worker"):
            safetfs.Checkpoint(source).save(s3.url, executor=pool)
    assert s3.files() == converted_locally(source)
    assert sum(is_part(it) and "00001-of" in it.path for it in s3.server.take()) == 1


def test_a_workers_error_is_the_callers_and_leaves_nothing(s3, tmp):
    def fail(name, tensor):
        return 1 / 0 if name == "t1" else tensor

    checkpoint = safetfs.Checkpoint(model_at(tmp / "source", 1))
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(ZeroDivisionError):
            checkpoint.map(fail).save(s3.url, executor=pool)
        with pytest.raises(safetfs.SafetensorError, match="leave out executor"):
            checkpoint.save(tmp / "out", executor=pool)
    with pytest.raises(TypeError, match="not int"):
        checkpoint.save(s3.url, executor=4)
    assert (s3.files(), s3.unfinished()) == ({}, [])
