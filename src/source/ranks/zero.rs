//! What DeepSpeed saves for ZeRO stages 1, 2 and 3.
//!
//! A model file lists the trained parameters of each group, in order. Their F32 masters lie end to
//! end in the optimizer files, beside the moments, which are never read. Stages 1 and 2 cut each
//! group among the ranks. Stage 3 cuts each parameter, and pads it to equal shares.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;

use super::joined::{self, check_all_there, file_of, label};
use super::names::ZeroName;
use super::steps::{ONE_STEP, check_same_step};
use crate::checkpoint::{Checkpoint, Unsupported};
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::format::json;
use crate::format::metadata::Metadata;
use crate::format::wrappers::without_wrappers;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};
use crate::text::quoted;

const BY_GROUP: &str = "optimizer_state_dict.single_partition_of_fp32_groups";
const BY_PARAMETER: &str = "optimizer_state_dict.fp32_flat_groups";
const UNIVERSAL: &str =
    "convert it with DeepSpeed's ds_to_universal.py, or have the job save the whole model";

type Named = Vec<(String, Spec)>;

fn name_of(part: &Checkpoint) -> Option<ZeroName> {
    ZeroName::parse(&file_of(part)?.name())
}

pub(super) fn are_its_files(parts: &[Checkpoint]) -> bool {
    let names: Option<Vec<_>> = parts.iter().map(name_of).collect();
    names.is_some_and(|names| names.iter().any(|name| name.rank.is_some()))
}

fn value<T: DeserializeOwned>(part: &Checkpoint, key: &str) -> Option<T> {
    json::parse(part.metadata.as_ref()?.find(key)?).ok()
}

fn values_under<'a>(
    part: &'a Checkpoint,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    part.metadata().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value)))
}

/// A rank's flat tensors of masters, in order.
fn flats<'a>(part: &'a Checkpoint, list: &str) -> Vec<&'a Tensor> {
    (0..).map_while(|number| part.tensors.get(&format!("{list}.{number}"))).collect()
}

/// Stage 3 leaves an empty tensor in the place of each parameter.
fn is_placeholder(tensor: &Tensor) -> bool {
    tensor.shape() == [0]
}

fn misfit(model: &Checkpoint, what: &str) -> Error {
    Error::invalid(format!("the ranks' files do not have {what} that {} lists", label(model)))
        .with_hint(ONE_STEP)
}

pub(in crate::source) fn join(parts: &[Checkpoint]) -> Result<Checkpoint> {
    let [models, optimizers] = by_rank(parts)?;
    check_same_step(parts)?;
    let model = models[0];
    let is_stage_3 = flats(optimizers[0], BY_GROUP).is_empty();
    let groups = groups_of(model)?;
    let trained = if is_stage_3 {
        by_parameter(&groups.concat(), &optimizers)
    } else {
        by_group(&groups, &optimizers)
    };
    let mut found = trained.ok_or_else(|| misfit(model, "as many values as the parameters"))?;
    for (name, shape) in values_under(model, "frozen_param_shapes.") {
        let tensor = frozen(&models, name, shape);
        found
            .push((name.to_owned(), tensor.ok_or_else(|| misfit(model, "the frozen parameters"))?));
    }
    let (tensors, unsupported) = in_order(model, found, is_stage_3);
    let metadata = Metadata::from_iter([("format".to_owned(), "pt".to_owned())]);
    let mut checkpoint = joined::checkpoint(parts, tensors, Some(Arc::new(metadata)));
    joined::leave_out(&mut checkpoint, unsupported);
    // Stage 1 never has this list, and the others lack it only if they were told to.
    let stage: u8 = value(optimizers[0], "optimizer_state_dict.zero_stage").unwrap_or(1);
    let has_no_list = value(model, "frozen_param_shapes") == Some(());
    checkpoint.origin.lacks_frozen = stage > 1 && has_no_list;
    Ok(checkpoint)
}

/// The model files and the optimizer files, each by rank. Neither list is empty.
fn by_rank(parts: &[Checkpoint]) -> Result<[Vec<&Checkpoint>; 2]> {
    let mut named: Vec<_> = parts.iter().filter_map(|part| Some((name_of(part)?, part))).collect();
    named.sort_by_key(|(name, _)| name.rank);
    let unjoinable = |part, what: &str| {
        let message = format!("{} is of a job with {what}, which cannot be joined", label(part));
        Err(Error::invalid(message).with_hint(UNIVERSAL))
    };
    let mut total = None;
    for &(name, part) in &named {
        let key = "optimizer_state_dict.partition_count";
        let counts = value::<Vec<u64>>(part, key).or_else(|| Some(vec![value(part, key)?]));
        let counts = counts.unwrap_or_default();
        let has_experts = ["ds_autoep_layers.", "autoep_layers."]
            .map(|it| values_under(part, it).next().is_some());
        if name.model_rank > 0 || value(part, "mp_world_size").is_some_and(|size: u64| size > 1) {
            return unjoinable(part, "tensor or pipeline parallelism");
        }
        if has_experts.contains(&true) || counts.iter().any(|count| *count != counts[0]) {
            return unjoinable(part, "expert parallelism");
        }
        total = total.or(counts.first().copied()).or_else(|| value(part, "dp_world_size"));
    }
    let (optimizers, models): (Vec<_>, Vec<_>) =
        named.into_iter().partition(|(name, _)| name.is_optimizer);
    let file =
        |name: &str| file_of(&parts[0]).map_or(name.into(), |it| it.beside(name).to_string());
    let ranks = |files: &[(ZeroName, _)]| {
        files.iter().map(|(name, _)| name.rank.unwrap_or(0)).collect::<Vec<_>>()
    };
    let total = total.unwrap_or(optimizers.len() as u64).max(1);
    check_all_there(&ranks(&optimizers), total, &file("*_optim_states.pt"))?;
    let is_stage_3 = flats(optimizers[0].1, BY_GROUP).is_empty();
    check_all_there(
        &ranks(&models),
        if is_stage_3 { total } else { 1 },
        &file("*_model_states.pt"),
    )?;
    Ok([models, optimizers].map(|files| files.into_iter().map(|(_, part)| part).collect()))
}

