//! Where transformers takes each setting of a model's rotary embeddings from.
//!
//! It has stored them in several places over time, and silently prefers one where there are two.

use serde_json::Value;

use super::architecture::{TEXT_CONFIG, inner_type};
use super::table::{self, ModelType};

pub(crate) const BASE: &str = "rope_theta";
pub(crate) const KIND: &str = "rope_type";
pub(crate) const FACTOR: &str = "factor";
pub(crate) const PARTIAL: &str = "partial_rotary_factor";
pub(crate) const SCALING: &str = "rope_scaling";
pub(crate) const PARAMETERS: &str = "rope_parameters";
/// In the families of `BY_LAYER`, `rope_scaling` is laid over these.
const FULL: &str = "rope_parameters.full_attention";
/// The one setting whose outer key can be preferred.
pub(crate) const ORIGINAL: &str = "original_max_position_embeddings";
/// The kinds of layer that see the whole context.
const WIDE_LAYERS: [&str; 3] = ["compress", "full_attention", "hybrid"];
const NEOX_BASE: &str = "rotary_emb_base";
/// The keys beside those objects, each with its name within them.
const OUTER: [(&str, &str); 8] = [
    (BASE, BASE),
    (NEOX_BASE, BASE),
    ("rope_local_base_freq", BASE),
    ("global_rope_theta", BASE),
    ("local_rope_theta", BASE),
    (PARTIAL, PARTIAL),
    ("rotary_pct", PARTIAL),
    (ORIGINAL, ORIGINAL),
];
/// Where a config may have its language model's.
const NESTED: [&str; 3] = [TEXT_CONFIG, "thinker_config.text_config.", "decoder."];
/// The families that have settings by kind of layer even in a config without `rope_parameters`.
/// Most others that have them there fail with `rope_scaling`, so none is taken to read it.
const BY_LAYER: [&str; 5] = ["gemma3", "modernbert", "olmo3", "step3p", "t5gemma2"];
/// Outer keys for which a family has names of its own.
const RENAMED: [(&str, &str); 3] =
    [("gpt_neox", BASE), ("gpt_neox", PARTIAL), ("modernbert", BASE)];

pub(crate) struct Setting<'a> {
    pub path: String,
    /// Its name within `rope_parameters`.
    pub key: &'a str,
    pub value: &'a Value,
    pub is_read: bool,
}

pub(crate) struct Rope<'a> {
    /// The language model's config, and the start of its keys' paths.
    pub config: &'a Value,
    pub prefix: String,
    pub settings: Vec<Setting<'a>>,
}

impl<'a> Rope<'a> {
    /// Of the config in `whole` whose keys begin with `start`.
    pub fn of(whole: &'a Value, start: &str) -> Self {
        let at = |prefix: &str| prefix.split_terminator('.').fold(whole, |it, key| &it[key]);
        let settings_at = |prefix: &str| -> Vec<_> {
            let found = settings_in(at(prefix)).into_iter();
            found.map(|it| Setting { path: format!("{prefix}{}", it.path), ..it }).collect()
        };
        let mut nested = NESTED.iter().map(|it| format!("{start}{it}"));
        let prefix = nested.find(|it| at(it).is_object()).unwrap_or_else(|| start.to_owned());
        let mut settings = settings_at(&prefix);
        if prefix != start {
            let outer = settings_at(start).into_iter();
            settings.extend(outer.map(|it| Setting { is_read: false, ..it }));
        }
        Self { config: at(&prefix), prefix, settings }
    }

    /// If only the models inside this one have rotary embeddings, the paths of their configs.
    pub fn holders(&self) -> Option<Vec<String>> {
        let has_settings = |start: &String| {
            let inner = Rope::of(self.config, start);
            inner.prefix == *start && inner.settings.iter().any(|it| it.is_read)
        };
        let path = |start: String| format!("{}{}", self.prefix, start.trim_end_matches('.'));
        is_only_outer(self.config).then(|| {
            config_starts(self.config).into_iter().filter(has_settings).map(path).collect()
        })
    }

