"""`convert --lora` beside PEFT, and `convert --blend` beside a script with torch."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers import BartConfig, BartForSequenceClassification
from transformers.utils.logging import disable_progress_bar

from . import harness
from .computing import COLUMNS, WEIGHTS, contest, peak_of, peer, repeat

PEFT = """
import sys, torch
from pathlib import Path
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import BartForSequenceClassification as Model
folder = Path(sys.argv[2])
base, adapter = folder.parent / "base", folder / "adapter"
torch.manual_seed(0)
model = Model.from_pretrained(base)
linear = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
config = LoraConfig(r=16, lora_alpha=32, target_modules=linear, init_lora_weights=False)
get_peft_model(model, config).save_pretrained(adapter, save_embedding_layers=False)
del model

def job(out):
    merged = PeftModel.from_pretrained(Model.from_pretrained(base), adapter).merge_and_unload()
    merged.save_pretrained(out)
    return merged
"""
MIXTURE = """
import sys, torch
from pathlib import Path
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM as Model, Qwen3MoeConfig
folder = Path(sys.argv[2])
base, adapter = folder / "base", folder / "adapter"
torch.manual_seed(0)
sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 64, "vocab_size": 1024}
config = Qwen3MoeConfig(**sizes, num_hidden_layers=int(sys.argv[3]), num_attention_heads=8)
model = Model.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(base)
config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
get_peft_model(model, config).save_pretrained(adapter, save_embedding_layers=False)
del model

def job(out):
    merged = PeftModel.from_pretrained(Model.from_pretrained(base), adapter).merge_and_unload()
    merged.save_pretrained(out)
    return merged
"""
TORCH = """
import sys
from pathlib import Path
from safetensors.torch import load_file, save_file
folder = Path(sys.argv[2])
files = [folder / each / "model.safetensors" for each in ["../base", "b", "c"]]
for file, factor in zip(files[1:], [1.25, 0.5]):
    file.parent.mkdir()
    save_file({name: factor * each + 0.01 for name, each in load_file(files[0]).items()}, file)

def job(out):
    a, b, c = map(load_file, files)
    mean = {name: (a[name] + b[name]).add_(c[name]).div_(3) for name in a}
    out.mkdir()
    save_file(mean, out / "model.safetensors")
    return a, b, c, mean
"""
#: The sums are of F32, in another order.
TOLERANCE = 1e-5


def save_base(folder: Path) -> None:
    """As transformers saves it today, so that PEFT's output has the same names."""
    disable_progress_bar()
    if harness.IS_TRIAL:
        config = BartConfig(vocab_size=64, d_model=32, encoder_layers=1, decoder_layers=1)
        model = BartForSequenceClassification(config)
    else:
        hf_hub_download(harness.MODEL, "config.json")
        model = BartForSequenceClassification.from_pretrained(harness.model().parent)
    model.save_pretrained(folder)


def in_copy(name: str, number: int) -> str:
    wrapper = "base_model.model." if name.startswith("base_model.") else ""
    return f"{wrapper}copies.{number}.{name.removeprefix(wrapper)}"


def megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:,.0f} MB"


def lora(base: Path, folder: Path) -> None:
    adapter = folder / "adapter"
    with peer(sys.executable, PEFT, folder) as peft:
        cells = contest(folder, [base, "--lora", adapter], peft, TOLERANCE)
    large = repeat(base, folder / "large", 10, in_copy, is_sparse=True)
    large_adapter = repeat(adapter, folder / "large-adapter", 10, in_copy)
    size = megabytes(adapter / "adapter_model.safetensors")
    label = f"A rank-16 LoRA of {size} on every linear layer, beside PEFT"
    harness.row(label, *cells, peak_of(folder, [large, "--lora", large_adapter]))


def experts(_: Path, folder: Path) -> None:
    with peer(sys.executable, MIXTURE, folder, "1" if harness.IS_TRIAL else "8") as peft:
        words: list[Path | str] = [folder / "base", "--lora", folder / "adapter"]
        cells = contest(folder, words, peft, 2**-7)
    size = megabytes(folder / "adapter/adapter_model.safetensors")
    base = megabytes(folder / "base" / WEIGHTS)
    label = f"A rank-16 LoRA of {size} on every expert of a mixture of {base} of BF16, beside PEFT"
    harness.row(label, *cells, "not run")


def mean(base: Path, folder: Path) -> None:
    with peer(sys.executable, TORCH, folder) as script:
        blends: list[Path | str] = ["--blend", folder / "b", "--blend", folder / "c"]
        cells = contest(folder, [base, *blends], script, TOLERANCE)
    a, b, c = (repeat(base, folder / f"large-{it}", 10, in_copy, is_sparse=True) for it in "abc")
    peak = peak_of(folder, [a, "--blend", b, "--blend", c])
    harness.row("A mean of three, beside torch", *cells, peak)


CASES = {"lora": lora, "experts": experts, "mean": mean}


def main(scratch: Path, *cases: str) -> None:
    base = scratch / "base"
    save_base(base)
    harness.heading(f"Merging into {megabytes(base / WEIGHTS)} of F32", "Job", *COLUMNS)
    for case in cases:
        (scratch / case).mkdir()
        CASES[case](base, scratch / case)
    print(
        "\nAt ten times the size, each model is a sparse file of zeros with ten times the tensors,"
        " and the adapter is repeated. The peer's imports are in its peak but not its time."
    )
