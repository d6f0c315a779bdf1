//! The two ways of naming a Stable Diffusion UNet's layers: the original code's, and diffusers'.
//! All names here have underscores for dots, as kohya's do.

const OUTER: &[(&str, &str)] = &[
    ("input_blocks_0_0_", "conv_in_"),
    ("out_2_", "conv_out_"),
    ("time_embed_0_", "time_embedding_linear_1_"),
    ("time_embed_2_", "time_embedding_linear_2_"),
    ("label_emb_0_0_", "add_embedding_linear_1_"),
    ("label_emb_0_2_", "add_embedding_linear_2_"),
    ("middle_block_0_", "mid_block_resnets_0_"),
    ("middle_block_1_", "mid_block_attentions_0_"),
    ("middle_block_2_", "mid_block_resnets_1_"),
];

const IN_RESNETS: &[(&str, &str)] = &[
    ("in_layers_2_", "conv1_"),
    ("out_layers_3_", "conv2_"),
    ("emb_layers_1_", "time_emb_proj_"),
    ("skip_connection_", "conv_shortcut_"),
];

/// Converts an original-style name to diffusers' style, or returns `None` for any other name.
/// `layers` is the config's `layers_per_block`.
pub(crate) fn to_diffusers(name: &str, layers: u64) -> Option<String> {
    let outer =
        OUTER.iter().find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)));
    let name = outer.or_else(|| in_block(name, layers.saturating_add(1)))?;
    Some(IN_RESNETS.iter().fold(name, |name, (old, new)| name.replace(old, new)))
}

/// Converts a name in an input or output block. The original numbers the layers of all blocks in
/// one sequence, with `steps` in each block.
fn in_block(name: &str, steps: u64) -> Option<String> {
    let [side, "blocks", step, part, rest] = name.splitn(5, '_').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (side, step) = match (side, step.parse::<u64>().ok()?) {
        ("input", step) => ("down", step.checked_sub(1)?),
        ("output", step) => ("up", step),
        _ => return None,
    };
    let block = step / steps;
    let layer = step % steps;
    let within = match (part, rest.split_once('_')) {
        (_, Some(("op" | "conv", leaf))) => format!("{side}samplers_0_conv_{leaf}"),
        ("0", _) => format!("resnets_{layer}_{rest}"),
        _ => format!("attentions_{layer}_{rest}"),
    };
    Some(format!("{side}_blocks_{block}_{within}"))
}