    /// The settings that its class has in place of those that the config lacks, by their paths.
    pub fn class_settings(&self) -> &'static [String] {
        class_settings(self.config)
    }

    pub fn is_by_layer(&self) -> bool {
        is_by_layer(self.config)
    }

    /// Whether all its layers share their settings, in its file and once it is loaded.
    pub fn is_flat(&self) -> bool {
        !self.is_by_layer() && !type_of(self.config).is_some_and(|it| it.is_rope_by_layer)
    }

    /// Whether the class's own scaling applies, since the config gives none.
    pub fn has_default_scaling(&self) -> bool {
        type_of(self.config).is_some_and(|it| it.is_rope_scaled) && !has_object(self.config)
    }

    /// The places that `key` is taken from. Kinds of layer can each have one.
    pub fn read(&self, key: &str) -> Vec<&Setting<'a>> {
        self.settings.iter().filter(|it| it.is_read && it.key == key).collect()
    }

    /// What the layers that see the whole context take from within an object.
    pub fn of_full_attention(&self) -> impl Iterator<Item = &Setting<'a>> {
        self.settings.iter().filter(|it| {
            let object = it.path.strip_prefix(&self.prefix).and_then(|path| path.rsplit_once('.'));
            it.is_read
                && object.is_some_and(|(name, _)| [SCALING, PARAMETERS, FULL].contains(&name))
        })
    }

    pub fn takes_scaling(&self) -> bool {
        takes_scaling(self.config)
    }

    /// The path of the object in which this config would stretch its positions.
    pub fn scaling_place(&self) -> String {
        let parameters = &self.config[PARAMETERS];
        let kinds = members(parameters).filter(|(_, it)| it.is_object()).map(|(kind, _)| kind);
        let widest = kinds.min_by_key(|kind| !WIDE_LAYERS.contains(&kind.as_str()));
        let is_old = has_members(&self.config[SCALING]) || !has_members(parameters);
        match widest {
            _ if is_old && self.takes_scaling() => format!("{}{SCALING}", self.prefix),
            Some(kind) => format!("{}{PARAMETERS}.{kind}", self.prefix),
            None if self.is_by_layer() => format!("{}{FULL}", self.prefix),
            None => format!("{}{PARAMETERS}", self.prefix),
        }
    }

    /// The path of the key that would give the context that was trained.
    pub fn original_path(&self) -> String {
        if prefers_outer_original(self.config) {
            format!("{}{ORIGINAL}", self.prefix)
        } else {
            format!("{}.{ORIGINAL}", self.scaling_place())
        }
    }
}

/// Gives each inner config the type that a loader takes it for.
pub(crate) fn name_inner_types(config: &mut Value) {
    let Some(own) = type_of(config) else { return };
    for (key, default) in &own.inner_types {
        let name = inner_type(config, Some(own), key).unwrap_or(default).to_owned();
        let Some(inner) = config.get_mut(key).filter(|it| it.is_object()) else { continue };
        inner["model_type"] = name.into();
        name_inner_types(inner);
    }
}

/// How the keys begin of this config, and of each model's config inside it.
pub(crate) fn config_starts(config: &Value) -> Vec<String> {
    let mut starts = vec![String::new()];
    for (key, inner) in members(config).filter(|(_, it)| it.is_object()) {
        let is_model = inner["model_type"].is_string();
        let found = config_starts(inner).into_iter().filter(|it| is_model || !it.is_empty());
        starts.extend(found.map(|it| format!("{key}.{it}")));
    }
    starts
}

/// Whether this `rope_type` stretches positions.
pub(crate) fn is_scaled(kind: &Value) -> bool {
    kind != "default" && kind != "mrope"
}

