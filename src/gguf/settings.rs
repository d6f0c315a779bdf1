//! The config of a language model, with the defaults that transformers gives it.

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::model::TEXT_CONFIG;

/// The largest size, which keeps the products of two well within a `u64`.
const LARGEST: u64 = 1 << 28;

pub(super) struct Settings(Value);

impl Settings {
    /// `spellings` are pairs of a usual key, and what this architecture may call it.
    pub fn of(config: &Value, defaults: &Value, spellings: &[(&str, &str)]) -> Self {
        let sources = [defaults, config, &config[TEXT_CONFIG.trim_end_matches('.')]];
        let mut all = Map::new();
        all.extend(
            sources
                .into_iter()
                .filter_map(Value::as_object)
                .flatten()
                .map(|(key, value)| (key.clone(), value.clone())),
        );
        for &(usual, own) in spellings {
            if let Some(value) = all.get(own).filter(|it| !it.is_null()).cloned() {
                all.insert(usual.into(), value);
            }
        }
        Self(all.into())
    }

    /// Null if it is missing.
    pub fn get(&self, key: &str) -> &Value {
        &self.0[key]
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.0[key] == true
    }

    pub fn size(&self, key: &str) -> Result<u64> {
        size_in(&self.0, key)
    }

    pub fn size_or(&self, key: &str, usual: u64) -> Result<u64> {
        if self.0[key].is_null() { Ok(usual) } else { self.size(key) }
    }

    pub fn number(&self, key: &str) -> Result<f64> {
        number_in(&self.0, key)
    }
}

pub(super) fn size_in(object: &Value, key: &str) -> Result<u64> {
    let whole = object[key].as_f64().filter(|it| it.fract() == 0.0).map(|it| it as u64);
    whole.filter(|it| (1..=LARGEST).contains(it)).ok_or_else(|| lacking(key, "a size"))
}

pub(super) fn number_in(object: &Value, key: &str) -> Result<f64> {
    object[key]
        .as_f64()
        .filter(|it| (*it as f32).is_finite())
        .ok_or_else(|| lacking(key, "a number"))
}

pub(super) fn lacking(key: &str, what: &str) -> Error {
    Error::invalid(format!("the config does not give {what} as {key}"))
        .with_hint("give it with --set-config")
}
