//! The metadata and the companions of a checkpoint that is made like another model.

use std::collections::HashSet;
use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Companion, Companions};
use crate::edit::{config, select};
use crate::error::Result;
use crate::format::metadata::{BY_TENSOR, Metadata};
use crate::format::weights_name::WeightsName;
use crate::model::{Part, ties};
use crate::source::is_weights;
use crate::storage::name_of;

/// Ours, without a pickle's plain values or ties under our names, and with the model's ties.
pub(super) fn metadata_of(base: &Checkpoint, model: &Checkpoint) -> Option<Metadata> {
    let pickled = select::pickled_values(base).into_iter().map(|(key, _)| key);
    let stale: HashSet<_> = pickled.chain(ties::in_metadata(base).map(|(tied, _)| tied)).collect();
    let own = base.metadata().filter(|(key, _)| !stale.contains(key) && *key != BY_TENSOR);
    let format = model.metadata().filter(|&(key, _)| key == "format");
    let mut metadata = Metadata::default();
    for (key, value) in own.chain(format).chain(ties::in_metadata(model)) {
        metadata.insert(key, value);
    }
    Some(metadata).filter(|metadata| !metadata.is_empty())
}

/// Gives `like` the model's companions, and the names of its weights files. Of companions that hold
/// weights, it keeps its own.
pub(super) fn adopt_files(like: &mut Checkpoint, model: &Checkpoint) -> Result<()> {
    let is_an_adapter = model.origin.layout.is_adapter();
    let borrowed =
        model.companions.entries.iter().filter(|each| is_an_adapter || !each.is_of_adapter());
    let own = &like.companions;
    let has_weights =
        |each: &&Companion| each.content.is_some() && is_weights(&name_of(&each.relative));
    let trained = |each: &Companion| own.get(&each.relative).filter(has_weights);
    let untrained = borrowed.clone().filter(has_weights).filter(|each| trained(each).is_none());
    let untrained = untrained.map(|each| each.relative.to_string_lossy().into_owned()).collect();
    let entries = borrowed.map(|each| trained(each).unwrap_or(each).borrowed());
    let replaced = own.entries.iter().filter(|each| {
        each.content.is_some()
            && each.location.is_some()
            && !(has_weights(each) && model.companions.get(&each.relative).is_some())
    });
    like.companions = Arc::new(Companions {
        are_listed: true,
        entries: entries.collect(),
        unlisted: model.companions.unlisted.clone(),
        replaced: Some(replaced.map(|each| each.relative.to_string_lossy().into_owned()).collect()),
        borrowed_weights: untrained,
        unwritten: model.companions.unwritten.clone(),
        ..Companions::default()
    });
    for component in &mut Arc::make_mut(&mut like.origin.layout).components {
        let theirs = model.origin.layout.components.iter().find(|it| it.name == component.name);
        component.new_name = theirs.map(|it| WeightsName::plain(&it.naming().stem));
    }
    for component in &like.origin.layout.clone().components {
        if like.companions.get(&component.config_path()).is_some() {
            config::change(like, component, |config| config.remove("transformers_weights"))?;
            let dtype = config::main_dtype(&Part::of(like, component)?);
            dtype.map_or(Ok(()), |dtype| config::set_dtype(like, dtype))?;
        }
    }
    Ok(())
}
