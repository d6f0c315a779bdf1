"""Making a GGUF and running one from a mount, beside llama.cpp's own tools."""

import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import torch
import transformers

from . import harness
from .converting import Writers
from .harness import BINARY, heading, race, ratios, run

LLAMA = harness.ROOT / "target/llama"
CONVERTER = harness.ROOT / "target/llama-converter/convert_hf_to_gguf.py"
WIDTH, LAYERS = 1024, 24


def llama(folder: Path, layers: int, inner: int) -> Path:
    """Random BF16 weights, with a real tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def converting(label: str, folder: Path, is_repeated: bool) -> None:
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    writers, plain = Writers(folder.parent, size // 3), folder.with_name("plain.gguf")
    writers.out = folder.with_name("out.gguf")

    def converter() -> float:
        plain.unlink(missing_ok=True)
        return run(sys.executable, CONVERTER, folder, "--outfile", plain, "--outtype", "bf16")

    def quantizer() -> float:
        writers.afresh()
        return run(LLAMA / "bin/llama-quantize", plain, writers.out, "Q4_K_M", os.cpu_count())

    jobs = {"converter": converter, "quantizer": quantizer}
    jobs["ours"] = partial(writers.convert, folder, "--quantize", "q4_k_m")
    # The quantizer needs what the converter writes, so their first runs are in this order.
    times = {name: job() for name, job in jobs.items()}
    first, second, ours = (race(jobs) if is_repeated else times).values()
    more = f"{ours / (first + second):.2f}x", f"{writers.take_peak('safetfs'):.0f} MiB"
    ratios(label, {"quantizer": second, "both": first + second, "ours": ours}, *more)
    plain.unlink()


def first_token(folder: Path) -> None:
    out, point = folder.with_name("out.gguf"), folder.with_name("mnt")

    def generate(file: Path, *options: str) -> float:
        words = ["-m", file, "-p", "Hello", "-n", 1, "-c", 256, "-no-cnv", *options]
        return run(LLAMA / "bin/llama-completion", *words)

    def by_convert(*options: str) -> float:
        out.unlink(missing_ok=True)
        return run(BINARY, "convert", folder, out, "--quantize", "q4_k_m") + generate(out, *options)

    def by_mount(runs: int, *options: str) -> float:
        began = time.perf_counter()
        with harness.mounted(folder, point):
            for _ in range(runs - 1):
                generate(point / "gguf/Q4_K_M.gguf", *options)
                began = time.perf_counter()
            generate(point / "gguf/Q4_K_M.gguf", *options)
            return time.perf_counter() - began

    columns = ["`convert`, then llama.cpp", "Mount, then llama.cpp", "Its second run"]
    heading("The first token", "Loading", *columns)
    for label, options in [("mmap", []), ("`--no-mmap`", ["--no-mmap"])]:
        jobs = [partial(by_convert, *options), *(partial(by_mount, n, *options) for n in (1, 2))]
        ratios(label, race(dict(zip(columns, jobs, strict=True))))


def main(scratch: Path) -> None:
    if not LLAMA.exists():
        print("\nGGUF is not measured: llama.cpp needs micromamba")
        return
    transformers.logging.disable_progress_bar()
    small, large = llama(scratch / "small", LAYERS, 2816), scratch / "large"
    first_token(small)
    columns = ["llama-quantize", "With the converter", "`convert`", "Of both", "Its memory"]
    heading("A folder to Q4_K_M", "Parameters", *columns)
    converting("384M", small, is_repeated=True)
    run(BINARY, "convert", small, large, "--layers", ",".join([f"0-{LAYERS - 1}"] * 13))
    shutil.rmtree(small)
    converting("3.8B, one run", large, is_repeated=False)
