"""Has four ranks save `state()` in each of torch's ways, to subfolders of the folder given."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

RANKS = 4
PLACEMENTS = {
    "rows": [Shard(0), Shard(0)],
    "columns": [Shard(1), Shard(1)],
    "grid": [Shard(0), Shard(1)],
    "middle": [Replicate(), Shard(1)],
    "few": [Shard(0), Shard(0)],
}


def state():
    torch.manual_seed(0)
    tensors = {name: torch.randn(301, 1030) for name in ["rows", "columns", "grid"]}
    others = {"middle": torch.randn(3, 5, 2).bfloat16(), "few": torch.arange(2)}
    return tensors | others | {"whole": torch.randn(4, 3).t(), "scalar": torch.tensor(2.5)}


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    mesh, tensors = init_device_mesh("cpu", (2, 2)), state()
    for name, placements in PLACEMENTS.items():
        tensors[name] = distribute_tensor(tensors[name], mesh, placements)
    nested = {"model": tensors, "progress": {"step": 7, "name": "run"}}
    dcp.save(nested, checkpoint_id=f"{folder}/distcp")
    dcp.save(nested, checkpoint_id=f"{folder}/per_rank", use_collectives=False)
    own = {"same": torch.ones(3), "own": torch.full([3], rank), "rank": rank}
    dcp.save(own, checkpoint_id=f"{folder}/own", use_collectives=False)
    inside = SerializationFormat.SAFETENSORS
    dcp.save(
        nested, storage_writer=dcp.FileSystemWriter(f"{folder}/inside", serialization_format=inside)
    )
    tensors["whole"] = tensors["whole"].contiguous()
    writer = dcp.HuggingFaceStorageWriter(f"{folder}/safetensors", save_distributed=True)
    dcp.save({"model": tensors}, storage_writer=writer)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[1],), RANKS, start_method="fork")
