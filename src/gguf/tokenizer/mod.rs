//! A tokenizer and its chat templates as GGUF's keys.

mod byte_level;
mod files;
mod sentencepiece;
mod special;
mod structure;
mod templates;
mod vocabulary;

pub(crate) use self::files::Files;
use self::files::Saved;
pub(crate) use self::templates::{TEMPLATE, by_name as templates_by_name, keys as template_keys};
use super::description::Keys;
use crate::error::Result;

/// `config` is the model's, whose embedding has `rows` rows.
pub(crate) fn keys(files: &Files<'_>, config: &serde_json::Value, rows: u64) -> Result<Keys> {
    let mut saved = Saved::read(files, config)?;
    let mut keys = Keys::new();
    let vocabulary = if saved.is_byte_level() {
        byte_level::read(&mut saved, rows, &mut keys)?
    } else {
        sentencepiece::read(files, &mut saved, rows, &mut keys)?
    };
    special::add_keys(&saved, &vocabulary, &mut keys)?;
    vocabulary.add_keys(!saved.is_byte_level(), &mut keys);
    keys.extend(templates::keys(files)?);
    Ok(keys)
}
