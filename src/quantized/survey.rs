//! Going through a checkpoint, and accounting for every tensor that looks quantized.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use super::part::{ComponentView, unknown};
use super::scales::{KV_CACHE_SCALES, OF_ACTIVATIONS, Scales};
use super::schemes;
use super::unscaled::unscaled_fp8;
use super::weight::{Dequantized, Pieces, Scheme, leaf_of};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::storage::map_overlapping;
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::text::{NameList, counted, quoted};

/// The most distinct dequantization errors that are reported. A model's are usually all alike.
const EXPLAINED: usize = 3;
/// Tensor names that affect a weight in a quantized model, even with no codes beside them. AWQ
/// stores `scales` with an activation function, and divides by it.
const OF_WEIGHTS: [&str; 4] = ["scales", "weight_scale", "weight_scale_inv", "pre_quant_scale"];

#[derive(Default)]
pub(crate) struct Survey {
    /// The dequantized weights, keyed by the name of the tensor that holds the codes.
    pub weights: IndexMap<String, Dequantized>,
    /// The other tensors that only the quantized model has, such as scales.
    pub consumed: HashSet<String>,
    /// The schemes that configs name.
    pub methods: IndexSet<String>,
    /// The quantization settings of each component, as canonical JSON.
    pub settings: Vec<String>,
    /// FP8 tensors that were saved with no scale.
    pub unscaled: NameList,
    /// The errors that keep parts of the checkpoint from being dequantized.
    pub mistakes: Vec<Error>,
}

