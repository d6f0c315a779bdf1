//! Which weights are quantized.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use super::fused::{self, experts_of};
use crate::edit::filter::NameFilter;
use crate::edit::findings::Findings;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::model::{Part, Ties, conv1d, first_number, head};
use crate::quantized::{Encoder, Loader};
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// A whole row is encoded at a time, or 128 of them.
const MOST_COLUMNS: u64 = 1 << 20;
/// Words in the path of blocks that are beside the language model.
const TOWERS: [&str; 9] =
    ["vision", "visual", "vit", "image", "audio", "speech", "projector", "connector", "merger"];
/// A file that holds a whole pipeline has its denoiser under this.
const DENOISER: &str = "model.diffusion_model.";

pub(super) struct Choice<'a> {
    /// The modules to quantize, in the sets that a loader joins.
    pub sets: Vec<Vec<&'a str>>,
    /// The loaded names of modules in which everything is left.
    pub left_whole: IndexSet<String>,
}

pub(super) struct Chooser<'a> {
    pub part: &'a Part<'a>,
    pub ties: &'a Ties<'a>,
    pub encoder: &'a Encoder,
    pub filter: &'a NameFilter,
    pub has_conv1d: bool,
}

fn weight_of(module: &str) -> String {
    format!("{module}.weight")
}

/// Whether a module's name shows it to be an embedding, a norm or a router.
fn is_no_layer(module: &str) -> bool {
    let leaf = module.rsplit('.').next().unwrap_or(module);
    let is_router =
        |it: &str| it.contains("router") || ["gate", "shared_expert_gate"].contains(&it);
    ["emb", "norm", "wpe"].iter().any(|it| leaf.contains(it))
        || head::is_embedding(&weight_of(module))
        || module.split('.').any(is_router)
}

/// The path of the repeated blocks that a module is a layer of.
fn blocks_of(module: &str) -> Option<&str> {
    // Layers for multi-token prediction have heads of their own.
    let is_head = module.ends_with("head") || module.ends_with("eh_proj");
    first_number(module).filter(|_| !is_head).map(|(blocks, _)| blocks)
}

