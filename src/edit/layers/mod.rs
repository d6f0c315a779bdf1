//! Keeping some layers of a stack, in a new order.
//!
//! Each layer has to go on computing what it did. Where that depends on its position in a way that
//! no config can say, the edit is refused.

mod choice;
mod list;
mod mentions;
mod position;
mod settings;
mod sharing;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::list::LayerList;
use super::builder::Builder;
use super::config;
use super::filter::NameFilter;
use super::findings::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::{Layers, Model, Part, TEXT_CONFIG, Ties};
use crate::text::{counted, quoted};

/// How a stack changes.
struct Moves<'a> {
    part: &'a Part<'a>,
    layers: &'a Layers<'a>,
    /// How many ordinary layers it has.
    count: u64,
    /// For each new ordinary layer, its old number.
    kept: &'a [u64],
    /// The old numbers of the layers that follow those, and predict further tokens.
    extra: Vec<u64>,
}

/// New values for the keys of a config, by their paths.
type Updates = Vec<(String, serde_json::Value)>;

impl Moves<'_> {
    /// The pairs of an ordinary layer's old number and its new one.
    fn pairs(&self) -> impl Iterator<Item = (u64, u64)> + Clone {
        self.kept.iter().copied().zip(0..)
    }

    /// The same for all layers.
    fn all_pairs(&self) -> impl Iterator<Item = (u64, u64)> + Clone {
        self.kept.iter().chain(&self.extra).copied().zip(0..)
    }

    /// The new numbers of the layer that had the number `old`.
    fn new_numbers(&self, old: u64) -> impl Iterator<Item = u64> {
        self.all_pairs().filter(move |pair| pair.0 == old).map(|(_, new)| new)
    }

    fn is_truncation(&self) -> bool {
        self.pairs().all(|(old, new)| old == new)
    }

    fn is_nothing(&self) -> bool {
        self.is_truncation() && self.kept.len() as u64 == self.count
    }
}

fn cannot_follow(path: &str) -> Error {
    Error::invalid(format!(
        "the config's {} may treat layers by their numbers, in a way that safetfs cannot follow",
        quoted(path)
    ))
    .with_hint("use --drop, --rename and --set-config, and set that key yourself")
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    list: &LayerList,
    filter: &NameFilter,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    Error::all(filter.mistakes(&base.names()))?;
    let is_adapter = base.origin.layout.is_adapter();
    if is_adapter || base.has_adapter_beside()? {
        return Err(Error::invalid(
            "the source is or has an adapter, which names the layers of its base by number",
        )
        .with_hint("merge it first with --lora"));
    }
    let model = Model::of(base)?;
    let unconfigured: Vec<_> = model.parts.iter().map(Part::numbered_modules).collect();
    let mut stacks = Vec::new();
    for (part, numbered) in model.parts.iter().zip(&unconfigured) {
        part.config_error.clone().map_or(Ok(()), Err)?;
        let known = if part.config.is_null() { numbered } else { &part.architecture.stacks };
        stacks.extend(part.layers(known).into_iter().map(|layers| (part, layers)));
    }
    stacks.retain(|(_, layers)| !layers.members.is_empty());
    let (part, layers) = choice::choose(&model, &stacks, filter)?;
    let moves = plan(part, layers, &list.numbers)?;
    let mut updates = Updates::new();
    if !moves.is_nothing() {
        position::check(&moves, &Ties::of(&model))?;
        updates = settings::updates(&moves)?;
        updates.extend(mentions::in_quantization(&moves)?);
    }
    // A count that the config leaves out may follow the one that changes.
    for (_, other) in
        stacks.iter().filter(|(own, it)| std::ptr::eq(*own, part) && !std::ptr::eq(it, layers))
    {
        if let ([], Some(key)) = (&part.numbers(&other.stack.keys)[..], other.stack.keys.first()) {
            updates.push((key.clone(), other.members.len().into()));
        }
    }
    // Some configs repeat their language model's keys at the top.
    let repeated = updates.iter().filter_map(|(path, value)| {
        let key = path.strip_prefix(TEXT_CONFIG)?;
        (part.setting(key)? == part.setting(path)?).then(|| (key.to_owned(), value.clone()))
    });
    updates.extend(repeated.collect::<Vec<_>>());
    let mut edited = renumbered(base, &moves, findings)?;
    config::change(&mut edited, part.component, |config| {
        for (path, value) in &updates {
            config::set_at(config, path, Some(&value.to_string()));
        }
    })?;
    mentions::update_alignment_heads(&mut edited, &moves)?;
    Ok(edited.into())
}

fn plan<'a>(part: &'a Part<'a>, layers: &'a Layers<'a>, kept: &'a [u64]) -> Result<Moves<'a>> {
    let glob = quoted(&layers.glob(part));
    if layers.stack.keys.is_empty() && !part.config.is_null() {
        return Err(Error::invalid(format!(
            "the architecture is unknown, and no key of its config counts the layers {glob}"
        ))
        .with_hint("use --drop, --rename and --set-config"));
    }
    let last = layers.members.keys().next_back().map_or(0, |last| last.saturating_add(1));
    let count = part.numbers(&layers.stack.keys).first().map_or(last, |&(_, count)| count);
    if let Some(absent) = kept.iter().find(|&it| *it >= count || !layers.members.contains_key(it)) {
        return Err(Error::not_found(format!("{glob} has no layer {absent}"))
            .with_hint(format!("it has {}, numbered from 0", counted(count.min(last), "layer"))));
    }
    Ok(Moves { part, layers, count, kept, extra: layers.extra(part, count) })
}

fn renumbered(
    base: &Arc<Checkpoint>,
    moves: &Moves<'_>,
    findings: &mut Findings,
) -> Result<Checkpoint> {
    let Moves { part, layers, .. } = moves;
    let mut numbers = BTreeMap::<_, Vec<_>>::new();
    for (old, new) in moves.all_pairs() {
        numbers.entry(old).or_default().push(new);
    }
    let mut builder = Builder::new(base);
    for (&old, members) in &layers.members {
        for member in members {
            let name = format!("{}{}", part.prefix, member.name);
            let mut outputs = Vec::new();
            for &new in numbers.get(&old).into_iter().flatten() {
                let new = part.renumbered(member, old, new).zip(base.tensors.get(&name));
                let (new, tensor) = new.ok_or_else(|| {
                    Error::invalid(format!("{} cannot be read or renumbered", quoted(&name)))
                        .with_hint("--drop it first")
                })?;
                outputs.push((format!("{}{new}", part.prefix), tensor.clone()));
            }
            builder.remove(&name);
            builder.replace(&[&name], outputs);
        }
    }
    Ok(builder.finish(findings))
}
