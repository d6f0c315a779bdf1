//! Whether the rows of two embeddings stand for the same tokens.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::checkpoint::Checkpoint;
use crate::format::json;
use crate::format::tokenizer_files::VOCABULARY;
use crate::tensor::content::ContentRef;

#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    model: Vocabulary,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
}

#[derive(Deserialize)]
struct Vocabulary {
    /// The id of each token, or a list of tokens and their scores.
    vocab: Box<RawValue>,
}

/// A token that both have, under different ids. Fine-tunes often rename spare tokens, which moves
/// none. Without a `tokenizer.json` on each side, there is no telling.
pub(super) fn moved_token(ours: &Checkpoint, theirs: &Checkpoint) -> Option<String> {
    let file = |it: &Checkpoint| it.companion(Path::new(VOCABULARY)).ok().flatten();
    let [ours, theirs] = [file(ours)?, file(theirs)?];
    if ours.len() == theirs.len() && ours.has_same_bytes(&*theirs).ok()? {
        return None;
    }
    let [ours, theirs] = [ids(&ours)?, ids(&theirs)?];
    let moved = ours.into_iter().filter(|(token, id)| theirs.get(token).is_some_and(|it| it != id));
    moved.min_by_key(|(_, id)| *id).map(|(token, _)| token)
}

fn ids(file: &ContentRef) -> Option<HashMap<String, usize>> {
    let Tokenizer { added_tokens, model } =
        file.read_json(|it| json::parse(&json::decode(it)?)).ok()?;
    let mut ids: HashMap<_, _> = if model.vocab.get().starts_with('[') {
        let list: Vec<(String, IgnoredAny)> = json::parse(model.vocab.get()).ok()?;
        list.into_iter().map(|(token, _)| token).zip(0..).collect()
    } else {
        json::parse(model.vocab.get()).ok()?
    };
    ids.extend(added_tokens.into_iter().map(|it| (it.content, it.id)));
    Some(ids)
}
