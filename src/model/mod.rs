//! A checkpoint as a model: its config, its architecture, and what those say of its tensors.

mod architecture;
pub(crate) mod components;
pub(crate) mod conv1d;
mod experts;
pub(crate) mod files;
pub(crate) mod head;
mod inferred;
mod loaded_names;
mod name_parts;
mod names;
pub(crate) mod original_names;
mod pairing;
mod pattern;
mod place;
mod roots;
pub(crate) mod rope;
mod side;
mod stacks;
pub(crate) mod table;
pub(crate) mod ties;
pub(crate) mod unet_names;

use serde_json::Value;

pub(crate) use self::architecture::{
    Architecture, Size, Stack, TEXT_CONFIG, TIE_SETTING, TiedWeight, class_of_type,
};
pub(crate) use self::experts::{ExpertNames, ExpertRole};
pub(crate) use self::loaded_names::LoadedNames;
pub(crate) use self::name_parts::{first_number, first_part, number_of, with_any_number};
pub(crate) use self::names::{Piece, is_generated};
pub(crate) use self::pairing::{Pairing, Partner};
pub(crate) use self::place::Place;
pub(crate) use self::stacks::Layers;
pub(crate) use self::ties::Ties;
use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Kind, Result};
use crate::format::config::value_at;
use crate::format::weights_name::MODEL_STEMS;
use crate::tensor::Tensor;

pub(crate) struct Model<'a> {
    pub checkpoint: &'a Checkpoint,
    /// Only a pipeline has more than one.
    pub parts: Vec<Part<'a>>,
}

/// A component with its config.
pub(crate) struct Part<'a> {
    pub checkpoint: &'a Checkpoint,
    pub component: &'a Component,
    /// What the names of its tensors begin with.
    pub prefix: String,
    /// Null if it has none, or that cannot be parsed.
    pub config: Value,
    /// Why the config cannot be parsed.
    pub config_error: Option<Error>,
    pub architecture: Architecture,
}

impl<'a> Model<'a> {
    /// Fails only if a config cannot be read. One that is malformed counts as none.
    pub fn of(checkpoint: &'a Checkpoint) -> Result<Self> {
        let parts = checkpoint.origin.layout.components.iter();
        let parts = parts.map(|component| Part::of(checkpoint, component));
        Ok(Self { checkpoint, parts: parts.collect::<Result<_>>()? })
    }

    /// The part that has a tensor, and the tensor's name in that part.
    pub fn part_of<'n>(&self, name: &'n str) -> Option<(&Part<'a>, &'n str)> {
        self.parts.iter().find_map(|part| Some((part, name.strip_prefix(&part.prefix)?)))
    }

    /// Whether a loader has no use for this tensor.
    pub fn ignores(&self, name: &str) -> bool {
        is_generated(self.checkpoint, name)
            || self.part_of(name).is_some_and(|(part, own)| part.architecture.ignores(own))
    }
}

/// Whether a config beside the weights is worth a look. For a lone remote file of some other name,
/// it would only cost requests.
pub(crate) fn may_have_config(checkpoint: &Checkpoint, component: &Component) -> bool {
    let path = component.config_path();
    is_described_by_config(checkpoint, component)
        || checkpoint.companions.get(&path).is_some()
        || checkpoint.folder_of_weights().is_some_and(|folder| !folder.is_remote())
}

/// Whether the source is a folder, or files that a loader of their folder would open.
pub(crate) fn is_described_by_config(checkpoint: &Checkpoint, component: &Component) -> bool {
    checkpoint.origin.folder.is_some() || MODEL_STEMS.contains(&&*component.naming().stem)
}

impl<'a> Part<'a> {
    pub fn of(checkpoint: &'a Checkpoint, component: &'a Component) -> Result<Self> {
        let path = component.config_path();
        let config = may_have_config(checkpoint, component).then(|| checkpoint.config(&path));
        let (config, config_error) = match config.transpose() {
            Ok(config) => (config.flatten().map_or(Value::Null, |it| it.to_value()), None),
            Err(error) if error.kind == Kind::Invalid => (Value::Null, Some(error)),
            Err(error) if error.kind == Kind::Os(libc::ENOENT) => (Value::Null, None),
            // A signed URL, for one, gives no right to the files beside it.
            Err(_) if checkpoint.origin.folder.is_none() => (Value::Null, None),
            Err(error) => return Err(error),
        };
        let known = Architecture::of(&config);
        let prefix = component.prefix();
        let architecture = Architecture::default();
        let mut part = Self { checkpoint, component, prefix, config, config_error, architecture };
        match known {
            Some(known) => part.architecture = known,
            None if part.config.is_null() => {}
            None => part.architecture = inferred::architecture(&part.config, &part.tensors()),
        }
        Ok(part)
    }

    /// Its tensors, without its prefix.
    pub fn tensors(&self) -> Vec<(&'a str, &'a Tensor)> {
        let all = self.checkpoint.tensors();
        all.filter_map(|(name, it)| Some((name.strip_prefix(&self.prefix)?, it))).collect()
    }

    /// Whether its config is one that transformers or diffusers reads.
    pub fn has_loader(&self) -> bool {
        ["model_type", "architectures", "_class_name"].iter().any(|key| self.setting(key).is_some())
    }

    /// The config's value at a dotted path, unless it is missing or null.
    pub fn setting(&self, path: &str) -> Option<&Value> {
        value_at(&self.config, path).filter(|value| !value.is_null())
    }

    /// The numbers that the config gives under `keys`, each with its key. The first key has its
    /// default if there are none.
    pub fn numbers<'k>(&self, keys: &'k [String]) -> Vec<(&'k str, u64)> {
        let given = keys.iter().filter_map(|key| Some((&**key, self.setting(key)?.as_u64()?)));
        let given: Vec<_> = given.collect();
        let default = || {
            let (model_type, key) = self.architecture.owner_of(keys.first()?)?;
            Some((&*keys[0], *model_type.defaults.get(key)?))
        };
        if given.is_empty() { Vec::from_iter(default()) } else { given }
    }
}
