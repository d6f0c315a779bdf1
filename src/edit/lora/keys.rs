//! What the name of an adapter's tensor says, in the spellings of PEFT, diffusers, kohya and mlx-lm.

use crate::checkpoint::Checkpoint;
use crate::format::wrappers::without_wrappers;

/// The role of an adapter's tensor in its module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum KeyRole {
    /// A, which is [rank, inputs].
    Down,
    /// B, which is [outputs, rank].
    Up,
    /// The bias of the B layer.
    UpBias,
    Alpha,
    /// DoRA's magnitude vector.
    Magnitudes,
    /// What is added to the weight, and to the bias.
    Difference,
    BiasDifference,
    /// New values for some rows of an embedding or a head.
    Tokens,
    /// A full tensor that replaces one of the base's.
    Whole,
}

const ENDINGS: &[(&str, KeyRole)] = &[
    (".lora_A.weight", KeyRole::Down),
    (".lora_B.weight", KeyRole::Up),
    (".lora_B.bias", KeyRole::UpBias),
    (".lora_embedding_A", KeyRole::Down),
    (".lora_embedding_B", KeyRole::Up),
    (".lora_magnitude_vector", KeyRole::Magnitudes),
    (".lora_magnitude_vector.weight", KeyRole::Magnitudes),
    (".lora_down.weight", KeyRole::Down),
    (".lora_up.weight", KeyRole::Up),
    (".lora.down.weight", KeyRole::Down),
    (".lora.up.weight", KeyRole::Up),
    (".lora_linear_layer.down.weight", KeyRole::Down),
    (".lora_linear_layer.up.weight", KeyRole::Up),
    ("_lora.down.weight", KeyRole::Down),
    ("_lora.up.weight", KeyRole::Up),
    (".lora_a", KeyRole::Down),
    (".lora_b", KeyRole::Up),
    (".alpha", KeyRole::Alpha),
    (".diff", KeyRole::Difference),
    (".diff_b", KeyRole::BiasDifference),
    (".trainable_tokens_delta", KeyRole::Tokens),
];

/// Parts of names that only other kinds of adapter have, each with that kind.
const OTHER_KINDS: &[(&str, &str)] = &[
    (".hada_", "LoHa"),
    (".lokr_", "LoKr"),
    (".oft_", "OFT"),
    (".ia3_", "IA3"),
    (".lora_mid.", "LoCon with a Tucker core"),
    (".dora_scale", "kohya's DoRA"),
];

/// The prefixes that name a part of a pipeline, each with that part.
const COMPONENTS: &[(&str, &str)] = &[
    ("unet.", "unet"),
    ("transformer.", "transformer"),
    ("transformer_2.", "transformer_2"),
    ("diffusion_model.", "transformer"),
    ("text_encoder.", "text_encoder"),
    ("text_encoder_2.", "text_encoder_2"),
    ("text_encoder_3.", "text_encoder_3"),
    ("lora_unet_", "unet"),
    ("lora_transformer_", "transformer"),
    ("lora_te_", "text_encoder"),
    ("lora_te1_", "text_encoder"),
    ("lora_te2_", "text_encoder_2"),
    ("lora_te3_", "text_encoder_3"),
];

const PEFT_PREFIX: &str = "base_model.model.";

pub(super) fn is_of_peft(name: &str) -> bool {
    without_wrappers(name).starts_with(PEFT_PREFIX)
}

pub(super) fn is_of_mlx(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some("lora_a" | "lora_b"))
}

/// Whether a name is in kohya's style, with underscores for the dots of the module's path.
pub(super) fn is_of_kohya(name: &str) -> bool {
    COMPONENTS.iter().any(|(prefix, _)| prefix.ends_with('_') && name.starts_with(prefix))
}

/// Whether a tensor is a redundant extra. PEFT can save a fully trained module two more times: as a
/// copy, and as it was before training.
pub(super) fn is_spare(name: &str, adapter: &Checkpoint) -> bool {
    name.contains(".original_module.")
        || (name.contains(".modules_to_save.")
            && adapter.tensors.contains_key(&name.replace(".modules_to_save.", ".")))
}

pub(super) fn is_component(name: &str) -> bool {
    COMPONENTS.iter().any(|(_, component)| *component == name)
}

pub(super) fn other_kind(name: &str) -> Option<&'static str> {
    OTHER_KINDS.iter().find(|(mark, _)| name.contains(mark)).map(|(_, kind)| *kind)
}

pub(super) struct Key {
    /// The pipeline component, or empty if the name has none.
    pub component: &'static str,
    /// The module's path within the component, or for a whole tensor the tensor's own path.
    pub path: String,
    pub role: KeyRole,
    pub is_embedding: bool,
    pub is_of_mlx: bool,
    /// How many of PEFT's wrappers are around the one that has this tensor.
    pub depth: usize,
}

impl Key {
    pub fn parse(name: &str) -> Self {
        let name = &*without_wrappers(name);
        let of_component = |&(prefix, component)| Some((component, name.strip_prefix(prefix)?));
        let (component, rest) = COMPONENTS.iter().find_map(of_component).unwrap_or(("", name));
        let mut parts: Vec<_> = rest.strip_prefix(PEFT_PREFIX).unwrap_or(rest).split('.').collect();
        // A model's own state dict also has the name that the adapter was loaded under.
        let is_wrapper = |part: &str| {
            part.starts_with("lora_")
                || ["modules_to_save", "trainable_tokens_delta"].contains(&part)
        };
        parts.dedup_by(|next, previous| is_wrapper(previous) && next.starts_with("default"));
        let depth = parts.iter().filter(|part| **part == "base_layer").count();
        parts.retain(|part| !["base_layer", "modules_to_save", "token_adapter"].contains(part));
        // mlx-lm has a prefix of its own for GPT-2 and its like.
        if (is_of_mlx(name) || parts.last() == Some(&"m")) && parts.starts_with(&["model", "h"]) {
            parts.remove(0);
        }
        let rest = parts.join(".");
        let of_ending = |&(ending, role)| Some((rest.strip_suffix(ending)?, role));
        let (path, role) = ENDINGS.iter().find_map(of_ending).unwrap_or((&rest, KeyRole::Whole));
        let path = if role == KeyRole::Whole { path.to_owned() } else { modernised(path) };
        let is_embedding = name.contains(".lora_embedding_");
        let depth = if role == KeyRole::Whole { 0 } else { depth };
        Self { component, path, role, is_embedding, is_of_mlx: is_of_mlx(name), depth }
    }
}

/// Converts a path from early diffusers, which kept an attention layer's adapters in its processor.
fn modernised(path: &str) -> String {
    let path = path.strip_suffix(".down.weight").unwrap_or(path);
    let path = path.strip_suffix("_lora").unwrap_or(path).replace(".processor.to_", ".to_");
    match path.rsplit_once(".to_") {
        Some((module, leaf)) if module.ends_with(".self_attn") => format!("{module}.{leaf}_proj"),
        _ => path,
    }
}
