//! Qwen2 and Qwen3, and their mixtures.

use serde_json::{Value as Json, json};

use super::decoder::{self, Attention, FeedForward, SLIDING, has};
use super::rope::Rope;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::gguf::description::{Description, Family, Head};

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    model_types: &["qwen2"],
    defaults,
    spellings: &[("num_local_experts", "num_experts")],
    describe,
    complete,
};
pub(super) const QWEN2_MOE: Family =
    Family { name: "qwen2moe", model_types: &["qwen2_moe"], ..QWEN2 };
pub(super) const QWEN3: Family = Family { name: "qwen3", model_types: &["qwen3"], ..QWEN2 };
pub(super) const QWEN3_MOE: Family =
    Family { name: "qwen3moe", model_types: &["qwen3_moe"], ..QWEN2 };

fn defaults(model_type: &str) -> Json {
    json!({
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
        "qkv_bias": true, "norm_topk_prob": false, "head_dim": (model_type == "qwen3").then_some(128),
    })
}

fn describe(model: &mut Description) -> Result<()> {
    let sizes = decoder::start(model)?;
    decoder::require_silu(model);
    Rope::of(model)?.scale(model, sizes)?;
    let kinds = model.settings.get("layer_types").as_array();
    let is_mixture = model.family.name.ends_with("moe");
    let first_with_window = model.settings.get("max_window_layers").as_u64().unwrap_or(28);
    let may_slide = is_mixture || first_with_window < sizes.layers;
    if kinds.map_or(may_slide, |kinds| kinds.iter().any(|kind| kind == SLIDING)) {
        model.require("use_sliding_window", &[json!(false)]);
    }
    let is_third = model.family.name.starts_with("qwen3");
    if is_third {
        model.require("attention_bias", &[json!(false)]);
    } else {
        decoder::require_usual_heads(model, sizes);
    }
    let has_biases = !is_third && model.settings.is_on("qkv_bias");
    let attention = Attention { has_biases, has_norms: is_third, ..Attention::default() };
    let mut feed_forward = FeedForward::dense(model, false)?;
    if is_mixture {
        model.require("norm_topk_prob", &[json!(is_third)]);
        model.head = if is_third { Head::Optional } else { Head::Required };
        feed_forward = FeedForward::mixture(model, "moe_intermediate_size", !is_third)?;
    }
    decoder::add_layers(model, sizes, attention, feed_forward);
    Ok(())
}

fn complete(gguf: &Checkpoint, config: &mut Json) {
    config["qkv_bias"] = has(gguf, "attn_q.bias");
    config["norm_topk_prob"] = (config["model_type"] == "qwen3_moe").into();
}
