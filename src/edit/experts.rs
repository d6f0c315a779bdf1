//! Stacking a mixture's experts as transformers holds them, or storing tensors for each.
//!
//! A fused tensor has the bytes of the experts' own, end to end, so no value moves.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::builder::Builder;
use super::findings::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::table::Counted;
use crate::model::{ExpertNames, ExpertRole, Model, Part};
use crate::quantized::Scales;
use crate::tensor::Tensor;
use crate::tensor::index::Item;
use crate::text::quoted;

/// How a mixture's experts are stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpertForm {
    /// A layer's experts are stacked, as transformers holds them in memory.
    Fused,
    /// Each expert has tensors of its own, as transformers saves them.
    Split,
}

impl ExpertForm {
    pub(super) fn parse(word: &str) -> Result<Self> {
        let found = [Self::Fused, Self::Split].into_iter().find(|form| form.word() == word);
        found.ok_or_else(|| {
            Error::usage(format!("{} is no form of experts", quoted(word)))
                .with_hint("give fused or split")
        })
    }

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Fused => "fused",
            Self::Split => "split",
        }
    }
}

type Member<'a> = (&'a str, &'a Tensor);

/// What a checkpoint has of one of a layer's expert weights.
struct Group<'a> {
    names: ExpertNames,
    fused: BTreeMap<usize, Member<'a>>,
    /// By expert, and then by position.
    split: BTreeMap<(u64, usize), Member<'a>>,
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    form: ExpertForm,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let model = Model::of(base)?;
    let mut builder = Builder::new(base);
    let mut has_any = false;
    let mut is_changed = false;
    for part in &model.parts {
        let groups = groups_of(part)?;
        has_any |= !groups.is_empty();
        let is_other = |group: &&Group<'_>| match form {
            ExpertForm::Fused => !group.split.is_empty(),
            ExpertForm::Split => !group.fused.is_empty(),
        };
        let groups: Vec<_> = groups.values().filter(is_other).collect();
        if !groups.is_empty() {
            check_convertible(part)?;
            convert(part, &groups, form, &mut builder)?;
            is_changed = true;
        }
    }
    if !has_any {
        check_has_form(&model, form)?;
    }
    if !is_changed {
        findings.warnings.push(format!("the experts are {} already", form.word()));
        return Ok(base.clone());
    }
    Ok(builder.finish(findings).into())
}

fn groups_of<'a>(part: &Part<'a>) -> Result<IndexMap<String, Group<'a>>> {
    let mut groups = IndexMap::new();
    for member @ (name, _) in part.tensors() {
        let architecture = &part.architecture;
        // A name that could not be given back stays as it is.
        let loaded = architecture.loaded_name(name);
        let is_reversible = architecture.saved_name(&loaded).is_some_and(|it| it == name);
        let spellings = if is_reversible { [&*loaded, name] } else { [name, &*loaded] };
        let Some((names, role)) =
            spellings.into_iter().find_map(|it| architecture.expert_names(it))
        else {
            continue;
        };
        let group = groups.entry(names.fused[0].clone());
        let group =
            group.or_insert(Group { names, fused: BTreeMap::new(), split: BTreeMap::new() });
        let earlier = match role {
            ExpertRole::Fused(position) => group.fused.insert(position, member),
            ExpertRole::Split { expert, position } => {
                group.split.insert((expert, position), member)
            }
        };
        let of_both = group.fused.values().next().zip(group.split.values().next());
        if let Some((first, second)) =
            earlier.map(|it| (it.0, name)).or(of_both.map(|(a, b)| (a.0, b.0)))
        {
            let message = format!("{} and {} hold the same expert", quoted(first), quoted(second));
            return Err(Error::invalid(message).with_hint("leave out the stale one with --drop"));
        }
    }
    Ok(groups)
}

/// The name of a tensor of one expert alone, if there is one.
pub(super) fn numbered_expert<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    names.find(|name| {
        let rest = name.rsplit_once("experts.").map_or("", |(_, rest)| rest);
        rest.trim_start_matches("expert_").starts_with(|it: char| it.is_ascii_digit())
    })
}

/// For a model in which the table finds no experts to convert, fails unless they have this form.
fn check_has_form(model: &Model<'_>, form: ExpertForm) -> Result<()> {
    let base = model.checkpoint;
    model.parts.iter().try_for_each(check_not_quantized)?;
    let is_split = numbered_expert(base.names()).is_some();
    let mut sizes = model.parts.iter().flat_map(|part| &part.architecture.sizes);
    let counts_experts = sizes.any(|size| size.what == Counted::Experts);
    if !counts_experts && !base.names().any(|name| name.contains("experts")) {
        return Err(Error::invalid("the source has no experts")
            .with_hint("--experts is for a mixture of experts"));
    }
    if is_split == (form == ExpertForm::Split) {
        return Ok(());
    }
    let word = form.word();
    Err(match model.parts.iter().find_map(|part| part.architecture.class.as_ref()) {
        Some(class) => {
            Error::invalid(format!("transformers cannot load {class} with its experts {word}"))
                .with_hint("for another program's layout, rearrange the lazy tensors in Python")
        }
        None => Error::invalid(format!(
            "the architecture is unknown, so nothing says what its {word} experts are called"
        ))
        .with_hint("give the model's folder, with a config.json of a type that transformers has"),
    })
}

