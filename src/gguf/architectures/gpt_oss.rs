//! gpt-oss, whose experts are stored transposed, with their gate and up columns alternating.

use serde_json::{Value as Json, json};

use super::decoder::{self, Attention, SLIDING, Sizes, WINDOW_PATTERN};
use super::rope::Rope;
use crate::error::Result;
use crate::gguf::description::{Description, Family, Head};
use crate::gguf::layout::{Halves::Alternating, Step::Transpose};

pub(super) const GPT_OSS: Family = Family {
    name: "gpt-oss",
    model_types: &["gpt_oss"],
    defaults,
    spellings: &[],
    describe,
    complete: |gguf, config| decoder::list_layer_types(gguf, config, WINDOW_PATTERN, 2, SLIDING),
};

fn defaults(_: &str) -> Json {
    json!({
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "head_dim": 64,
        "num_key_value_heads": 8, "sliding_window": 128, "num_experts_per_tok": 4,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096,
            "beta_fast": 32.0, "beta_slow": 1.0,
        },
    })
}

fn describe(model: &mut Description) -> Result<()> {
    model.has_exact_yarn = true;
    model.head = Head::Required;
    let sizes @ Sizes { layers, width, heads, .. } = decoder::start(model)?;
    model.require("swiglu_alpha", &[json!(1.702)]);
    model.require("swiglu_limit", &[json!(7.0)]);
    Rope::of(model)?.scale(model, sizes)?;
    decoder::window(model, layers, 2)?;
    model.copy("sliding_window")?;
    model.copy("num_experts_per_tok")?;
    let (experts, inner) = (model.copy("num_local_experts")?, model.copy("intermediate_size")?);
    model.set_size("expert_feed_forward_length", inner)?;
    for number in 0..layers {
        let layer = &mut model.layer("layers", number);
        decoder::norms(layer, "post_attention_norm", width);
        Attention { has_biases: true, has_output_bias: true, ..Attention::default() }
            .add_to(layer, sizes);
        layer.add("self_attn.sinks", "attn_sinks.weight", &[heads]);
        layer.linear("mlp.router", "ffn_gate_inp", [experts, width], true, None);
        let both = [experts, width, 2 * inner];
        layer.gate_and_up("mlp.experts.gate_up_proj", "weight", &both, Alternating).with(Transpose);
        layer.gate_and_up(
            "mlp.experts.gate_up_proj_bias",
            "bias",
            &[experts, 2 * inner],
            Alternating,
        );
        layer
            .add("mlp.experts.down_proj", "ffn_down_exps.weight", &[experts, inner, width])
            .with(Transpose);
        layer.add("mlp.experts.down_proj_bias", "ffn_down_exps.bias", &[experts, width]);
    }
    Ok(())
}
