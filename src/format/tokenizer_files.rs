//! The names of the files that a tokenizer or a processor is saved as.

use std::path::Path;

pub(crate) const SETTINGS: &str = "tokenizer_config.json";
pub(crate) const VOCABULARY: &str = "tokenizer.json";
pub(crate) const GENERATION: &str = "generation_config.json";
pub(crate) const PROCESSOR: &str = "processor_config.json";
/// The folder of a tokenizer's further chat templates.
pub(crate) const MORE_TEMPLATES: &str = "additional_chat_templates";
pub(crate) const TEMPLATES: [&str; 2] = ["chat_template.jinja", "chat_template.json"];
/// Those that say which tokens were added. An older one would contradict a newer tokenizer.
pub(crate) const WITH_ADDED_TOKENS: [&str; 4] =
    [SETTINGS, VOCABULARY, "added_tokens.json", "special_tokens_map.json"];
/// A tokenizer needs one of these. Settings and templates alone are none.
pub(crate) const VOCABULARIES: [&str; 8] = [
    VOCABULARY,
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
];
const BESIDE_VOCABULARIES: [&str; 2] = ["merges.txt", "normalizer.json"];
const OF_PROCESSORS: [&str; 4] =
    [GENERATION, "preprocessor_config.json", PROCESSOR, "video_preprocessor_config.json"];

/// The files of the tokenizer itself.
pub(crate) fn own() -> impl Iterator<Item = &'static str> {
    let settings = WITH_ADDED_TOKENS.into_iter().filter(|name| *name != VOCABULARY);
    settings.chain(TEMPLATES).chain(VOCABULARIES).chain(BESIDE_VOCABULARIES)
}

pub(crate) fn all() -> impl Iterator<Item = &'static str> {
    own().chain(OF_PROCESSORS)
}

/// Whether a path in a model's folder is one of them.
pub(crate) fn include(path: &Path) -> bool {
    path.starts_with(MORE_TEMPLATES) || all().any(|name| path == Path::new(name))
}