fn check_not_quantized(part: &Part<'_>) -> Result<()> {
    let scales = Scales::of(part.checkpoint);
    let mut of_experts = part.checkpoint.tensors().filter(|(name, _)| name.contains("experts."));
    let Some((name, _)) = of_experts.find(|(name, it)| scales.is_quantized(name, it.dtype()))
    else {
        return Ok(());
    };
    Err(Error::invalid(format!("the experts are quantized, as {} shows", quoted(name)))
        .with_hint("give --dequantize before --experts"))
}

fn check_convertible(part: &Part<'_>) -> Result<()> {
    check_not_quantized(part)?;
    if part.checkpoint.origin.lacks_shards() {
        return Err(Error::invalid("other shards may have more of the experts")
            .with_hint("give the model's folder"));
    }
    let architecture = &part.architecture;
    let names = part.tensors().into_iter().map(|(name, _)| name);
    let others =
        names.filter(|name| architecture.expert_names(&architecture.loaded_name(name)).is_none());
    let Some(name) = numbered_expert(others) else { return Ok(()) };
    Err(Error::invalid(format!("{} has no place among fused experts", quoted(name)))
        .with_hint("merge an adapter with --lora first, or leave the tensor out with --drop"))
}

/// Converts the `groups`, and renames other tensors to go with that form.
fn convert(
    part: &Part<'_>,
    groups: &[&Group<'_>],
    form: ExpertForm,
    builder: &mut Builder<'_>,
) -> Result<()> {
    let architecture = &part.architecture;
    let whole = |name: &str| format!("{}{name}", part.prefix);
    // A loader passes over a rename that leads to none of its own names, which the table does not
    // list. So only the mixtures' modules get their loaded names.
    let modules: HashSet<_> = groups
        .iter()
        .filter_map(|it| it.names.fused[0].rsplit_once(".experts."))
        .map(|(module, _)| module)
        .collect();
    let is_in_mixture =
        |name: &str| name.match_indices('.').any(|(end, _)| modules.contains(&name[..end]));
    let new_name = |name: &str| match form {
        ExpertForm::Fused => Some(architecture.loaded_name(name).into_owned()).filter(|new| {
            is_in_mixture(new) && architecture.saved_name(new).is_some_and(|it| it == name)
        }),
        ExpertForm::Split => architecture.saved_name(name),
    };
    for (name, _) in part.tensors() {
        if let Some(new) = new_name(name).filter(|new| new != name) {
            builder.rename(&whole(name), whole(&new));
        }
    }
    for group in groups {
        let outputs = match form {
            ExpertForm::Fused => fuse(group)?,
            ExpertForm::Split => split(group)?,
        };
        let named =
            |(name, tensor): (String, Tensor)| (whole(&new_name(&name).unwrap_or(name)), tensor);
        let inputs: Vec<_> =
            group.fused.values().chain(group.split.values()).map(|(name, _)| whole(name)).collect();
        builder.replace(
            &inputs.iter().map(String::as_str).collect::<Vec<_>>(),
            outputs.into_iter().map(named).collect(),
        );
    }
    Ok(())
}

fn lacking(name: &str) -> Error {
    Error::not_found(format!("the experts lack {}", quoted(name)))
        .with_hint("give all the shards, and renumber the experts from 0 if you have dropped some")
}

fn fuse(Group { names, split, .. }: &Group<'_>) -> Result<Vec<(String, Tensor)>> {
    let last = split.last_key_value().map_or(0, |((expert, _), _)| *expert);
    let stacks = names.fused.len() as u64;
    let each = (last / stacks).saturating_add(1);
    let stack = |(name, number): (&String, u64)| {
        let mut members = Vec::<Member<'_>>::new();
        for expert in number * each..(number + 1).saturating_mul(each) {
            for position in 0..names.per_expert() {
                let member = split.get(&(expert, position));
                members.push(*member.ok_or_else(|| lacking(&names.split(expert, position)))?);
            }
        }
        let first = members[0].1;
        let &[rows, columns] = first.shape() else {
            return Err(first.misshapen(members[0].0, "a matrix"));
        };
        if let Some((name, odd)) = members.iter().find(|(_, it)| it.spec != first.spec) {
            return Err(odd.misshapen(name, &format!("{}, as the other experts are", first.spec)));
        }
        let joined = Tensor::concat(&members.iter().map(|(_, it)| *it).collect::<Vec<_>>(), 0)?;
        Ok((name.clone(), joined.reshape(&[each, rows * names.per_expert() as u64, columns])?))
    };
    names.fused.iter().zip(0..).map(stack).collect()
}

fn split(Group { names, fused, .. }: &Group<'_>) -> Result<Vec<(String, Tensor)>> {
    let parts = names.per_expert() as u64;
    let mut outputs = Vec::new();
    for (position, wanted) in names.fused.iter().enumerate() {
        let &(name, stack) = fused.get(&position).ok_or_else(|| lacking(wanted))?;
        let (experts, rows, columns) = match *stack.shape() {
            [experts, rows, columns] if rows % parts == 0 && stack.nbytes() > 0 => {
                (experts, rows, columns)
            }
            _ => return Err(stack.misshapen(name, "a stack of the experts' matrices")),
        };
        let matrices = stack.reshape(&[experts * parts, rows / parts, columns])?;
        for number in 0..experts * parts {
            let expert = outputs.len() as u64 / parts;
            let matrix = matrices.select(&[Item::At(number as i64)])?.sliced_from(stack)?;
            outputs.push((names.split(expert, (number % parts) as usize), matrix));
        }
    }
    Ok(outputs)
}
