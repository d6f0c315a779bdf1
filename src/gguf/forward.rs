//! Giving a model of transformers GGUF's names and layouts.

use std::collections::HashSet;

use super::description::{Description, EMBEDDING, Head, OUTPUT};
use super::layout::Entry;
use super::mix::must_be_f32;
use super::mxfp4;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::model::{LoadedNames, Model, Ties, is_generated};
use crate::quantized::{Scales, Survey};
use crate::tensor::{Tensor, content};
use crate::text::{NameList, quoted};

/// What becomes of one tensor of the loaded model.
pub(crate) struct Translated {
    /// The stored tensors that it is made from.
    pub inputs: Vec<String>,
    /// The tensor as transformers has it, unless it is quantized.
    pub loaded: Option<Tensor>,
    pub outputs: Vec<(String, Tensor)>,
}

/// Also gives the tensors that are left out, as no part of the language model.
pub(crate) fn tensors(
    model: &Model<'_>,
    description: &Description,
) -> Result<(Vec<Translated>, NameList)> {
    let checkpoint = model.checkpoint;
    let ties = Ties::of(model);
    let finder = Finder {
        names: LoadedNames::of(model, &ties),
        ties: &ties,
        scales: Scales::of(checkpoint),
    };
    let mut found = Vec::new();
    let mut lacking = NameList::default();
    let mut used = HashSet::new();
    for entry in &description.entries {
        let Some(translated) = finder.translate(entry)? else {
            lacking.push(&entry.name);
            continue;
        };
        used.extend(translated.inputs.iter().cloned());
        found.push(translated);
    }
    let (mut strays, mut outside) = (NameList::default(), NameList::default());
    for name in checkpoint.names().chain(checkpoint.unsupported.keys().map(String::as_str)) {
        let key = model.parts[0].architecture.key(name);
        if description.outside.iter().any(|start| key.starts_with(start)) {
            outside.push(name);
        } else if !used.contains(name)
            && !is_generated(checkpoint, name)
            && !ties.aliases().any(|it| it == name)
        {
            strays.push(name);
        }
    }
    check_complete(model, &lacking, &strays)?;
    leave_out_tied_head(&mut found, description, &ties)?;
    Ok((found, outside))
}

fn check_complete(model: &Model<'_>, lacking: &NameList, strays: &NameList) -> Result<()> {
    if lacking.is_empty() && strays.is_empty() {
        return Ok(());
    }
    let has_mxfp4 = model.checkpoint.names().any(|name| name.ends_with(mxfp4::ENDINGS[0]));
    if let Some(scheme) = Survey::of(model.checkpoint).schemes().first().filter(|_| !has_mxfp4) {
        return Err(quantized(&format!("the model ({scheme})")));
    }
    let lacking = (!lacking.is_empty()).then(|| {
        Error::not_found(format!("llama.cpp needs tensors that the model lacks: {lacking}"))
            .with_hint("give the whole model; for other names, add --like MODEL")
    });
    let strays = (!strays.is_empty()).then(|| {
        Error::invalid(format!("GGUF has no name for {strays}"))
            .with_hint("llama.cpp would not use them: --drop them if the model is right without")
    });
    Error::all(lacking.into_iter().chain(strays).collect())
}

fn quantized(what: &str) -> Error {
    Error::invalid(format!("{what} is quantized in a way that GGUF does not have"))
        .with_hint("give --dequantize bf16 first")
}

/// A head that is only another name for the embedding is not stored, where llama.cpp can do without.
fn leave_out_tied_head(
    found: &mut Vec<Translated>,
    description: &Description,
    ties: &Ties<'_>,
) -> Result<()> {
    let stored =
        |name: &str| found.iter().find(|it| it.outputs[0].0 == name).map(|it| &it.inputs[0]);
    let (Some(head), Some(embedding)) = (stored(OUTPUT), stored(EMBEDDING)) else { return Ok(()) };
    let is_left_out = match description.head {
        Head::Required => false,
        Head::Optional => head == embedding,
        Head::Never if head == embedding || ties.are_tied(head, embedding)? => true,
        Head::Never => {
            let head = quoted(head);
            return Err(Error::invalid(format!(
                "llama.cpp always ties this architecture, and {head} is not tied"
            ))
            .with_hint("train it with ensure_weight_tying, or run it with transformers"));
        }
    };
    found.retain(|it| !is_left_out || it.outputs[0].0 != OUTPUT);
    Ok(())
}

struct Finder<'a> {
    names: LoadedNames<'a>,
    ties: &'a Ties<'a>,
    scales: Scales<'a>,
}

impl Finder<'_> {
    fn stored(&self, name: &str) -> Option<(&str, &Tensor)> {
        self.ties.resolve(self.names.find(name)?)
    }

    fn translate(&self, entry: &Entry) -> Result<Option<Translated>> {
        let named = |tensors: Vec<Tensor>| {
            let widened = |(name, tensor): (&String, Tensor)| {
                let is_wide = must_be_f32(name, tensor.shape());
                (name.clone(), if is_wide { tensor.cast(Dtype::F32, None) } else { tensor })
            };
            entry.names.iter().zip(tensors).map(widened).collect()
        };
        let packed = mxfp4::ENDINGS.map(|ending| self.stored(&format!("{}{ending}", entry.name)));
        if let ([Some(codes), Some(scales)], true) = (packed, entry.is_transposed_stack()) {
            let outputs = named(mxfp4::repacked(entry, codes.1, scales.1)?);
            return Ok(Some(Translated {
                inputs: vec![codes.0.into(), scales.0.into()],
                loaded: None,
                outputs,
            }));
        }
        let Some((inputs, loaded)) = self.loaded(entry)? else { return Ok(None) };
        Ok(Some(Translated {
            inputs,
            outputs: named(entry.forward(&loaded)?),
            loaded: Some(loaded),
        }))
    }

    /// An entry's tensor, after the names of those that it is stored as.
    fn loaded(&self, entry: &Entry) -> Result<Option<(Vec<String>, Tensor)>> {
        let checkpoint = self.names.checkpoint;
        let (inputs, tensor): (Vec<_>, _) = if let Some((name, tensor)) = self.stored(&entry.name) {
            (vec![name], Some(tensor.clone()).filter(|it| it.shape() == entry.shape))
        } else if let Some(place) = self.names.pieces_of(&entry.name) {
            (place.names().collect(), place.tensor(checkpoint, &entry.shape))
        } else {
            return Ok(None);
        };
        let first = &checkpoint.tensors[inputs[0]];
        let is_quantized = |name: &&&str| {
            let dtype = checkpoint.tensors[**name].dtype();
            !dtype.is_castable() || self.scales.is_quantized(name, dtype)
        };
        if let Some(name) = inputs.iter().find(is_quantized) {
            return Err(quantized(&quoted(name)));
        }
        let tensor = tensor.ok_or_else(|| {
            let (name, stored, shape) = (quoted(&entry.name), quoted(inputs[0]), &entry.shape);
            Error::invalid(format!(
                "by the config {name} is {shape:?}, and {stored} is {}",
                first.spec
            ))
            .with_hint("correct the config with --set-config")
        })?;
        Ok(Some((inputs.into_iter().map(str::to_owned).collect(), tensor)))
    }
}

/// The tensors that come from the config.
pub(crate) fn tables(description: &Description) -> impl Iterator<Item = (String, Tensor)> {
    description.tables.iter().map(|(name, values)| {
        let content = content::bytes(bytemuck::cast_slice::<f32, u8>(values));
        ((*name).to_owned(), Tensor { spec: Spec::new(Dtype::F32, [values.len() as u64]), content })
    })
}
