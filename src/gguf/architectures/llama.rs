//! Llama, Mistral and Mixtral.

use serde_json::{Value as Json, json};

use super::decoder::{self, Attention, FeedForward, has};
use super::rope::Rope;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::gguf::description::{Description, Family};
use crate::gguf::settings::lacking;

pub(super) const LLAMA: Family = Family {
    name: "llama",
    model_types: &["llama", "mistral", "mixtral"],
    defaults,
    spellings: &[],
    describe,
    complete,
};

fn defaults(model_type: &str) -> Json {
    match model_type {
        "llama" => {
            json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4})
        }
        "mistral" => json!({
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
            "num_key_value_heads": 8, "sliding_window": 4096,
        }),
        _ => json!({
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
            "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2,
        }),
    }
}

fn describe(model: &mut Description) -> Result<()> {
    let sizes = decoder::start(model)?;
    if !sizes.head.is_multiple_of(2) {
        return Err(lacking("head_dim", "an even size"));
    }
    decoder::require_silu(model);
    model.set_size("vocab_size", sizes.vocabulary)?;
    model.set_size("rope.dimension_count", sizes.head)?;
    let rope = Rope::of(model)?;
    if rope.kind() == "llama3" {
        model.tables.push(("rope_freqs.weight", rope.factors_of_llama3(sizes)?));
    } else {
        rope.scale(model, sizes)?;
    }
    let is_llama = model.settings.get("model_type") == "llama";
    if !is_llama {
        decoder::keep_within_window(model, sizes)?;
    }
    let has_biases = is_llama && model.settings.is_on("attention_bias");
    let attention = Attention {
        rotates_neighbours: true,
        has_biases,
        has_output_bias: has_biases,
        ..Attention::default()
    };
    let feed_forward = if model.settings.get("model_type") == "mixtral" {
        FeedForward::mixture(model, "intermediate_size", false)?
    } else {
        FeedForward::dense(model, is_llama && model.settings.is_on("mlp_bias"))?
    };
    decoder::add_layers(model, sizes, attention, feed_forward);
    Ok(())
}

fn complete(gguf: &Checkpoint, config: &mut Json) {
    if config["num_local_experts"].is_u64() {
        config["model_type"] = "mixtral".into();
    }
    config["attention_bias"] = has(gguf, "attn_q.bias");
    config["mlp_bias"] = has(gguf, "ffn_up.bias");
}
