"""Real training jobs on CPU ranks, which save their checkpoints as FSDP and DeepSpeed do."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from transformers import LlamaConfig, LlamaForCausalLM

# No size divides by both two and three ranks, so some pieces are uneven.
TINY = {
    "vocab_size": 37,
    "hidden_size": 8,
    "intermediate_size": 11,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


def llama(sizes: dict[str, Any]) -> Any:
    """The same random model in every rank, with a buffer that is saved."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    model.model.register_buffer("gain", torch.rand(3))
    return model


def _join(rank: int, ranks: int, meeting: str, work: Callable[[], None]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", f"file://{meeting}/meeting", rank=rank, world_size=ranks)
    work()
    dist.barrier()
    dist.destroy_process_group()


def run_on(ranks: int, work: Callable[[], None]) -> None:
    """Calls `work` in each of that many processes, which talk over loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as meeting:
        start_processes(_join, (ranks, meeting, work), ranks, start_method="fork")  # type: ignore[no-untyped-call]
