//! Rotary position embeddings, and the ways in which models stretch them.

use std::f32::consts::TAU;

use serde_json::{Map, Value as Json};

use super::decoder::{SLIDING, Sizes};
use crate::error::{Error, Result};
use crate::gguf::description::{Description, Difference};
use crate::gguf::settings::{Settings, lacking, number_in, size_in};
use crate::model::rope::{self, BASE, FACTOR, KIND, ORIGINAL, PARAMETERS, PARTIAL, SCALING};

pub(super) const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";

/// The parameters of the layers with full attention.
pub(super) struct Rope(Json);

impl Rope {
    /// Also sets the base of the frequencies.
    pub fn of(model: &mut Description) -> Result<Self> {
        check_one_meaning(&model.settings)?;
        let config = model.settings.as_config(model.family.model_types[0]);
        let places = rope::Rope::of(&config, "");
        if places.is_by_layer() && !places.takes_scaling() {
            return Err(Error::invalid(
                "the config has rotary settings for a kind of layer, but this model's layers share theirs",
            )
            .with_hint("put the settings directly in rope_parameters"));
        }
        let outer = [BASE, PARTIAL].into_iter().chain((!places.is_by_layer()).then_some(ORIGINAL));
        let outer = outer.map(|key| (key, &config[key]));
        let inner = places.of_full_attention().map(|it| (it.key, it.value));
        let all: Map<_, _> =
            outer.chain(inner).map(|(key, value)| (key.to_owned(), value.clone())).collect();
        let rope = Self(all.into());
        model.set("rope.freq_base", rope.number(BASE)? as f32);
        Ok(rope)
    }

    pub fn kind(&self) -> &str {
        self.0[KIND].as_str().unwrap_or("default")
    }

    pub fn get(&self, key: &str) -> &Json {
        &self.0[key]
    }

    fn number(&self, key: &str) -> Result<f64> {
        number_in(&self.0, key)
    }

    pub fn original_context(&self, sizes: Sizes) -> Result<u64> {
        if self.0[ORIGINAL].is_null() { Ok(sizes.context) } else { size_in(&self.0, ORIGINAL) }
    }

    /// How many of a head's values it rotates.
    pub fn rotated(&self, sizes: Sizes) -> u64 {
        (sizes.head as f64 * self.0[PARTIAL].as_f64().unwrap_or(1.0)) as u64
    }

    /// Sets the keys of the kinds that llama.cpp has for every architecture.
    pub fn scale(&self, model: &mut Description, sizes: Sizes) -> Result<()> {
        match self.kind() {
            // A dynamic one changes nothing within the context that was trained.
            "default" | "dynamic" => return Ok(()),
            "linear" | "yarn" => {}
            other => {
                model.note_difference(format!(
                    "it has no rope_type {} for this architecture",
                    Json::from(other)
                ));
                return Ok(());
            }
        }
        let factor = self.number(FACTOR)?;
        model.set("rope.scaling.type", self.kind());
        model.set("rope.scaling.factor", factor as f32);
        if self.kind() == "linear" {
            return Ok(());
        }
        model.set_size(ORIGINAL_CONTEXT, self.original_context(sizes)?)?;
        if let Some(truncates) = self.0["truncate"].as_bool() {
            model.set("rope.scaling.yarn_truncate", truncates);
            if !truncates && !model.has_exact_yarn {
                model.note_difference("it takes YaRN's truncate to be true");
            }
        }
        let usual = [
            ("beta_fast", 32.0),
            ("beta_slow", 1.0),
            ("attention_factor", 0.1 * factor.ln() + 1.0),
        ];
        for (key, usual) in usual {
            let Some(given) = self.0[key].as_f64() else { continue };
            if (given - usual).abs() > 1e-4 {
                let text = format!("it takes YaRN's {key} to be {usual}, and not {given}");
                let key = format!("rope.scaling.yarn_{}", key.replace("attention", "attn"));
                model.differences.push(Difference { text, recorded_as: Some((key, given)) });
            } else if key.starts_with("beta") {
                model.set(&format!("rope.scaling.yarn_{key}"), given as f32);
            }
        }
        if self.0["mscale_all_dim"].as_f64().is_some_and(|it| it != 0.0) {
            model.note_difference("it has no mscale_all_dim for this architecture");
        }
        Ok(())
    }

    /// What Llama 3 divides each frequency by.
    pub fn factors_of_llama3(&self, sizes: Sizes) -> Result<Vec<f32>> {
        let [base, factor, low, high] =
            [BASE, FACTOR, "low_freq_factor", "high_freq_factor"].map(|key| self.number(key));
        let (base, factor, low, high) = (base?, factor? as f32, low? as f32, high? as f32);
        let context = self.original_context(sizes)? as f32;
        let of_pair = |pair: u64| {
            // Each step is rounded as torch rounds it.
            let power =
                f64::from(base as f32).powf(((2 * pair) as f32 / sizes.head as f32).into()) as f32;
            let wavelength = power.recip().recip() * TAU;
            let smooth = (wavelength.recip() * context - low) / (high - low);
            match wavelength {
                short if short < context / high => 1.0,
                long if long > context / low => factor,
                _ => ((1.0 - smooth) / factor + smooth).recip(),
            }
        };
        Ok((0..sizes.head.min(1 << 16) / 2).map(of_pair).collect())
    }

    /// One of `LongRoPE`'s lists of factors.
    pub fn factors(&self, key: &str, sizes: Sizes) -> Result<Vec<f32>> {
        let count = self.rotated(sizes) / 2;
        let list = serde_json::from_value::<Vec<f32>>(self.0[key].clone()).ok();
        list.filter(|it| it.len() as u64 == count)
            .ok_or_else(|| lacking(key, &format!("{count} numbers")))
    }
}

fn check_one_meaning(settings: &Settings) -> Result<()> {
    let parameters = settings.get(PARAMETERS);
    let objects = [settings.get(SCALING), parameters, &parameters["full_attention"]];
    // transformers takes null for false, though the default is true.
    if objects.iter().any(|it| it.get("truncate").is_some_and(Json::is_null)) {
        return Err(lacking("YaRN's truncate", "true or false"));
    }
    let hidden = parameters[BASE].as_f64();
    let scaling = settings.get(SCALING);
    let is_replaced = scaling.as_object().is_some_and(|it| !it.is_empty());
    let taken = scaling[BASE].as_f64().or(settings.get(BASE).as_f64());
    if is_replaced && hidden.is_some() && hidden != taken {
        return Err(Error::invalid(
            "the config has both rope_scaling and rope_parameters, which give different bases",
        )
        .with_hint("move its settings into rope_parameters, and --unset-config rope_scaling"));
    }
    Ok(())
}

/// Sets the base of the frequencies in the layers that have a window, where llama.cpp never scales.
pub(super) fn set_sliding_base(model: &mut Description) -> Result<()> {
    let own = model.settings.get(PARAMETERS)[SLIDING].clone();
    if own[KIND].as_str().is_some_and(|kind| kind != "default") {
        model.note_difference("it does not scale the positions of layers that have a window");
    }
    let base = number_in(&own, BASE).or_else(|_| model.settings.number("rope_local_base_freq"))?;
    model.set("rope.freq_base_swa", base as f32);
    Ok(())
}
