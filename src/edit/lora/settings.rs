//! An adapter's settings: PEFT's `adapter_config.json`, or what diffusers keeps in the metadata.

use std::path::Path;

use fancy_regex::Regex;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys;
use crate::checkpoint::Checkpoint;
use crate::error::{Defect, Error, Result, quoted};
use crate::format::json;
use crate::format::weights_name::{ADAPTER_CONFIG, ADAPTER_STEM};

const METADATA_KEY: &str = "lora_adapter_metadata";
/// Each makes an adapter mean something else than a product that is added to a weight.
const VARIANTS: [&str; 8] = [
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
];
/// The values of `init_lora_weights` that leave the base as it is.
const HARMLESS_STARTS: [&str; 4] = ["gaussian", "eva", "orthogonal", "mica"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    r: Option<u64>,
    lora_alpha: Option<f64>,
    rank_pattern: Option<IndexMap<String, u64>>,
    alpha_pattern: Option<IndexMap<String, f64>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    fan_in_fan_out: Option<bool>,
    ensure_weight_tying: Option<bool>,
    modules_to_save: Option<Vec<String>>,
}

pub(super) struct Settings {
    stored: Stored,
    ranks: Vec<(Regex, u64)>,
    alphas: Vec<(Regex, f64)>,
}

/// For a kind of adapter or an option that safetfs does not have.
pub(super) fn unknown(what: &str) -> Error {
    Error::invalid(format!("it uses {what}, which safetfs cannot merge"))
        .with_hint("merge it with the library that made it")
}

impl Settings {
    /// Those of each component, or all under the empty name.
    pub fn of(adapter: &Checkpoint) -> Result<IndexMap<String, Self>> {
        let mut found: IndexMap<String, Map<String, Value>> = IndexMap::new();
        // A config in a folder of many adapters is not about all of them.
        let is_of_peft = adapter.names().any(keys::is_of_peft)
            || adapter.layout.components.iter().any(|each| each.naming().stem == ADAPTER_STEM);
        if is_of_peft && let Some(config) = adapter.config(Path::new(ADAPTER_CONFIG))? {
            found.insert(String::new(), config.whole().map_err(|it| it.about(ADAPTER_CONFIG))?);
        } else if let Some((_, text)) = adapter.metadata().find(|(key, _)| *key == METADATA_KEY) {
            let all: Map<_, _> = json::parse(text).map_err(|defect| defect.about(METADATA_KEY))?;
            for (key, value) in all {
                let (component, key) = key.rsplit_once('.').unwrap_or(("", &key));
                found.entry(component.into()).or_default().insert(key.into(), value);
            }
        }
        found.into_iter().map(|(name, all)| Ok((name, Self::parse(&all.into())?))).collect()
    }

    fn parse(all: &Value) -> Result<Self> {
        if let Some(kind) = all["peft_type"].as_str().filter(|it| !it.eq_ignore_ascii_case("lora"))
        {
            return Err(unknown(&format!("the peft_type {}", quoted(kind))));
        }
        let is_set = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            _ => true,
        };
        if let Some(variant) = VARIANTS.iter().find(|&&key| is_set(&all[key])) {
            return Err(unknown(variant));
        }
        if let Some(start) = all["init_lora_weights"].as_str()
            && !HARMLESS_STARTS.iter().any(|known| known.eq_ignore_ascii_case(start))
        {
            return Err(unknown(&format!("init_lora_weights = {}", quoted(start))).with_hint(
                "it was trained on a changed base; save it as a plain LoRA, with PEFT's \
                 path_initial_model_for_weight_conversion",
            ));
        }
        let stored = Stored::deserialize(all).map_err(|cause| {
            Defect::new(format!("cannot be understood: {cause}")).about("its config")
        })?;
        let ranks = patterns(stored.rank_pattern.as_ref())?;
        Ok(Self { ranks, alphas: patterns(stored.alpha_pattern.as_ref())?, stored })
    }

    /// What the product of a module's two factors is multiplied by.
    pub fn scale(&self, module: &str, rank: u64) -> Result<f64> {
        let expected = first_match(&self.ranks, module).or(self.stored.r).unwrap_or(rank);
        if expected != rank {
            let module = quoted(module);
            let message = format!("{module} has rank {rank}, and its config says {expected}");
            return Err(Error::invalid(message).with_hint("is the config that of another adapter?"));
        }
        let alpha = first_match(&self.alphas, module).or(self.stored.lora_alpha);
        let alpha = alpha.ok_or_else(|| Error::invalid("its config has no lora_alpha"))?;
        let rank = rank as f64;
        Ok(alpha / if self.stored.use_rslora == Some(true) { rank.sqrt() } else { rank })
    }

    pub fn uses_dora(&self) -> bool {
        self.stored.use_dora == Some(true)
    }

    pub fn is_transposing(&self) -> bool {
        self.stored.fan_in_fan_out == Some(true)
    }

    pub fn keeps_ties(&self) -> bool {
        self.stored.ensure_weight_tying == Some(true)
    }

    /// Whether a tensor is in a module that was trained whole.
    pub fn saves(&self, path: &str) -> bool {
        let mut modules = self.stored.modules_to_save.iter().flatten();
        modules.any(|module| path.contains(&format!("{module}.")))
    }
}

fn patterns<T: Copy>(stored: Option<&IndexMap<String, T>>) -> Result<Vec<(Regex, T)>> {
    let compiled = stored.into_iter().flatten().map(|(key, &value)| {
        let regex = Regex::new(&format!(r"^(.*\.)?({key})$")).map_err(|cause| {
            Error::invalid(format!("its config has the faulty pattern {}: {cause}", quoted(key)))
        })?;
        Ok((regex, value))
    });
    compiled.collect()
}

fn first_match<T: Copy>(patterns: &[(Regex, T)], module: &str) -> Option<T> {
    let found = patterns.iter().find(|(regex, _)| regex.is_match(module).unwrap_or(false));
    found.map(|(_, value)| *value)
}
