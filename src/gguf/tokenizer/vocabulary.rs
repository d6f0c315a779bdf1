//! The token of each row of the embedding.

use super::files::AddedToken;
use crate::error::{Error, Result};
use crate::format::gguf_values::{Texts, Value};
use crate::gguf::description::Keys;
use crate::text::quoted;

const MOST_ROWS: u64 = 1 << 22;

/// GGUF's types of token, which are `SentencePiece`'s.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Clone)]
pub(super) struct Token {
    pub text: String,
    pub score: f32,
    pub kind: Kind,
}

impl Token {
    pub fn added(token: &AddedToken) -> Self {
        let text = &token.content;
        let is_between = |start, end| text.starts_with(start) && text.ends_with(end);
        let is_control = token.special
            || ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&&**text)
            || is_between("<|", "|>")
            || is_between("<｜", "｜>")
            || is_between("<unused", ">");
        let kind = if is_control { Kind::Control } else { Kind::UserDefined };
        Self { text: text.clone(), score: -1000.0, kind }
    }
}

pub(super) struct Vocabulary(pub Vec<Option<Token>>);

impl Vocabulary {
    pub fn new(rows: u64) -> Result<Self> {
        if rows > MOST_ROWS {
            return Err(Error::invalid(format!(
                "a vocabulary can have at most {MOST_ROWS} tokens, not {rows}"
            )));
        }
        Ok(Self(vec![None; rows as usize]))
    }

    pub fn set(&mut self, id: u64, token: Token) -> Result<()> {
        if id >= self.0.len() as u64 {
            return Err(self.lacks_row(id, &token.text));
        }
        self.0[id as usize] = Some(token);
        Ok(())
    }

    pub fn lacks_row(&self, id: u64, text: &str) -> Error {
        let (text, rows) = (quoted(text), self.0.len());
        Error::invalid(format!(
            "the tokenizer has {text} as token {id}, and the embedding has {rows} rows"
        ))
        .with_hint("give the model its own tokenizer, or make its embedding larger")
    }

    pub fn id_of(&self, text: &str) -> Option<usize> {
        self.0.iter().rposition(|token| token.as_ref().is_some_and(|it| it.text == text))
    }

    pub fn add_keys(self, has_scores: bool, keys: &mut Keys) {
        let padding =
            |id| Token { text: format!("[PAD{id}]"), score: -10000.0, kind: Kind::Unused };
        let (mut texts, mut scores, mut kinds) = (Texts::default(), Vec::new(), Vec::new());
        for (id, token) in self.0.into_iter().enumerate() {
            let Token { text, score, kind } = token.unwrap_or_else(|| padding(id));
            texts.push(&text);
            scores.push(score);
            kinds.push(kind as i32);
        }
        keys.insert("tokenizer.ggml.tokens".into(), texts.into());
        keys.extend(has_scores.then(|| ("tokenizer.ggml.scores".into(), Value::floats(scores))));
        keys.insert("tokenizer.ggml.token_type".into(), Value::integers(kinds));
    }
}
