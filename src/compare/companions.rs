//! How the companions of two folders differ.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::checkpoint::{CONFIG, Checkpoint, Companion};
use crate::error::Result;
use crate::format::tokenizer_files::TEMPLATES;
use crate::gguf::tokenizer::{Files, templates_by_name};
use crate::model::files::{described_folder, is_of_tokenizer, is_template};
use crate::source::is_weights;
use crate::storage::name_of;
use crate::text::{NameList, some_of};

/// The configs that decide what a model computes. They are compared by key.
const CONFIGS: [&str; 3] = [CONFIG, "generation_config.json", "adapter_config.json"];
/// The keys that only say how a config came to be.
const BOOKKEEPING: &[&str] = &[
    "_attn_implementation_autoset",
    "_commit_hash",
    "_diffusers_version",
    "_from_model_config",
    "_name_or_path",
    "base_model_name_or_path",
    "peft_version",
    "transformers_version",
    "unsloth_version",
];
const TEMPLATE: &str = "chat_template";

/// A key's two values. `None` if a side lacks it.
#[derive(Serialize)]
pub(crate) struct Setting {
    pub old: Option<Value>,
    pub new: Option<Value>,
}

#[derive(Default, Serialize)]
pub(crate) struct Differences {
    /// By file, and then by dotted key. The chat templates are under `chat_template`, by name.
    pub configs: BTreeMap<String, BTreeMap<String, Setting>>,
    /// The companions with weights that differ, or that only one side has.
    pub companion_weights: Vec<String>,
    pub warnings: Vec<String>,
}

impl Differences {
    /// Only two folders have companions to compare.
    pub fn of(old: &Checkpoint, new: &Checkpoint) -> Result<Self> {
        let mut found = Self::default();
        if old.companions.are_listed && new.companions.are_listed {
            found.add_files(old, new)?;
        }
        for side in [old, new].into_iter().filter(|side| !side.companions.other_weights.is_empty())
        {
            let names = some_of(&side.companions.other_weights);
            let folder = side.origin.folder.iter();
            found.warnings.extend(
                folder.map(|at| format!("other weights in {at} were not compared: {names}")),
            );
        }
        found.warnings.dedup();
        Ok(found)
    }

    pub fn is_empty(&self) -> bool {
        self.configs.is_empty() && self.companion_weights.is_empty()
    }

    fn add_files(&mut self, old: &Checkpoint, new: &Checkpoint) -> Result<()> {
        let files = [old, new].map(files_of);
        let mut others = NameList::default();
        let mut tokenizers = BTreeMap::<_, Vec<_>>::new();
        let is_of_model = |path: &Path| {
            let folders = old.origin.layout.components.iter().map(|it| &*it.name);
            folders.chain([""]).any(|folder| path.parent() == Some(Path::new(folder)))
        };
        for &path in files[0].keys().chain(files[1].keys()).collect::<BTreeSet<_>>() {
            let both = files[0].get(path).zip(files[1].get(path));
            let is_same = both.map_or(Ok(false), |(old, new)| have_same_bytes(old, new));
            let name = name_of(path);
            let label = path.to_string_lossy();
            match is_same {
                Ok(true) => {}
                _ if is_weights(&name) => {
                    is_same.map(|_| self.companion_weights.push(label.into()))?;
                }
                // Elsewhere, a file of such a name may be anything.
                _ if CONFIGS.contains(&&*name)
                    && (is_of_model(path)
                        || [old, new].iter().all(|it| keys_of(it, path).is_ok())) =>
                {
                    self.add_settings(&label, [keys_of(old, path)?, keys_of(new, path)?]);
                }
                _ => {
                    let is_template = is_template(&label);
                    if let Some(folder) =
                        described_folder(&label).filter(|_| is_of_tokenizer(&label))
                    {
                        let files = tokenizers.entry(folder.to_owned()).or_default();
                        files.extend(is_template.then_some(path));
                    }
                    if !is_template {
                        others.push(&label);
                    }
                }
            }
        }
        for (folder, differing) in tokenizers {
            let both = [templates(old, &folder)?, templates(new, &folder)?];
            // A template that a tokenizer does not take may still be a processor's.
            let is_unread = |path: &&Path| {
                both[0] == both[1]
                    && (path.ends_with(TEMPLATES[1])
                        || files.iter().all(|it| it.contains_key(path)))
            };
            for path in differing.into_iter().filter(is_unread) {
                others.push(&path.to_string_lossy());
            }
            self.add_settings(&Path::new(&folder).join(TEMPLATE).to_string_lossy(), both);
        }
        if !others.is_empty() {
            self.warnings.push(format!("companion files differ, or cannot be read: {others}"));
        }
        Ok(())
    }

    fn add_settings(&mut self, file: &str, [old, new]: [Map<String, Value>; 2]) {
        let is_same = |key: &&String| match (old.get(*key), new.get(*key)) {
            (Some(Value::Number(old)), Some(Value::Number(new))) => old.as_f64() == new.as_f64(),
            (old, new) => old == new,
        };
        for key in old.keys().chain(new.keys()).filter(|key| !is_same(key)) {
            let setting = Setting { old: old.get(key).cloned(), new: new.get(key).cloned() };
            self.configs.entry(file.to_owned()).or_default().insert(key.clone(), setting);
        }
    }
}

/// A config's values by their dotted keys.
fn keys_of(checkpoint: &Checkpoint, path: &Path) -> Result<Map<String, Value>> {
    let config =
        checkpoint.companions.get(path).map(|_| checkpoint.config(path)).transpose()?.flatten();
    let mut waiting = Vec::from_iter(config.map(|it| (String::new(), it.to_value())));
    let mut values = Map::new();
    while let Some((prefix, Value::Object(members))) = waiting.pop() {
        for (key, mut value) in
            members.into_iter().filter(|(key, _)| !BOOKKEEPING.contains(&&**key))
        {
            let key = prefix.clone() + if key == "torch_dtype" { "dtype" } else { &key };
            // PEFT saves a set, in any order.
            if let Some(modules) = value.as_array_mut().filter(|_| key == "target_modules") {
                modules.sort_by_key(Value::to_string);
            }
            if value.is_object() {
                waiting.push((key + ".", value));
            } else {
                values.insert(key, value);
            }
        }
    }
    Ok(values)
}

/// The chat templates of the tokenizer in `folder`, by name.
fn templates(checkpoint: &Checkpoint, folder: &str) -> Result<Map<String, Value>> {
    let found = Files::with(checkpoint, Path::new(folder), templates_by_name)?;
    Ok(found.into_iter().map(|(name, text)| (name, text.into())).collect())
}

fn files_of(checkpoint: &Checkpoint) -> BTreeMap<&Path, &Companion> {
    let files = checkpoint.companions.entries.iter().filter(|each| each.content.is_some());
    files.map(|each| (&*each.relative, each)).collect()
}

fn have_same_bytes(old: &Companion, new: &Companion) -> Result<bool> {
    let (Some(old), Some(new)) = (old.reopen()?, new.reopen()?) else { return Ok(false) };
    old.has_same_bytes(&*new)
}
