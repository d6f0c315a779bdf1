//! Which token has which id, by a tokenizer's files.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::{Checkpoint, Companion};
use crate::error::Result;
use crate::format::json;
use crate::format::tokenizer_files::{SETTINGS, VOCABULARY};
use crate::tensor::content::ContentRef;

/// A vocabulary, and the tokens that were added to it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Tokens {
    added_tokens: Vec<AddedToken>,
    model: Vocabulary,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u64,
    content: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Vocabulary {
    /// The id of each token, or a list of tokens and their scores.
    vocab: Value,
}

impl Tokens {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let file = checkpoint.companions.get(Path::new(VOCABULARY));
        let content = file.map(Companion::reopen).transpose()?.flatten();
        let mut tokens = content.as_ref().map(Self::read).transpose()?.unwrap_or_default();
        let listed = settings_of(checkpoint)?["added_tokens_decoder"].take();
        let listed: HashMap<u64, Value> = serde_json::from_value(listed).unwrap_or_default();
        let listed = listed
            .iter()
            .filter_map(|(&id, it)| Some(AddedToken { id, content: text_of(it)?.into() }));
        tokens.added_tokens.extend(listed);
        Ok(tokens)
    }

    /// Parses a `tokenizer.json`.
    pub fn read(file: &ContentRef) -> Result<Self> {
        let read = file.read_json(|bytes| json::parse(&json::decode(bytes)?));
        read.map_err(|it| it.about(VOCABULARY))
    }

    /// The id of each token.
    pub fn ids(&self) -> HashMap<&str, u64> {
        let vocabulary = &self.model.vocab;
        let listed = vocabulary.as_array().into_iter().flatten().zip(0..);
        let listed = listed.filter_map(|(it, id)| Some((it[0].as_str()?, id)));
        let mapped = vocabulary.as_object().into_iter().flatten();
        let mapped = mapped.filter_map(|(token, id)| Some((&**token, id.as_u64()?)));
        listed
            .chain(mapped)
            .chain(self.added_tokens.iter().map(|it| (&*it.content, it.id)))
            .collect()
    }

    pub fn added(&self) -> BTreeMap<u64, &str> {
        self.added_tokens.iter().map(|it| (it.id, &*it.content)).collect()
    }
}

pub(super) fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

pub(super) fn settings_of(checkpoint: &Checkpoint) -> Result<Value> {
    Ok(checkpoint.config(Path::new(SETTINGS))?.map_or(Value::Null, |it| it.to_value()))
}
