//! Making an edit to a GGUF as if it were the model of transformers that it was made from.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::{keys, restore};
use crate::checkpoint::{CONFIG, Checkpoint, Companion, Companions};
use crate::edit::builder::Builder;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::format::tokenizer_files::VOCABULARY;
use crate::gguf::backward::{self, Restored};
use crate::gguf::tokenizer::{Files, TEMPLATE};
use crate::gguf::{self, Description, EMBEDDING, Keys, forward, tokenizer};
use crate::model::Model;
use crate::tensor::{Tensor, content};
use crate::text::NameList;

/// Every block that `edit` leaves alone is kept. A quantized tensor that it changes becomes F16.
pub(in crate::edit) fn through_transformers(
    base: &Arc<Checkpoint>,
    findings: &mut Findings,
    edit: impl FnOnce(&Arc<Checkpoint>, &mut Findings) -> Result<Arc<Checkpoint>>,
) -> Result<Arc<Checkpoint>> {
    let config = gguf::config_of(base)?;
    let old = gguf::describe(&config, base)?;
    let restored = backward::tensors(base, &old)?;
    let others = undescribed(base, &restored)?;
    let mut plain = restore::plain(base, restored.iter(), findings);
    let entries = vec![Companion::made(CONFIG.into(), content::bytes(config.to_string()))];
    plain.companions = Arc::new(Companions {
        are_listed: true,
        entries,
        replaced: Some(Vec::new()),
        ..Companions::default()
    });
    let edited = edit(&plain.into(), findings)?;

    let model = Model::of(&edited)?;
    let new = gguf::describe(&model.parts[0].config, &edited)?;
    let originals: HashMap<_, _> =
        restored.iter().map(|it| (it.tensor.address(), &it.inputs)).collect();
    let mut builder = Builder::new(&edited);
    let mut all = Vec::new();
    for mut each in forward::tensors(&model, &new)?.0 {
        let kept = each.loaded.as_ref().and_then(|it| originals.get(&it.address()));
        for (number, (name, tensor)) in each.outputs.iter_mut().enumerate() {
            *tensor = match (kept, base.tensors.get(name).or(base.tensors.get(EMBEDDING))) {
                (Some(names), _) => base.tensors[&names[number]].clone(),
                (None, Some(old)) if old.dtype().is_block() => {
                    tensor.cast(Dtype::F16, Some(builder.overflow(name)))
                }
                (None, _) => tensor.clone(),
            };
        }
        all.push((each.inputs.into_iter().next(), each.outputs));
    }
    builder.replace_all(all.into_iter().chain([(None, others)]));
    let mut gguf = builder.finish(findings);
    gguf.metadata.clone_from(&base.metadata);
    gguf.unsupported = base.unsupported.clone();
    gguf.companions = base.companions.clone();
    gguf.origin.value_types = base.origin.value_types.clone();
    gguf.history.is_gguf = base.history.is_gguf;
    gguf.history.whole_gguf = Some(Arc::new(gguf.names().map(str::to_owned).collect()));
    gguf.history.unloadable = gguf.history.unloadable.or(gguf::lost_tensors(base));
    gguf.history.unloadable = gguf.history.unloadable.or(new.difference());
    let of_tokenizer = tokenizer_keys(&model, base, &gguf)?;
    update_keys(&mut gguf, &old, new, of_tokenizer)?;
    Ok(gguf.into())
}

/// The tensors that have no counterpart. Fails if a layer has any, since the edit would pass them by.
fn undescribed(base: &Checkpoint, restored: &[Restored]) -> Result<Vec<(String, Tensor)>> {
    let used: HashSet<_> = restored.iter().flat_map(|it| &it.inputs).collect();
    let others: Vec<_> = base.tensors.iter().filter(|(name, _)| !used.contains(name)).collect();
    let names: NameList =
        others.iter().map(|(name, _)| name).filter(|it| !it.starts_with("rope_")).collect();
    if !names.is_empty() {
        return Err(Error::invalid(format!(
            "the GGUF has tensors that safetfs does not know: {names}"
        ))
        .with_hint("make the edit to the model that it was made from"));
    }
    Ok(others.into_iter().map(|(name, tensor)| (name.clone(), tensor.clone())).collect())
}

/// The keys of the tokenizer or chat template that the edit has brought.
fn tokenizer_keys(edited: &Model<'_>, before: &Checkpoint, after: &Checkpoint) -> Result<Keys> {
    let [old, rows] = [before, after].map(|it| it.tensors[EMBEDDING].shape()[0]);
    let has = |name: &str| edited.checkpoint.companions.get(name.as_ref()).is_some();
    Files::with(edited.checkpoint, Path::new(""), |files| {
        if old != rows || [VOCABULARY, "tokenizer.model"].into_iter().any(has) {
            return tokenizer::keys(files, &edited.parts[0].config, rows);
        }
        tokenizer::template_keys(files)
    })
}

fn update_keys(
    gguf: &mut Checkpoint,
    old: &Description,
    new: Description,
    mut changed: Keys,
) -> Result<()> {
    let has_tokens = changed.contains_key("tokenizer.ggml.tokens");
    let shared = gguf::shared_special_tokens(gguf, &changed);
    let has_templates = changed.keys().any(|key| key.starts_with(TEMPLATE));
    let layers = |it: &Description| {
        it.keys.iter().find(|(key, _)| key.ends_with(".block_count")).map(|it| it.1.clone())
    };
    let has_other_layers = layers(old) != layers(&new);
    let is_stale = |key: &str| {
        (old.keys.contains_key(key) && !new.keys.contains_key(key))
            || (has_tokens && key.starts_with("tokenizer.ggml.") && !shared.iter().any(|it| it == key))
            || (has_templates && key.starts_with(TEMPLATE))
            // It has a flag for each layer, and says no more than the interval does.
            || (has_other_layers && key.ends_with(".recurrent_layers"))
    };
    gguf.metadata = gguf.metadata.as_ref().map(|all| all.filtered(|key| !is_stale(key)).into());
    changed.extend(new.keys.into_iter().filter(|(key, value)| old.keys.get(key) != Some(value)));
    keys::set(gguf, changed)
}
