//! GPT-2, whose layers store their weights transposed.

use serde_json::{Value as Json, json};

use super::decoder::{self, Sizes};
use crate::error::Result;
use crate::gguf::description::{Description, EMBEDDING, Family, Module};
use crate::gguf::layout::Step;

pub(super) const GPT2: Family = Family {
    name: "gpt2",
    model_types: &["gpt2"],
    defaults,
    spellings: &[
        ("num_hidden_layers", "n_layer"),
        ("hidden_size", "n_embd"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
        ("intermediate_size", "n_inner"),
    ],
    describe,
    complete: |_, _| {},
};

fn defaults(_: &str) -> Json {
    json!({
        "num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "vocab_size": 50257,
        "max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
    })
}

fn describe(model: &mut Description) -> Result<()> {
    model.root = "transformer.";
    let Sizes { layers, width, vocabulary, context, .. } = decoder::sizes(model)?;
    let inner = model.settings.size_or("n_inner", 4 * width)?;
    model.set_size("feed_forward_length", inner)?;
    model.set("attention.layer_norm_epsilon", model.settings.number("layer_norm_epsilon")? as f32);
    model.require(
        "activation_function",
        &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")],
    );
    model.require("scale_attn_weights", &[json!(true)]);
    model.require("scale_attn_by_inverse_layer_idx", &[json!(false)]);
    let norm = |module: &mut Module<'_>, name, gguf| {
        module.norm(name, gguf, width);
        module.bias(name, gguf, width);
    };
    model.top().add("wte.weight", EMBEDDING, &[vocabulary, width]);
    model.top().weight("wpe", "position_embd", &[context, width]);
    norm(&mut model.top(), "ln_f", "output_norm");
    for number in 0..layers {
        let layer = &mut model.layer("h", number);
        norm(layer, "ln_1", "attn_norm");
        norm(layer, "ln_2", "ffn_norm");
        for (name, gguf, inputs, outputs) in [
            ("attn.c_attn", "attn_qkv", width, 3 * width),
            ("attn.c_proj", "attn_output", width, width),
            ("mlp.c_fc", "ffn_up", width, inner),
            ("mlp.c_proj", "ffn_down", inner, width),
        ] {
            layer.weight(name, gguf, &[inputs, outputs]).with(Step::Transpose);
            layer.bias(name, gguf, outputs);
        }
    }
    Ok(())
}
