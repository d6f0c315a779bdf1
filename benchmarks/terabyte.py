"""Uploading all of a sparse 1 TB file, to a server that enforces S3's limits and discards."""

import os
from pathlib import Path
from unittest.mock import patch

from support.servers.discarding import Discarding
from support.servers.isolation import isolated

from .harness import BINARY, heading, row, sparse_checkpoint
from .uploads import measured


def main(scratch: Path) -> None:
    source = sparse_checkpoint(scratch / "large.safetensors", {"w": [10**12]})
    with Discarding() as server, patch.dict(os.environ, isolated(scratch), clear=True):
        os.environ["AWS_ENDPOINT_URL"] = server.url
        seconds, peak = measured(BINARY, "convert", source, "s3://models/large.safetensors")
    heading("A file of 1 TB", "Bytes stored", "Parts", "Largest part", "Time", "Memory")
    sizes = [f"{server.size:,}", f"{len(server.parts):,}", f"{max(server.parts.values()):,}"]
    row(*sizes, f"{seconds:.0f} s", f"{peak:.0f} MiB")