fn settings_in(config: &Value) -> Vec<Setting<'_>> {
    let (scaling, parameters) = (&config[SCALING], &config[PARAMETERS]);
    let is_by_layer = is_by_layer(config);
    let lays_over = lays_over(config);
    let mut groups = vec![(SCALING.to_owned(), scaling), (PARAMETERS.to_owned(), parameters)];
    groups.extend(members(parameters).map(|(kind, it)| (format!("{PARAMETERS}.{kind}"), it)));
    let mut all = Vec::new();
    for (name, group) in groups {
        let is_laid_over = lays_over && name == SCALING;
        // What it is laid over always has a `rope_type`, which wins over the older `type`.
        let other =
            if is_laid_over { parameters["full_attention"].get(KIND) } else { group.get("type") };
        let kind = group.get(KIND).or(other);
        for (key, value) in members(group).filter(|(_, value)| !value.is_object()) {
            let is_hidden = match name.as_str() {
                PARAMETERS => is_by_layer || has_members(scaling) || ignores(config, PARAMETERS),
                FULL => lays_over && scaling.get(key).is_some(),
                SCALING => !takes_scaling(config),
                _ => false,
            };
            let is_idle = match key.as_str() {
                "type" => is_laid_over || group.get(KIND).is_some(),
                FACTOR => !kind.is_some_and(is_scaled) && value != 1.0,
                ORIGINAL => prefers_outer_original(config),
                _ => false,
            };
            let path = format!("{name}.{key}");
            let key = if key == "type" { KIND } else { key };
            all.push(Setting { path, key, value, is_read: !is_hidden && !is_idle });
        }
    }
    let inner: Vec<_> = all.iter().filter(|it| it.is_read).map(|it| it.key).collect();
    for (name, key) in OUTER.into_iter().filter(|(name, _)| !config[name].is_null()) {
        let is_renamed =
            has_own_name(config, name) || (name == BASE && !config[NEOX_BASE].is_null());
        let is_passed_over = is_renamed
            || (name == ORIGINAL && is_by_layer)
            || (name == BASE && !class_settings(config).is_empty());
        let is_lacking = |(_, kind): (_, &Value)| kind.is_object() && kind.get(key).is_none();
        let is_read =
            !is_passed_over && (!inner.contains(&key) || members(parameters).any(is_lacking));
        all.push(Setting { path: name.into(), key, value: &config[name], is_read });
    }
    if is_only_outer(config) {
        for it in &mut all {
            it.is_read = false;
        }
    }
    all
}

/// Whether each kind of layer has its own settings, as in Gemma 3.
fn is_by_layer(config: &Value) -> bool {
    lays_over(config) || members(&config[PARAMETERS]).any(|(_, it)| it.is_object())
}

fn takes_scaling(config: &Value) -> bool {
    !ignores(config, SCALING) && (lays_over(config) || !is_by_layer(config))
}

/// Phi-3 has a default for the outer key.
fn prefers_outer_original(config: &Value) -> bool {
    !is_by_layer(config) && (!config[ORIGINAL].is_null() || is_of(config, "phi3"))
}

fn lays_over(config: &Value) -> bool {
    BY_LAYER.iter().any(|family| is_of(config, family))
        && !(is_of(config, "step3p") && has_members(&config[PARAMETERS]))
}

/// Whether the config is of a model whose rotary embeddings all belong to the models inside it.
fn is_only_outer(config: &Value) -> bool {
    [BASE, SCALING, PARAMETERS].iter().all(|key| ignores(config, key))
}

fn class_settings(config: &Value) -> &'static [String] {
    let is_left = !has_object(config) && !has_own_name(config, BASE);
    type_of(config).filter(|_| is_left).map_or(&[], |it| &it.class_rope)
}

fn has_object(config: &Value) -> bool {
    has_members(&config[SCALING]) || !config[PARAMETERS].is_null()
}

fn has_own_name(config: &Value, key: &str) -> bool {
    RENAMED.iter().any(|(family, it)| *it == key && is_of(config, family))
}

fn ignores(config: &Value, key: &str) -> bool {
    type_of(config).is_some_and(|it| it.ignored_rope.iter().any(|it| it == key))
}

fn type_of(config: &Value) -> Option<&'static ModelType> {
    config["model_type"].as_str().and_then(table::entry)
}

fn is_of(config: &Value, family: &str) -> bool {
    config["model_type"].as_str().is_some_and(|it| it.starts_with(family))
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
}

fn has_members(object: &Value) -> bool {
    members(object).next().is_some()
}
