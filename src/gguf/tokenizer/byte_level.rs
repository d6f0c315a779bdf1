//! Byte-level BPE, as GPT-2, Llama 3 and Qwen have it.

use std::mem::take;

use super::files::{Merging, Saved};
use super::structure::Structure;
use super::vocabulary::{Kind, Token, Vocabulary};
use crate::error::Result;
use crate::gguf::description::Keys;

pub(super) fn read(saved: &mut Saved<'_>, rows: u64, keys: &mut Keys) -> Result<Vocabulary> {
    let mut vocabulary = Vocabulary::new(rows)?;
    if let Some(Merging { ids, merges, structure: Structure::ByteLevel { name, is_nfc } }) =
        &mut saved.merging
    {
        keys.insert("tokenizer.ggml.model".into(), "gpt2".into());
        keys.insert("tokenizer.ggml.pre".into(), (*name).into());
        keys.insert("tokenizer.ggml.merges".into(), take(merges).into());
        keys.extend(is_nfc.then(|| ("tokenizer.ggml.normalizer.nfc".into(), true.into())));
        for (text, id) in take(ids) {
            vocabulary.set(id, Token { text, score: 0.0, kind: Kind::Normal })?;
        }
    }
    for (&id, token) in &saved.added {
        vocabulary.set(id, Token::added(token))?;
    }
    Ok(vocabulary)
}
