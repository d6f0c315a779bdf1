//! Replacing a model's linear layers by quantized ones, in a scheme for safetensors files.

mod choice;
mod fused;
mod left;
mod limits;

use std::sync::Arc;

use self::choice::Chooser;
use super::builder::Builder;
use super::dequantize::is_quantized;
use super::experts::{self, ExpertForm};
use super::filter::NameFilter;
use super::findings::Findings;
use super::{config, gguf, llama4};
use crate::checkpoint::{Checkpoint, QuantizedLayer};
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::gguf::Mix;
use crate::model::{Model, Part, Ties, conv1d};
use crate::quantized::{ENCODERS, Encoder, Loader, Plain, method_of};
use crate::text::{nearest, quoted};

/// What `--quantize` can name.
#[derive(Clone, Copy)]
pub(super) enum Scheme {
    Safetensors(&'static Encoder),
    Gguf(Mix),
}

impl Scheme {
    pub fn parse(name: &str) -> Result<Self> {
        let all = ENCODERS.iter().map(Self::Safetensors).chain(Mix::ALL.map(Self::Gguf));
        let plain = |name: &str| name.to_lowercase().replace(['_', '-'], "");
        all.clone().find(|it| plain(&it.name()) == plain(name)).ok_or_else(|| {
            let names: Vec<_> = all.map(Self::name).collect();
            let (own, of_gguf) = names.split_at(ENCODERS.len());
            let [own, of_gguf] = [own, of_gguf].map(|names| names.join(", "));
            Error::usage(format!("there is no type {} to quantize to", quoted(name)))
                .with_nearest(&nearest(&name.to_lowercase(), names.iter().map(String::as_str)))
                .and_hint(&format!("safetensors files take {own}; a GGUF takes {of_gguf}"))
        })
    }

    pub fn name(self) -> String {
        match self {
            Self::Safetensors(encoder) => encoder.name.into(),
            Self::Gguf(mix) => mix.name.to_lowercase(),
        }
    }

    pub fn apply(
        self,
        base: &Arc<Checkpoint>,
        filter: &NameFilter,
        findings: &mut Findings,
    ) -> Result<Arc<Checkpoint>> {
        match self {
            Self::Safetensors(encoder) => apply(base, encoder, filter, findings),
            Self::Gguf(mix) if *filter == NameFilter::default() => {
                gguf::quantize(base, mix, findings)
            }
            Self::Gguf(mix) => {
                Err(Error::usage(format!("{} decides the type of each tensor itself", mix.name))
                    .with_hint("leave out --only and --except"))
            }
        }
    }
}

fn apply(
    base: &Arc<Checkpoint>,
    encoder: &Encoder,
    filter: &NameFilter,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let base = &with_layers_for_experts(base, encoder, findings)?;
    let model = Model::of(base)?;
    let part = &model.parts[0];
    let ties = Ties::of(&model);
    Error::all(filter.mistakes(&base.names().chain(ties.aliases())))?;
    let config = base.config(&part.component.config_path()).ok().flatten();
    let has_conv1d = config.as_ref().and_then(conv1d::has_conv1d) == Some(true);
    let choice = Chooser { part, ties: &ties, encoder, filter, has_conv1d }.choose(findings)?;

    let mut builder = Builder::new(base);
    let needs_config = encoder.loader != Loader::Comfy;
    let mut layers = Vec::new();
    for modules in &choice.sets {
        let names: Vec<_> = modules.iter().map(|module| format!("{module}.weight")).collect();
        let weights = modules.iter().zip(&names).map(|(module, name)| {
            let tensor = &base.tensors[name];
            let is_transposed = has_conv1d && conv1d::is_named_as_conv1d(module);
            (&**name, if is_transposed { tensor.transposed() } else { tensor.clone() })
        });
        for ((module, name), plain) in
            modules.iter().zip(&names).zip(Plain::fused(weights.collect()))
        {
            let steps = base.tensors[name].steps();
            let tensors = (encoder.encode)(&plain).into_iter();
            let tensors: Vec<_> =
                tensors.map(|(leaf, it)| (leaf, it.edited_after(steps))).collect();
            let named = tensors.iter().map(|(leaf, it)| (format!("{module}.{leaf}"), it.clone()));
            builder.replace(&[name], named.collect());
            layers.push(QuantizedLayer {
                tensors,
                loss: plain.loss,
                needs_config,
                unloadable: None,
            });
        }
    }
    let mut quantized = builder.finish(findings);
    let unloadable = limits::why_unloadable(part, &quantized, encoder.loader).map(Arc::new);
    let layers =
        layers.into_iter().map(|it| QuantizedLayer { unloadable: unloadable.clone(), ..it });
    Arc::make_mut(&mut quantized.history.quantized).extend(layers);
    if needs_config {
        let left = left::modules(part, &ties, &choice, encoder.loader)?;
        let dtype = config::main_dtype(part).filter(|it| it.fits_f32()).unwrap_or(Dtype::F32);
        let settings = format!("{:#}", (encoder.settings)(&left, dtype)).replace('\n', "\n  ");
        config::change(&mut quantized, part.component, |it| {
            it.set("quantization_config", &settings);
        })?;
    }
    Ok(quantized.into())
}

/// The only part of a model that can be quantized in this scheme.
fn plain_part<'a>(model: &'a Model<'a>, encoder: &Encoder) -> Result<&'a Part<'a>> {
    let base = model.checkpoint;
    let refusal = |message: &str, hint| Err(Error::invalid(message).with_hint(hint));
    let [part] = &model.parts[..] else {
        return refusal("a pipeline has several models", "quantize one of its components");
    };
    if is_quantized(base) || method_of(base, part.component).is_ok_and(|it| it.is_some()) {
        let hint =
            "start from the unquantized model; or give --dequantize bf16 first, and lose more";
        return refusal("the model is quantized already", hint);
    }
    if encoder.loader == Loader::Comfy {
        return Ok(part);
    }
    if base.is_gguf() {
        return refusal("the tensors have GGUF's names", "give --like MODEL first");
    }
    if let Some(error) = &part.config_error {
        return Err(error.clone());
    }
    if part.setting("model_type").is_none() || !part.prefix.is_empty() || base.origin.lacks_shards()
    {
        let message =
            format!("{} needs a whole model of transformers, with its config.json", encoder.name);
        return refusal(
            &message,
            "give the model's folder; for a diffusion model, choose fp8-comfy",
        );
    }
    Ok(part)
}

/// Gives each expert linear layers of its own, where the scheme's loader wants those.
fn with_layers_for_experts(
    base: &Arc<Checkpoint>,
    encoder: &Encoder,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let model = Model::of(base)?;
    let part = plain_part(&model, encoder)?;
    let architecture = &part.architecture;
    let mut stacks = base.tensors().filter(|(_, it)| it.shape().len() == 3);
    let can_split = stacks
        .any(|(name, _)| architecture.expert_names(&architecture.loaded_name(name)).is_some());
    match encoder.loader {
        Loader::CompressedTensors | Loader::Bitsandbytes if llama4::is_llama4(part) => {
            let mut builder = Builder::new(base);
            llama4::unstack(base, &mut builder)?;
            Ok(builder.finish(findings).into())
        }
        Loader::CompressedTensors | Loader::Fp8 if can_split => {
            experts::apply(base, ExpertForm::Split, findings)
        }
        _ => Ok(base.clone()),
    }
}
