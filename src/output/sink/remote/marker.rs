//! The object that is in a bucket's folder while a run is publishing there.
//!
//! It is made only if there is none, so it keeps a second writer out. If its run is killed, it tells
//! the next one what that run left.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Marker {
    version: u32,
    /// The runs that have held it. Whatever one of them wrote is of no finished model.
    pub writers: Vec<String>,
    /// Whether the first of them found anything in the folder, so that the next needs `--force` too.
    pub is_replacing: bool,
    /// The keys of the old model that are to be removed.
    pub removed: BTreeSet<String>,
    /// The text of the old model's configs, by key. They are taken away while its weights change.
    pub configs: BTreeMap<String, String>,
}

impl Marker {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let marker = serde_json::from_slice::<Self>(bytes).ok();
        marker.filter(|it| it.version == VERSION).ok_or_else(|| {
            Error::invalid("it has an unfinished upload that this safetfs cannot read")
                .with_hint("run that command again with the safetfs that began it")
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(&Self { version: VERSION, ..self.clone() }).unwrap_or_default()
    }
}
