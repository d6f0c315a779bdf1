//! Gemma 2 and Gemma 3.

use serde_json::{Value as Json, json};

use super::decoder::{self, Attention, FeedForward, SLIDING, Sizes, WINDOW_PATTERN};
use super::rope::{self, Rope};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::gguf::description::{Description, Family, Head};

pub(super) const GEMMA2: Family = Family {
    name: "gemma2",
    model_types: &["gemma2"],
    defaults,
    spellings: &[],
    describe,
    complete,
};
pub(super) const GEMMA3: Family =
    Family { name: "gemma3", model_types: &["gemma3_text", "gemma3"], ..GEMMA2 };

const SCALAR: &str = "query_pre_attn_scalar";

fn defaults(model_type: &str) -> Json {
    let is_third = model_type != "gemma2";
    json!({
        "vocab_size": if is_third { 262_208 } else { 256_000 },
        "max_position_embeddings": if is_third { 131_072 } else { 8192 },
        "rope_theta": if is_third { 1e6 } else { 1e4 },
        "attn_logit_softcapping": (!is_third).then_some(50.0),
        "final_logit_softcapping": (!is_third).then_some(30.0),
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 8, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, SCALAR: 256,
        "sliding_window": 4096, "rope_local_base_freq": 1e4, "tie_word_embeddings": true,
    })
}

/// The scale of the queries in llama.cpp, which knows the model of 27B by its number of layers.
fn scalar(is_third: bool, layers: u64, [width, heads, head]: [u64; 3]) -> u64 {
    if layers == if is_third { 62 } else { 46 } { width / heads.max(1) } else { head }
}

fn describe(model: &mut Description) -> Result<()> {
    let is_third = model.family.name == GEMMA3.name;
    model.has_shifted_norms = true;
    let sizes @ Sizes { layers, width, heads, head, .. } = decoder::start(model)?;
    model.require("hidden_activation", &[json!("gelu_pytorch_tanh"), json!("gelu_new")]);
    model.require("attention_bias", &[json!(false)]);
    model.require(SCALAR, &[json!(scalar(is_third, layers, [width, heads, head]))]);
    Rope::of(model)?.scale(model, sizes)?;
    model.may_lack_window = is_third;
    decoder::window(model, layers, if is_third { 6 } else { 2 })?;
    if is_third {
        model.outside = &["vision_tower.", "multi_modal_projector."];
        rope::set_sliding_base(model)?;
        model.require("attn_logit_softcapping", &[]);
    } else {
        model.head = Head::Never;
    }
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        if !model.settings.get(key).is_null() {
            model.set(key, model.settings.number(key)? as f32);
        } else if !is_third {
            model.note_difference(format!("it always applies {key}, which this model lacks"));
        }
    }
    let feed_forward = FeedForward::dense(model, false)?;
    for number in 0..layers {
        let layer = &mut model.layer("layers", number);
        decoder::norms(layer, "post_attention_norm", width);
        layer.norm("pre_feedforward_layernorm", "ffn_norm", width);
        layer.norm("post_feedforward_layernorm", "post_ffw_norm", width);
        Attention { has_norms: is_third, ..Attention::default() }.add_to(layer, sizes);
        feed_forward.add_to(layer, width);
    }
    Ok(())
}

fn complete(gguf: &Checkpoint, config: &mut Json) {
    let is_third = config["model_type"] != "gemma2";
    let size = |key| config[key].as_u64().unwrap_or(0);
    let sizes = ["hidden_size", "num_attention_heads", "head_dim"].map(size);
    config[SCALAR] = scalar(is_third, size("num_hidden_layers"), sizes).into();
    let usual = match (is_third, config["sliding_window"].is_null()) {
        (false, _) => 2,
        (true, false) => 6,
        (true, true) => 1,
    };
    decoder::list_layer_types(gguf, config, WINDOW_PATTERN, usual, SLIDING);
}