impl Survey {
    /// Surveys a checkpoint. It reads only the configs, and the few tensors that describe others.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let mut survey = Self::default();
        let scales = Scales::of(checkpoint);
        // Most checkpoints are plain, and their configs need not be fetched.
        if checkpoint.tensors().any(|(name, tensor)| is_suspect(&scales, name, tensor)) {
            for component in &checkpoint.origin.layout.components {
                let part = ComponentView::of(checkpoint, component);
                if let Err(error) = part.and_then(|part| survey.add(&part, &scales)) {
                    survey.mistakes.push(error);
                }
            }
            survey.add_unscaled(checkpoint, &scales);
        }
        if survey.mistakes.is_empty() && checkpoint.is_edited() {
            survey.check_nothing_is_parted(checkpoint);
        }
        if survey.mistakes.is_empty() {
            survey.check_nothing_is_left(checkpoint, &scales);
        }
        survey
    }

    /// The names of the schemes in use, such as "GPTQ, 4 bits". An unreadable scheme has the name
    /// from its config.
    pub fn schemes(&self) -> Vec<&str> {
        let known: IndexSet<_> = self.weights.values().map(|weight| &*weight.scheme).collect();
        let named = self.methods.iter().map(String::as_str).filter(|_| known.is_empty());
        named.chain(known.iter().copied()).collect()
    }

    /// The parameter count of the dequantized model.
    pub fn parameters(&self, checkpoint: &Checkpoint) -> u64 {
        let kept = checkpoint.tensors().filter(|(name, _)| !self.consumed.contains(*name));
        let counts = kept.map(|(name, tensor)| {
            self.weights.get(name).map_or(tensor.elements(), |weight| weight.values.count())
        });
        counts.fold(0, u64::saturating_add)
    }

    fn add(&mut self, part: &ComponentView<'_>, scales: &Scales<'_>) -> Result<()> {
        if !part.tensors().any(|(name, tensor)| is_suspect(scales, name, tensor)) {
            return Ok(());
        }
        self.methods.extend(part.method.clone());
        self.settings.push(part.settings_text());
        let applies = |scheme: &&Scheme| match &part.method {
            Some(method) => scheme.method == method,
            None => !scheme.needs_config,
        };
        let schemes: Vec<_> = schemes::ALL.iter().filter(applies).collect();
        if let (Some(method), []) = (&part.method, &schemes[..]) {
            return Err(unknown(&format!("the scheme {}", quoted(method))));
        }
        let coded = part.tensors().filter_map(|(name, codes)| {
            let scheme = schemes.iter().find(|scheme| (scheme.has_codes)(part, name, codes))?;
            Some((name, codes, scheme))
        });
        let coded: Vec<_> = coded.collect();
        let are_remote = coded.first().is_some_and(|(_, codes, _)| codes.content.is_fetched());
        let found = map_overlapping(&coded, are_remote, |&(name, codes, scheme)| {
            let mut pieces = Pieces { part, name, codes, taken: Vec::new() };
            let plain = pieces.take(name).and_then(|_| (scheme.plain)(&mut pieces));
            Ok(plain.and_then(|plain| with_free_name(plain, &pieces)).map(|it| (it, pieces.taken)))
        })?;
        let mut failures = 0;
        let mut causes = HashSet::new();
        for (&(name, ..), found) in coded.iter().zip(found) {
            match found {
                Ok((plain, taken)) => {
                    self.consumed.extend(taken.into_iter().filter(|other| other != name));
                    self.weights.insert(name.to_owned(), plain);
                }
                Err(error) if causes.len() < EXPLAINED && causes.insert(error.to_string()) => {
                    self.mistakes.push(error.during(format!("cannot dequantize {}", quoted(name))));
                }
                Err(error) => failures += usize::from(!causes.contains(&error.to_string())),
            }
        }
        if failures > 0 {
            let more = counted(failures, "more weight");
            self.mistakes.push(Error::invalid(format!("{more} cannot be dequantized")));
        }
        self.add_unused(part, scales);
        Ok(())
    }

    /// Marks as spent the tensors that only a quantized model uses, though no weight depends on
    /// them, such as activation and KV cache scales.
    fn add_unused(&mut self, part: &ComponentView<'_>, scales: &Scales<'_>) {
        let has_cache_scheme = part.settings["kv_cache_scheme"].is_object();
        let is_unused = |&(name, tensor): &(&str, &Tensor)| {
            let leaf = leaf_of(name);
            // Some plain models have a learnt vector called `k_scale`.
            let is_of_cache = if has_cache_scheme {
                KV_CACHE_SCALES.contains(&&*leaf.replace("zero_point", "scale"))
            } else {
                KV_CACHE_SCALES.contains(&leaf) && part.method.is_some() && tensor.elements() == 1
            };
            let is_of_activations = OF_ACTIVATIONS.iter().any(|ending| leaf.ends_with(ending));
            // `scaled_fp8` is ComfyUI's marker tensor. Mistral has `qscale_act` for its cache too.
            is_of_cache
                || (is_of_activations && scales.is_scale(name))
                || ["scaled_fp8", "qscale_act"].contains(&leaf)
        };
        self.consumed.extend(part.tensors().filter(is_unused).map(|(name, _)| name.to_owned()));
    }

    fn add_unscaled(&mut self, checkpoint: &Checkpoint, scales: &Scales<'_>) {
        let unscaled = unscaled_fp8(checkpoint, scales);
        for (name, tensor) in checkpoint.tensors().filter(|(name, _)| unscaled.contains(name)) {
            if !self.accounts_for(name) {
                let plain = Dequantized::new(name, Formula::of(tensor), "FP8 with no scale");
                self.weights.insert(name.to_owned(), plain);
                self.unscaled.push(name);
            }
        }
    }

    fn accounts_for(&self, name: &str) -> bool {
        self.weights.contains_key(name) || self.consumed.contains(name)
    }

    /// Reports codes or scales that an edit separated from the rest of their weight. Alone, they
    /// can look like ordinary tensors.
    fn check_nothing_is_parted(&mut self, checkpoint: &Checkpoint) {
        let opened = checkpoint.opened();
        let before = Self::of(opened);
        let parted = checkpoint.tensors().filter(|&(name, tensor)| {
            let old_name = checkpoint.name_when_opened(name);
            let is_as_it_was = |old: &Tensor| old.is_same_as(tensor);
            before.accounts_for(old_name)
                && !self.accounts_for(name)
                && (before.consumed.contains(old_name) || is_as_it_was(&opened.tensors[old_name]))
        });
        let parted: NameList = parted.map(|(name, _)| name).collect();
        if !parted.is_empty() {
            let message =
                format!("an edit has parted these from the rest of their weights: {parted}");
            let hint = "dequantize before you select or rename";
            self.mistakes.push(Error::invalid(message).with_hint(hint));
        }
    }

    fn check_nothing_is_left(&mut self, checkpoint: &Checkpoint, scales: &Scales<'_>) {
        let left = checkpoint.tensors().filter(|(name, _)| !self.accounts_for(name));
        let is_stray = |name| !self.weights.is_empty() && OF_WEIGHTS.contains(&leaf_of(name));
        let left =
            left.filter(|&(name, tensor)| is_suspect(scales, name, tensor) || is_stray(name));
        let left: NameList = left.map(|(name, _)| name).collect();
        if left.is_empty() {
            return;
        }
        let hint = if self.methods.is_empty() {
            "give the whole model's folder, whose config.json names the scheme"
        } else {
            "dequantize it with the library that made it"
        };
        let message = format!("some tensors look quantized, and no known scheme has them: {left}");
        self.mistakes.push(Error::invalid(message).with_hint(hint));
    }
}

/// Whether a tensor looks quantized. GGUF block types are left out, since they need no survey.
fn is_suspect(scales: &Scales<'_>, name: &str, tensor: &Tensor) -> bool {
    let dtype = tensor.dtype();
    let is_matrix = tensor.shape().len() > 1;
    let is_named_as_weight = || ["weight", "qweight", "weight_packed"].contains(&leaf_of(name));
    let is_coded = dtype.is_integer() && dtype != Dtype::Bool && is_matrix && is_named_as_weight();
    !dtype.is_block() && (is_coded || scales.is_quantized(name, dtype))
}

fn with_free_name(plain: Dequantized, pieces: &Pieces<'_>) -> Result<Dequantized> {
    if plain.name != pieces.name && pieces.part.has(&plain.name) {
        return Err(Error::invalid(format!("there already is a {}", quoted(&plain.name)))
            .with_hint("drop one of the two"));
    }
    Ok(plain)
}
