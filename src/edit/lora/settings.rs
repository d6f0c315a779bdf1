//! An adapter's settings: PEFT's `adapter_config.json`, or what diffusers keeps in the metadata.

use std::path::Path;

use fancy_regex::Regex;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys;
use crate::checkpoint::Checkpoint;
use crate::error::{Defect, Error, Result};
use crate::format::config::Config;
use crate::format::json;
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::text::quoted;

const METADATA_KEY: &str = "lora_adapter_metadata";
/// The settings that can be keys of the metadata.
const FLAT_KEYS: [&str; 5] = ["alpha_pattern", "lora_alpha", "r", "rank_pattern", "use_rslora"];
/// The PEFT options that make an adapter something other than a product added to a weight.
const VARIANTS: [&str; 6] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
];
/// The values of `init_lora_weights` that leave the base as it is.
const HARMLESS_STARTS: [&str; 4] = ["gaussian", "eva", "orthogonal", "mica"];

pub(super) struct Settings {
    pub uses_dora: bool,
    pub is_transposing: bool,
    pub keeps_ties: bool,
    is_rank_stabilised: bool,
    /// Ranks by module pattern. The first match wins.
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
    modules_to_save: Vec<String>,
    target_parameters: Vec<String>,
    token_indices: Option<TokenIndices>,
    /// mlx-lm gives the scale itself, and no alpha.
    fixed_scale: Option<f64>,
    /// PEFT's `task_type`, and the class that was trained, which it records if there is no task.
    pub task: Option<String>,
    pub class: Option<String>,
}

/// The rows that `trainable_token_indices` trains: of the embedding, or by module.
#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIndices {
    Embedding(Vec<u64>),
    ByModule(IndexMap<String, Vec<u64>>),
}

/// The error for a kind of adapter or an option that safetfs does not support.
pub(super) fn unknown(what: &str) -> Error {
    Error::invalid(format!("it uses {what}, which safetfs cannot merge"))
        .with_hint("merge it with the library that made it")
}

impl Settings {
    /// Reads the adapter's settings by component. The empty name holds those for all components.
    pub fn of(adapter: &Checkpoint) -> Result<IndexMap<String, Self>> {
        // A config in a folder of many adapters is not about all of them.
        if (is_of_peft(adapter) || adapter.names().any(keys::is_of_mlx))
            && let Some(config) = adapter.config(Path::new(ADAPTER_CONFIG))?
        {
            return Ok([(String::new(), Self::parse(&config, ADAPTER_CONFIG)?)].into());
        }
        let mut found: IndexMap<String, Map<String, Value>> = IndexMap::new();
        if let Some((_, text)) = adapter.metadata().find(|(key, _)| *key == METADATA_KEY) {
            let all: Map<_, _> = json::parse(text).map_err(|defect| defect.about(METADATA_KEY))?;
            for (key, value) in all {
                let (component, key) = split(&key);
                found.entry(component.into()).or_default().insert(key.into(), value);
            }
        }
        // Some trainers give each setting a key of its own.
        let is_flat =
            found.is_empty() && adapter.metadata().any(|(key, _)| split(key).1 == "lora_alpha");
        for (key, text) in
            adapter.metadata().filter(|(key, _)| is_flat && FLAT_KEYS.contains(&split(key).1))
        {
            let (component, key) = split(key);
            let value = json::parse(
                &text.replace("True", "true").replace("False", "false").replace('\'', "\""),
            );
            found
                .entry(component.into())
                .or_default()
                .insert(key.into(), value.map_err(|it| it.about(key))?);
        }
        let parsed = found.into_iter().map(|(name, all)| {
            let config = Config::parse(Value::from(all).to_string().as_bytes());
            Ok((name, Self::parse(&config.map_err(|it| it.about(METADATA_KEY))?, METADATA_KEY)?))
        });
        parsed.collect()
    }

    fn parse(config: &Config, name: &str) -> Result<Self> {
        check_is_plain(config)?;
        let read = || {
            let flag = |key| config.get(key).map(Option::unwrap_or_default);
            let whole = config.to_value();
            let fixed_scale = whole["lora_parameters"]["scale"].as_f64();
            Ok::<_, Defect>(Self {
                uses_dora: flag("use_dora")?,
                is_transposing: flag("fan_in_fan_out")?,
                keeps_ties: flag("ensure_weight_tying")? || fixed_scale.is_some(),
                is_rank_stabilised: flag("use_rslora")?,
                ranks: by_pattern(config, "rank_pattern", "r")?,
                alphas: by_pattern(config, "alpha_pattern", "lora_alpha")?,
                modules_to_save: config.get("modules_to_save")?.unwrap_or_default(),
                target_parameters: config.get("target_parameters")?.unwrap_or_default(),
                token_indices: config.get("trainable_token_indices")?,
                fixed_scale,
                task: config.get("task_type")?,
                class: whole["auto_mapping"]["base_model_class"].as_str().map(str::to_owned),
            })
        };
        read().map_err(|defect| defect.with_hint("correct that setting").about(name))
    }

