//! The parts that most architectures share.

use serde_json::{Value as Json, json};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::gguf::description::{Description, EMBEDDING, Module, key_of};
use crate::gguf::layout::{Halves, Step};

pub(super) const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";
pub(in crate::gguf) const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub layers: u64,
    pub width: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head: u64,
    pub vocabulary: u64,
    pub context: u64,
}

/// Sets the keys that every architecture has.
pub(super) fn sizes(model: &mut Description) -> Result<Sizes> {
    let layers = model.copy("num_hidden_layers")?;
    if layers > model.most_layers {
        return Err(Error::invalid(format!(
            "the config has {layers} layers, and there are fewer tensors"
        ))
        .with_hint("give the whole model, and keep some of its layers with --layers"));
    }
    let context = model.copy("max_position_embeddings")?;
    let (width, heads) = (model.copy("hidden_size")?, model.copy("num_attention_heads")?);
    let kv_heads = model.settings.size_or("num_key_value_heads", heads)?;
    let head = model.settings.size_or("head_dim", (width / heads).max(1))?;
    let vocabulary = model.settings.size("vocab_size")?;
    model.add_head(&[vocabulary, width]);
    Ok(Sizes { layers, width, heads, kv_heads, head, vocabulary, context })
}

/// The keys and the outer tensors of a model with RMS norms.
pub(super) fn start(model: &mut Description) -> Result<Sizes> {
    let sizes = sizes(model)?;
    model.set_size("attention.head_count_kv", sizes.kv_heads)?;
    model.set_size("attention.key_length", sizes.head)?;
    model.set_size("attention.value_length", sizes.head)?;
    model.set("attention.layer_norm_rms_epsilon", model.settings.number("rms_norm_eps")? as f32);
    model.require("is_causal", &[json!(true)]);
    model.require("use_bidirectional_attention", &[json!(false)]);
    model.top().add("embed_tokens.weight", EMBEDDING, &[sizes.vocabulary, sizes.width]);
    model.top().norm("norm", "output_norm", sizes.width);
    Ok(sizes)
}

pub(super) fn require_silu(model: &mut Description) {
    model.require("hidden_act", &[json!("silu"), json!("swish")]);
}

/// For an architecture in which llama.cpp takes the heads to share out the width.
pub(super) fn require_usual_heads(model: &mut Description, sizes: Sizes) {
    model.require("head_dim", &[json!(sizes.width / sizes.heads)]);
}

/// For an architecture in which llama.cpp has no sliding window, ends the context where the model's
/// window does. Past that, llama.cpp would compute something else.
pub(super) fn keep_within_window(model: &mut Description, sizes: Sizes) -> Result<()> {
    let window = model.settings.get("sliding_window").as_u64();
    let Some(window) = window.filter(|it| (1..sizes.context).contains(it)) else { return Ok(()) };
    model.warnings.push(format!(
        "llama.cpp has no sliding window for this architecture, so the GGUF's context is {window} tokens"
    ));
    model.set_size("context_length", window)
}

#[derive(Clone, Copy, Default)]
pub(super) struct Attention {
    /// Whether llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
    pub rotates_neighbours: bool,
    pub has_biases: bool,
    pub has_output_bias: bool,
    pub has_norms: bool,
    /// Whether each head's queries are followed by its gate.
    pub has_gate: bool,
}

impl Attention {
    pub fn add_to(self, layer: &mut Module<'_>, Sizes { width, heads, kv_heads, head, .. }: Sizes) {
        let rotated = |heads| {
            let step = Step::Regroup { axis: 0, skip: 0, sizes: [heads, 2, head / 2] };
            self.rotates_neighbours.then_some(step)
        };
        let queries = heads * head * if self.has_gate { 2 } else { 1 };
        layer.linear(
            "self_attn.q_proj",
            "attn_q",
            [queries, width],
            self.has_biases,
            rotated(heads),
        );
        let shape = [kv_heads * head, width];
        layer.linear("self_attn.k_proj", "attn_k", shape, self.has_biases, rotated(kv_heads));
        layer.linear("self_attn.v_proj", "attn_v", shape, self.has_biases, None);
        layer.linear(
            "self_attn.o_proj",
            "attn_output",
            [width, heads * head],
            self.has_output_bias,
            None,
        );
        if self.has_norms {
            layer.norm("self_attn.q_norm", "attn_q_norm", head);
            layer.norm("self_attn.k_norm", "attn_k_norm", head);
        }
    }
}

/// The norms before a layer's two parts. `second` is GGUF's name for the second.
pub(super) fn norms(layer: &mut Module<'_>, second: &str, width: u64) {
    layer.norm("input_layernorm", "attn_norm", width);
    layer.norm("post_attention_layernorm", second, width);
}

/// The feed-forward part of a layer. Each size is that of an inner layer.
#[derive(Clone, Copy)]
pub(super) enum FeedForward {
    Dense { inner: u64, has_biases: bool },
    Mixture { experts: u64, inner: u64, shared: Option<u64> },
}

