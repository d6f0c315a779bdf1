//! The usual names of a language model's embedding and head, for where no architecture gives them.

/// The module names of input embeddings, the likeliest first.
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

/// The input embedding among `names`, unless several could be it.
pub(super) fn embedding_among<'a>(names: &[&'a str]) -> Option<&'a str> {
    let named = |module| names.iter().filter(|name| is_weight_of(name, module)).collect();
    let found: Vec<_> = EMBEDDINGS.into_iter().map(named).find(|all: &Vec<_>| !all.is_empty())?;
    if let [only] = found[..] { Some(only) } else { None }
}