/// The trained parameters of each group.
fn groups_of(model: &Checkpoint) -> Result<Vec<Named>> {
    let mut groups = Vec::<Named>::new();
    for (path, shape) in values_under(model, "param_shapes.") {
        let parsed = path.split_once('.').and_then(|(group, name)| {
            Some((group.parse::<u16>().ok()?.into(), name, json::parse::<Vec<u64>>(shape).ok()?))
        });
        let (group, name, shape): (usize, _, _) = parsed.ok_or_else(|| {
            let message = format!("{} gives no shape for {}", label(model), quoted(path));
            Error::invalid(message).with_hint("use the zero_to_fp32.py that was saved with it")
        })?;
        groups.resize(groups.len().max(group + 1), Vec::new());
        groups[group].push((name.to_owned(), Spec::new(Dtype::F32, shape)));
    }
    Ok(groups)
}

/// Flat tensors of one dtype, end to end.
fn end_to_end(flats: &[&Tensor]) -> Option<(Dtype, ContentRef)> {
    let dtype = flats.first()?.dtype();
    let content = content::concat(flats.iter().map(|flat| flat.content.clone()));
    (dtype.bits() >= 8 && flats.iter().all(|flat| flat.dtype() == dtype))
        .then_some((dtype, content))
}

/// The tensor at byte `start` of flat content, if it fits.
fn cut_from(flat: &ContentRef, start: u64, spec: Spec) -> Option<Tensor> {
    let length = spec.nbytes().filter(|&length| start.saturating_add(length) <= flat.len())?;
    Some(Tensor { spec, content: content::range(flat, start, length) }.into_part())
}

/// The masters of stages 1 and 2. `None` if the files have more values or fewer.
fn by_group(groups: &[Named], optimizers: &[&Checkpoint]) -> Option<Vec<(String, Tensor)>> {
    let shares: Vec<_> = optimizers.iter().map(|part| flats(part, BY_GROUP)).collect();
    let paddings: Option<Vec<Vec<u64>>> =
        value(optimizers[0], "optimizer_state_dict.param_alignment_paddings");
    let mut found = Vec::new();
    for group in 0..groups.len().max(shares[0].len()) {
        let shares: Vec<_> =
            shares.iter().map(|it| it.get(group).copied()).collect::<Option<_>>()?;
        let (dtype, flat) = end_to_end(&shares)?;
        let mut end = 0;
        for (number, (name, spec)) in groups.get(group).into_iter().flatten().enumerate() {
            let tensor = cut_from(&flat, end, Spec::new(dtype, &*spec.shape))?;
            let padding = match &paddings {
                Some(all) => *all.get(group)?.get(number)?,
                None => 0,
            };
            end = (end + tensor.nbytes()).checked_add(padding.checked_mul(dtype.width())?)?;
            found.push((name.clone(), tensor));
        }
        // DeepSpeed pads a group to an even share for each rank, and saves it with or without that.
        let unit = 2 * optimizers.len() as u64 * dtype.width();
        (end.div_ceil(unit) == flat.len().div_ceil(unit)).then_some(())?;
    }
    Some(found)
}

/// The masters of stage 3. `None` if the files have more values or fewer.
fn by_parameter(parameters: &Named, optimizers: &[&Checkpoint]) -> Option<Vec<(String, Tensor)>> {
    let all = optimizers.iter().map(|part| end_to_end(&flats(part, BY_PARAMETER)));
    let (dtypes, all): (Vec<_>, Vec<_>) = all.collect::<Option<_>>()?;
    let dtype = dtypes[0];
    let mut found = Vec::new();
    let mut end = 0_u64;
    for (name, spec) in parameters {
        let share = spec.elements()?.div_ceil(all.len() as u64).checked_mul(dtype.width())?;
        let start = end;
        end = end.checked_add(share).filter(|&end| all.iter().all(|flat| end <= flat.len()))?;
        let padded = content::concat(all.iter().map(|flat| content::range(flat, start, share)));
        found.push((name.clone(), cut_from(&padded, 0, Spec::new(dtype, &*spec.shape))?));
    }
    let fits = all.iter().zip(dtypes).all(|(flat, own)| flat.len() == end && own == dtype);
    fits.then_some(found)
}

