"""A tiny random model of each architecture in transformers, with six layers in every stack."""

import dataclasses
import inspect
import zlib

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

LAYERS, WIDTH, HEADS, HEAD_DIM, VOCABULARY, LENGTH = 6, 64, 4, 16, 160, 12
MOST_PARAMETERS = 10_000_000
# Inputs take their tokens from this range. Special tokens are below or above it.
ORDINARY_TOKENS = range(10, 100)

TEXT_MAPPINGS = [
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
]
OTHER_CLASSES = """
    ViTForImageClassification Dinov2Model ResNetForImageClassification CLIPModel SiglipVisionModel
    WhisperForConditionalGeneration Wav2Vec2ForCTC LlavaForConditionalGeneration
    Gemma3ForConditionalGeneration Qwen2_5_VLForConditionalGeneration
    PaliGemmaForConditionalGeneration VisionEncoderDecoderModel
""".split()  # noqa: SIM905
NAMES = sorted({name for names in TEXT_MAPPINGS for name in names.values()} | set(OTHER_CLASSES))

LAYER_COUNTS = """
    num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers
    num_decoder_layers num_layers_per_stack num_self_attends_per_block num_blocks depth
    conf_num_hidden_layers
""".split()  # noqa: SIM905


def sized(size, keys):
    return dict.fromkeys(keys.split(), size)


