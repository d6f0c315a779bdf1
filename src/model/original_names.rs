//! The names that FLUX and OpenCLIP have in their makers' single files, beside those in diffusers.
//! All names here have underscores for dots, as kohya's do, and `#` for a layer's number.

/// Each is an original layer, and those of diffusers whose rows it has end to end. Where FLUX.2
/// differs from FLUX.1, there is an entry for each.
#[rustfmt::skip]
const LAYERS: &[(&str, &[&str])] = &[
    ("double_blocks_#_img_attn_qkv", &["transformer_blocks_#_attn_to_q", "transformer_blocks_#_attn_to_k", "transformer_blocks_#_attn_to_v"]),
    ("double_blocks_#_txt_attn_qkv", &["transformer_blocks_#_attn_add_q_proj", "transformer_blocks_#_attn_add_k_proj", "transformer_blocks_#_attn_add_v_proj"]),
    ("double_blocks_#_img_attn_proj", &["transformer_blocks_#_attn_to_out_0"]),
    ("double_blocks_#_txt_attn_proj", &["transformer_blocks_#_attn_to_add_out"]),
    ("double_blocks_#_img_mlp_0", &["transformer_blocks_#_ff_net_0_proj"]),
    ("double_blocks_#_img_mlp_0", &["transformer_blocks_#_ff_linear_in"]),
    ("double_blocks_#_img_mlp_2", &["transformer_blocks_#_ff_net_2"]),
    ("double_blocks_#_img_mlp_2", &["transformer_blocks_#_ff_linear_out"]),
    ("double_blocks_#_txt_mlp_0", &["transformer_blocks_#_ff_context_net_0_proj"]),
    ("double_blocks_#_txt_mlp_0", &["transformer_blocks_#_ff_context_linear_in"]),
    ("double_blocks_#_txt_mlp_2", &["transformer_blocks_#_ff_context_net_2"]),
    ("double_blocks_#_txt_mlp_2", &["transformer_blocks_#_ff_context_linear_out"]),
    ("double_blocks_#_img_mod_lin", &["transformer_blocks_#_norm1_linear"]),
    ("double_blocks_#_txt_mod_lin", &["transformer_blocks_#_norm1_context_linear"]),
    ("single_blocks_#_linear1", &["single_transformer_blocks_#_attn_to_q", "single_transformer_blocks_#_attn_to_k", "single_transformer_blocks_#_attn_to_v", "single_transformer_blocks_#_proj_mlp"]),
    ("single_blocks_#_linear1", &["single_transformer_blocks_#_attn_to_qkv_mlp_proj"]),
    ("single_blocks_#_linear2", &["single_transformer_blocks_#_proj_out"]),
    ("single_blocks_#_linear2", &["single_transformer_blocks_#_attn_to_out"]),
    ("single_blocks_#_modulation_lin", &["single_transformer_blocks_#_norm_linear"]),
    ("double_stream_modulation_img_lin", &["double_stream_modulation_img_linear"]),
    ("double_stream_modulation_txt_lin", &["double_stream_modulation_txt_linear"]),
    ("single_stream_modulation_lin", &["single_stream_modulation_linear"]),
    ("img_in", &["x_embedder"]),
    ("txt_in", &["context_embedder"]),
    ("time_in_in_layer", &["time_text_embed_timestep_embedder_linear_1"]),
    ("time_in_in_layer", &["time_guidance_embed_timestep_embedder_linear_1"]),
    ("time_in_out_layer", &["time_text_embed_timestep_embedder_linear_2"]),
    ("time_in_out_layer", &["time_guidance_embed_timestep_embedder_linear_2"]),
    ("guidance_in_in_layer", &["time_text_embed_guidance_embedder_linear_1"]),
    ("guidance_in_in_layer", &["time_guidance_embed_guidance_embedder_linear_1"]),
    ("guidance_in_out_layer", &["time_text_embed_guidance_embedder_linear_2"]),
    ("guidance_in_out_layer", &["time_guidance_embed_guidance_embedder_linear_2"]),
    ("vector_in_in_layer", &["time_text_embed_text_embedder_linear_1"]),
    ("vector_in_out_layer", &["time_text_embed_text_embedder_linear_2"]),
    ("final_layer_linear", &["proj_out"]),
    (SHIFT_AND_SCALE, &["norm_out_linear"]),
    ("transformer_resblocks_#_attn_in_proj", &["encoder_layers_#_self_attn_q_proj", "encoder_layers_#_self_attn_k_proj", "encoder_layers_#_self_attn_v_proj"]),
    ("transformer_resblocks_#_attn_out_proj", &["encoder_layers_#_self_attn_out_proj"]),
    ("transformer_resblocks_#_mlp_c_fc", &["encoder_layers_#_mlp_fc1"]),
    ("transformer_resblocks_#_mlp_c_proj", &["encoder_layers_#_mlp_fc2"]),
];

/// diffusers has this layer's halves in the other order.
const SHIFT_AND_SCALE: &str = "final_layer_adaLN_modulation_1";

/// Where the other naming has a tensor.
pub(crate) struct Translation {
    /// The tensors that have it, end to end.
    pub names: Vec<String>,
    /// If it is only a part of those: its position, and the number of parts. All but the last are
    /// of one size.
    pub part: Option<(u64, u64)>,
    pub has_swapped_halves: bool,
}

/// If `module` fits `pattern`, its layer's number, which is empty if the pattern has none.
fn number_in<'a>(module: &'a str, pattern: &str) -> Option<&'a str> {
    let Some((before, after)) = pattern.split_once('#') else {
        return (module == pattern).then_some("");
    };
    let number = module.strip_prefix(before)?.strip_suffix(after)?;
    number.parse::<u32>().is_ok().then_some(number)
}

/// What a weight or a bias may be in the other naming, in either direction.
pub(crate) fn translations(name: &str) -> Vec<Translation> {
    let name = name.strip_prefix("text_model_").unwrap_or(name);
    let Some((module, leaf)) = name.rsplit_once('_') else { return Vec::new() };
    let mut found = Vec::new();
    for (original, parts) in LAYERS {
        let mut add = |patterns: &[&str], number, part| {
            let names = patterns.iter().map(|it| format!("{}_{leaf}", it.replace('#', number)));
            let has_swapped_halves = *original == SHIFT_AND_SCALE;
            found.push(Translation { names: names.collect(), part, has_swapped_halves });
        };
        if let Some(number) = number_in(module, original) {
            add(parts, number, None);
        }
        for (position, part) in (0..).zip(*parts) {
            if let Some(number) = number_in(module, part) {
                add(
                    &[original],
                    number,
                    (parts.len() > 1).then_some((position, parts.len() as u64)),
                );
            }
        }
    }
    found
}
