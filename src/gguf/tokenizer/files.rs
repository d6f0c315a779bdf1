//! Reading the files that transformers saves a tokenizer as.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::structure::{self, Structure};
use crate::checkpoint::Checkpoint;
use crate::error::{Defect, Error, Result};
use crate::format::config::Config;
use crate::format::gguf_values::Texts;
use crate::format::json;
use crate::format::tokenizer_files::{GENERATION, MORE_TEMPLATES, SETTINGS, VOCABULARY};

/// The model's folder.
pub(crate) struct Files<'a> {
    /// Gives a file's bytes, if it is there.
    pub read: &'a dyn Fn(&str) -> Result<Option<Vec<u8>>>,
    /// The paths of the further chat templates.
    pub templates: Vec<String>,
}

impl Files<'_> {
    /// What `make` finds in the checkpoint's companions in `folder`.
    pub fn with<T>(
        checkpoint: &Checkpoint,
        folder: &Path,
        make: impl FnOnce(&Files<'_>) -> Result<T>,
    ) -> Result<T> {
        let read = |name: &str| {
            let Some(file) = checkpoint.companion(&folder.join(name))? else { return Ok(None) };
            json::check_length(file.len()).map_err(|it| it.about(name))?;
            let mut bytes = vec![0; file.len() as usize];
            file.read_long(0, &mut bytes).map(|()| Some(bytes))
        };
        let paths = checkpoint.companions.entries.iter();
        let templates = paths.filter_map(|it| it.relative.strip_prefix(folder).ok()).filter(|it| {
            it.starts_with(MORE_TEMPLATES) && it.extension().is_some_and(|it| it == "jinja")
        });
        let templates = templates.map(|it| it.to_string_lossy().into_owned()).collect();
        make(&Files { read: &read, templates })
    }

    pub(super) fn text<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, Defect>,
    ) -> Result<Option<T>> {
        let Some(bytes) = (self.read)(name)? else { return Ok(None) };
        json::decode(&bytes).and_then(|text| parse(&text)).map(Some).map_err(|it| it.about(name))
    }

    fn parsed<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.text(name, |text| json::parse(text))
    }

    /// Null if it is not there.
    pub(super) fn settings(&self, name: &str) -> Result<Json> {
        Ok(self
            .text(name, |text| Config::parse(text.as_bytes()))?
            .map_or(Json::Null, |it| it.to_value()))
    }
}

#[derive(Clone, Deserialize)]
pub(super) struct AddedToken {
    #[serde(default)]
    id: u64,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub rstrip: bool,
    /// Whether only `tokenizer.json` has it.
    #[serde(skip)]
    pub is_only_listed: bool,
}

/// A vocabulary with its merges, and how text reaches those.
pub(super) struct Merging {
    pub ids: HashMap<String, u64>,
    /// Each is its two parts, with a space between.
    pub merges: Texts,
    pub structure: Structure,
}

pub(super) struct Saved<'a> {
    /// The model's config.
    pub config: &'a Json,
    /// The tokenizer's own.
    pub settings: Json,
    pub added: BTreeMap<u64, AddedToken>,
    pub merging: Option<Merging>,
    /// `None` if there is no `tokenizer.json`.
    pub post_processor: Option<Json>,
    pub generation: Json,
}

#[derive(Deserialize)]
struct Whole<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<Vec<&'a RawValue>>,
    #[serde(default)]
    ignore_merges: bool,
    #[serde(default)]
    byte_fallback: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

