//! The layers that keep their weights transposed, which no checkpoint records.

use crate::format::config::Config;

/// The models whose attention and feed-forward layers are `Conv1D`, which keeps its weight as
/// [inputs, outputs].
const CONV1D_MODELS: [&str; 6] =
    ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"];
/// The names of the `Conv1D` layers in those models. Other models give them to ordinary layers.
const CONV1D_LAYERS: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];
/// The keys under which a config nests its language model's config.
pub(crate) const INNER_CONFIGS: [&str; 3] = ["text_config", "llm_config", "decoder"];

/// Whether a model has `Conv1D` layers. `None` if its config does not say what it is.
pub(crate) fn has_conv1d(config: &Config) -> Option<bool> {
    let all = INNER_CONFIGS.iter().filter_map(|key| config.inner(key)).chain([config.clone()]);
    let types = all.filter_map(|config| config.get::<String>("model_type").ok()?);
    types.map(|name| CONV1D_MODELS.contains(&&*name)).max()
}

/// Whether a module has the name of a `Conv1D` layer.
pub(crate) fn is_named_as_conv1d(module: &str) -> bool {
    CONV1D_LAYERS.contains(&module.rsplit('.').next().unwrap_or_default())
}
