//! A language model's head that shares its embedding's weight. Most files then store only the
//! embedding, while an adapter names either or both.

use crate::checkpoint::Checkpoint;
use crate::format::config::Config;

pub(crate) const CONFIG_KEY: &str = "tie_word_embeddings";
/// The module names of input embeddings. A model's head is tied to the first that it has.
const EMBEDDINGS: [&str; 7] = [
    "shared",
    "embed_tokens",
    "wte",
    "word_embeddings",
    "embed_in",
    "tok_embeddings",
    "embeddings",
];
const HEADS: [&str; 6] = [
    "lm_head",
    "embed_out",
    "predictions.decoder",
    "lm_head.decoder",
    "vocab_projector",
    "proj_out",
];

pub(crate) struct Tie<'a> {
    pub embedding: &'a str,
    /// The head's name, if the base stores the same values under it too.
    pub head: Option<&'a str>,
}

fn is_weight_of(name: &str, module: &str) -> bool {
    let outer = name.strip_suffix(".weight").and_then(|name| name.strip_suffix(module));
    outer.is_some_and(|outer| outer.is_empty() || outer.ends_with('.'))
}

pub(crate) fn is_head(name: &str) -> bool {
    HEADS.iter().any(|module| is_weight_of(name, module))
}

pub(crate) fn is_embedding(name: &str) -> bool {
    EMBEDDINGS.iter().any(|module| is_weight_of(name, module))
}

impl<'a> Tie<'a> {
    pub fn of(base: &'a Checkpoint, config: Option<&Config>) -> Option<Self> {
        let said = |config: &Config| config.get::<bool>(CONFIG_KEY).ok().flatten();
        let said = config.and_then(|it| said(it).or_else(|| said(&it.inner("text_config")?)));
        let named = |module| base.names().filter(|name| is_weight_of(name, module)).collect();
        let embeddings: Vec<_> =
            EMBEDDINGS.into_iter().map(named).find(|all: &Vec<_>| !all.is_empty())?;
        let [embedding] = embeddings[..] else { return None };
        let stored = &base.tensors[embedding];
        let head = base.tensors().find(|(name, head)| is_head(name) && head.spec == stored.spec);
        let is_tied = match head {
            Some((_, head)) => said.unwrap_or_else(|| head.is_same_as(stored)),
            None => said != Some(false) && !base.opened().names().any(is_head),
        };
        (is_tied && !base.origin.layout.has_prefixes())
            .then(|| Self { embedding, head: head.map(|(name, _)| name) })
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        std::iter::once(self.embedding).chain(self.head)
    }
}
