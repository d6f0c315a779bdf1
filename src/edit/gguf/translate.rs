//! Giving a model of transformers llama.cpp's names, layouts and keys.

use std::path::Path;
use std::sync::Arc;

use super::keys;
use crate::checkpoint::Checkpoint;
use crate::edit::builder::Builder;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::gguf::tokenizer::Files;
use crate::gguf::{self, EMBEDDING, forward, tokenizer};
use crate::model::{Model, Part, TEXT_CONFIG, TIE_SETTING, first_part};
use crate::text::quoted;

/// A GGUF stays as it is. No value is rounded.
pub(crate) fn translate(
    base: &Arc<Checkpoint>,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    if base.is_gguf() {
        return Ok(base.clone());
    }
    let model = Model::of(base)?;
    let ([part], false) = (&model.parts[..], base.origin.layout.has_prefixes()) else {
        return Err(Error::invalid("a pipeline cannot be a GGUF")
            .with_hint("give the folder of its language model"));
    };
    part.config_error.clone().map_or(Ok(()), Err)?;
    check_settings_are_read(part)?;
    let description = gguf::describe(&part.config, base)?;
    let (translated, outside) = forward::tensors(&model, &description)?;
    let mut builder = Builder::new(base);
    let outputs = translated.into_iter().map(|it| (it.inputs.into_iter().next(), it.outputs));
    builder.replace_all(outputs.chain([(None, forward::tables(&description).collect())]));
    let mut gguf = builder.finish(findings);

    let rows = gguf.tensor(EMBEDDING)?.shape()[0];
    let of_tokenizer =
        Files::with(base, Path::new(""), |files| tokenizer::keys(files, &part.config, rows))?;
    gguf.history.unloadable = gguf.history.unloadable.or(description.difference());
    gguf.history.is_gguf = Some(true);
    gguf.history.whole_gguf = Some(Arc::new(gguf.names().map(str::to_owned).collect()));
    Arc::make_mut(&mut gguf.companions).unused_settings.clear();
    (gguf.metadata, gguf.origin.value_types) = Default::default();
    let mut all = description.keys;
    all.extend(of_tokenizer);
    keys::set(&mut gguf, all)?;
    // Of the metadata, only what an edit has set was meant for this file.
    gguf.history.keys_set = base.history.keys_set.clone();
    for (key, value) in base.metadata_set() {
        Arc::make_mut(gguf.metadata.get_or_insert_default()).insert(key, value);
    }
    findings.warnings.extend(description.warnings);
    if !outside.is_empty() {
        findings
            .warnings
            .push(format!("a GGUF has only the language model, so these are left out: {outside}"));
    }
    Ok(gguf.into())
}

/// Fails if `--set-config` has changed the config around a language model's, of which a GGUF takes
/// almost nothing.
fn check_settings_are_read(part: &Part<'_>) -> Result<()> {
    let text = TEXT_CONFIG.trim_end_matches('.');
    let is_read = |key: &str| {
        [text, TIE_SETTING, "model_type", "architectures"].contains(&first_part(key))
            || key.ends_with("_token_id")
    };
    let mut changed = part.checkpoint.companions.unused_settings.iter();
    let Some(key) = changed.find(|key| part.config[text].is_object() && !is_read(key)) else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "a GGUF has only the language model, which does not read {}",
        quoted(key)
    ))
    .with_hint(format!("give the key as {}", quoted(&format!("{TEXT_CONFIG}{key}")))))
}
