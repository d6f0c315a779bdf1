"""A small model of each architecture that safetfs makes GGUFs of, and judging those files."""

import gguf
import numpy as np
import torch
import transformers

from .. import run
from ..tiny_models import perturb
from . import last_logits, vocabularies

PROMPT = "Each tensor is a file, and any slice of it is a path that tools read."
#: K-quants need rows of 256 values.
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
STRETCHED = {"rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
FACTORS = [1 + it / 16 for it in range(24)]
LONG = {"rope_type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS[::-1]}
LONG |= {"rope_theta": 1e4, "partial_rotary_factor": 0.75}
PHI = {"original_max_position_embeddings": 256, "rope_parameters": LONG}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 256}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
LINEAR = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": MROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
#: The class, the tokenizer, and the settings.
MODELS = {
    "llama": ("Llama", "spm", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", "llama-bpe", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("Mistral", "tekken", {"head_dim": 128, "sliding_window": None}),
    "mixtral": ("Mixtral", "spm", {"num_local_experts": 8}),
    "qwen2": ("Qwen2", "qwen2", {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}),
    "qwen2_moe": ("Qwen2Moe", "qwen2", SHARED),
    "qwen3": ("Qwen3", "qwen2", {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", "qwen2", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("Qwen3_5", "qwen35", LINEAR),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen35", LINEAR | SHARED),
    "gemma2": ("Gemma2", "gemma", GEMMA),
    "gemma3": ("Gemma3", "gemma", GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("Phi3", "spm", {"max_position_embeddings": 1024, **PHI}),
    "gpt2": ("GPT2", "gpt-2", {"n_ctx": 256}),
    "gpt_oss": ("GptOss", "gpt-4o", {"num_local_experts": 8, "sliding_window": 8}),
}
TOKENIZER_OF = {name: tokenizer for name, (_, tokenizer, _) in MODELS.items()}


def make(name, folder, dtype=torch.bfloat16, **more):
    """Saves the model with its tokenizer, and gives it in F32."""
    family, tokenizer, settings = MODELS[name]
    kind = getattr(transformers, family + ("LMHeadModel" if name == "gpt2" else "ForCausalLM"))
    settings = SMALL | settings | more
    if name == "gpt2":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    perturb(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    vocabularies.save(tokenizer, folder)
    return model.float()


def made(source, kind=None, *edits, name="ours.gguf"):
    out = source.with_name(name)
    out.unlink(missing_ok=True)
    run("convert", source, out, *edits, *(["--quantize", kind] if kind else []))
    return out


def tensors(file):
    all_of = gguf.GGUFReader(file).tensors
    return {it.name: (it.tensor_type.name, it.shape.tolist(), it.data.tobytes()) for it in all_of}


def keys(file):
    fields = gguf.GGUFReader(file).fields.items()
    return {key: (it.types, it.contents()) for key, it in fields if not key.startswith("GGUF.")}


def differing(ours, theirs):
    return [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]


@torch.no_grad()
def assert_runs_as(file, oracle, tolerance=0.01):
    """The tolerance is a share of the logits' spread. ggml looks some activations up in F16."""
    ids, found = last_logits(file, PROMPT)
    expected = oracle(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()
    assert np.abs(found - expected).max() < tolerance * expected.std()
