"""Has real ranks save their state dicts as verl does, to subfolders of the folder given."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharded_tensor.shard import Shard as LocalShard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from . import TINY, llama, run_on

PLACEMENTS: dict[str, list[Placement]] = {
    "rows": [Shard(0), Shard(0)],
    "columns": [Shard(1), Shard(-1)],
    "grid": [Shard(1), Shard(0)],
    "half": [Replicate(), Shard(1)],
    "copies": [Replicate(), Replicate()],
}


def save(state: Any, folder: Path, kind: str = "model") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(
        state, folder / f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    )


def save_model(model: Any, folder: Path, step: int = 1) -> None:
    save(model.state_dict(), folder)
    save(
        {"lr_scheduler": {"last_epoch": step}, "rng": torch.get_rng_state()}, folder, "extra_state"
    )
    if dist.get_rank() == 0:
        model.config.architectures = ["LlamaForCausalLM"]
        model.config.save_pretrained(folder / "huggingface")
        (folder / "fsdp_config.json").write_text(f'{{"world_size": {dist.get_world_size()}}}')


def sharded(model: Any, mesh: Any) -> Any:
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def matrices() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return {name: torch.randn(9, 5) for name in PLACEMENTS}


def _save_two_steps(mesh: Any, folder: Path) -> None:
    model = sharded(llama(TINY), mesh)
    save_model(model, folder)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    save_model(model, folder.with_name(f"{folder.name}-later"), step=2)


def _one_axis(folder: Path) -> None:
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    _save_two_steps(mesh, folder / f"ranks{ranks}")
    whole = matrices()["rows"]
    save({"sum": DTensor.from_local(whole, mesh, [Partial()])}, folder / f"partial{ranks}")
    strided = [_StridedShard(0, split_factor=2)]
    piece = DTensor.from_local(whole[:4], mesh, strided, run_check=False)
    save({"strided": piece}, folder / f"strided{ranks}")

    # This is how the first FSDP makes the tensors of its sharded state dicts.
    rank = dist.get_rank()
    own = whole.chunk(ranks)[rank].clone()
    corner = [rank * len(whole.chunk(ranks)[0]), 0]
    shard = LocalShard.from_tensor_and_offsets(own, corner, rank)
    old = sharded_tensor.init_from_local_shards([shard], *whole.shape)
    save({"rows": old}, folder / f"sharded-tensor{ranks}")


def _two_axes(folder: Path) -> None:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    _save_two_steps(mesh, folder / "hybrid")
    model = llama(TINY | {"intermediate_size": 14})
    plan = {"gate_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tensor"], plan)
    save_model(sharded(model, mesh["data"]), folder / "tensor-parallel")
    state = {
        name: distribute_tensor(whole, mesh, PLACEMENTS[name]) for name, whole in matrices().items()
    }
    save({"model": state, "step": 7}, folder / "placements")


if __name__ == "__main__":
    for ranks, work in [(1, _one_axis), (2, _one_axis), (3, _one_axis), (4, _two_axes)]:
        run_on(ranks, functools.partial(work, Path(sys.argv[1])))
