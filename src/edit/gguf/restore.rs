//! Giving a GGUF the names and layouts of a model of transformers.

use std::path::Path;
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::builder::Builder;
use crate::edit::filter::NameFilter;
use crate::edit::findings::Findings;
use crate::edit::operand::OpenOperand;
use crate::error::{Error, Result};
use crate::gguf::backward::{self, Restored};
use crate::gguf::tokenizer::Files;
use crate::gguf::{self, EMBEDDING, tokenizer};
use crate::model::Model;

/// Whether the first is a GGUF whose tensors `other` has under other names.
pub(in crate::edit) fn needs_names_of(gguf: &Checkpoint, other: &Checkpoint) -> bool {
    gguf.is_gguf() && gguf::has_its_names(gguf) && !gguf::has_its_names(other)
}

/// Makes `edit` to `base` under the names of `operand`, if only `base` is a GGUF, and else as it is.
pub(in crate::edit) fn for_operand(
    base: &Arc<Checkpoint>,
    operand: &OpenOperand<'_>,
    findings: &mut Findings,
    edit: fn(&Arc<Checkpoint>, &OpenOperand<'_>, &mut Findings) -> Result<Arc<Checkpoint>>,
) -> Result<Arc<Checkpoint>> {
    if !needs_names_of(base, operand.checkpoint) {
        return edit(base, operand, findings);
    }
    let blocks = base.block_tensors();
    if !blocks.is_empty() {
        return Err(Error::invalid(format!("the GGUF has quantized tensors: {blocks}"))
            .with_hint("give --dequantize bf16 first"));
    }
    let model = Model::of(operand.checkpoint)?;
    let config = model.parts.first().map_or(&serde_json::Value::Null, |part| &part.config);
    let description = gguf::describe(config, base)
        .map_err(|it| it.during(format!("cannot pair with {}", operand.name)))?;
    let restored = backward::tensors(base, &description)?;
    gguf::check_same_heads(base, &description)?;
    // Those that are left over are reported as such, but for the ones that come from the config.
    let is_used = |name: &str| {
        name.starts_with("rope_") || restored.iter().any(|it| it.inputs.iter().any(|it| it == name))
    };
    let others = base.tensors().filter(|(name, _)| !is_used(name));
    let others = others.map(|(name, tensor)| Restored {
        inputs: vec![name.into()],
        name: name.into(),
        tensor: tensor.clone(),
    });
    let others: Vec<_> = others.collect();
    let plain = plain(base, restored.iter().chain(&others), findings).into();
    let mut edited = edit(&plain, operand, findings)?;
    let mut differences = gguf::other_settings(base, &description)?;
    differences.extend(compare_tokenizers(base, operand, config, findings));
    if !differences.is_empty() {
        let message = format!("{} is another model: {}", operand.name, differences.join("; "));
        let cure = "give one that has the GGUF's config and tokenizer; if llama.cpp computes something else, not even its own model can be recognised";
        Arc::make_mut(&mut edited).history.unloadable =
            Some(Error::invalid(message).with_hint(cure));
    }
    Ok(edited)
}

/// A GGUF with the names and layouts of `model`, unless it is of another.
pub(in crate::edit) fn with_names_of(
    gguf: &Arc<Checkpoint>,
    model: &Checkpoint,
) -> Result<Arc<Checkpoint>> {
    let filter = &NameFilter::default();
    let name = "the source".into();
    let operand = OpenOperand { name, checkpoint: model, weight: None, alpha: None, filter };
    // The warnings are about the GGUF's chat template and the like, which are not used.
    let mut findings = Findings::default();
    let plain = for_operand(gguf, &operand, &mut findings, |plain, _, _| Ok(plain.clone()))?;
    findings.into_result()?;
    let cure = "convert the GGUF first, with --like and its own model's folder";
    plain.history.unloadable.clone().map_or(Ok(plain), |error| Err(error.with_hint(cure)))
}

/// Says how the vocabularies differ, and warns of the settings that publishers often correct.
fn compare_tokenizers(
    gguf: &Checkpoint,
    operand: &OpenOperand<'_>,
    config: &serde_json::Value,
    findings: &mut Findings,
) -> Option<String> {
    let rows = *gguf.tensors[EMBEDDING].shape().first()?;
    let name = &operand.name;
    let theirs =
        Files::with(operand.checkpoint, Path::new(""), |it| tokenizer::keys(it, config, rows));
    let warning =
        |error| format!("the GGUF's tokens are not compared with those of {name}: {error}");
    let theirs = theirs.map_err(|error| findings.warnings.push(warning(error))).ok()?;
    let stops = ["eos", "eot", "eom"].map(|kind| format!("tokenizer.ggml.{kind}_token_id"));
    for key in stops.iter().map(String::as_str).chain([tokenizer::TEMPLATE]) {
        let text = gguf::text_of(&theirs, key);
        if gguf.metadata.as_ref()?.get(key).is_some_and(|own| Some(own) != text.as_deref()) {
            findings
                .warnings
                .push(format!("the GGUF has its own {key}, and the result has that of {name}"));
        }
    }
    gguf::other_tokens(gguf, &theirs)
}

/// `base` with only these tensors, and only the metadata that edits have set.
pub(super) fn plain<'a>(
    base: &Arc<Checkpoint>,
    restored: impl Iterator<Item = &'a Restored>,
    findings: &mut Findings,
) -> Checkpoint {
    let mut builder = Builder::new(base);
    builder.replace_all(
        restored.map(|it| (it.inputs.first().cloned(), vec![(it.name.clone(), it.tensor.clone())])),
    );
    let mut plain = builder.finish(findings);
    plain.unsupported = base.unsupported.clone();
    (plain.metadata, plain.origin.value_types) = Default::default();
    for (key, value) in base.metadata_set() {
        Arc::make_mut(plain.metadata.get_or_insert_default()).insert(key, value);
    }
    plain.history.is_gguf = Some(false);
    plain
}