# The config keys that get each value, where their default is a positive number.
SIZES = {
    **dict.fromkeys(LAYER_COUNTS, LAYERS),
    **sized(WIDTH, """
        hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim d_latents
        input_embedding_size output_embedding_size pooler_hidden_size encoder_hidden_size
        hidden_size_global out_hidden_size projection_dim output_dim max_position_embeddings
        n_positions n_ctx max_seq_len max_target_positions max_encoder_position_embeddings
        max_decoder_position_embeddings"""),
    **sized(96, """
        intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff d_inner dim_ff mlp_dim
        hidden_dim ffn_hidden_size feed_forward_size intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size"""),
    **sized(32, """
        moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size
        shared_experts_intermediate_size shared_intermediate_size q_lora_rank kv_lora_rank
        moe_shared_expert_intermediate_size o_lora_rank router_hidden_size index_head_dim"""),
    **sized(HEADS, """
        num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads linear_num_heads
        linear_num_value_heads index_n_heads index_num_heads indexer_n_heads"""),
    **sized(HEAD_DIM, """
        head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim v_head_dim
        qk_rope_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        mamba_head_dim mamba_d_head indexer_head_dim"""),
    **sized(VOCABULARY, """
        vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size unpadded_vocab_size
        vocab_size_per_layer_input entity_vocab_size pronunciation_vocab_size shape_vocab_size
        encoder_hash_byte_group_vocab ngram_vocab_size_base audio_vocab_size"""),
    **sized(16, """
        image_size num_mel_bins num_latents entity_emb_size pronunciation_embed_dim"""),
    **sized(8, """
        patch_size state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads chunk_size
        mamba_chunk_size rotary_dim hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank
        shape_embed_dim index_topk"""),
    **sized(4, """
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        sliding_window sliding_window_size window_size attention_window attention_window_size
        attention_chunk_size local_attention local_radius mm_tokens_per_image"""),
    **sized(3, "max_window_layers"),
    **sized(2, """
        num_experts_per_tok num_experts_per_token moe_k moe_topk swa_num_key_value_heads
        linear_num_key_heads o_groups num_kv_shared_layers"""),
    **sized(1, "n_group topk_group num_expert_group n_groups mamba_n_groups"),
}  # fmt: skip
# These are set whatever their default, so that the layers of a stack are of several kinds.
MIXES = {
    "use_sliding_window": True,
    "first_k_dense_replace": 2,
    "num_dense_layers": 2,
    "moe_layer_start_index": 2,
    "decoder_sparse_step": 2,
    "encoder_sparse_step": 2,
    "interleave_moe_layer_step": 2,
    "n_layers_per_attn_res_block": 2,
}

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
REFORMER = {"axial_pos_shape": [4, 16], "axial_pos_embds_dim": [16, 48], "num_buckets": 4}
BERT_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
SHARED_KV = {"layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
INDEXER = {"indexer_head_dim": HEAD_DIM, "indexer_budget": 8, "indexer_compress_ratio": 2}
SLIDING_RANKS = {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16}
INDEXED = [SLIDING, SLIDING, "indexed_attention"] * 2
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
# What else a config needs, by its model type. A sub-config's entry may name another model type.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {FULL: MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"head_dim": 32, "partial_rotary_factor": 0.5},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        **SLIDING_RANKS,
    },
    "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": BERT_DECODER},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "funnel": {"block_sizes": [2, 2]},
    "gemma3n_text": SHARED_KV,
    "gemma4_text": SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified_text": SHARED_KV | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 3},
    "hunyuan_v1_dense": {"head_dim": HEAD_DIM},
    "hunyuan_v1_moe": {"head_dim": HEAD_DIM, "num_experts": 4},
    "inkling2_loop": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 2},
    "kolibri1_1": {"index_num_heads": 2, "index_pool_size": 64, "layer_types": INDEXED},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 3},
    "longcat_flash": {"num_hidden_layers": 2 * LAYERS},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "ministral": {"head_dim": HEAD_DIM},
    "mllama_text_model": {"cross_attention_layers": [3]},
    "mobilebert": {"embedding_size": 32, "intra_bottleneck_size": 32},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR, "moe"]},
    "qwen2_5_vl_text": {"rope_parameters": MROPE},
    "qwen2_5_vl_vision": {"window_size": 32, "fullatt_block_indexes": [2, 5]},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, **INDEXER},
    "reformer": REFORMER,
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": BERT_DECODER},
    "wav2vec2": {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16},
    "whisper": {"max_source_positions": LENGTH, "begin_suppress_tokens": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": [LINEAR, LINEAR, "hybrid"] * 2},
    "zamba2": {"layers_block_type": [LINEAR, LINEAR, "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
# The same for the few classes that share a config with another kind of model.
SPECIAL_CLASSES = {"ReformerModelWithLMHead": {"is_decoder": True}}
# The language models that are also given an image, which becomes four tokens.
SEES_IMAGES = {"gemma3", "llava", "paligemma", "qwen2_5_vl"}


class Unusable(Exception):
    """The class cannot be tested, through no fault of safetfs."""


def widen():
    """Makes most layers of later models whole blocks of every quantization scheme."""
    for key, size in SIZES.items():
        if size in (WIDTH, 96) or key.endswith("intermediate_size"):
            SIZES[key] = 128
        elif size == HEADS and "head" in key:
            SIZES[key] = 2 * HEADS


def tiny_config(config_class, **overrides):
    """The default config of a class, shrunk."""
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    values = {key: value for key, value in MIXES.items() if key in defaults}
    spare_tokens = iter(range(VOCABULARY - 1, ORDINARY_TOKENS.stop, -1))
    for key, default in defaults.items():
        if type(default) is not int or default <= 0:
            continue
        if key in SIZES:
            values.setdefault(key, SIZES[key])
        elif key.endswith(("_token_id", "_token_index")) and default >= ORDINARY_TOKENS.start:
            values[key] = next(spare_tokens)
    # Latent attention needs as many key heads as query heads. The others share them.
    if "num_key_value_heads" in values and "kv_lora_rank" not in defaults:
        values["num_key_value_heads"] = HEADS // 2
    values |= SPECIAL.get(config_class.model_type, {}) | overrides

    default_config = None
    for key in config_class.sub_configs:
        own = dict(values.get(key, {}))
        if "model_type" in own:
            values[key] = tiny_config(transformers.CONFIG_MAPPING[own.pop("model_type")], **own)
            continue
        if default_config is None:
            default_config = config_class()
        if (default := getattr(default_config, key, None)) is not None:
            values[key] = tiny_config(type(default), **own)
    return config_class(**values)


def build(name, seed=0):
    """A model of that class in F32, which depends only on the name and the seed."""
    model_class = getattr(transformers, name)

    def construct():
        return model_class(tiny_config(model_class.config_class, **SPECIAL_CLASSES.get(name, {})))

    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in construct().parameters())
    if count > MOST_PARAMETERS:
        raise Unusable(f"it still has {count:,} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(zlib.crc32(f"{name} {seed}".encode()))
        model = construct().float().eval()
        perturb(model)
    return model


@torch.no_grad()
def perturb(model):
    """Makes every saved float tensor unlike any other, and keeps activations of order 1."""
    unsaved = set(model._keys_to_ignore_on_save or ())
    done = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point() or name in unsaved or id(tensor) in done:
            continue
        done.add(id(tensor))
        owner = model.get_submodule(name.rpartition(".")[0])
        noise = torch.randn_like(tensor)
        if tensor.ndim > 1 and isinstance(owner, nn.Linear | nn.Embedding | nn.Conv1d | nn.Conv2d):
            tensor.copy_(noise / tensor[0].numel() ** 0.5)
        else:
            tensor.add_(0.1 * noise)


def inputs(model):
    """One random example, of the kinds that the model needs."""
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, (1, LENGTH))
    examples = {
        "pixel_values": torch.randn(1, 3, SIZES["image_size"], SIZES["image_size"]),
        "input_features": torch.randn(1, SIZES["num_mel_bins"], 2 * LENGTH),
        "input_values": torch.randn(1, 2000),
    }
    has_tokens = "input_ids" in accepted or main not in examples
    given = {"input_ids": tokens} if has_tokens else {main: examples[main]}
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        given["decoder_input_ids"] = tokens.flip(1)
    if config.model_type in {"clip", *SEES_IMAGES}:
        given["pixel_values"] = examples["pixel_values"]
    if config.model_type in SEES_IMAGES:
        tokens[0, 1:5] = config.image_token_id
    if config.model_type == "qwen2_5_vl":
        given["pixel_values"] = torch.randn(16, 3 * 2 * SIZES["patch_size"] ** 2)
        given["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        given["mm_token_type_ids"] = (tokens == config.image_token_id).int()
    if "use_cache" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        given["use_cache"] = False
    return given


@torch.no_grad()
def outputs(model):
    """The logits, or else the main output, for an input that is always the same."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = model(**inputs(model))
    if "image_embeds" in result and "text_embeds" in result:
        return torch.cat([result.text_embeds, result.image_embeds])
    return result["logits"] if "logits" in result else result[0]
