"""Joining the ranks of DeepSpeed and FSDP, beside `cp` and their usual mergers."""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from .converting import Writers
from .harness import BINARY, ROOT, heading, race, ratios, run

DEEPSPEED = ROOT / "target/deepspeed/bin/python"
#: A Llama of 1.6 GB in F32.
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 20,
    "num_attention_heads": 16,
}
SAVE = f"""
import sys
from pathlib import Path
from support.ranks import fsdp, llama, run_on, zero
folder, sizes = Path(sys.argv[1]), {SIZES}
"""
SAVES = {
    "ZeRO-3": 'run_on(2, lambda: zero.train(folder, sizes, {"stage": 3}, {}, steps=1))',
    "FSDP": "run_on(2, lambda: fsdp.save_model(fsdp.sharded(llama(sizes), None), folder))",
}
MERGERS = {
    "ZeRO-3": """
import contextlib, io, os, sys, time
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as merge
start = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    merge(sys.argv[1], sys.argv[2] + ".merged", safe_serialization=True)
os.rename(sys.argv[2] + ".merged/model.safetensors", sys.argv[2])
""",
    "FSDP": """
import glob, logging, os, sys, time, torch, torch.distributed.tensor
from safetensors.torch import save_file
logging.disable()
start = time.perf_counter()
files = sorted(glob.glob(sys.argv[1] + "/model_*.pt"))
ranks = [torch.load(file, weights_only=False, mmap=True) for file in files]
def whole(pieces):
    is_sharded = hasattr(pieces[0], "_spec")
    return torch.cat([it._local_tensor for it in pieces]) if is_sharded else pieces[0]
save_file({name: whole([rank[name] for rank in ranks]) for name in ranks[0]}, sys.argv[2])
""",
}

Shapes = dict[str, torch.Size]


def shapes_of(layers: int, width: int) -> Shapes:
    return {
        f"layers.{number // 9}.{number % 9}.weight": torch.Size([width, 1280])
        for number in range(9 * layers)
    }


def save_zero(folder: Path, shapes: Shapes, rank: int, ranks: int) -> None:
    share = sum(math.ceil(shape.numel() / ranks) for shape in shapes.values())
    state = {"partition_count": ranks, "fp32_flat_groups": [torch.empty(share)]}
    name = f"zero_pp_rank_{rank}_mp_rank_00"
    torch.save({"optimizer_state_dict": state}, folder / f"{name}_optim_states.pt")
    module = {name: torch.empty(0) for name in shapes}
    torch.save({"module": module, "param_shapes": [shapes]}, folder / f"{name}_model_states.pt")


def save_fsdp(folder: Path, shapes: Shapes, rank: int, ranks: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    state = {
        name: DTensor.from_local(torch.empty(rows // ranks, columns), mesh, [Shard(0)])
        for name, (rows, columns) in shapes.items()
    }
    torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
    dist.destroy_process_group()


def without_values(
    folder: Path, save: Callable[[Path, Shapes, int, int], None], shapes: Shapes, ranks: int
) -> Path:
    """Files with a real job's layout and holes for its values, so that they take no room."""
    folder.mkdir()
    with torch.serialization.skip_data():
        for rank in range(ranks):
            save(folder, shapes, rank, ranks)
    return folder


def real_jobs(scratch: Path, writers: Writers) -> None:
    heading("Two real ranks", "Saved by", "`cp` and `sync`", "Its merger", "`convert`", "Memory")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    environment["PATH"] = f"{DEEPSPEED.parent}:{environment['PATH']}"
    for kind, python in {"ZeRO-3": str(DEEPSPEED), "FSDP": sys.executable}.items():
        folder, whole = scratch / kind, scratch / "whole.safetensors"
        command = [python, "-c", SAVE + SAVES[kind], str(folder)]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        run(BINARY, "convert", folder, whole, "--force")
        merger = partial(writers.script, MERGERS[kind], folder, python=python)
        merger()
        run(
            BINARY,
            "diff",
            whole,
            writers.out,
            "--unset-metadata",
            "*",
            *(["--set-metadata", "format=pt"] if kind == "ZeRO-3" else []),
        )
        jobs = {"cp": partial(writers.copy, whole), "merger": merger}
        times = race(jobs | {"convert": partial(writers.convert, folder)})
        peaks = [writers.take_peak(name) for name in ("safetfs", "the script")]
        ratios(kind, times, "{:.0f} MiB, and the merger {:.0f}".format(*peaks))
        shutil.rmtree(folder)
        whole.unlink()


def main(scratch: Path) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", TQDM_DISABLE="1")
    writers = Writers(scratch, 1_600_000_000)
    real_jobs(scratch, writers)
    columns = "Saved by", "`cp` and `sync`", "`convert`", "Memory", "`info` of 256 ranks"
    heading("Eight ranks of 16 GB in all, with holes for values", *columns)
    shapes = shapes_of(34, 10240)
    holes = scratch / "holes"
    holes.touch()
    os.truncate(holes, sum(4 * shape.numel() for shape in shapes.values()))

    def copy() -> float:
        writers.afresh()
        return run("cp", "--sparse=never", "--reflink=never", holes, writers.out) + run(
            "sync", writers.out
        )

    for kind, save in {"ZeRO-3": save_zero, "FSDP": save_fsdp}.items():
        folder = without_values(scratch / f"{kind}-large", save, shapes, 8)
        times = {"cp": copy(), "convert": writers.convert(folder)}
        writers.afresh()
        many = without_values(scratch / f"{kind}-many", save, shapes, 256)
        opening = race({"info": partial(run, BINARY, "info", many)})["info"]
        ratios(kind, times, f"{writers.take_peak('safetfs'):.0f} MiB", f"{opening:.2f} s")
