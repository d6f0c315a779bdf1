//! Qwen3.5 and its mixtures, in which most layers have linear attention.

use serde_json::{Value as Json, json};

use super::decoder::{self, Attention, FeedForward, is_full};
use super::rope::Rope;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::gguf_values::Value;
use crate::gguf::description::{Description, Family, Module};
use crate::gguf::layout::Step;
use crate::gguf::settings::lacking;

pub(super) const DENSE: Family = Family {
    name: "qwen35",
    model_types: &["qwen3_5_text", "qwen3_5"],
    defaults,
    spellings: &[("num_local_experts", "num_experts")],
    describe,
    complete,
};
pub(super) const MIXTURE: Family =
    Family { name: "qwen35moe", model_types: &["qwen3_5_moe_text", "qwen3_5_moe"], ..DENSE };

const INTERVAL: &str = "full_attention_interval";

fn defaults(_: &str) -> Json {
    json!({
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "head_dim": 256,
        "partial_rotary_factor": 0.25, INTERVAL: 4,
    })
}

fn describe(model: &mut Description) -> Result<()> {
    model.has_shifted_norms = true;
    model.outside = &["visual.", "mtp."];
    let sizes = decoder::start(model)?;
    decoder::require_silu(model);
    model.require("attention_bias", &[json!(false)]);
    let rope = Rope::of(model)?;
    rope.scale(model, sizes)?;
    model.set_size("rope.dimension_count", rope.rotated(sizes))?;
    let sections = serde_json::from_value(rope.get("mrope_section").clone());
    let mut sections: Vec<i32> = sections.unwrap_or_else(|_| vec![11, 11, 10]);
    sections.resize(4, 0);
    model.set("rope.dimension_sections", Value::integers(sections));
    let period = decoder::period(model, sizes.layers, model.settings.size(INTERVAL)?);
    model.set_size(INTERVAL, period)?;
    let linear = Linear::of(model)?;
    let attention = Attention { has_norms: true, has_gate: true, ..Attention::default() };
    let feed_forward = if model.family.name == MIXTURE.name {
        FeedForward::mixture(model, "moe_intermediate_size", true)?
    } else {
        FeedForward::dense(model, false)?
    };
    for number in 0..sizes.layers {
        let layer = &mut model.layer("layers", number);
        decoder::norms(layer, "post_attention_norm", sizes.width);
        if is_full(number, period) {
            attention.add_to(layer, sizes);
        } else {
            linear.add_to(layer, sizes.width);
        }
        feed_forward.add_to(layer, sizes.width);
    }
    Ok(())
}

struct Linear {
    key_heads: u64,
    value_heads: u64,
    head: u64,
    kernel: u64,
}

impl Linear {
    fn of(model: &mut Description) -> Result<Self> {
        let key_heads = model.copy("linear_num_key_heads")?;
        let value_heads = model.copy("linear_num_value_heads")?;
        let head = model.copy("linear_key_head_dim")?;
        if model.settings.size("linear_value_head_dim")? != head {
            return Err(lacking("linear_value_head_dim", "the keys' size, which llama.cpp needs,"));
        }
        if !value_heads.is_multiple_of(key_heads) {
            return Err(lacking("linear_num_value_heads", "a multiple of the keys' heads"));
        }
        model.set_size("ssm.inner_size", value_heads * head)?;
        Ok(Self { key_heads, value_heads, head, kernel: model.copy("linear_conv_kernel_dim")? })
    }

    fn add_to(&self, layer: &mut Module<'_>, width: u64) {
        let Self { key_heads, value_heads: heads, head, kernel } = *self;
        let (keys, values) = (2 * key_heads * head, heads * head);
        // transformers has the value heads of each key head together. llama.cpp takes them in turn.
        let tiled =
            |axis, skip| Step::Regroup { axis, skip, sizes: [1, key_heads, heads / key_heads] };
        layer
            .weight("linear_attn.in_proj_qkv", "attn_qkv", &[keys + values, width])
            .with(tiled(0, keys));
        layer.weight("linear_attn.in_proj_z", "attn_gate", &[values, width]).with(tiled(0, 0));
        layer.weight("linear_attn.in_proj_a", "ssm_alpha", &[heads, width]).with(tiled(0, 0));
        layer.weight("linear_attn.in_proj_b", "ssm_beta", &[heads, width]).with(tiled(0, 0));
        let convolution =
            layer.weight("linear_attn.conv1d", "ssm_conv1d", &[keys + values, 1, kernel]);
        convolution.with(tiled(0, keys)).with(Step::Squeeze);
        layer.add("linear_attn.dt_bias", "ssm_dt.bias", &[heads]).with(tiled(0, 0));
        layer
            .add("linear_attn.A_log", "ssm_a", &[heads])
            .with(tiled(0, 0))
            .with(Step::MinusExponential);
        layer.weight("linear_attn.norm", "ssm_norm", &[head]);
        layer.weight("linear_attn.out_proj", "ssm_out", &[width, values]).with(tiled(1, 0));
    }
}

fn complete(gguf: &Checkpoint, config: &mut Json) {
    config["linear_value_head_dim"] = config["linear_key_head_dim"].clone();
    decoder::list_layer_types(gguf, config, INTERVAL, 4, "linear_attention");
}
