//! A model as llama.cpp has it: its names, layouts, keys and tokenizer, and its quantized types.

mod agreement;
mod architectures;
pub(crate) mod backward;
mod completeness;
mod description;
mod encode;
mod encoded;
pub(crate) mod forward;
mod imatrix;
mod layout;
mod mix;
mod mxfp4;
mod names;
mod settings;
pub(crate) mod tokenizer;

pub(crate) use self::agreement::{
    check_same_heads, other_settings, other_tokens, shared_special_tokens,
};
pub(crate) use self::architectures::{config_of, describe, is_known};
pub(crate) use self::completeness::lost_tensors;
pub(crate) use self::description::{Description, EMBEDDING, Keys, text_of};
pub(crate) use self::encoded::encoded;
pub(crate) use self::imatrix::Imatrix;
pub(crate) use self::mix::{Mix, must_be_f32};
pub(crate) use self::names::{has_its_names, in_file_order};
