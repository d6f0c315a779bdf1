//! What safetfs knows of architectures: their layers, their names and their tied weights.

pub(crate) mod head;
pub(crate) mod layers;
pub(crate) mod names;
pub(crate) mod ties;
pub(crate) mod unet_names;
