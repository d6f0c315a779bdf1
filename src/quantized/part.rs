//! A whole model or one component of a pipeline, with what its config says about quantization.

use serde_json::Value;

use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Defect, Error, Result};
use crate::format::config::{Config, SETTINGS_FILES};
use crate::model::conv1d::{self, INNER_CONFIGS};
use crate::tensor::Tensor;
use crate::text::{quoted, shown};

/// The config keys that hold quantization settings. The first is MLX's, which also writes the
/// second.
pub(crate) const CONFIG_KEYS: [&str; 3] =
    ["quantization", "quantization_config", "compression_config"];

pub(super) struct ComponentView<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The prefix of this component's tensor names.
    pub prefix: String,
    /// The scheme that its config names.
    pub method: Option<String>,
    /// The quantization settings from the config, or null if there are none.
    pub settings: Value,
    has_transposing: bool,
}

/// The scheme that a component's configs name.
pub(crate) fn method_of(checkpoint: &Checkpoint, component: &Component) -> Result<Option<String>> {
    Ok(ComponentView::of(checkpoint, component)?.method)
}

impl<'a> ComponentView<'a> {
    pub fn of(checkpoint: &'a Checkpoint, component: &Component) -> Result<Self> {
        let prefix = component.prefix();
        let settings = Value::Null;
        let mut part = Self { checkpoint, prefix, method: None, settings, has_transposing: false };
        let path = component.config_path();
        if let Some(config) = checkpoint.config(&path)? {
            part.has_transposing = conv1d::has_conv1d(&config) == Some(true);
            for config in
                INNER_CONFIGS.iter().filter_map(|key| config.inner(key)).chain([config.clone()])
            {
                part.take_settings(&config).map_err(|defect| defect.about(shown(&path)))?;
            }
        }
        for (file, method) in SETTINGS_FILES {
            let path = component.path(file.into());
            if part.method.is_none()
                && let Some(config) = checkpoint.config(&path)?
            {
                part.settings = config.whole().map_err(|defect| defect.about(shown(&path)))?;
                part.method = Some(part.settings["quant_method"].as_str().unwrap_or(method).into());
            }
        }
        Ok(part)
    }

    /// Everything read from the configs, as canonical JSON with sorted keys.
    pub fn settings_text(&self) -> String {
        let mut all = serde_json::json!([self.method, self.settings, self.has_transposing]);
        all.sort_all_objects();
        all.to_string()
    }

    fn take_settings(&mut self, config: &Config) -> Result<(), Defect> {
        for key in CONFIG_KEYS {
            let Some(settings @ Value::Object(_)) = config.get(key)? else { continue };
            let is_set = |key: &str| settings[key] == true;
            self.method = match settings["quant_method"].as_str() {
                _ if key == "quantization" && settings["bits"].is_u64() => Some("mlx".into()),
                Some(method) if method.starts_with("modelopt") => Some("modelopt".into()),
                Some(method) => Some(method.to_ascii_lowercase()),
                None if is_set("load_in_4bit") || is_set("load_in_8bit") => {
                    Some("bitsandbytes".into())
                }
                None => continue,
            };
            self.settings = settings;
            break;
        }
        Ok(())
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
        self.checkpoint.tensors().filter(|(name, _)| name.starts_with(&self.prefix))
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors.contains_key(name)
    }

    /// The module of a tensor as the config knows it, which is before any rename.
    pub fn module_in_config(&self, name: &'a str) -> &'a str {
        let name = self.checkpoint.name_when_opened(name);
        let name = name.strip_prefix(&self.prefix).unwrap_or(name);
        name.rsplit_once('.').map_or("", |(module, _)| module)
    }

    /// Whether the unquantized model stores this weight as `[inputs, outputs]`, as `Conv1D` does.
    /// Quantizers that replace such a layer store its transpose.
    pub fn is_transposing(&self, name: &'a str) -> bool {
        self.has_transposing && conv1d::is_named_as_conv1d(self.module_in_config(name))
    }

    /// Fails unless a setting is unset or is one of `known`, in any letter case.
    pub fn require(&self, key: &str, known: &[&str]) -> Result<()> {
        let value = &self.settings[key];
        let text = value.as_str().map(str::to_owned).or_else(|| Some(value.as_f64()?.to_string()));
        let text = text.unwrap_or_else(|| value.to_string());
        let is_unset = value.is_null() || value.as_object().is_some_and(serde_json::Map::is_empty);
        if is_unset || known.iter().any(|each| each.eq_ignore_ascii_case(&text)) {
            return Ok(());
        }
        Err(unknown(&format!("the setting {key} = {}", quoted(&text))))
    }
}

/// The error for a scheme or an option that safetfs does not support.
pub(super) fn unknown(what: &str) -> Error {
    Error::invalid(format!("{what} is not one that safetfs can dequantize"))
        .with_hint("dequantize it with the library that made it")
}
