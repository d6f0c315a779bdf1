"""Remakes tests/fixtures/zero.tar.gz: what DeepSpeed saves, and what `zero_to_fp32` makes of it."""

import functools
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from .. import ROOT
from . import TINY, llama, run_on

FIXTURE = ROOT / "tests/fixtures/zero.tar.gz"
BF16 = {"bf16": {"enabled": True}}
# The number of ranks, ZeRO's settings, and the rest of DeepSpeed's config.
CASES: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {
    "stage1-ranks2": (2, {"stage": 1}, BF16),
    "stage1-ranks3": (3, {"stage": 1}, {}),
    # This has an optimizer class of its own, whose files do not name their stage.
    "stage1-f32-sums": (3, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2-ranks2": (2, {"stage": 2}, {}),
    "stage2-ranks3": (3, {"stage": 2, "round_robin_gradients": True}, BF16),
    "stage3-ranks2": (2, {"stage": 3}, {}),
    "stage3-ranks3": (3, {"stage": 3, "sub_group_size": 50}, BF16),
}


def train(
    folder: Path,
    sizes: dict[str, Any],
    zero: dict[str, Any],
    rest: dict[str, Any],
    steps: int,
    **saving: bool,
) -> Any:
    """Trains with two groups and a frozen weight, and saves after each step."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = llama(sizes)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if each.ndim == ndim]} for ndim in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero} | rest
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(steps):
        tokens = torch.arange(6)[None] + dist.get_rank()
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        engine.save_checkpoint(str(folder), **saving)
    if dist.get_rank() == 0:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
    return engine


def _save_case(folder: Path, zero: dict[str, Any], rest: dict[str, Any]) -> None:
    """Saves the case, and beside it the model that was trained and DeepSpeed's own merge."""
    model = train(folder, TINY, zero, rest, steps=2).module
    from deepspeed import zero as partitioning
    from deepspeed.utils import zero_to_fp32

    with partitioning.GatheredParameters(list(model.parameters())):
        whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if dist.get_rank() == 0:
        save_file(whole, f"{folder}.trained.safetensors")
        if "data_types" not in rest:
            merged = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(folder))
            merged = {name: tensor.clone() for name, tensor in merged.items()}
            save_file(merged, f"{folder}.zero_to_fp32.safetensors")


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as made:
        for name, (ranks, zero, rest) in CASES.items():
            run_on(ranks, functools.partial(_save_case, Path(made, name), zero, rest))
        partly = Path(made, "stage2-frozen-left-out")
        run_on(2, lambda: train(partly, TINY, {"stage": 2}, {}, 2, exclude_frozen_parameters=True))
        for script in Path(made).rglob("*.py"):
            # DeepSpeed copies its mergers into each folder. The fixture needs only their names.
            script.write_text("")
        with tarfile.open(FIXTURE, "w:gz") as archive:
            archive.add(made, ".", filter=_without_owner)


if __name__ == "__main__":
    main()
