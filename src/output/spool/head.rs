//! The first line of a journal: what its records are changes to, and what was last committed.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record::{Time, to_time};
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, options};
use crate::error::Result;
use crate::output::disk::fingerprints::Fingerprints;
use crate::output::in_place::replacement::Replacement;
use crate::storage::Version;

pub(super) const VERSION: u32 = 3;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub version: u32,
    pub created: Time,
    /// The files that the records are changes to.
    pub sources: Vec<Version>,
    /// The stamp of OUT after this staging's last commit.
    pub committed: Option<Fingerprints>,
    /// For a folder output, a digest of that commit's other inputs: the shard size and companions.
    pub recipe: Option<String>,
    /// The steps of that commit, if it was to a folder in place. All have been taken by the time
    /// that `journal.next` is renamed to `journal`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Replacement>,
    /// The edits of the source, as [`Edit::to_store`] gives them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub edits: Vec<Edit>,
    /// The shard size of the conversion that this is the record of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_shard_size: Option<u64>,
    /// A digest of what those edits took from the source's configs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub settings: Option<String>,
    /// Whether it is only the record of a change in place, whose result `sources` then describes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_conversion: bool,
}

impl Head {
    pub fn new(sources: Vec<Version>, edits: &[Edit]) -> Self {
        Self {
            version: VERSION,
            created: to_time(SystemTime::now()),
            sources,
            committed: None,
            recipe: None,
            replacement: None,
            edits: edits.iter().map(Edit::to_store).collect(),
            max_shard_size: None,
            settings: None,
            is_conversion: false,
        }
    }

    /// Reads the head of any version. Version 2 has its edits as the words of a command line.
    pub(super) fn parse(line: &[u8]) -> Option<Self> {
        let mut json: Value = serde_json::from_slice(line).ok()?;
        if let Ok(mut words) = Vec::<String>::deserialize(&json["edits"]) {
            // The record of a conversion can end with one more option, which is no edit.
            if options::parse_words(&words).is_none() {
                let size: u64 = words.pop()?.strip_prefix("--max-shard-size=")?.parse().ok()?;
                json["max_shard_size"] = size.into();
            }
            json["edits"] = serde_json::to_value(options::parse_words(&words)?).ok()?;
        }
        serde_json::from_value(json).ok()
    }

    /// The stamp that an existing OUT must match for this staging to replace it.
    pub fn our_output(&self, is_in_place: bool) -> Option<Fingerprints> {
        let source = self.sources.first().filter(|_| is_in_place).cloned();
        source.map(Fingerprints::of_file).or_else(|| self.committed.clone())
    }
}

/// The versions of a checkpoint's files, as [`Head::sources`] has them.
pub(crate) fn lasting_versions(checkpoint: &Checkpoint) -> Result<Vec<Version>> {
    checkpoint.files_used().map(|file| file.lasting_version()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::edit::words::to_text;

    #[test]
    fn the_words_of_version_2_become_edits() {
        let head = |words: &str| {
            let line = format!(r#"{{"version":2,"created":[1,2],"sources":[],"edits":[{words}]}}"#);
            let head = Head::parse(line.as_bytes()).unwrap();
            (to_text(&head.edits), head.max_shard_size)
        };
        assert_eq!(head(r#""--cast","fp16","--max-shard-size=5""#), ("--cast f16".into(), Some(5)));
        assert_eq!(head(r#""--max-shard-size=5""#), (String::new(), Some(5)));
        assert_eq!(head(r#""--drop","--max-shard-size=5""#).1, None);
    }
}