    /// Those of an adapter of which only `lora_alpha` is known.
    pub fn of_alpha(alpha: f64) -> Result<Self> {
        let config = Config::parse(serde_json::json!({"lora_alpha": alpha}).to_string().as_bytes());
        Self::parse(&config.map_err(|it| it.about("--alpha"))?, "--alpha")
    }

    pub fn rank(&self, module: &str) -> Option<u64> {
        first_match(&self.ranks, module).map(|rank| rank as u64).filter(|&rank| rank > 0)
    }

    /// The names that `target_parameters` would pick in a module, if it had them.
    pub fn parameters_in(&self, module: &str) -> impl Iterator<Item = String> {
        self.target_parameters.iter().filter_map(move |target| {
            let name = format!("{module}.{}", split(target).1);
            is_ending(&name, target).then_some(name)
        })
    }

    pub fn token_indices(&self, module: &str) -> Option<&[u64]> {
        match self.token_indices.as_ref()? {
            TokenIndices::Embedding(indices) => Some(indices),
            TokenIndices::ByModule(all) => {
                all.iter().find(|(name, _)| module.ends_with(*name)).map(|(_, it)| &**it)
            }
        }
    }

    /// What the product of a module's two factors is multiplied by.
    pub fn scale(&self, module: &str, rank: u64) -> Result<f64> {
        if let Some(scale) = self.fixed_scale {
            return Ok(scale);
        }
        if let Some(expected) = self.rank(module).filter(|&it| it != rank) {
            let module = quoted(module);
            let message = format!("{module} has rank {rank}, and its config says {expected}");
            return Err(Error::invalid(message).with_hint("is the config that of another adapter?"));
        }
        let alpha = first_match(&self.alphas, module);
        let alpha = alpha.ok_or_else(|| {
            Error::invalid("its config has no lora_alpha")
                .with_hint("add the one that it was trained with")
        })?;
        Ok(alpha / if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 })
    }

    /// Whether a tensor is in a module that was trained whole.
    pub fn saves(&self, path: &str) -> bool {
        self.modules_to_save.iter().any(|module| path.contains(&format!("{module}.")))
    }
}

/// A dotted name's last part, after what comes before it.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn is_ending(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether an adapter is in PEFT's format, and so should have its scale in a config beside it.
pub(super) fn is_of_peft(adapter: &Checkpoint) -> bool {
    adapter.names().any(keys::is_of_peft) || adapter.origin.layout.is_adapter()
}

fn check_is_plain(config: &Config) -> Result<()> {
    let text = |key| config.get::<String>(key).ok().flatten();
    if let Some(kind) = text("peft_type").filter(|kind| !kind.eq_ignore_ascii_case("lora")) {
        return Err(unknown(&format!("the peft_type {}", quoted(&kind))));
    }
    let is_set = |key: &&str| match config.get(key) {
        Ok(None | Some(Value::Bool(false))) => false,
        Ok(Some(Value::Array(items))) => !items.is_empty(),
        _ => true,
    };
    if let Some(variant) = VARIANTS.into_iter().find(is_set) {
        return Err(unknown(variant));
    }
    if let Some(start) = text("init_lora_weights")
        && !HARMLESS_STARTS.iter().any(|known| known.eq_ignore_ascii_case(&start))
    {
        return Err(unknown(&format!("init_lora_weights = {}", quoted(&start))).with_hint(
            "it was trained on a changed base; save it as a plain LoRA, with PEFT's \
             path_initial_model_for_weight_conversion",
        ));
    }
    Ok(())
}

/// Compiles the per-module overrides under the key `patterns`, then a catch-all for the key
/// `usual`.
fn by_pattern(config: &Config, patterns: &str, usual: &str) -> Result<Vec<(Regex, f64)>, Defect> {
    let special: IndexMap<String, f64> = config.get(patterns)?.unwrap_or_default();
    let all = special.into_iter().chain(config.get(usual)?.map(|number| (".*".into(), number)));
    let compiled = all.map(|(key, number)| {
        let regex = Regex::new(&format!(r"^(.*\.)?({key})$"));
        let faulty =
            |cause| Defect::new(format!("has the faulty pattern {}: {cause}", quoted(&key)));
        Ok((regex.map_err(faulty)?, number))
    });
    compiled.collect()
}

fn first_match(patterns: &[(Regex, f64)], module: &str) -> Option<f64> {
    let found = patterns.iter().find(|(regex, _)| regex.is_match(module).unwrap_or(false));
    found.map(|(_, number)| *number)
}