impl Whole<'_> {
    fn merging(&self) -> Result<Merging, Defect> {
        let Model { kind, vocab, merges, ignore_merges, byte_fallback, .. } = &self.model;
        let merges = merges.as_ref().filter(|_| kind.as_deref().is_none_or(|it| it == "BPE"));
        let merges = merges.ok_or_else(|| structure::unknown("model", &kind.as_deref().into()))?;
        let marks = [&self.model.continuing_subword_prefix, &self.model.end_of_word_suffix];
        if let Some(mark) = marks.into_iter().flatten().find(|it| !it.is_empty()) {
            return Err(structure::unknown("mark for parts of words", &mark.as_str().into()));
        }
        let structure =
            Structure::of(&self.normalizer, &self.pre_tokenizer, *ignore_merges, *byte_fallback)?;
        let mut all = Texts::default();
        for merge in merges.iter().map(|it| it.get()) {
            if merge.starts_with('"') {
                all.push(&json::parse::<String>(merge)?);
            } else {
                all.push(
                    &json::parse::<[String; 2]>(merge)?.map(|it| it.replace(' ', "Ġ")).join(" "),
                );
            }
        }
        Ok(Merging { ids: json::parse(vocab.get())?, merges: all, structure })
    }
}

impl<'a> Saved<'a> {
    pub fn read(files: &Files<'_>, config: &'a Json) -> Result<Self> {
        let mut both = [files.settings("special_tokens_map.json")?, files.settings(SETTINGS)?];
        // Beside settings of the older kind, transformers goes by the map.
        if both[1]["added_tokens_decoder"].is_null() {
            both.reverse();
        }
        let settings =
            Json::Object(both.iter().filter_map(Json::as_object).flat_map(Clone::clone).collect());
        let whole = files.text(VOCABULARY, |text| {
            let whole: Whole<'_> = json::parse(text)?;
            Ok((whole.merging()?, whole.added_tokens, whole.post_processor))
        })?;
        let (merging, listed, post_processor) = match whole {
            Some((merging, listed, post_processor)) => {
                (Some(merging), listed, Some(post_processor))
            }
            None => (from_older_files(files, &settings, config)?, Vec::new(), None),
        };
        let mut added = BTreeMap::new();
        added.extend(
            listed.into_iter().map(|it| (it.id, AddedToken { is_only_listed: true, ..it })),
        );
        for (content, id) in
            files.parsed::<HashMap<String, u64>>("added_tokens.json")?.unwrap_or_default()
        {
            added.entry(id).or_insert(AddedToken {
                id,
                content,
                special: false,
                rstrip: false,
                is_only_listed: false,
            });
        }
        let decoder = serde_json::from_value::<Option<BTreeMap<u64, AddedToken>>>(
            settings["added_tokens_decoder"].clone(),
        );
        added.extend(
            decoder
                .map_err(|cause| {
                    Error::invalid(format!("{SETTINGS} has a faulty added_tokens_decoder: {cause}"))
                })?
                .unwrap_or_default(),
        );
        let generation = files.settings(GENERATION)?;
        Ok(Self { config, settings, added, merging, post_processor, generation })
    }

    pub fn is_byte_level(&self) -> bool {
        self.merging.as_ref().is_some_and(|it| matches!(it.structure, Structure::ByteLevel { .. }))
    }

    /// The text of a special token, such as `bos_token`.
    pub fn special(&self, key: &str) -> Option<&str> {
        self.settings[key].as_str().or_else(|| self.settings[key]["content"].as_str())
    }
}

/// `vocab.json` and `merges.txt`, for which only the tokenizer's class says how text is split.
fn from_older_files(files: &Files<'_>, settings: &Json, config: &Json) -> Result<Option<Merging>> {
    let Some(ids) = files.parsed("vocab.json")? else { return Ok(None) };
    let class = settings["tokenizer_class"].as_str().or(config["model_type"].as_str());
    let structure =
        Structure::of_class(class.unwrap_or_default(), settings["add_prefix_space"] == true);
    let structure = structure.map_err(|it| it.about(SETTINGS))?;
    let merges = files.text("merges.txt", |text| {
        let mut merges = Texts::default();
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        lines.for_each(|line| merges.push(line));
        Ok(merges)
    })?;
    Ok(merges.map(|merges| Merging { ids, merges, structure }))
}
