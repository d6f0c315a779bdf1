//! Recognising how a tokenizer prepares text. llama.cpp has no key for that, only a list of names.

use serde_json::Value as Json;

use crate::error::Defect;
use crate::text::{printable, shortened};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The patterns that split text in turn, whether a whole word is looked up first, and llama.cpp's name.
const KNOWN: &[(&[&str], bool, &str)] = &[
    (&[GPT2], false, "gpt-2"),
    (&[DIGIT, GPT2], false, "smollm"),
    (&[LLAMA3], true, "llama-bpe"),
    (&[LLAMA3], false, "dbrx"),
    (&[QWEN2], false, "qwen2"),
    (&[QWEN3_5], false, "qwen35"),
    (&[TEKKEN], true, "tekken"),
    (&[O200K], false, "gpt-4o"),
    // Merges reach every token of that vocabulary, so the look-up changes nothing.
    (&[O200K], true, "gpt-4o"),
];

#[derive(Clone, Copy)]
pub(super) enum Structure {
    ByteLevel {
        name: &'static str,
        is_nfc: bool,
    },
    /// Spaces become `▁`, and unknown characters become bytes.
    SentencePiece {
        has_space_prefix: bool,
    },
}

pub(super) fn unknown(what: &str, found: &Json) -> Defect {
    let found = printable(&shortened(&found.to_string(), 400));
    Defect::new(format!("has a {what} that safetfs knows no counterpart of in llama.cpp: {found}"))
        .with_hint("llama.cpp would split text differently; its own converter may know this model")
}

/// The steps of a normalizer or the like, which can be a sequence of them under `key`.
pub(super) fn steps<'a>(whole: &'a Json, key: &str) -> Vec<&'a Json> {
    match whole[key].as_array() {
        Some(all) => all.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter(Some(whole).filter(|it| !it.is_null())),
    }
}

impl Structure {
    pub fn of(
        normalizer: &Json,
        splitter: &Json,
        ignores_merges: bool,
        has_byte_fallback: bool,
    ) -> Result<Self, Defect> {
        let (normalizers, splitters) =
            (steps(normalizer, "normalizers"), steps(splitter, "pretokenizers"));
        if splitters.last().is_some_and(|last| last["type"] == "ByteLevel") {
            if let Some(odd) = normalizers.iter().find(|it| it["type"] != "NFC") {
                return Err(unknown("normalizer", odd));
            }
            let name = patterns(&splitters).and_then(|patterns| {
                KNOWN.iter().find(|known| known.0 == patterns && known.1 == ignores_merges)
            });
            let what =
                if ignores_merges { "pre_tokenizer with ignore_merges" } else { "pre_tokenizer" };
            let &(.., name) = name.ok_or_else(|| unknown(what, splitter))?;
            return Ok(Self::ByteLevel { name, is_nfc: !normalizers.is_empty() });
        }
        let (mut has_space_prefix, mut marks_spaces) = (false, false);
        for step in normalizers.into_iter().chain(splitters) {
            match step["type"].as_str().unwrap_or_default() {
                "Prepend" if step["prepend"] == "▁" => has_space_prefix = true,
                "Replace" if step["pattern"]["String"] == " " && step["content"] == "▁" => {
                    marks_spaces = true;
                }
                // With this, a text that begins with a space gets its prefix too, as in llama.cpp.
                "Replace" if step["pattern"]["Regex"] == r"\A▁" && step["content"] == "▁▁" => {
                }
                // No space is left to split at.
                "Split" if step["pattern"]["String"] == " " && marks_spaces => {}
                "Metaspace" if step["replacement"] == "▁" && step["split"] != true => {
                    has_space_prefix |=
                        step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
                    marks_spaces = true;
                }
                _ => return Err(unknown("normalizer or pre_tokenizer", step)),
            }
        }
        if !(marks_spaces && has_byte_fallback) || ignores_merges {
            return Err(unknown("pre_tokenizer", splitter));
        }
        Ok(Self::SentencePiece { has_space_prefix })
    }

    /// `class` can also be the model's type.
    pub fn of_class(class: &str, has_space_prefix: bool) -> Result<Self, Defect> {
        match class.to_lowercase().trim_end_matches("fast").trim_end_matches("tokenizer") {
            _ if has_space_prefix => Err(unknown("setting", &"add_prefix_space".into())),
            "gpt2" => Ok(Self::ByteLevel { name: "gpt-2", is_nfc: false }),
            "qwen2" => Ok(Self::ByteLevel { name: "qwen2", is_nfc: true }),
            _ => Err(unknown("tokenizer_class", &class.into())),
        }
    }
}

/// The patterns that these steps split text by. `None` if they do anything else.
fn patterns<'a>(splitters: &[&'a Json]) -> Option<Vec<&'a str>> {
    let mut all = Vec::new();
    for step in splitters {
        // Each known pattern matches all of any text, so keeping its matches isolates them.
        let isolates =
            step["behavior"] == if step["invert"] == true { "Removed" } else { "Isolated" };
        match step["type"].as_str()? {
            "Split" if isolates => all.push(
                step["pattern"]["Regex"]
                    .as_str()
                    .filter(|it| *it != DIGIT || step["invert"] != true)?,
            ),
            "Digits" if step["individual_digits"] == true => all.push(DIGIT),
            "ByteLevel" if step["add_prefix_space"] == false => {
                all.extend((step["use_regex"] != false).then_some(GPT2));
            }
            _ => return None,
        }
    }
    Some(all)
}
