//! Config values that an edit has changed to what the tensors or the files cannot be.

use super::mismatch::Mismatch;
use crate::model::{Part, TEXT_CONFIG};

/// The keys whose value is the size of an axis in nearly every architecture that has them.
const WIDTHS: [&str; 6] =
    ["d_ff", "d_model", "hidden_size", "intermediate_size", "moe_intermediate_size", "n_embd"];
const WEIGHTS_FILE: &str = "transformers_weights";

/// `before` is the part as it was opened.
pub(super) fn mismatches(part: &Part<'_>, before: &Part<'_>) -> Vec<Mismatch> {
    if part.config == before.config
        || before.config.is_null()
        || part.checkpoint.companions.replaced.is_some()
    {
        return Vec::new();
    }
    let has_axis = |part: &Part<'_>, path: &str| {
        let size = part.setting(path)?.as_u64()?;
        Some(part.tensors().iter().any(|(_, tensor)| tensor.shape().contains(&size)))
    };
    let paths = WIDTHS.iter().flat_map(|key| [(*key).to_owned(), format!("{TEXT_CONFIG}{key}")]);
    let changed = paths.filter(|path| part.setting(path) != before.setting(path));
    let wrong = changed
        .filter(|path| has_axis(before, path) == Some(true) && has_axis(part, path) == Some(false));
    let mut messages: Vec<_> =
        wrong.map(|path| format!("gives {path} a size that no tensor has")).collect();
    for prefix in ["", TEXT_CONFIG] {
        for ((ending, new), (_, old)) in rows(part, prefix).into_iter().zip(rows(before, prefix)) {
            if new != old
                && has_rows(before, ending, old) == Some(true)
                && let (Some(new), Some(false)) = (new, has_rows(part, ending, new))
            {
                messages.push(format!("would give {ending} {new} rows, which it does not have"));
            }
        }
    }
    if part.setting(WEIGHTS_FILE).is_some_and(|file| Some(file) != before.setting(WEIGHTS_FILE)) {
        messages.push(format!("names another file in {WEIGHTS_FILE} than the weights are in"));
    }
    let has_layers = |part: &Part<'_>| {
        part.layers(&part.architecture.stacks).iter().any(|it| !it.members.is_empty())
    };
    if let Some(class) = &part.architecture.class
        && part.architecture.class != before.architecture.class
        && !part.architecture.stacks.is_empty()
        && has_layers(before)
        && !has_layers(part)
    {
        messages.push(format!("is now for {class}, whose layers have other names"));
    }
    messages.iter().map(|it| Mismatch::new(part, it, it, "put that setting back")).collect()
}

/// The rows that the config gives to the usual weights of a decoder, by the endings of their names.
fn rows(part: &Part<'_>, prefix: &str) -> [(&'static str, Option<u64>); 3] {
    let size = |key: &str| part.setting(&format!("{prefix}{key}"))?.as_u64();
    let heads = size("num_attention_heads");
    let head = size("head_dim").or_else(|| size("hidden_size")?.checked_div(heads?));
    let of_heads = |count: Option<u64>| count?.checked_mul(head?);
    [
        ("self_attn.q_proj.weight", of_heads(heads)),
        ("self_attn.k_proj.weight", of_heads(size("num_key_value_heads").or(heads))),
        ("mlp.up_proj.weight", size("intermediate_size")),
    ]
}

/// Whether any plain weight with this ending has that many rows. `None` if there is no such weight.
fn has_rows(part: &Part<'_>, ending: &str, rows: Option<u64>) -> Option<bool> {
    let weights = part.tensors().into_iter();
    let weights = weights.filter(|(name, it)| name.ends_with(ending) && it.dtype().is_castable());
    weights.map(|(_, it)| it.shape().first().copied() == rows).max()
}
