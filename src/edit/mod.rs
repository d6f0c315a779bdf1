//! Edits. Each is a plain value that maps a checkpoint, companions included, to another. It reads
//! weights only to compare tied or saved copies, and to check an adapter.

mod assign;
mod blend;
mod builder;
mod cast;
mod config;
mod dequantize;
mod experts;
mod filter;
mod findings;
pub(crate) mod gguf;
mod glob;
mod layers;
mod like;
mod llama4;
mod lora;
mod map;
mod metadata;
mod operand;
pub(crate) mod options;
mod paired;
mod quantize;
mod rename;
mod select;
mod sequence;
mod set_config;
mod take;
mod tokens;
mod untie;
pub(crate) mod words;

use std::slice;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use self::blend::Recipe;
pub(crate) use self::cast::float_dtype;
#[cfg(feature = "python")]
pub(crate) use self::cast::targets as cast_targets;
pub(crate) use self::dequantize::is_quantized;
pub use self::experts::ExpertForm;
pub use self::filter::NameFilter;
pub(crate) use self::findings::Findings;
pub use self::layers::LayerList;
pub use self::operand::Operand;
pub(crate) use self::operand::{Input, Role};
use self::quantize::Scheme;
pub use self::rename::Renaming;
#[cfg(feature = "python")]
pub(crate) use self::rename::names as renamable_names;
pub(crate) use self::sequence::Edits;
pub use self::set_config::Setting;
use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::format::dtype::Dtype;
use crate::merge::MergeMethod;
use crate::storage;
use crate::tensor::chain::MAX_STEPS;
use crate::text::NameList;

/// A change to a checkpoint, as data. [`Checkpoint::edit`] applies it.
///
/// Journals store these as JSON, so a variant or a field can be added, and never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Edit {
    /// Keeps the tensors that the filter includes, and removes the rest.
    Select(NameFilter),
    /// Replaces every match of a regular expression in each name.
    Rename(Renaming),
    /// Casts the floats, except the scales of quantized weights and the tensors that the
    /// architecture keeps in F32, and updates the config.
    Cast {
        /// BF16, F16, F32 or F64.
        #[serde(deserialize_with = "cast::deserialize_dtype")]
        dtype: Dtype,
        /// The tensors to cast.
        filter: NameFilter,
    },
    /// Replaces each quantized weight and its scales by the plain weight, in this dtype.
    Dequantize(#[serde(deserialize_with = "cast::deserialize_dtype")] Dtype),
    /// Merges a LoRA adapter into the weights that it names.
    Lora(Operand),
    /// Merges other checkpoints, with this one as the base. The linear method gives
    /// (1 − Σw) · this + Σ w · other, and with no weights the plain mean.
    Blend {
        /// The checkpoints whose differences from this one are merged.
        others: Vec<Operand>,
        /// How they are combined.
        method: MergeMethod,
        /// Decides which differences DARE keeps. With none it is 0.
        seed: Option<u64>,
    },
    /// Gives the tensors the names and layout that they have in another model, and takes its
    /// companions. The operand's weight and filter are not used.
    Like(Operand),
    /// Adds the tensors that only the operand has. If its filter has patterns to include, it takes
    /// those that match, in place of any that are here.
    Take(Operand),
    /// Keeps these layers in this order, renumbers them, and updates the config.
    Layers {
        /// The layers to keep.
        list: LayerList,
        /// Picks the stack, where a model has several.
        filter: NameFilter,
    },
    /// Stacks a mixture's experts as transformers holds them, or stores tensors for each.
    Experts(ExpertForm),
    /// Quantizes the linear layers in a scheme such as `fp8`, or makes the model into a GGUF of a type
    /// such as `Q4_K_M`.
    Quantize {
        /// The scheme or the type, in either case.
        scheme: String,
        /// The weights to quantize. A GGUF's type takes no filter.
        #[serde(default)]
        filter: NameFilter,
    },
    /// Gives the importance matrix that the next [`Edit::Quantize`], or a mount's `gguf/`, goes by.
    Imatrix(Operand),
    /// Changes keys of `config.json`, each of which can be a dotted path.
    SetConfig(Vec<(String, Setting)>),
    /// Sets metadata keys. The value `None` removes the keys that match a pattern.
    SetMetadata(Vec<(String, Option<String>)>),
    /// Adds or replaces the tensors of these names, which are its inputs. Only Python has any.
    #[doc(hidden)]
    Assign(Vec<String>),
    /// Gives each old name its new one. Only Python has any.
    #[doc(hidden)]
    RenameEach(IndexMap<String, String>),
    /// Passes these tensors through a function, which is its input. Only Python has any.
    #[doc(hidden)]
    Map(NameFilter),
}