impl<'a> Chooser<'a> {
    pub fn choose(&self, findings: &mut Findings) -> Result<Choice<'a>> {
        let checkpoint = self.part.checkpoint;
        let is_matrix = |it: &Tensor| it.shape().len() == 2 && it.dtype().is_castable();
        let matrices = checkpoint.tensors().filter(|(_, it)| is_matrix(it) && it.nbytes() > 0);
        let matrices = matrices.filter_map(|(name, _)| name.strip_suffix(".weight"));
        let layers: Vec<_> = matrices.filter(|it| !is_no_layer(it)).collect();
        let wanted = self.wanted(&layers)?;
        let mut left_whole = self.rearranged();
        let sets = match self.encoder.loader {
            Loader::Comfy => layers.iter().map(|&it| vec![it]).collect(),
            _ => fused::sets(&layers),
        };
        // All the experts of a layer are one module to a loader.
        let mut units = IndexMap::<_, Vec<_>>::new();
        for set in sets {
            units.entry(experts_of(set[0]).unwrap_or(set[0])).or_default().push(set);
        }
        let mut chosen = Vec::new();
        let mut left = IndexMap::<_, Vec<_>>::new();
        for sets in units.into_values() {
            let members = sets.concat();
            let Some(member) = members.iter().find(|it| wanted.contains(*it)) else { continue };
            if let Some(other) = members.iter().find(|it| !wanted.contains(*it)) {
                let [member, other] = [member, other].map(|it| quoted(it));
                let message = format!(
                    "loaders join {member} and {other}, so both or neither can be quantized"
                );
                return Err(
                    Error::invalid(message).with_hint("make --only and --except treat them alike")
                );
            }
            match members.iter().find_map(|it| self.obstacle(it, &left_whole)) {
                Some(reason) => left.entry(reason).or_default().extend(members),
                None => chosen.extend(sets),
            }
        }
        let is_stack = |it: &Tensor| it.shape().len() == 3 && it.dtype().is_castable();
        let stacks =
            checkpoint.tensors().filter(|(name, it)| is_stack(it) && blocks_of(name).is_some());
        for (name, _) in
            stacks.filter(|(name, _)| experts_of(name).is_some() && self.filter.includes(name))
        {
            left.entry(self.stacks_reason()).or_default().push(name);
        }
        let reasons =
            left.iter().map(|(reason, names)| format!("{reason}: {}", NameList::from_iter(names)));
        if chosen.is_empty() {
            let reasons = reasons.reduce(|all, next| format!("{all}; {next}"));
            let reasons = reasons.unwrap_or_else(|| "no repeated block has a linear layer".into());
            return Err(Error::invalid(format!("nothing can be quantized, since {reasons}"))
                .with_hint(
                    "try fp8-dynamic or nf4, which take any shape, or name layers with --only",
                ));
        }
        findings
            .warnings
            .extend(reasons.map(|it| format!("some weights stay as they are, since {it}")));
        let quantized: HashSet<_> = chosen.iter().filter_map(|set| experts_of(set[0])).collect();
        let others = checkpoint
            .names()
            .filter(|it| experts_of(it).is_some_and(|it| !quantized.contains(it)));
        left_whole.extend(others.filter_map(|it| Some(experts_of(&self.loaded(it))?.to_owned())));
        Ok(Choice { sets: chosen, left_whole })
    }

    /// The layers that the filter asks for, or else those of the main blocks.
    fn wanted(&self, layers: &[&'a str]) -> Result<HashSet<&'a str>> {
        for glob in &self.filter.only {
            if !layers.iter().any(|it| glob.matches(&weight_of(it))) {
                let glob = quoted(&String::from(glob.clone()));
                return Err(Error::invalid(format!("{glob} matches no weight of a linear layer"))
                    .with_hint(
                        "embeddings, routers, norms and stacked experts cannot be quantized",
                    ));
            }
        }
        let mut wanted = layers.to_vec();
        if self.filter.only.is_empty() {
            wanted.retain(|it| blocks_of(it).is_some());
            let is_in_tower = |module: &str| {
                let mut words = blocks_of(module).unwrap_or_default().split(['.', '_']);
                words.any(|word| TOWERS.contains(&word))
            };
            if wanted.iter().any(|it| it.starts_with(DENOISER)) {
                wanted.retain(|it| it.starts_with(DENOISER));
            } else if !wanted.iter().all(|it| is_in_tower(it)) {
                wanted.retain(|it| !is_in_tower(it));
            }
        }
        Ok(wanted.into_iter().filter(|it| self.filter.includes(&weight_of(it))).collect())
    }

    /// About what a tensor is called once it is loaded, though an expert keeps its number.
    fn loaded(&self, name: &str) -> String {
        let architecture = &self.part.architecture;
        let loaded = architecture.loaded_name(name);
        let joined = architecture.piece(&loaded).filter(|it| it.expert.is_none());
        let prefix =
            if architecture.is_in_base_model(&loaded) { &*architecture.prefix } else { "" };
        let joined = joined.map(|it| format!("{prefix}{}", it.whole));
        joined
            .or_else(|| architecture.converted_name(&loaded))
            .unwrap_or_else(|| loaded.into_owned())
    }

    /// The modules around the matrices that transformers joins, splits or reorders as it loads them.
    /// Of quantized weights, it does that only for experts.
    fn rearranged(&self) -> IndexSet<String> {
        let architecture = &self.part.architecture;
        let tensors = self.part.checkpoint.tensors();
        let matrices = tensors
            .filter(|(name, it)| it.shape().len() == 2 && self.loaded(name).ends_with(".weight"));
        let module = |(name, _)| {
            let loaded = architecture.loaded_name(name);
            let is_joined = architecture.piece(&loaded).is_some_and(|it| it.expert.is_none());
            (is_joined || architecture.converted_name(&loaded).is_some()).then_some(())?;
            let loaded = self.loaded(name);
            let layer = loaded.strip_suffix(".weight").unwrap_or(&loaded);
            Some(layer.rsplit_once('.').map_or(layer, |(parent, _)| parent).to_owned())
        };
        matrices.filter(|_| self.encoder.loader != Loader::Comfy).filter_map(module).collect()
    }

    fn stacks_reason(&self) -> String {
        format!("transformers cannot load these experts as {}", self.encoder.name)
    }

    /// Why a layer cannot be quantized.
    fn obstacle(&self, module: &str, left_whole: &IndexSet<String>) -> Option<String> {
        let Encoder { name: scheme, loader, multiples: [height, width], .. } = *self.encoder;
        let architecture = &self.part.architecture;
        let name = weight_of(module);
        let shape = self.part.checkpoint.tensors[&name].shape();
        if !(shape[0].is_multiple_of(height) && shape[1].is_multiple_of(width)) {
            return Some(format!(
                "{scheme} needs whole blocks of {height} by {width}, in a layer and in those joined to it"
            ));
        }
        if shape[1] > MOST_COLUMNS {
            return Some(format!("they have more than {MOST_COLUMNS} columns"));
        }
        if self.ties.get(&name).is_some() {
            return Some("they are tied to others".into());
        }
        if loader == Loader::Comfy {
            return None;
        }
        let loaded = self.loaded(&name);
        let is_stacked = architecture.expert_names(&loaded).is_some();
        let is_unknown_form =
            architecture.class.is_some() && experts_of(&loaded).is_some() && !is_stacked;
        let is_conv1d = self.has_conv1d && conv1d::is_named_as_conv1d(module);
        let is_linear = if is_conv1d {
            loader == Loader::Bitsandbytes
        } else {
            !architecture.is_not_linear(&name)
        };
        if (loader == Loader::Bitsandbytes && is_stacked)
            || (loader == Loader::Fp8 && is_unknown_form)
        {
            Some(self.stacks_reason())
        } else if !is_linear {
            Some("the model does not use them as ordinary linear layers".into())
        } else if loaded.trim_end_matches(".weight").contains("weight") {
            Some("transformers mistakes layers whose own names have \"weight\" in them".into())
        } else if architecture.keeps_f32(&name, Dtype::F16) {
            Some("the model keeps them in full precision".into())
        } else if loaded.match_indices('.').any(|(end, _)| left_whole.contains(&loaded[..end])) {
            Some("transformers rearranges their modules as it loads".into())
        } else {
            None
        }
    }
}
