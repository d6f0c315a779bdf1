//! The config of a language model, with the defaults that transformers gives it.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::{TEXT_CONFIG, TIE_SETTING, rope};

/// The largest size, which keeps the products of two well within a `u64`.
const LARGEST: u64 = 1 << 28;

pub(super) struct Settings(Value);

impl Settings {
    /// `spellings` are pairs of a usual key, and what this architecture may call it.
    pub fn of(config: &Value, defaults: &Value, spellings: &[(&str, &str)]) -> Self {
        let text = &config[TEXT_CONFIG.trim_end_matches('.')];
        let members = |object: &Value| object.as_object().cloned().unwrap_or_default();
        let mut given = members(config);
        if text.is_object() {
            // The outer model has the head, and hands nothing else on to its language model.
            given.retain(|key, _| key == TIE_SETTING);
            given.extend(members(text));
        }
        given.retain(|key, value| !(key == rope::PARAMETERS && value.is_null()));
        let mut all = members(defaults);
        all.extend(given);
        for &(usual, own) in spellings {
            if let Some(value) = all.get(own).filter(|it| !it.is_null()).cloned() {
                all.insert(usual.into(), value);
            }
        }
        Self(all.into())
    }

    /// All of them, as the config of a language model of this type.
    pub fn as_config(&self, model_type: &str) -> Value {
        let mut config = self.0.clone();
        config["model_type"] = model_type.into();
        config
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
