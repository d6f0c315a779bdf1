"""`convert --quantize` beside each scheme's library, and `convert --method` beside mergekit."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from . import harness
from .computing import WEIGHTS, peer
from .converting import Writers

SCHEMES = ["fp8", "fp8-dynamic", "w8a16", "w4a16", "nvfp4a16", "nf4", "fp8-comfy"]
CASES = [*SCHEMES, "ties", "dare-ties", "slerp"]
SCRIPT = """
import os, sys
from pathlib import Path
os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, "tests")
import bitsandbytes, comfy_kitchen, llmcompressor, mergekit.merge
from support import compressors
case, base, *others = sys.argv[3], *map(Path, sys.argv[4:])

def job(out):
    if not others:
        return compressors.quantize(base, out, case, ["lm_head", "model.embed_tokens"])
    own = {} if case == "slerp" else {"weight": 0.5, "density": 0.5}
    settings = {"merge_method": case.replace("-", "_")}
    settings |= {"parameters": {"t": 0.5}} if case == "slerp" else {}
    compressors.merge(base, dict.fromkeys(others, own), out, **settings)
"""
#: The layers of Llama 3.2 1B.
WIDTH, INNER, LAYERS = 2048, 8192, 13
COLUMNS = ["`cp` and `sync` of the source", "The peer", "`convert`", "`convert` over the peer"]
COLUMNS += ["The peer's peak", "`convert`'s", "At ten times the size"]


def llama(folder: Path, seed: int) -> Path:
    """Random weights. Those of any other seed than 0 are a small step from those of 0."""
    width, inner, layers = (512, 128, 1) if harness.IS_TRIAL else (WIDTH, INNER, LAYERS)
    shapes = {f"self_attn.{it}_proj": (width // 4, width) for it in "kv"}
    shapes |= {f"self_attn.{it}_proj": (width, width) for it in "qo"}
    shapes |= {f"mlp.{it}_proj": (inner, width) for it in ("gate", "up")}
    shapes |= {"mlp.down_proj": (width, inner)}
    norms = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    outer = {"model.embed_tokens": (1024, width), "lm_head": (1024, width), "model.norm": (width,)}
    shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        step = torch.randn(shape, generator=own) * (0.002 if seed else 0)
        return (0.02 * torch.randn(shape, generator=shared) + step).bfloat16()

    layer = {name: draw(shape) for name, shape in (shapes | norms).items()}
    tensors = {f"{name}.weight": draw(shape) for name, shape in outer.items()}
    for number in range(layers):
        tensors |= {f"model.layers.{number}.{k}.weight": v.clone() for k, v in layer.items()}
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 1024}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


def contest(scratch: Path, case: str, base: Path, others: list[Path]) -> None:
    writers = Writers(scratch, (base / WEIGHTS).stat().st_size)
    copying = Writers(scratch, writers.size)
    if case != "fp8-comfy":
        writers.out = scratch / "out"
    edits = [word for other in others for word in ("--blend", str(other))]
    edits += ["--method", case] if others else ["--quantize", case]
    edits += ["--weight", "0.5", "--density", "0.5"] if len(others) > 1 else []
    theirs, peaks = scratch / "theirs", []
    with peer(
        harness.ROOT / "target/compressors/bin/python", SCRIPT, scratch, case, base, *others
    ) as other:

        def by_peer() -> float:
            writers.afresh()
            seconds, peak = other(theirs)
            peaks.append(peak)
            shutil.rmtree(theirs)
            return seconds

        jobs: list[Callable[[], float]] = [
            partial(copying.copy, base / WEIGHTS),
            by_peer,
            partial(writers.convert, base, *edits),
        ]
        named = dict(zip(COLUMNS, jobs, strict=False))
        # mergekit takes minutes.
        times = {name: job() for name, job in named.items()} if others else harness.race(named)
    _, peers, own = times.values()
    peak = writers.take_peak("safetfs")
    count = json.loads((base / "config.json").read_text())["num_hidden_layers"]
    tenfold = ["--layers", ",".join([f"0-{count - 1}"] * 10)]
    copying.afresh()
    writers.convert(base, *(edits + tenfold if others else tenfold + edits))
    writers.afresh()
    memory = [f"{it:.0f} MiB" for it in (max(peaks), peak, writers.take_peak("safetfs"))]
    harness.ratios(case, times, f"{own / peers:.2f}x", *memory)


def main(scratch: Path, *cases: str) -> None:
    base = llama(scratch / "base", 0)
    tunes = [llama(scratch / str(it), it) for it in (1, 2) if set(cases) - set(SCHEMES)]
    size = (base / WEIGHTS).stat().st_size
    harness.heading(f"Quantizing and merging {size / 1e6:,.0f} MB of BF16", "Job", *COLUMNS)
    for case in cases:
        contest(
            scratch, case, base, [] if case in SCHEMES else tunes[: 1 if case == "slerp" else 2]
        )
