//! The architectures that safetfs can make a GGUF of, with a file for each family.

mod decoder;
mod gemma;
mod gpt2;
mod gpt_oss;
mod llama;
mod phi3;
mod qwen;
mod qwen3_5;
mod rope;

use serde_json::{Value as Json, json};

pub(super) use self::decoder::WINDOW_PATTERN;
use super::description::{
    ARCHITECTURE, Description, EMBEDDING, Family, Head, Keys, OUTPUT, SIZES, key_of,
};
use super::settings::Settings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::text::quoted;

const ALL: &[&Family] = &[
    &llama::LLAMA,
    &qwen::QWEN2,
    &qwen::QWEN2_MOE,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen3_5::DENSE,
    &qwen3_5::MIXTURE,
    &gemma::GEMMA2,
    &gemma::GEMMA3,
    &phi3::PHI3,
    &gpt2::GPT2,
    &gpt_oss::GPT_OSS,
];

/// `checkpoint` has the model's tensors, under either naming.
pub(crate) fn describe(config: &Json, checkpoint: &Checkpoint) -> Result<Description> {
    let model_type = config["model_type"].as_str().ok_or_else(|| {
        Error::invalid("a GGUF needs the model's config.json, with its model_type")
            .with_hint("give the model's folder, or take its config with --like MODEL")
    })?;
    let family = ALL.iter().find(|it| it.model_types.contains(&model_type)).ok_or_else(|| {
        let known: Vec<_> = ALL.iter().flat_map(|it| it.model_types).copied().collect();
        Error::invalid(format!("safetfs knows no GGUF for the model_type {}", quoted(model_type)))
            .with_hint(format!(
                "it knows {}; for others, run llama.cpp's converter on a mount's model/",
                known.join(", ")
            ))
    })?;
    let mut description = Description {
        family,
        settings: Settings::of(config, &(family.defaults)(model_type), family.spellings),
        root: if config["text_config"].is_object() { "model.language_model." } else { "model." },
        head: Head::Optional,
        outside: &[],
        has_shifted_norms: false,
        may_lack_window: false,
        has_exact_yarn: false,
        most_layers: checkpoint.tensors.len() as u64,
        keys: Keys::from([
            (ARCHITECTURE.into(), family.name.into()),
            ("general.type".into(), "model".into()),
        ]),
        entries: Vec::new(),
        tables: Vec::new(),
        differences: Vec::new(),
        warnings: Vec::new(),
    };
    (family.describe)(&mut description).map(|()| description)
}

pub(super) fn name_of(gguf: &Checkpoint) -> &str {
    gguf.metadata.as_ref().and_then(|all| all.get(ARCHITECTURE)).unwrap_or_default()
}

pub(super) fn family_of(gguf: &Checkpoint) -> Result<&'static Family> {
    ALL.iter().copied().find(|it| it.name == name_of(gguf)).ok_or_else(|| {
        let known: Vec<_> = ALL.iter().map(|it| it.name).collect();
        Error::invalid(format!(
            "safetfs does not know GGUF's architecture {}",
            quoted(name_of(gguf))
        ))
        .with_hint(format!("it knows {}; for others, use llama.cpp's own tools", known.join(", ")))
    })
}

/// Whether this is a GGUF of one of these architectures.
pub(crate) fn is_known(checkpoint: &Checkpoint) -> bool {
    checkpoint.is_gguf() && family_of(checkpoint).is_ok()
}

/// A config that has a GGUF's sizes and kinds of layer. It is no config to run the model with.
pub(crate) fn config_of(gguf: &Checkpoint) -> Result<Json> {
    let family = family_of(gguf)?;
    let mut config = json!({
        "model_type": family.model_types[0],
        "vocab_size": gguf.tensor(EMBEDDING)?.shape().first(),
        "tie_word_embeddings": !gguf.tensors.contains_key(OUTPUT),
    });
    for &(key, setting) in SIZES {
        if let Some(size) = key_of(gguf, key).filter(|it| *it != 0) {
            let own = family.spellings.iter().find(|(usual, _)| *usual == setting);
            config[own.map_or(setting, |(_, own)| own)] = size;
        }
    }
    (family.complete)(gguf, &mut config);
    Ok(config)
}
