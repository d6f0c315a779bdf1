"""Other people's servers: nginx with TLS, SeaweedFS for S3, and Azurite."""

import base64
import io
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import ROOT
from .bucket import KEY, SECRET, Bucket

INSTALLED = ROOT / "target"
SEARCHED = f"{os.environ['PATH']}:/usr/sbin:{INSTALLED}/servers/bin"
#: An S3 key that may not write.
READER = "reader"
AZURE_ACCOUNT, AZURE_KEY = "account", base64.b64encode(b"key-of-the-test").decode()


@dataclass
class ObjectStore:
    url: str
    # Takes a key that begins with its bucket.
    put: Callable[[str, bytes], None]
    # The service's own client, unless an imitation stands in.
    client: Any = None


def program(name: str) -> str | None:
    return shutil.which(name, path=SEARCHED)


def free_ports(count: int) -> list[int]:
    return [reserved_port() for _ in range(count)]


def reserved_port() -> int:
    """A port that waits in TIME_WAIT, so the system gives it to nobody while a server starts."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            # The side that closes first is the one that waits.
            listener.accept()[0].close()
        return int(port)


def until_it_works(attempt: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 90
    while True:
        try:
            attempt()
            return
        except Exception:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def running(
    words: list[object], port: int, folder: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    with (folder / "server.log").open("wb") as log:
        command, environment = list(map(str, words)), os.environ | variables
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)
    try:
        until_it_works(lambda: socket.create_connection(("127.0.0.1", port)).close(), process)
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def nginx(files: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Gives its address, and the certificate of its issuer. `/plain/` redirects to plain HTTP."""
    import trustme

    issuer, (port,) = trustme.CA(), free_ports(1)
    issuer.cert_pem.write_to_path(folder / "issuer.pem")
    issuer.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            gzip on; gzip_types *;
            server {{
                listen 127.0.0.1:{port} ssl; root {files};
                ssl_certificate own.pem; ssl_certificate_key own.pem;
                location /plain/ {{ return 302 http://127.0.0.1:1/; }}
            }}
        }}""")
    with running(
        [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port, folder
    ):
        yield f"https://localhost:{port}", folder / "issuer.pem"


@contextmanager
def s3(folder: Path) -> Iterator[ObjectStore]:
    """It has the bucket `models`. Without SeaweedFS, our own imitation stands in."""
    import boto3
    from boto3.s3.transfer import TransferConfig

    if not program("weed"):
        with Bucket(folder) as imitation:
            yield ObjectStore(imitation.url, imitation.put)
        return
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    reader = {"name": "reader", "credentials": [{"accessKey": READER, "secretKey": SECRET}]}
    identities = [identity, reader | {"actions": ["Read", "List"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = [
        f"-{it}.port{kind}" for it in ["s3", "master", "volume", "filer"] for kind in ["", ".grpc"]
    ]
    ports = free_ports(len(parts))
    words: list[object] = [program("weed"), "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    words += ["-dir=.", "-master.telemetry=false", "-master.volumeSizeLimitMB=1024"]
    words += ["-volume.max=30", "-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    words += [f"{part}={port}" for part, port in zip(parts, ports, strict=True)]
    url = f"http://127.0.0.1:{ports[0]}"
    login = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=url, **login)

    def put(key: str, data: bytes) -> None:
        # A SeaweedFS that has just started can fail parts that arrive at once.
        in_turn = TransferConfig(use_threads=False)
        client.upload_fileobj(io.BytesIO(data), *key.split("/", 1), Config=in_turn)

    with running(words, ports[0], folder) as process:
        until_it_works(lambda: client.create_bucket(Bucket="models"), process)
        until_it_works(lambda: put("models/ready", bytes(9 << 20)), process)
        yield ObjectStore(url, put, client)


@contextmanager
def azurite(folder: Path) -> Iterator[ObjectStore]:
    """It has the container `models`."""
    from azure.storage.blob import BlobServiceClient

    (port,) = free_ports(1)
    words: list[object] = [INSTALLED / "azurite/node_modules/.bin/azurite-blob", "--silent"]
    words += ["--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence"]
    words += ["--disableTelemetry", "--skipApiVersionCheck"]
    url = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
    client = BlobServiceClient(url, {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY})

    def put(key: str, data: bytes) -> None:
        container, name = key.split("/", 1)
        # A key that ends in a slash makes a directory, as blobfuse and Hadoop mark one.
        mark = {"hdi_isfolder": "true"} if name.endswith("/") else None
        blob = client.get_blob_client(container, name.rstrip("/"))
        blob.upload_blob(data, overwrite=True, metadata=mark)

    with running(words, port, folder, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}"):
        client.create_container("models")
        yield ObjectStore(url, put, client)
