//! What transformers assumes of a model's layers, and no checkpoint records.

/// The models whose attention and feed-forward layers are `Conv1D`.
const TRANSPOSING_MODELS: [&str; 6] =
    ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"];
const TRANSPOSING_LAYERS: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

/// Whether a linear layer keeps its weight as [inputs, outputs]. `None` for a kind of model that is
/// not known to have such layers.
pub(crate) fn is_transposing(model_type: Option<&str>, module: &str) -> Option<bool> {
    let layer = module.rsplit('.').next().unwrap_or_default();
    TRANSPOSING_MODELS.contains(&model_type?).then(|| TRANSPOSING_LAYERS.contains(&layer))
}