/// A frozen parameter, of which each model file has an equal share.
fn frozen(models: &[&Checkpoint], name: &str, shape: &str) -> Option<Tensor> {
    let key = format!("frozen_param_fragments.{name}");
    let shares: Vec<_> = models.iter().map(|part| part.tensors.get(&key)).collect::<Option<_>>()?;
    let (dtype, padded) = end_to_end(&shares)?;
    let spec = Spec::new(dtype, json::parse::<Vec<u64>>(shape).ok()?);
    let share = spec.elements()?.div_ceil(shares.len() as u64);
    shares.iter().all(|it| it.elements() == share).then(|| cut_from(&padded, 0, spec))?
}

/// The model's state dict: the parameters that were `found`, their tied names, and what only the
/// model file has, such as buffers. Also gives the names that nothing has values for.
fn in_order(
    model: &Checkpoint,
    found: Vec<(String, Tensor)>,
    is_stage_3: bool,
) -> (IndexMap<String, Tensor>, Unsupported) {
    // A state dict leaves out some of the wrappers that the names of parameters have.
    let key = |name: &str| without_wrappers(name).into_owned();
    let mut found: IndexMap<_, _> = found.into_iter().map(|(name, it)| (key(&name), it)).collect();
    for (name, origin) in values_under(model, "shared_params.") {
        if let Some(tensor) = found.get(&key(origin)).filter(|it| it.nbytes() > 0).cloned() {
            found.entry(key(name)).or_insert(tensor);
        }
    }
    let buffers: Vec<String> = value(model, "buffer_names").unwrap_or_default();
    let buffers: HashSet<_> = buffers.iter().map(|name| key(name)).collect();
    let tied: HashSet<_> =
        values_under(model, "shared_params.").map(|(name, _)| key(name)).collect();
    let in_module = |name: &str| Some(key(name.strip_prefix("module.")?));
    let unsupported =
        model.unsupported.iter().filter_map(|(name, why)| Some((in_module(name)?, why.clone())));
    let mut unsupported: Unsupported = unsupported.collect();
    for (name, own) in model.tensors().filter_map(|(name, it)| Some((in_module(name)?, it))) {
        if found.contains_key(&name) || (is_placeholder(own) && tied.contains(&name)) {
            continue;
        }
        if buffers.contains(&name) {
            // As zero_to_fp32 gives them.
            let is_half = matches!(own.dtype(), Dtype::F16 | Dtype::BF16);
            found.insert(name, if is_half { own.cast(Dtype::F32, None) } else { own.clone() });
        } else if is_stage_3 && is_placeholder(own) {
            unsupported.insert(name, "a placeholder, whose values no rank saved".into());
        } else {
            found.insert(name, own.clone());
        }
    }
    unsupported.retain(|name, _| !found.contains_key(name));
    (found, unsupported)
}

impl Checkpoint {
    /// Whether a ZeRO-3 job saved this state dict without gathering its parameters first.
    pub(in crate::source) fn has_placeholders(&self) -> bool {
        let is_matrix = |tensor: &Tensor| tensor.shape().len() > 1 && tensor.nbytes() > 0;
        let weights =
            || self.tensors().filter(|(name, _)| name.ends_with("weight")).map(|(_, it)| it);
        weights().any(is_placeholder) && !weights().any(is_matrix)
    }
}

/// Refuses a lone model file of stage 3, and notes that a lone optimizer file is no model.
pub(super) fn check_alone(mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    const CURE: &str = "give its folder, with the files of all the ranks";
    let file = label(&checkpoint);
    let is_pickle = !checkpoint.origin.pickled.is_empty();
    if is_pickle
        && values_under(&checkpoint, "param_shapes.").next().is_some()
        && checkpoint.has_placeholders()
    {
        let message =
            format!("{file} has only the empty placeholders that ZeRO-3 leaves for weights");
        return Err(Error::invalid(message).with_hint(CURE));
    }
    if is_pickle && [BY_GROUP, BY_PARAMETER].iter().any(|list| !flats(&checkpoint, list).is_empty())
    {
        let message = format!("{file} has only one rank's share of the weights, with no names");
        checkpoint.note_incomplete(Error::invalid(message).with_hint(CURE));
    } else if checkpoint.origin.folder.is_none() && checkpoint.has_placeholders() {
        note_placeholders(&mut checkpoint, &file);
    }
    Ok(checkpoint)
}

pub(in crate::source) fn note_placeholders(checkpoint: &mut Checkpoint, place: &dyn Display) {
    let message = format!("the weights in {place} are empty, as ZeRO-3 leaves them");
    let cure = "give the folder of DeepSpeed's step, or save with stage3_gather_16bit_weights_on_model_save";
    checkpoint.note_incomplete(Error::invalid(message).with_hint(cure));
}
