//! Phi-3, Phi-4 and Phi-4-mini, whose projections stay fused.

use serde_json::{Value as Json, json};

use super::decoder::{self, Sizes};
use super::rope::{ORIGINAL_CONTEXT, Rope};
use crate::error::Result;
use crate::gguf::description::{Description, Family};

pub(super) const PHI3: Family = Family {
    name: "phi3",
    model_types: &["phi3"],
    defaults,
    spellings: &[],
    describe,
    complete: |_, _| {},
};

fn defaults(_: &str) -> Json {
    json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "rope_theta": 1e4,
    })
}

fn describe(model: &mut Description) -> Result<()> {
    let sizes @ Sizes { width, heads, kv_heads, head, .. } = decoder::start(model)?;
    decoder::require_silu(model);
    decoder::require_usual_heads(model, sizes);
    decoder::keep_within_window(model, sizes)?;
    model.set_size("attention.sliding_window", model.settings.size_or("sliding_window", 0)?)?;
    let rope = Rope::of(model)?;
    let original = rope.original_context(sizes)?;
    model.set_size(ORIGINAL_CONTEXT, original)?;
    model.set_size("rope.dimension_count", rope.rotated(sizes))?;
    if ["longrope", "su", "yarn"].contains(&rope.kind()) {
        let stretch = rope.get("factor").as_f64().unwrap_or(sizes.context as f64 / original as f64);
        let usual = (1.0 + stretch.max(1.0).ln() / (original as f64).ln()).sqrt();
        model.set(
            "rope.scaling.attn_factor",
            rope.get("attention_factor").as_f64().unwrap_or(usual) as f32,
        );
        model.warnings.extend((sizes.context > original).then(|| {
            format!("with a context above {original}, llama.cpp stretches the positions of short texts too")
        }));
        model.tables.push(("rope_factors_long.weight", rope.factors("long_factor", sizes)?));
        model.tables.push(("rope_factors_short.weight", rope.factors("short_factor", sizes)?));
    } else {
        rope.scale(model, sizes)?;
    }
    let inner = model.copy("intermediate_size")?;
    for number in 0..sizes.layers {
        let layer = &mut model.layer("layers", number);
        decoder::norms(layer, "ffn_norm", width);
        layer.weight("self_attn.qkv_proj", "attn_qkv", &[(heads + 2 * kv_heads) * head, width]);
        layer.weight("self_attn.o_proj", "attn_output", &[width, heads * head]);
        layer.weight("mlp.gate_up_proj", "ffn_up", &[2 * inner, width]);
        layer.weight("mlp.down_proj", "ffn_down", &[width, inner]);
    }
    Ok(())
}
