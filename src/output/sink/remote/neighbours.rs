//! Whether a new model, and what stays beside it in a remote folder, would each still load rightly.

use std::collections::{BTreeMap, HashMap};

use super::model_files::{PIPELINE, described_folder, is_entry_point, needs_config, split};
use crate::error::{Error, Result};
use crate::format::json;
use crate::storage::remote::Destination;
use crate::tensor::content::ContentRef;
use crate::text::{printable, some_of};

/// The output's files, by key.
pub(super) type New<'a> = HashMap<&'a str, &'a ContentRef>;

pub(super) struct Neighbours<'a> {
    pub destination: &'a Destination,
    pub new: &'a New<'a>,
    /// The keys in the model's folders that are replaced or removed, and those that are not.
    pub touched: &'a [&'a str],
    pub staying: &'a [&'a str],
    /// The configs that an interrupted run has taken away.
    pub set_aside: &'a BTreeMap<String, String>,
}

impl Neighbours<'_> {
    pub fn check(&self) -> Result<()> {
        self.check_entry_points()?;
        let set_aside = self.set_aside.keys().map(String::as_str);
        self.touched.iter().copied().chain(set_aside).try_for_each(|key| self.check_describes(key))
    }

    fn address(&self, key: &str) -> String {
        printable(&self.destination.address_of(key))
    }

    fn check_entry_points(&self) -> Result<()> {
        let has_own = self.new.keys().any(|key| is_entry_point(key));
        let leads_astray =
            |key: &&&str| is_entry_point(key) && (has_own || split(key).1 == PIPELINE);
        if let Some(key) = self.staying.iter().find(leads_astray) {
            return Err(Error::invalid(format!(
                "{} would stay, and loaders would get the model that it describes",
                self.address(key)
            ))
            .with_hint("remove that model first, or choose a new folder"));
        }
        match self.touched.iter().find(|key| is_entry_point(key)) {
            Some(key) if !has_own => Err(Error::invalid(format!(
                "the source has no config to put in the place of {}",
                self.address(key)
            ))
            .with_hint(
                "to keep the config and tokenizer that are there, add --like with that folder",
            )),
            _ => Ok(()),
        }
    }

    /// Fails if `key` describes weights that stay, and would change or go.
    fn check_describes(&self, key: &str) -> Result<()> {
        let Some(folder) = described_folder(key) else { return Ok(()) };
        let beside = self.staying.iter().filter(|it| split(it).0 == folder && needs_config(it));
        let names: Vec<_> = beside.map(|it| split(it).1.to_owned()).collect();
        if names.is_empty() || self.stays_the_same(key)? {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} has other weights, which its {} would no longer describe: {}",
            self.address(folder),
            split(key).1,
            some_of(&names)
        ))
        .with_hint("remove them first, or choose a new folder"))
    }

    fn stays_the_same(&self, key: &str) -> Result<bool> {
        let Some(new) = self.new.get(key) else { return Ok(false) };
        let new = new.read_vec(0, new.len())?;
        let old = match self.set_aside.get(key) {
            Some(text) => text.clone().into_bytes(),
            None => self.destination.read(key)?,
        };
        let parse = |bytes: &[u8]| {
            serde_json::from_str::<serde_json::Value>(&json::decode(bytes).ok()?).ok()
        };
        Ok(old == new || parse(&old).is_some_and(|old| Some(old) == parse(&new)))
    }
}
