"""Two ranks each load their half of a model's MLP weights, and compute with them.

python examples/tensor_parallel.py SOURCE

SOURCE can be a checkpoint, a mount, or a URL such as s3://bucket/model. Each rank reads or fetches
only its own rows.
"""

import sys
import tempfile
from pathlib import Path

import safetfs
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

RANKS = 2


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def projections(name: str) -> str | None:
    return name if name.endswith("up_proj.weight") else None


def work(rank: int, source: str, meeting_point: str) -> None:
    dist.init_process_group("gloo", f"file://{meeting_point}", rank=rank, world_size=RANKS)

    def own_rows(name: str, shape: tuple[int, ...]) -> slice:
        return slice(shape[0] * rank // RANKS, shape[0] * (rank + 1) // RANKS)

    before = bytes_read()
    weights = safetfs.load_state_dict(source, rename=projections, slices=own_rows, dtype="float32")
    read = bytes_read() - before

    # A column-parallel layer: each rank gives its part of the output.
    first = weights[min(weights)]
    part = first @ torch.ones(first.shape[1])
    parts = [torch.empty_like(part) for _ in range(RANKS)]
    dist.all_gather(parts, part)
    sys.stdout.write(
        f"rank {rank} read {read} bytes; output sums to {torch.cat(parts).sum():.4f}\n"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        spawn(work, (sys.argv[1], f"{scratch}/rendezvous"), RANKS)  # type: ignore[no-untyped-call]
