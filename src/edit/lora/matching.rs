//! Finding the tensors of a base that an adapter means.
//!
//! The two rarely agree on how names begin. A pipeline has a prefix for each component, and a file
//! can lack the prefix that its loaded model has. One rule for making up the difference is chosen for
//! all of a component's tensors: the one under which the most of them are found.

use std::cmp::Reverse;
use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};

use super::adapter::{AdapterTarget, Delta};
use super::keys;
use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Result};
use crate::model::original_names::{self, Translation};
use crate::model::{LoadedNames, Place, components, unet_names};
use crate::text::quoted;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PrefixRule<'a> {
    /// The prefix of the component in the base. Empty if that is the whole base.
    root: &'a str,
    /// The leading name segment that only the base has (`added`) or only the adapter (`removed`).
    /// At most one is set.
    added: &'a str,
    removed: &'a str,
}

#[derive(Default)]
pub(super) struct Matches<'a> {
    /// For each target, the base's tensor or an alias of one.
    pub names: Vec<Option<String>>,
    /// For each target that the base has in other pieces, where those are.
    pub places: Vec<Option<Place<'a>>>,
    /// The prefix in the base of each component that was found there.
    pub roots: IndexMap<&'static str, String>,
    /// The adapter's components that are skipped because the base is just one other component.
    pub left_out: IndexSet<&'static str>,
}

/// The base's names under some roots, by how an adapter might spell them.
struct Index<'a> {
    names: HashMap<String, Vec<(PrefixRule<'a>, &'a str)>>,
    /// For kohya's names, the `layers_per_block` of the base.
    underscored: Option<u64>,
}

pub(super) fn of<'a>(
    loaded: &LoadedNames<'a>,
    targets: &[AdapterTarget<'_>],
) -> Result<Matches<'a>> {
    let base = loaded.checkpoint;
    let mut matches = Matches {
        names: vec![None; targets.len()],
        places: vec![None; targets.len()],
        ..Matches::default()
    };
    let components: IndexSet<_> = targets.iter().map(|target| target.component).collect();
    let is_kohya = targets.iter().any(|target| keys::is_of_kohya(target.key));
    let underscored = is_kohya.then(|| layers_per_block(base)).transpose()?;
    for &component in &components {
        let index = Index::of(base, &roots(base, component), underscored);
        let own = || targets.iter().enumerate().filter(|(_, it)| it.component == component);
        let Some(best) = index.best_rule(base, own().map(|(_, target)| target))? else { continue };
        let plain = PrefixRule { added: "", removed: "", ..best };
        for (place, target) in own() {
            let found = index.candidates(&target.path);
            matches.names[place] = [best, plain].iter().find_map(|wanted| {
                let mut names = found.iter().filter(|(rule, _)| rule == wanted);
                names.next().filter(|_| names.next().is_none()).map(|(_, name)| (*name).to_owned())
            });
        }
        matches.roots.insert(component, best.root.to_owned());
    }
    // An adapter has the names of the loaded model, which its architecture knows better.
    for (number, target) in targets.iter().enumerate().filter(|(_, it)| is_of_model(loaded, it)) {
        let path = whole_path(target);
        let name = loaded.find(&path).map(str::to_owned);
        matches.places[number] =
            name.is_none().then(|| loaded.locate(&path, count_of(target))).flatten();
        let voted = matches.names[number].take().filter(|_| matches.places[number].is_none());
        matches.names[number] = name.or(voted);
    }
    for &component in &components {
        let is_left = |number: &usize| {
            targets[*number].component == component
                && matches.names[*number].is_none()
                && matches.places[*number].is_none()
        };
        let left: Vec<_> = (0..targets.len()).filter(is_left).collect();
        if left.is_empty() {
            continue;
        }
        let index = Index::of(base, &roots(base, component), Some(layers_per_block(base)?));
        for number in left {
            let Some((root, place)) = index.in_other_naming(base, &targets[number]) else {
                continue;
            };
            matches.roots.entry(component).or_insert_with(|| root.to_owned());
            matches.places[number] = Some(place);
        }
    }
    let is_all = |root: &String| base.names().all(|name| name.starts_with(root));
    let owners: Vec<_> = matches.roots.iter().filter(|(_, root)| is_all(root)).collect();
    match owners[..] {
        [] => {}
        [(&owner, _)] => {
            matches.left_out =
                components.into_iter().filter(|it| ![owner, ""].contains(it)).collect();
        }
        [(first, _), (second, _), ..] => {
            let first = quoted(first);
            let second = quoted(second);
            return Err(Error::invalid(format!("its {first} and its {second} both fit the base"))
                .with_hint(
                    "give the whole pipeline, or name the base's folder after its component",
                ));
        }
    }
    Ok(matches)
}

fn count_of(target: &AdapterTarget<'_>) -> u64 {
    target.change.shape().into_iter().fold(1, u64::saturating_mul)
}

/// Whether a target is for a model of transformers. Its path can begin as a component's name does.
fn is_of_model(loaded: &LoadedNames<'_>, target: &AdapterTarget<'_>) -> bool {
    target.component.is_empty()
        || (target.key.starts_with("transformer.")
            && loaded.architecture.is_some_and(|it| it.class.is_some()))
}

fn whole_path(target: &AdapterTarget<'_>) -> String {
    let dot = if target.component.is_empty() { "" } else { "." };
    format!("{}{dot}{}", target.component, target.path)
}

fn layers_per_block(base: &Checkpoint) -> Result<u64> {
    let path = if base.origin.layout.has_prefixes() { "unet/config.json" } else { "config.json" };
    let config = base.config(path.as_ref())?;
    Ok(config.and_then(|config| config.get("layers_per_block").ok()?).unwrap_or(2))
}

