//! Where single files keep the components of a diffusers pipeline.

/// The prefixes, besides its own name, under which a file can have a pipeline's component.
const ELSEWHERE: &[(&str, &str)] = &[
    ("unet", "transformer."),
    ("unet", "model.diffusion_model."),
    ("transformer", "model.diffusion_model."),
    ("text_encoder", "cond_stage_model.model."),
    ("text_encoder_2", "conditioner.embedders.1.model."),
    ("text_encoder", "cond_stage_model.transformer."),
    ("text_encoder", "conditioner.embedders.0.transformer."),
];

pub(crate) fn other_prefixes(component: &str) -> impl Iterator<Item = &'static str> {
    ELSEWHERE.iter().filter(move |(name, _)| *name == component).map(|&(_, prefix)| prefix)
}
