//! Config values that an edit has changed to what the tensors or the files cannot be.

use super::mismatch::Mismatch;
use super::rope;
use crate::model::{Part, TEXT_CONFIG};

/// The keys whose value is the size of an axis in nearly every architecture that has them.
const WIDTHS: [&str; 6] =
    ["d_ff", "d_model", "hidden_size", "intermediate_size", "moe_intermediate_size", "n_embd"];
const UNDO: &str = "put that setting back";
const WEIGHTS_FILE: &str = "transformers_weights";

/// `before` is the part as it was opened, or as `--like` left it.
pub(super) fn mismatches(part: &Part<'_>, before: &Part<'_>) -> Vec<Mismatch> {
    if part.config == before.config || before.config.is_null() {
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
    let mut found: Vec<_> = messages.iter().map(|it| Mismatch::new(part, it, it, UNDO)).collect();
    if part.architecture.class != before.architecture.class && has_layers(before) {
        found.extend(of_another_class(part));
    }
    found.extend(rope::mismatch(part, before));
    found
}

/// If a config from elsewhere gives the layers other widths than they have.
#[cfg(feature = "remote")]
pub(super) fn other_widths(part: &Part<'_>) -> Option<Mismatch> {
    const CERTAIN: [&str; 3] = ["input_layernorm.weight", "ln_1.weight", "mlp.up_proj.weight"];
    let all = ["", TEXT_CONFIG].into_iter().flat_map(|prefix| rows(part, prefix));
    all.filter(|(ending, _)| CERTAIN.contains(ending)).find_map(|(ending, rows)| {
        let message = format!("would give {ending} {} rows, which it does not have", rows?);
        (!has_rows(part, ending, rows)?).then(|| Mismatch::new(part, &message, &message, UNDO))
    })
}

fn has_layers(part: &Part<'_>) -> bool {
    part.layers(&part.architecture.stacks).iter().any(|it| !it.members.is_empty())
}

/// If no tensor is of a layer of the config's class.
pub(super) fn of_another_class(part: &Part<'_>) -> Option<Mismatch> {
    let class = part.architecture.class.as_ref()?;
    let message = format!("is for {class}, whose layers have other names");
    (!part.architecture.stacks.is_empty() && !has_layers(part))
        .then(|| Mismatch::new(part, &message, &message, UNDO))
}

/// The rows that the config gives to the usual weights of a decoder, by the endings of their names.
fn rows(part: &Part<'_>, prefix: &str) -> [(&'static str, Option<u64>); 12] {
    let size = |key: &str| part.setting(&format!("{prefix}{key}"))?.as_u64();
    let heads = size("num_attention_heads");
    let head = size("head_dim").or_else(|| size("hidden_size")?.checked_div(heads?));
    let times = |size: Option<u64>, factor: Option<u64>| size?.checked_mul(factor?);
    let queries = times(heads, head);
    let keys = times(size("num_key_value_heads").or(heads), head);
    let fused = queries.zip(times(keys, Some(2))).and_then(|(one, two)| one.checked_add(two));
    let inner = size("intermediate_size");
    [
        ("input_layernorm.weight", size("hidden_size")),
        ("self_attn.q_proj.weight", queries),
        // Where each head has a gate too.
        ("self_attn.q_proj.weight", times(queries, Some(2))),
        ("self_attn.k_proj.weight", keys),
        ("self_attn.qkv_proj.weight", fused),
        ("mlp.up_proj.weight", inner),
        ("mlp.gate_up_proj.weight", times(inner, Some(2))),
        ("experts.0.w3.weight", inner),
        ("experts.0.up_proj.weight", size("moe_intermediate_size")),
        ("shared_expert.up_proj.weight", size("shared_expert_intermediate_size")),
        ("ln_1.weight", size("n_embd")),
        ("mlp.c_fc.bias", size("n_inner").or(times(size("n_embd"), Some(4)))),
    ]
}

/// Whether any weight with this ending has that many rows. `None` if there is no such weight.
fn has_rows(part: &Part<'_>, ending: &str, rows: Option<u64>) -> Option<bool> {
    // GLM-4V's vision tower has the same endings, and its own widths.
    let weights = part.tensors().into_iter().filter(|(name, _)| !name.contains("visual."));
    // Codes keep their weight's rows, unless they are all in one column.
    let weights = weights.filter(|(name, it)| {
        name.trim_end_matches("_packed").ends_with(ending) && it.shape().get(1) != Some(&1)
    });
    weights.map(|(_, it)| it.shape().first().copied() == rows).max()
}
