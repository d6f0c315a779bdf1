//! The other names under which libraries store and load the same weights.

use crate::checkpoint::Checkpoint;

/// The prefixes, besides its own name, under which a file can have a pipeline's component.
const ELSEWHERE: &[(&str, &str)] = &[
    ("unet", "transformer."),
    ("unet", "model.diffusion_model."),
    ("transformer", "model.diffusion_model."),
    ("text_encoder", "cond_stage_model.transformer."),
    ("text_encoder", "conditioner.embedders.0.transformer."),
];

/// Pairs of name prefixes, as loaded and as stored. transformers loads some models under other
/// names than their files have, and adapters use the loaded names.
const RENAMED: &[(&str, &str)] = &[
    ("model.language_model.", "language_model.model."),
    ("model.language_model.", "model."),
    ("model.vision_tower.", "vision_tower."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    ("model.visual.", "visual."),
    ("lm_head.", "language_model.lm_head."),
    ("lm_head.", "embed_out."),
];

pub(crate) fn other_prefixes(component: &str) -> impl Iterator<Item = &'static str> {
    ELSEWHERE.iter().filter(move |(name, _)| *name == component).map(|&(_, prefix)| prefix)
}

/// The name in `base` of the tensor that transformers loads as `path`, if that is another name.
pub(crate) fn as_stored<'a>(base: &'a Checkpoint, path: &str) -> Option<&'a str> {
    RENAMED.iter().find_map(|(loaded, stored)| {
        let name = format!("{stored}{}", path.strip_prefix(loaded)?);
        base.tensors.get_key_value(&name).map(|(name, _)| &**name)
    })
}