/// The prefixes under which the base may have a component.
fn roots(base: &Checkpoint, component: &str) -> Vec<String> {
    if component.is_empty() {
        return base.origin.layout.components.iter().map(Component::prefix).collect();
    }
    let named = std::iter::once(format!("{component}."));
    let mut roots: Vec<_> =
        named.chain(components::other_prefixes(component).map(str::to_owned)).collect();
    // Two text encoders can have the same names and shapes, and only their folders tell them apart.
    let folder = base.origin.files().first().map(|file| file.location().folder());
    let folder = folder.map(|at| at.name().into_owned()).filter(|name| keys::is_component(name));
    let is_possible = folder.is_none_or(|name| roots.contains(&format!("{name}.")));
    if is_possible && !base.origin.layout.has_prefixes() {
        roots.push(String::new());
    }
    roots
}

impl<'a> Index<'a> {
    fn of(base: &'a Checkpoint, roots: &[String], underscored: Option<u64>) -> Self {
        let mut index = Self { names: HashMap::new(), underscored };
        for name in base.names() {
            let Some(root) = roots.iter().find(|root| name.starts_with(*root)) else { continue };
            let (root, path) = name.split_at(root.len());
            for (added, path) in std::iter::once(("", path)).chain(path.split_once('.')) {
                let spelling = index.spelling(path);
                let rule = PrefixRule { root, added, removed: "" };
                index.names.entry(spelling).or_default().push((rule, name));
            }
        }
        index
    }

    fn spelling(&self, path: &str) -> String {
        let Some(layers) = self.underscored else { return path.to_owned() };
        let path = path.replace('.', "_");
        unet_names::to_diffusers(&path, layers).unwrap_or(path)
    }

    /// The tensors that `path` could mean, each with the prefix rule that leads to it.
    fn candidates<'b>(&'b self, path: &'b str) -> Vec<(PrefixRule<'b>, &'a str)> {
        let named =
            |path: &str| self.names.get(&self.spelling(path)).into_iter().flatten().copied();
        let mut found: Vec<_> = named(path).collect();
        // Early diffusers left out the place of this layer in its list. FLUX.2 has no such list.
        if let (true, Some((module, leaf))) = (found.is_empty(), path.rsplit_once(".to_out.")) {
            found.extend(named(&format!("{module}.to_out.0.{leaf}")));
        }
        // transformers has saved CLIP's text encoder both with this prefix and without.
        let of_clip = path.strip_prefix("text_model_").map(|rest| ("text_model", rest));
        if let Some((removed, rest)) = of_clip.or_else(|| path.split_once('.')) {
            let shorter = named(rest).filter(|(rule, _)| rule.added.is_empty());
            found.extend(shorter.map(|(rule, name)| (PrefixRule { removed, ..rule }, name)));
        }
        found
    }

    /// Where the base has a target, if one of the two has diffusers' names and the other those of the
    /// model's makers. Also gives the root that it is under.
    fn in_other_naming(
        &self,
        base: &Checkpoint,
        target: &AdapterTarget<'_>,
    ) -> Option<(&'a str, Place<'a>)> {
        let own = self.spelling(&target.path);
        let count = count_of(target);
        let as_it_is =
            Translation { names: vec![own.clone()], part: None, has_swapped_halves: false };
        let translations = original_names::translations(&own).into_iter();
        translations.chain((!target.component.is_empty()).then_some(as_it_is)).find_map(
            |translation| {
                let only = |name: &String| {
                    let mut found = self
                        .names
                        .get(name)?
                        .iter()
                        .filter(|(rule, _)| ["", "text_model"].contains(&rule.added));
                    found
                        .next()
                        .filter(|_| found.next().is_none())
                        .map(|(rule, name)| (rule.root, *name))
                };
                let (roots, names): (Vec<_>, Vec<_>) =
                    translation.names.iter().map(only).collect::<Option<_>>()?;
                let whole = Place::of(base, names)?;
                let place = match translation.part {
                    Some((position, parts)) if position + 1 == parts => whole.end(count)?,
                    Some((position, _)) => whole.part(position * count, count)?,
                    None if translation.has_swapped_halves => {
                        let half = whole.count() / 2;
                        Place { runs: [whole.end(half)?.runs, whole.part(0, half)?.runs].concat() }
                    }
                    None => whole,
                };
                Some((roots[0], place))
            },
        )
    }

    fn best_rule<'b>(
        &'b self,
        base: &Checkpoint,
        targets: impl Iterator<Item = &'b AdapterTarget<'b>>,
    ) -> Result<Option<PrefixRule<'b>>> {
        // For each rule, how many factors fit a tensor, how many name one, and an example.
        let mut votes = IndexMap::new();
        for target in targets {
            if matches!(target.change, Delta::Whole(_)) {
                continue;
            }
            let count = count_of(target);
            for (rule, name) in self.candidates(&target.path) {
                let (fitting, named, _) = votes.entry(rule).or_insert((0, 0, name));
                *fitting += usize::from(base.tensors[name].elements() == count);
                *named += 1;
            }
        }
        let rank = |rule: &PrefixRule<'_>, &(fitting, named, _): &(usize, usize, &str)| {
            Reverse((named, fitting, rule.added.is_empty(), rule.removed.is_empty()))
        };
        votes.sort_by_cached_key(rank);
        if let (Some((first, one)), Some((second, other))) =
            (votes.get_index(0), votes.get_index(1))
            && rank(first, one) == rank(second, other)
            && (first.root, first.added) != (second.root, second.added)
        {
            let one = quoted(one.2);
            let other = quoted(other.2);
            return Err(Error::invalid(format!("its names fit {one} as well as {other}"))
                .with_hint("give just the part of the model that it was trained on"));
        }
        Ok(votes.first().map(|(rule, _)| *rule))
    }
}
