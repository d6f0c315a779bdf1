//! What becomes of the files beside a new model's weights, so that it and any other weights that stay
//! each load rightly.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::format::config::Config;
use crate::format::json;
use crate::format::tokenizer_files::{
    MORE_TEMPLATES, PROCESSOR, SETTINGS, TEMPLATES, VOCABULARIES,
};
use crate::format::weights_name::{ADAPTER_STEM, MODEL_STEMS};
use crate::model::files::{
    Weights, described_folder, is_entry_point, is_of_pipeline, is_of_tokenizer, is_template,
    needs_config, split,
};
use crate::storage::remote::Destination;
use crate::tensor::content::ContentRef;
use crate::text::{printable, some_of};

/// The files of one of the model's folders.
pub(super) struct Neighbours<'a> {
    pub destination: &'a Destination,
    pub folder: &'a str,
    /// The output's files, by key.
    pub new: HashMap<&'a str, &'a ContentRef>,
    /// The keys that are there, with those of configs that an interrupted run has taken away.
    pub present: Vec<&'a str>,
    pub set_aside: &'a BTreeMap<String, String>,
    /// The keys of the earlier model's weights.
    pub old: &'a BTreeSet<String>,
}

impl<'a> Neighbours<'a> {
    /// The files that described the earlier model, and would mislead a loader of the new one.
    pub fn outdated(&self) -> Result<Vec<&'a str>> {
        let is_staying = |key: &&str| !self.new.contains_key(key) && !self.old.contains(*key);
        let others: Vec<_> =
            self.present.iter().copied().filter(is_staying).filter(|it| needs_config(it)).collect();
        self.check_not_hidden(&others)?;
        let describing: Vec<_> =
            self.present.iter().copied().filter(|it| described_folder(it).is_some()).collect();
        // Weights that bring no config are for the one that is there.
        let has_config = self.new.keys().any(|key| is_entry_point(key));
        let mut is_other_model = false;
        for key in describing.iter().filter(|key| has_config && is_entry_point(key)) {
            is_other_model |= !self.stays_the_same(key)?;
        }
        let replaces_all =
            has_config && others.is_empty() && self.present.iter().any(|it| self.old.contains(*it));
        let brings = |names: &[&str]| self.new.keys().any(|key| names.contains(&split(key).1));
        let replaces_tokenizer =
            others.is_empty() && brings(&VOCABULARIES) && (has_config || brings(&[SETTINGS]));
        let mut outdated = Vec::new();
        for key in describing {
            let is_replaced = self.new.contains_key(key);
            let goes = is_other_model
                || if is_of_tokenizer(key) { replaces_tokenizer } else { replaces_all };
            let is_needed = !others.is_empty() && !is_of_pipeline(key);
            if is_needed && (is_replaced || goes) && !self.stays_the_same(key)? {
                return Err(Error::invalid(format!(
                    "{} has other weights, which its {} would no longer describe: {}",
                    self.address(self.folder),
                    split(key).1,
                    some_of(&others.iter().map(|it| split(it).1).collect::<Vec<_>>())
                ))
                .with_hint("remove them first, or choose a new folder"));
            }
            outdated.extend((goes && !is_replaced).then_some(key));
        }
        self.check_no_template_stays(&outdated)?;
        Ok(outdated)
    }

    /// Fails if an old chat template would stay beside a changed one. Tokenizers and processors each
    /// prefer another file, and some pairs of files fail to load.
    fn check_no_template_stays(&self, outdated: &[&str]) -> Result<()> {
        let stays = |key: &&str| !self.new.contains_key(key) && !outdated.contains(key);
        let staying: Vec<_> =
            self.present.iter().copied().filter(|it| may_hold_template(it)).filter(stays).collect();
        // A tokenizer takes this file before its settings.
        let mut kept = self.new.keys().chain(&staying);
        let has_file = kept.any(|key| split(key).1 == TEMPLATES[0]);
        let is_jinja = |key: &str| is_template(key) && split(key).1 != TEMPLATES[1];
        let brings_file = self.new.keys().any(|key| split(key).1 == TEMPLATES[0]);
        let is_read =
            |key: &str| may_hold_template(key) && !(brings_file && split(key).1 == SETTINGS);
        for (key, file) in self.new.iter().filter(|(key, _)| is_read(key)) {
            // The .jinja files are read together, each under its own name.
            let is_rival = |old: &&&str| {
                !((is_jinja(old) && is_jinja(key)) || (has_file && split(old).1 == SETTINGS))
            };
            for old in staying.iter().filter(is_rival) {
                let new = template_in(key, &file.read_vec(0, file.len())?);
                if new.is_none() || new == self.old_template(key)? {
                    break;
                }
                let has_names = new.as_ref().is_some_and(|it| !it.is_string());
                // Further templates load only beside chat_template.jinja, whatever they hold.
                let may_agree = !is_further(old) && !is_further(key);
                if self.old_template(old)?.is_some_and(|it| !may_agree || Some(it) != new) {
                    return Err(self.old_template_stays(old, key, has_names));
                }
            }
        }
        Ok(())
    }

    fn old_template_stays(&self, key: &str, new: &str, has_names: bool) -> Error {
        // Tokenizers and processors both read this one.
        let mut supply = format!("have the default template in the source as {}", TEMPLATES[0]);
        if has_names {
            supply = format!("{supply}, and each other one as {MORE_TEMPLATES}/NAME.jinja");
        }
        let cure = match split(key).1 {
            PROCESSOR => "put a file of that name with the new template in the source".into(),
            name if name == SETTINGS || name == TEMPLATES[0] => supply,
            _ if is_further(key) && split(new).1 == SETTINGS => supply,
            _ => format!("remove it first, and {supply}"),
        };
        Error::invalid(format!(
            "{} has a chat template that loaders would go on reading beside the new one",
            self.address(key)
        ))
        .with_hint(cure)
    }

    fn old_template(&self, key: &str) -> Result<Option<Value>> {
        if self.present.contains(&key) {
            Ok(template_in(key, &self.old_bytes(key)?))
        } else {
            Ok(None)
        }
    }

    fn old_bytes(&self, key: &str) -> Result<Vec<u8>> {
        match self.set_aside.get(key) {
            Some(text) => Ok(text.clone().into_bytes()),
            None => self.destination.read(key),
        }
    }

    fn address(&self, key: &str) -> String {
        printable(&self.destination.address_of(key))
    }

    /// Fails if loaders would open a pipeline, or some of `others`, in place of the new weights.
    fn check_not_hidden(&self, others: &[&str]) -> Result<()> {
        let has_stem = |key: &str, stems: &[&str]| {
            Weights::of(key)
                .is_some_and(|it| stems.contains(&it.set.split('.').next().unwrap_or_default()))
        };
        let is_found = |key: &&str| has_stem(key, &MODEL_STEMS) || has_stem(key, &[ADAPTER_STEM]);
        let are_overlooked =
            self.new.keys().any(|it| needs_config(it)) && !self.new.keys().any(is_found);
        let preferred = others.iter().find(|key| are_overlooked && has_stem(key, &MODEL_STEMS));
        let is_pipeline = self.new.keys().any(|key| is_of_pipeline(key));
        let pipeline = self.present.iter().find(|key| is_of_pipeline(key) && !is_pipeline);
        let Some(key) = pipeline.or(preferred) else { return Ok(()) };
        Err(Error::invalid(format!(
            "{} would stay, and loaders would open that model",
            self.address(key)
        ))
        .with_hint("remove it first, choose a new folder, or give a file as the output"))
    }

    fn stays_the_same(&self, key: &str) -> Result<bool> {
        let Some(new) = self.new.get(key) else { return Ok(false) };
        let new = new.read_vec(0, new.len())?;
        let old = self.old_bytes(key)?;
        let parse = |bytes: &[u8]| serde_json::from_str::<Value>(&json::decode(bytes).ok()?).ok();
        Ok(old == new || parse(&old).is_some_and(|old| Some(old) == parse(&new)))
    }
}

fn may_hold_template(key: &str) -> bool {
    is_template(key) || [SETTINGS, PROCESSOR].contains(&split(key).1)
}

fn is_further(key: &str) -> bool {
    split(key).0.ends_with(MORE_TEMPLATES)
}

/// The chat template in such a file.
fn template_in(key: &str, bytes: &[u8]) -> Option<Value> {
    if Path::new(key).extension().is_some_and(|it| it == "json") {
        return Config::parse(bytes).ok()?.get("chat_template").ok()?;
    }
    Some(String::from_utf8_lossy(bytes).into())
}