impl Edit {
    /// The other checkpoints that this edit mixes in, and their role.
    fn operands_mut(&mut self) -> Option<(&mut [Operand], Role)> {
        match self {
            Self::Lora(adapter) => Some((slice::from_mut(adapter), Role::Adapter)),
            Self::Like(model) => Some((slice::from_mut(model), Role::Model)),
            Self::Imatrix(file) => Some((slice::from_mut(file), Role::Imatrix)),
            Self::Take(other) => Some((slice::from_mut(other), Role::Blend)),
            Self::Blend { others, .. } => Some((others, Role::Blend)),
            _ => None,
        }
    }

    /// The edit as it may be stored: each operand has its absolute path, or its URL with no secret.
    pub(crate) fn to_store(&self) -> Self {
        let mut edit = self.clone();
        for Operand { source, .. } in edit.operands_mut().into_iter().flat_map(|(all, _)| all) {
            // If that fails, so will opening it, with a better message.
            *source = storage::public_name(source.as_ref()).unwrap_or_default();
        }
        edit
    }

    /// Applies the edit. `inputs` are its opened operands or its tensors, in order. After a mistake
    /// it still does what it can, so that the next edit's mistakes are found too.
    pub(crate) fn apply(
        &self,
        base: &Arc<Checkpoint>,
        inputs: &[Input],
        findings: &mut Findings,
    ) -> Arc<Checkpoint> {
        let mut edited = self.compute(base, inputs, findings).and_then(check_depth);
        if let Ok(edited) = &mut edited {
            set_config::note_used(edited, self);
        }
        edited.map_err(|error| findings.mistakes.push(error)).unwrap_or_else(|()| base.clone())
    }

    fn compute(
        &self,
        base: &Arc<Checkpoint>,
        inputs: &[Input],
        findings: &mut Findings,
    ) -> Result<Arc<Checkpoint>, Error> {
        let input = |number: usize| {
            inputs.get(number).ok_or_else(|| Error::invalid("an edit lacks one of its inputs"))
        };
        Ok(match self {
            Self::Select(filter) => select::apply(base, filter, findings)?,
            Self::Rename(renaming) => renaming.apply(base, findings)?,
            Self::Cast { dtype, filter } => cast::apply(base, *dtype, filter, findings)?,
            Self::Dequantize(dtype) => dequantize::apply(base, *dtype, findings)?,
            Self::Lora(adapter) => {
                let adapter = adapter.opened_as(input(0)?)?;
                let merge = |base: &_, findings: &mut _| Ok(lora::apply(base, &adapter, findings));
                let has_gguf_names = adapter.checkpoint.names().any(|name| name.contains("blk."));
                if crate::gguf::is_known(base) && !has_gguf_names {
                    gguf::through_transformers(base, findings, merge)?
                } else {
                    merge(base, findings)?
                }
            }
            &Self::Blend { ref others, method, seed } => {
                blend::apply(base, Recipe { others, method, seed }, inputs, findings)?
            }
            Self::SetMetadata(values) => metadata::apply(base, values, findings)?,
            Self::Like(model) => {
                set_config::check_none_is_lost(base)?;
                gguf::for_operand(base, &model.opened_as(input(0)?)?, findings, like::apply)?
            }
            Self::Take(other) => {
                let input = Input::Checkpoint(take::paired_with(
                    base,
                    &other.opened_as(input(0)?)?.name,
                    input(0)?.checkpoint()?,
                    findings,
                )?);
                gguf::for_operand(base, &other.opened_as(&input)?, findings, take::apply)?
            }
            Self::Layers { list, filter } if base.is_gguf() => {
                let keep = |base: &_, findings: &mut _| layers::apply(base, list, filter, findings);
                gguf::through_transformers(base, findings, keep)?
            }
            Self::Layers { list, filter } => layers::apply(base, list, filter, findings)?,
            Self::Quantize { scheme, filter } => {
                Scheme::parse(scheme)?.apply(base, filter, findings)?
            }
            Self::Imatrix(_) => gguf::with_imatrix(base, input(0)?.checkpoint()?, findings),
            Self::SetConfig(settings) => set_config::apply(base, settings, findings)?,
            Self::Experts(form) => experts::apply(base, *form, findings)?,
            Self::RenameEach(names) => {
                rename::apply(base, |old| Ok(names.get(old).cloned()), findings)?
            }
            Self::Map(filter) => map::apply(base, input(0)?.function()?, filter, findings)?,
            Self::Assign(names) => {
                let tensors =
                    names.iter().zip(0..).map(|(name, n)| Ok((&**name, input(n)?.tensor()?)));
                assign::apply(base, &tensors.collect::<Result<_, Error>>()?, findings)?
            }
        })
    }
}

fn check_depth(edited: Arc<Checkpoint>) -> Result<Arc<Checkpoint>, Error> {
    let too_deep = edited.tensors().filter(|(_, tensor)| tensor.steps() > MAX_STEPS);
    let names: NameList = too_deep.map(|(name, _)| name).collect();
    if names.is_empty() {
        return Ok(edited);
    }
    let message =
        format!("tensors would be made by more than {MAX_STEPS} edits and slices: {names}");
    Err(Error::invalid(message).with_hint(
        "save the result part of the way and go on from that file, or make many blends into one",
    ))
}
