//! Recognising a weights file's format from its name.

use super::shard_index::{EXTENSION, extension_of};
use super::weights_name::WeightsName;

/// The name prefixes of files that are saved beside the weights, such as a trainer's state.
const NOT_WEIGHTS: &[&str] =
    &["optimizer", "scheduler", "scaler.", "rng_state", "random_states", "training_args", "mmproj"];

/// The extensions of the formats that safetfs reads, and does not write.
pub(crate) const FOREIGN: [&str; 7] = ["bin", "ckpt", "gguf", "npy", "npz", "pt", "pth"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Safetensors,
    Torch,
    Gguf,
}

impl Family {
    /// The safetensors equivalent of a weights or index file name. `None` if the name is not of
    /// this family.
    pub fn translate(self, name: &str) -> Option<String> {
        let translated = match self {
            Self::Safetensors => {
                let is_one = extension_of(name).is_some() || WeightsName::of_index(name).is_some();
                return is_one.then(|| name.to_owned());
            }
            _ if NOT_WEIGHTS.iter().any(|start| name.starts_with(start)) => return None,
            Self::Torch => index(name).or_else(|| file(name, &["bin", "ckpt", "pt", "pth"])),
            Self::Gguf => file(name, &["gguf"]),
        };
        translated.map(|name| as_loaders_expect(&name))
    }
}

/// The file name for the safetensors conversion of a file in any format.
pub(crate) fn safetensors_name(name: &str) -> String {
    as_loaders_expect(&index(name).or_else(|| file(name, &FOREIGN)).unwrap_or(name.to_owned()))
}

fn index(name: &str) -> Option<String> {
    let (stem, rest) = name.strip_suffix(".json")?.split_once(".bin.index")?;
    Some(format!("{stem}{EXTENSION}.index{rest}.json"))
}

fn file(name: &str, extensions: &[&str]) -> Option<String> {
    let (stem, extension) = name.rsplit_once('.')?;
    extensions.contains(&&*extension.to_ascii_lowercase()).then(|| format!("{stem}{EXTENSION}"))
}

fn as_loaders_expect(name: &str) -> String {
    let own = name.strip_prefix("pytorch_").filter(|rest| rest.starts_with("model"));
    own.unwrap_or(name).to_owned()
}
