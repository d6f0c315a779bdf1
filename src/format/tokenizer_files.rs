//! The names of the files that a tokenizer or a processor is saved as.

pub(crate) const SETTINGS: &str = "tokenizer_config.json";
pub(crate) const VOCABULARY: &str = "tokenizer.json";
pub(crate) const GENERATION: &str = "generation_config.json";
/// The folder of a tokenizer's further chat templates.
pub(crate) const MORE_TEMPLATES: &str = "additional_chat_templates";
pub(crate) const TEMPLATES: [&str; 2] = ["chat_template.jinja", "chat_template.json"];
/// Those that say which tokens were added. An older one would contradict a newer tokenizer.
pub(crate) const WITH_ADDED_TOKENS: [&str; 4] =
    [SETTINGS, VOCABULARY, "added_tokens.json", "special_tokens_map.json"];
const OTHERS: [&str; 12] = [
    GENERATION,
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
];

pub(crate) fn all() -> impl Iterator<Item = &'static str> {
    WITH_ADDED_TOKENS.into_iter().chain(TEMPLATES).chain(OTHERS)
}