impl FeedForward {
    pub fn dense(model: &mut Description, has_biases: bool) -> Result<Self> {
        Ok(Self::Dense { inner: model.copy("intermediate_size")?, has_biases })
    }

    /// `inner` is the setting that gives the size of an expert.
    pub fn mixture(model: &mut Description, inner: &str, has_shared: bool) -> Result<Self> {
        model.copy("num_experts_per_tok")?;
        let shared =
            has_shared.then(|| model.copy("shared_expert_intermediate_size")).transpose()?;
        Ok(Self::Mixture {
            experts: model.copy("num_local_experts")?,
            inner: model.copy(inner)?,
            shared,
        })
    }

    pub fn add_to(self, layer: &mut Module<'_>, width: u64) {
        let dense = |layer: &mut Module<'_>, module: &str, ending: &str, inner, has_biases| {
            for (name, shape) in
                [("gate", [inner, width]), ("up", [inner, width]), ("down", [width, inner])]
            {
                let gguf = format!("ffn_{name}{ending}");
                layer.linear(&format!("{module}.{name}_proj"), &gguf, shape, has_biases, None);
            }
        };
        match self {
            Self::Dense { inner, has_biases } => dense(layer, "mlp", "", inner, has_biases),
            Self::Mixture { experts, inner, shared } => {
                layer.weight("mlp.gate", "ffn_gate_inp", &[experts, width]);
                let both = [experts, 2 * inner, width];
                layer.gate_and_up("mlp.experts.gate_up_proj", "weight", &both, Halves::InTurn(1));
                layer.add(
                    "mlp.experts.down_proj",
                    "ffn_down_exps.weight",
                    &[experts, width, inner],
                );
                if let Some(inner) = shared {
                    dense(layer, "mlp.shared_expert", "_shexp", inner, false);
                    layer
                        .weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp", &[1, width])
                        .with(Step::Squeeze);
                }
            }
        }
    }
}

pub(super) fn is_full(layer: u64, period: u64) -> bool {
    (layer + 1).is_multiple_of(period)
}

/// How often a layer has full attention, which llama.cpp can only give to every nth. `usual` holds
/// if the config lists no `layer_types`.
pub(super) fn period(model: &mut Description, layers: u64, usual: u64) -> u64 {
    let period = listed_period(model, layers, usual);
    if period > layers || (period == 1 && !model.may_lack_window) {
        model.note_difference("it needs layers with full attention and layers without");
    }
    period
}

fn listed_period(model: &mut Description, layers: u64, usual: u64) -> u64 {
    let Some(kinds) = model.settings.get("layer_types").as_array() else { return usual };
    let fits = |period: u64| {
        kinds.len() as u64 == layers
            && kinds.iter().zip(0..).all(|(kind, layer)| (kind == FULL) == is_full(layer, period))
    };
    let first = kinds.iter().position(|kind| kind == FULL).map_or(layers, |it| it as u64) + 1;
    if let Some(period) = [usual, first].into_iter().find(|&period| fits(period)) {
        return period;
    }
    let full: Vec<_> = (0..kinds.len()).filter(|&layer| kinds[layer] == FULL).collect();
    model.note_difference(format!(
        "it gives full attention to every nth layer, and not to the layers {full:?}"
    ));
    first
}

/// Sets the keys of a window that all layers have but every nth. llama.cpp takes n to be `usual`.
pub(super) fn window(model: &mut Description, layers: u64, usual: u64) -> Result<()> {
    let stated = model.settings.size_or("sliding_window_pattern", usual)?;
    let period = period(model, layers, stated);
    if period != usual {
        model.set_size(WINDOW_PATTERN, period)?;
    }
    if period > 1 {
        model.copy("sliding_window")?;
    }
    Ok(())
}

/// Lists the kinds of a GGUF's layers, from the `key` that gives their period.
pub(super) fn list_layer_types(
    gguf: &Checkpoint,
    config: &mut Json,
    key: &str,
    usual: u64,
    other: &str,
) {
    let period = key_of(gguf, key).and_then(|it| it.as_u64()).unwrap_or(usual);
    let layers = config["num_hidden_layers"].as_u64().unwrap_or(0).min(gguf.tensors.len() as u64);
    config["layer_types"] =
        (0..layers).map(|it| if is_full(it, period) { FULL } else { other }).collect();
}

/// Whether any layer of a GGUF has this tensor.
pub(super) fn has(gguf: &Checkpoint, ending: &str) -> Json {
    gguf.names().any(|name| name.ends_with(ending)).into()
}

/// Adds layers that are all alike, as Llama's are.
pub(super) fn add_layers(
    model: &mut Description,
    sizes: Sizes,
    attention: Attention,
    feed_forward: FeedForward,
) {
    for number in 0..sizes.layers {
        let layer = &mut model.layer("layers", number);
        norms(layer, "ffn_norm", sizes.width);
        attention.add_to(layer, sizes);
        feed_forward.add_to(layer, sizes.width);
    }
}
