//! Finding the tensors of each layer of a stack.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use super::name_parts::{first_number, number_of};
use super::{Part, Stack};

/// The modules that only a layer for multi-token prediction has.
const PREDICTION_PARTS: [&str; 4] = ["eh_proj.", "enorm.", "hnorm.", "shared_head."];

/// The layers of a stack that have any tensor, by number.
pub(crate) struct Layers<'a> {
    pub stack: &'a Stack,
    pub members: BTreeMap<u64, Vec<Member<'a>>>,
}

/// A tensor of a layer.
pub(crate) struct Member<'a> {
    /// Its name, without the prefix of its component.
    pub name: &'a str,
    /// Its key, before and after the layer's number.
    module: &'a str,
    pub rest: String,
}

impl Part<'_> {
    /// The stacks that the names of the tensors show, for a model with no config.
    pub fn numbered_modules(&self) -> Vec<Stack> {
        let tensors = self.tensors();
        let modules = tensors.iter().filter_map(|(name, _)| Some(first_number(name)?.0));
        let stack = |module: &str| Stack {
            modules: vec![module.to_owned()],
            config: String::new(),
            keys: Vec::new(),
            facts: None,
        };
        modules.collect::<IndexSet<_>>().into_iter().map(stack).collect()
    }

    /// Finds the layers of each of `stacks`.
    pub fn layers<'a>(&'a self, stacks: &'a [Stack]) -> Vec<Layers<'a>> {
        let mut all: Vec<_> =
            stacks.iter().map(|stack| Layers { stack, members: BTreeMap::new() }).collect();
        let unsupported = self.checkpoint.unsupported.keys().map(String::as_str);
        let names = self.checkpoint.names().chain(unsupported).filter(|_| !stacks.is_empty());
        for name in names.filter_map(|name| name.strip_prefix(&self.prefix)) {
            let key = self.architecture.key(name);
            for Layers { stack, members } in &mut all {
                if let Some((number, member)) = stack.member(name, &key) {
                    members.entry(number).or_default().push(member);
                }
            }
        }
        all
    }

    /// The layer of `stack` that a name is in, and its place in that.
    pub fn member<'a>(&self, stack: &'a Stack, name: &'a str) -> Option<(u64, Member<'a>)> {
        stack.member(name, &self.architecture.key(name))
    }

    /// The name that a tensor has once its layer has moved from `old` to `new`.
    pub fn renumbered(&self, member: &Member<'_>, old: u64, new: u64) -> Option<String> {
        let wanted = format!("{}{new}.{}", member.module, member.rest);
        let parts: Vec<_> = member.name.split('.').collect();
        let places = (0..parts.len()).filter(|&place| number_of(parts[place]) == Some(old));
        let number = new.to_string();
        let changed =
            |place: usize| [&parts[..place], &[&*number], &parts[place + 1..]].concat().join(".");
        places.map(changed).find(|name| self.architecture.key(name) == wanted)
    }
}

impl Stack {
    fn member<'a>(&'a self, name: &'a str, key: &str) -> Option<(u64, Member<'a>)> {
        self.modules.iter().find_map(|module| {
            let (number, rest) = key.strip_prefix(module)?.split_once('.')?;
            Some((number_of(number)?, Member { name, module, rest: rest.to_owned() }))
        })
    }
}

impl Layers<'_> {
    /// The numbers of the layers past `count` that predict further tokens, or that a loader ignores.
    pub fn extra(&self, part: &Part<'_>, count: u64) -> Vec<u64> {
        if self.members.range(count..).next().is_none() {
            return Vec::new();
        }
        let is_of_prediction = |member: &Member<'_>| {
            PREDICTION_PARTS.iter().any(|start| member.rest.starts_with(start))
        };
        let is_extra = |members: &[Member<'_>]| {
            members.iter().any(is_of_prediction)
                || members.iter().all(|it| part.architecture.ignores(it.name))
        };
        self.members
            .range(count..)
            .filter(|(_, it)| is_extra(it))
            .map(|(&number, _)| number)
            .collect()
    }

    /// A pattern for the names of the stack's tensors.
    pub fn glob(&self, part: &Part<'_>) -> String {
        let name = self.members.values().flatten().next().map_or("", |member| member.name);
        format!("{}{}*", part.prefix, first_number(name).map_or(name, |(module, _)| module))
    }
}
