//! Giving a model of transformers llama.cpp's names, layouts and keys.

use std::sync::Arc;

use super::keys;
use crate::checkpoint::Checkpoint;
use crate::edit::builder::Builder;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::gguf::{self, EMBEDDING, forward, tokenizer};
use crate::model::Model;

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
    let description = gguf::describe(&part.config, base)?;
    let (translated, outside) = forward::tensors(&model, &description)?;
    let mut builder = Builder::new(base);
    let outputs = translated.into_iter().map(|it| (it.inputs.into_iter().next(), it.outputs));
    builder.replace_all(outputs.chain([(None, forward::tables(&description).collect())]));
    let mut gguf = builder.finish(findings);

    let rows = gguf.tensor(EMBEDDING)?.shape()[0];
    let of_tokenizer = keys::from_files(base, |files| tokenizer::keys(files, &part.config, rows))?;
    gguf.history.unloadable = gguf.history.unloadable.or(description.difference());
    gguf.history.is_gguf = Some(true);
    gguf.history.whole_gguf = Some(Arc::new(gguf.names().map(str::to_owned).collect()));
    Arc::make_mut(&mut gguf.companions).has_unused_setting = false;
    (gguf.metadata, gguf.origin.value_types) = Default::default();
    let mut all = description.keys;
    all.extend(of_tokenizer);
    keys::set(&mut gguf, all)?;
    // Of the metadata, only what an edit has set was meant for this file.
    gguf.history.keys_set = base.history.keys_set.clone();
    for (key, value) in
        base.metadata().filter(|(key, _)| base.history.keys_set.iter().any(|it| it == key))
    {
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

/// Two checkpoints under one naming. If just one is a GGUF, the other becomes one too, where it can.
pub(crate) fn comparable(
    sides: [&Arc<Checkpoint>; 2],
    warnings: &mut Vec<String>,
) -> [Arc<Checkpoint>; 2] {
    let as_they_are = sides.map(Arc::clone);
    let (own, other) = if sides[0].is_gguf() { (1, 0) } else { (0, 1) };
    let has_its_names = sides[own].is_gguf() || sides[own].tensors.contains_key(EMBEDDING);
    if has_its_names || !gguf::is_known(sides[other]) {
        return as_they_are;
    }
    let mut translated = match translate(sides[own], &mut Findings::default()) {
        Ok(translated) => Arc::unwrap_or_clone(translated),
        Err(error) => {
            warnings.push(format!(
                "only one side has GGUF's names, and the other cannot get them: {error}"
            ));
            return as_they_are;
        }
    };
    // What only describes the file is no difference, and the keys stand for the companions.
    let is_general = |key: &str| key.starts_with("general.") || key.starts_with("split.");
    let mut metadata = translated
        .metadata
        .as_ref()
        .map(|it| it.filtered(|key| !is_general(key)))
        .unwrap_or_default();
    for (key, value) in sides[other].metadata().filter(|(key, _)| is_general(key)) {
        metadata.insert(key, value);
    }
    translated.metadata = Some(metadata.into());
    translated.companions = sides[other].companions.clone();
    translated.origin.folder.clone_from(&sides[other].origin.folder);
    let mut both = as_they_are;
    both[own] = translated.into();
    both
}
