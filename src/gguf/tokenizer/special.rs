//! The special tokens, and whether text gets one at its start or its end.

use std::slice::from_ref;

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::files::Saved;
use super::structure::{steps, unknown};
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::format::tokenizer_files::{GENERATION, VOCABULARY};
use crate::gguf::description::Keys;
use crate::text::NameList;

/// Each kind of token as transformers and as GGUF call it.
const KINDS: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
];

/// The tokens at which llama.cpp stops whatever the keys say.
const KNOWN_STOPS: &str = "<|eot_id|> <|im_end|> <|end|> <|return|> <|call|> <end_of_turn> \
    <|endoftext|> </s> <|eom_id|> <|end_of_text|> <eos>";

pub(super) fn add_keys(saved: &Saved<'_>, vocabulary: &Vocabulary, keys: &mut Keys) -> Result<()> {
    let around = saved.post_processor.as_ref().map(tokens_around).transpose()?;
    for (number, (kind, gguf)) in KINDS.into_iter().enumerate() {
        let added = around.and_then(|both| *both.get(number)?);
        let named = added.or_else(|| saved.special(&format!("{kind}_token")));
        let mut rowless = saved.added.range(vocabulary.0.len() as u64..);
        if let Some((&id, token)) = rowless.find(|it| number < 2 && named == Some(&it.1.content)) {
            return Err(vocabulary.lacks_row(id, &token.content));
        }
        let configs = [saved.config, &saved.config["text_config"]];
        let stated = ids_in(&configs, &format!("{kind}_token_id"))?.first().map(|&id| id as usize);
        let id = named.and_then(|text| vocabulary.id_of(text)).or(stated);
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
    add_stops(saved, vocabulary, keys)?;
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

/// The token or tokens under `key`, in the first of `configs` that has it. A negative one is none.
fn ids_in(configs: &[&Json], key: &str) -> Result<Vec<u32>> {
    let Some(stated) = configs.iter().map(|it| &it[key]).find(|it| !it.is_null()) else {
        return Ok(Vec::new());
    };
    let all = stated.as_array().map_or(from_ref(stated), |it| it);
    let all: Option<Vec<_>> =
        all.iter().map(|it| it.as_f64().filter(|id| id.fract() == 0.0)).collect();
    let all = all.ok_or_else(|| {
        Error::invalid(format!("{key} is {stated}, and not a whole number or a list of those"))
            .with_hint(format!("correct it in the config, or in {GENERATION}"))
    })?;
    Ok(all.into_iter().filter(|&id| id >= 0.0).map(|id| id as u32).collect())
}

/// Sets the two keys that llama.cpp has for further tokens that end generation.
fn add_stops(saved: &Saved<'_>, vocabulary: &Vocabulary, keys: &mut Keys) -> Result<()> {
    let configs = [&saved.generation, saved.config, &saved.config["text_config"]];
    let mut further = IndexMap::new();
    for id in ids_in(&configs, "eos_token_id")? {
        if let Some(Some(token)) = vocabulary.0.get(id as usize)
            && keys.get("tokenizer.ggml.eos_token_id") != Some(&id.into())
            && !KNOWN_STOPS.split(' ').any(|it| it == token.text)
        {
            further.insert(id, &token.text);
        }
    }
    if further.len() > 2 {
        let texts: NameList = further.values().collect();
        return Err(Error::invalid(format!("llama.cpp can stop at only two of {texts}"))
            .with_hint(format!("shorten eos_token_id in {GENERATION}, or else in the config")));
    }
    let pairs = ["eot", "eom"].into_iter().zip(further.into_keys());
    keys.extend(pairs.map(|(kind, id)| (format!("tokenizer.ggml.{kind}_token_id"), id.into())));
    Ok(())
}

/// The tokens that a post-processor puts before and after a text.
fn tokens_around(processor: &Json) -> Result<[Option<&str>; 2]> {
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
    Ok(around)
}
