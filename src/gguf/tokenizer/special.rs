//! The special tokens, and whether text gets one at its start or its end.

use serde_json::Value as Json;

use super::files::Saved;
use super::structure::{steps, unknown};
use super::vocabulary::Vocabulary;
use crate::error::Result;
use crate::format::tokenizer_files::VOCABULARY;
use crate::gguf::description::Keys;

/// Each kind of token as transformers and as GGUF call it.
const KINDS: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
];

pub(super) fn add_keys(saved: &Saved<'_>, vocabulary: &Vocabulary, keys: &mut Keys) -> Result<()> {
    let around = tokens_around(&saved.post_processor)?;
    for (number, (kind, gguf)) in KINDS.into_iter().enumerate() {
        let added = around.and_then(|both| *both.get(number)?);
        let named = added.or_else(|| saved.special(&format!("{kind}_token")));
        let key = format!("{kind}_token_id");
        let stated = [saved.config, &saved.config["text_config"]]
            .into_iter()
            .find_map(|config| config[&key].as_u64().or_else(|| config[&key][0].as_u64()));
        let id = named.and_then(|text| vocabulary.id_of(text)).or(stated.map(|id| id as usize));
        if let Some(id) = id.filter(|&id| id < vocabulary.0.len()) {
            keys.insert(format!("tokenizer.ggml.{gguf}_token_id"), (id as u32).into());
        }
        // Without a word on it, llama.cpp starts SentencePiece's text with a token, as Llama does.
        let is_added = around
            .map(|_| added.is_some())
            .or(saved.settings[format!("add_{kind}_token")].as_bool());
        if let Some(is_added) =
            is_added.or(saved.merging.as_ref().map(|_| false)).filter(|_| number < 2)
        {
            keys.insert(format!("tokenizer.ggml.add_{kind}_token"), is_added.into());
        }
    }
    if let Some(cleans) = saved.settings["clean_up_tokenization_spaces"].as_bool() {
        keys.insert("tokenizer.ggml.clean_spaces".into(), cleans.into());
    }
    // llama.cpp strips the spaces after special tokens only if a model has this name.
    let strips = saved.added.values().any(|it| it.rstrip && it.content == "<|assistant|>");
    let needed = ["<unk>", "<s>", "</s>", "<|endoftext|>"];
    if strips && needed.iter().all(|text| vocabulary.id_of(text).is_some()) {
        keys.insert("general.name".into(), "Phi-3".into());
    }
    Ok(())
}

/// The tokens that a post-processor puts before and after a text. `None` if there is no such processor.
fn tokens_around(processor: &Json) -> Result<Option<[Option<&str>; 2]>> {
    let mut around = [None; 2];
    for step in steps(processor, "processors").into_iter().filter(|it| it["type"] != "ByteLevel") {
        let items = step["single"].as_array().map_or(&[][..], |it| it);
        let tokens: Vec<_> = items.iter().map(|it| it["SpecialToken"]["id"].as_str()).collect();
        around = match (around, &tokens[..]) {
            (_, [None]) => around,
            ([None, None], &[first @ Some(_), None]) => [first, None],
            ([None, None], &[None, last @ Some(_)]) => [None, last],
            ([None, None], &[first @ Some(_), None, last @ Some(_)]) => [first, last],
            _ => return Err(unknown("post_processor", step).about(VOCABULARY)),
        };
    }
    Ok((!processor.is_null()).then_some(around))
}
