"""Edits of edits, whose cost should be the sum of their parts."""

import json
import resource
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from .harness import BINARY, heading, race, ratios, run

#: The shape of a feed-forward layer of a 7B model.
ROWS, COLUMNS = 4096, 11008


def convert(scratch: Path, source: str, *edits: str | Path) -> float:
    """The processor time, which leaves out the wait for the disk."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    run(BINARY, "convert", scratch / source, scratch / "out.safetensors", "--force", *edits)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def save_adapter(folder: Path, tensors: dict[str, torch.Tensor], **config: int) -> Path:
    folder.mkdir()
    named = {f"base_model.model.c_fc.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **config}))
    return folder


def transposes(scratch: Path) -> None:
    heading("Processor time on one F32 matrix", "Edit", "Contiguous", "Transposed")
    for side in [4096, 8192]:
        weight = torch.randn(side, side)
        torch.save({"c_fc.weight": weight}, scratch / "plain.pt")
        torch.save({"c_fc.weight": weight.t()}, scratch / "transposed.pt")
        factors = {"lora_A.weight": torch.ones(8, side), "lora_B.weight": torch.ones(side, 8)}
        adapter = save_adapter(scratch / f"lora-{side}", factors, r=8, lora_alpha=8)
        for option, operand in [("--blend", scratch / "plain.pt"), ("--lora", adapter)]:
            jobs = {
                name: partial(convert, scratch, f"{name}.pt", option, operand)
                for name in ["plain", "transposed"]
            }
            ratios(f"`{option}`, {weight.nbytes >> 20} MiB", race(jobs))


def dora(scratch: Path) -> None:
    save_file({"c_fc.weight": torch.randn(ROWS, COLUMNS)}, scratch / "base.safetensors")
    tensors = {"lora_A.weight": torch.randn(256, ROWS), "lora_B.weight": torch.randn(COLUMNS, 256)}
    tensors["lora_magnitude_vector"] = torch.ones(COLUMNS)
    config = {"r": 256, "lora_alpha": 8, "use_dora": True, "fan_in_fan_out": True}
    adapter = save_adapter(scratch / "dora", tensors, **config)
    edit: list[str | Path] = ["--lora", adapter]
    counts = [1, 2, 3, 6]
    heading("Processor time of rank-256 DoRA by columns", "Adapters", *map(str, counts))
    jobs = {
        str(count): partial(convert, scratch, "base.safetensors", *count * edit) for count in counts
    }
    ratios(f"On {ROWS} by {COLUMNS}", race(jobs))


def main(scratch: Path) -> None:
    transposes(scratch)
    dora(scratch)
