//! `SentencePiece`'s BPE, as Llama 2, Gemma and Phi-3 have it. It merges the pair whose token has the
//! highest score.

use prost::Message;

use super::files::{Files, Merging, Saved};
use super::structure::{self, Structure};
use super::vocabulary::{Kind, Token, Vocabulary};
use crate::error::{Defect, Error, Result};
use crate::gguf::description::Keys;

const MODEL_FILE: &str = "tokenizer.model";
const BPE: i32 = 2;

#[derive(Message)]
struct ModelFile {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    algorithm: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bool, optional, tag = "3")]
    has_space_prefix: Option<bool>,
}

pub(super) fn read(
    files: &Files<'_>,
    saved: &mut Saved<'_>,
    rows: u64,
    keys: &mut Keys,
) -> Result<Vocabulary> {
    let mut vocabulary = Vocabulary::new(rows)?;
    let file =
        (files.read)(MODEL_FILE)?.map(|bytes| parse(&bytes).map_err(|it| it.about(MODEL_FILE)));
    let has_space_prefix = match (file.transpose()?, &mut saved.merging) {
        // transformers goes by tokenizer.json, which may have been trained further.
        (Some(file), merging) if merging.as_ref().is_none_or(|it| agree(&file, it)) => {
            let is_gemma =
                saved.config["model_type"].as_str().is_some_and(|it| it.starts_with("gemma"));
            let own = file.normalizer.as_ref().and_then(|it| it.has_space_prefix).unwrap_or(true);
            add_pieces(file, merging.is_none(), &mut vocabulary)?;
            own && !is_gemma
        }
        (_, Some(merging)) => add_merged(merging, &mut vocabulary).map(|()| true)?,
        (_, None) => {
            return Err(Error::not_found(
                "a GGUF needs the model's tokenizer.json or tokenizer.model",
            )
            .with_hint("give a folder that has one, or take it with --like MODEL"));
        }
    };
    let has_space_prefix = match saved.merging.as_ref().map(|it| it.structure) {
        Some(Structure::SentencePiece { has_space_prefix }) => has_space_prefix,
        _ => has_space_prefix,
    };
    // A token that has no row, such as Gemma 3's for images, is of no use to a language model.
    for (&id, token) in saved.added.range(..rows) {
        let own = vocabulary.0[id as usize].as_ref().filter(|it| it.text == token.content);
        if !(token.is_only_listed
            && own.is_some_and(|it| [Kind::Control, Kind::Unknown].contains(&it.kind)))
        {
            vocabulary.set(id, Token::added(token))?;
        }
    }
    // llama.cpp looks for these in the text before it marks any space.
    for token in vocabulary.0.iter_mut().flatten().filter(|it| it.kind == Kind::UserDefined) {
        token.text = token.text.replace('▁', " ");
    }
    let has_space_prefix = saved.settings["add_prefix_space"].as_bool().unwrap_or(has_space_prefix);
    keys.insert("tokenizer.ggml.model".into(), "llama".into());
    keys.insert("tokenizer.ggml.pre".into(), "default".into());
    keys.insert("tokenizer.ggml.add_space_prefix".into(), has_space_prefix.into());
    Ok(vocabulary)
}

fn parse(bytes: &[u8]) -> Result<ModelFile, Defect> {
    let file = ModelFile::decode(bytes).map_err(|cause| {
        Defect::new(format!("is no model of SentencePiece: {cause}")).with_hint("download it again")
    })?;
    if file.trainer.as_ref().is_none_or(|it| it.algorithm != BPE) {
        return Err(structure::unknown("model", &"Unigram".into()));
    }
    if !file.pieces.iter().any(|it| it.kind == Kind::Byte as i32) {
        return Err(structure::unknown("setting", &serde_json::json!({"byte_fallback": false})));
    }
    Ok(file)
}

fn agree(file: &ModelFile, merging: &Merging) -> bool {
    let is_same = |(piece, id): (&Piece, u64)| merging.ids.get(&piece.text) == Some(&id);
    file.pieces.len() == merging.ids.len() && file.pieces.iter().zip(0..).all(is_same)
}

/// Unless the file `is_alone`, `tokenizer.json` says which pieces are matched whole.
fn add_pieces(file: ModelFile, is_alone: bool, vocabulary: &mut Vocabulary) -> Result<()> {
    for (Piece { text, score, kind }, id) in file.pieces.into_iter().zip(0..) {
        let special = [Kind::Unknown, Kind::Control, Kind::Unused, Kind::Byte];
        let mut special = special.into_iter().chain(is_alone.then_some(Kind::UserDefined));
        let kind = special.find(|it| *it as i32 == kind).unwrap_or(Kind::Normal);
        vocabulary.set(id, Token { text, score, kind })?;
    }
    Ok(())
}

/// Scores each token by the first merge that makes it.
fn add_merged(merging: &mut Merging, vocabulary: &mut Vocabulary) -> Result<()> {
    let mut scores = vec![None; vocabulary.0.len()];
    for (rank, merge) in merging.merges.iter().enumerate() {
        let id = merging.ids.get(&merge.replacen(' ', "", 1));
        if let Some(score) = id.and_then(|&id| scores.get_mut(id as usize)) {
            score.get_or_insert(-(rank as f32));
        }
    }
    for (text, id) in std::mem::take(&mut merging.ids) {
        let is_byte = text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
        let score = scores.get(id as usize).copied().flatten().unwrap_or(-1e9);
        vocabulary.set(
            id,
            Token { text, score, kind: if is_byte { Kind::Byte } else { Kind::Normal } },
        )?;
    }
    Ok(())
}
