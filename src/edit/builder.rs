//! Making the result of an edit. The edit says which tensors replace which, and the builder sees to
//! the rest: names that clash, lineage, ties, tensors that cannot be read, and overflow.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::map::{Entry, IndexMap};

use super::findings::Findings;
use crate::checkpoint::{Checkpoint, History};
use crate::error::Error;
use crate::format::layout;
use crate::format::metadata::{BY_TENSOR, Metadata};
use crate::model::{Ties, ties};
use crate::tensor::Tensor;
use crate::tensor::overflow::Overflow;
use crate::text::quoted;

/// Builds an edited checkpoint from its base. Input names refer to the base's tensors, unsupported
/// tensors or tied names.
pub(super) struct Builder<'a> {
    base: &'a Arc<Checkpoint>,
    /// What becomes of each of the base's tensors, in their order.
    fates: Vec<Fate>,
    added: IndexMap<String, Tensor>,
    /// The new names of unsupported tensors and tied names. `None` removes one.
    other_names: HashMap<String, Option<String>>,
    history: History,
}

/// `Replaced` could say it all. The others spare most edits a list for each tensor.
enum Fate {
    Kept,
    Renamed(String),
    Changed(Tensor),
    Replaced(Vec<(String, Tensor)>),
}

impl<'a> Builder<'a> {
    pub fn new(base: &'a Arc<Checkpoint>) -> Self {
        Self {
            base,
            fates: base.tensors.values().map(|_| Fate::Kept).collect(),
            added: IndexMap::new(),
            other_names: HashMap::new(),
            history: base.history.clone(),
        }
    }

    /// Removes `inputs`. `outputs` take the place of the first, and so its shard and its ties.
    pub fn replace(&mut self, inputs: &[&str], outputs: Vec<(String, Tensor)>) {
        let mut outputs = Some(outputs);
        for position in inputs.iter().filter_map(|&name| self.base.tensors.get_index_of(name)) {
            self.fates[position] = Fate::Replaced(outputs.take().unwrap_or_default());
        }
        self.added.extend(outputs.into_iter().flatten());
    }

    /// Removes everything. Each group of new tensors takes the place of the one that it is made from.
    pub fn replace_all(
        &mut self,
        groups: impl Iterator<Item = (Option<String>, Vec<(String, Tensor)>)>,
    ) {
        let base = self.base;
        let listed = ties::in_metadata(base).map(|(tied, _)| tied);
        for name in base.names().chain(base.unsupported.keys().map(String::as_str)).chain(listed) {
            self.remove(name);
        }
        for (input, outputs) in groups {
            match input
                .and_then(|name| base.tensors.get_index_of(&name))
                .map(|at| &mut self.fates[at])
            {
                Some(Fate::Replaced(own)) => own.extend(outputs),
                _ => self.added.extend(outputs),
            }
        }
    }

    /// Adds or replaces the tensor called `name`.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        if let Some(position) = self.base.tensors.get_index_of(name) {
            self.fates[position] = Fate::Changed(tensor);
        } else {
            self.other_names.insert(name.to_owned(), None);
            self.added.insert(name.to_owned(), tensor);
        }
    }

    /// Replaces the tensor called `name` by what `make` gives. If a tied copy of it has been
    /// replaced, it takes that result instead, so that the two are still known to be one.
    pub fn compute(
        &mut self,
        name: &str,
        ties: &Ties<'_>,
        make: impl FnOnce(Arc<Overflow>) -> Tensor,
    ) {
        let old = &self.base.tensors[name];
        let mut copies = ties.get(name).into_iter().flat_map(|tie| &tie.stored);
        let made = copies.find_map(|copy| {
            let (position, _, tensor) = self.base.tensors.get_full(copy)?;
            let Fate::Changed(new) = &self.fates[position] else { return None };
            tensor.is_same_as(old).then(|| new.clone())
        });
        let tensor = made.unwrap_or_else(|| make(self.overflow(name)));
        self.set(name, tensor);
    }

    pub fn rename(&mut self, name: &str, new: String) {
        match self.base.tensors.get_index_of(name) {
            Some(position) => self.fates[position] = Fate::Renamed(new),
            None => drop(self.other_names.insert(name.to_owned(), Some(new))),
        }
    }

    pub fn remove(&mut self, name: &str) {
        match self.base.tensors.get_index_of(name) {
            Some(position) => self.fates[position] = Fate::Replaced(Vec::new()),
            None => drop(self.other_names.insert(name.to_owned(), None)),
        }
    }

    /// What to tell if computing the tensor of this new name makes a finite value infinite.
    pub fn overflow(&mut self, name: &str) -> Arc<Overflow> {
        self.history.overflows.watch(name)
    }

    /// Notes that the result has a tensor from elsewhere under this name, and any overflow of it.
    pub fn adopt(&mut self, name: &str, tensor: &Tensor) {
        for overflow in tensor.overflows() {
            overflow.name(name);
            self.history.overflows.push(overflow);
        }
    }

    /// Notes that the result depends on the files of `operand`, and passes on its warnings.
    pub fn mix_in(&mut self, operand: &Checkpoint, findings: &mut Findings) {
        findings.warnings.extend(operand.warnings.iter().cloned());
        self.history.overflows.add(&operand.history.overflows);
        let config = operand.companions.entries.iter().filter(|each| each.is_adapter_config());
        let config = config.filter_map(|each| each.content.clone()?.ok());
        let contents = operand.tensors.values().map(|tensor| tensor.content.clone()).chain(config);
        let files = Arc::make_mut(&mut self.history.operand_files);
        let mut seen: HashSet<_> = files.iter().map(|it| Arc::as_ptr(it).addr()).collect();
        let blobs = contents.flat_map(|content| content.inputs()).map(|run| run.blob);
        files.extend(blobs.filter(|it| seen.insert(Arc::as_ptr(it).addr())));
    }

    /// Records the config values that the edit's results depend on.
    pub fn used_settings(&mut self, settings: impl IntoIterator<Item = String>) {
        Arc::make_mut(&mut self.history.settings_used).extend(settings);
    }

    /// Builds the checkpoint. If two tensors get one name, the second is left out and a mistake is
    /// reported.
    pub fn finish(self, findings: &mut Findings) -> Checkpoint {
        let mut names = Names::default();
        let unsupported = self.base.unsupported.iter().filter_map(|(name, what)| {
            let new = self.new_name(name).filter(|new| names.give(new, name))?;
            Some((new.to_owned(), what.clone()))
        });
        let unsupported = Arc::new(unsupported.collect());
        let metadata = self.metadata_with_ties(&mut names);

        let Self { base, fates, added, history, .. } = self;
        let mut tensors = IndexMap::with_capacity(base.tensors.len());
        let mut inputs = Vec::with_capacity(base.tensors.len());
        let mut add = |name: String, tensor: Tensor, input: Option<usize>| {
            findings.mistakes.extend(layout::check_storable(&name, &tensor.spec).err());
            let old_name = |input: Option<usize>| Some(base.tensors.get_index(input?)?.0);
            let holder = names.holders.get(&name);
            let entry = tensors.entry(name);
            let holder = match (&entry, holder) {
                (Entry::Occupied(taken), _) => {
                    old_name(inputs[taken.index()]).unwrap_or(taken.key())
                }
                (Entry::Vacant(_), Some(holder)) => holder,
                (Entry::Vacant(_), None) => {
                    entry.or_insert(tensor);
                    return inputs.push(input);
                }
            };
            let clash = [entry.key(), holder, old_name(input).unwrap_or(entry.key())];
            names.clashes.push(clash.map(String::clone));
        };
        for (position, (fate, (name, tensor))) in fates.into_iter().zip(&base.tensors).enumerate() {
            match fate {
                Fate::Kept => add(name.clone(), tensor.clone(), Some(position)),
                Fate::Renamed(name) => add(name, tensor.clone(), Some(position)),
                Fate::Changed(tensor) => add(name.clone(), tensor, Some(position)),
                Fate::Replaced(outputs) => {
                    for (name, tensor) in outputs {
                        add(name, tensor, Some(position));
                    }
                }
            }
        }
        for (name, tensor) in added {
            add(name, tensor, None);
        }
        findings.mistakes.extend(names.clash_error());

        let mut built = base.with_tensors(tensors, inputs);
        built.unsupported = unsupported;
        if let Some(metadata) = metadata {
            built.metadata = (!metadata.is_empty()).then(|| metadata.into());
        }
        built.history = history.with_lineage_of(built.history);
        forget_stale_list(&mut built);
        built
    }

    /// The name that `name` has after the edit, or `None` if it is removed.
    fn new_name<'s>(&'s self, name: &'s str) -> Option<&'s str> {
        match self.base.tensors.get_index_of(name).map(|position| &self.fates[position]) {
            Some(Fate::Kept | Fate::Changed(_)) => Some(name),
            Some(Fate::Renamed(new)) => Some(new),
            Some(Fate::Replaced(outputs)) => outputs.first().map(|(new, _)| &**new),
            None => self.other_names.get(name).map_or(Some(name), Option::as_deref),
        }
    }

    /// The metadata with its ties renamed along with their tensors; `None` if that changes nothing.
    /// A removed tensor's ties go too, or they would attach to the next tensor of that name.
    fn metadata_with_ties(&self, names: &mut Names) -> Option<Metadata> {
        ties::in_metadata(self.base).next()?;
        let mut metadata = Metadata::default();
        let mut keys = Names::default();
        for (key, value) in self.base.metadata() {
            let is_tie = ties::is_in_metadata(self.base, (key, value));
            let new =
                [key, value].map(|text| if is_tie { self.new_name(text) } else { Some(text) });
            if let [Some(new_key), Some(value)] = new {
                if !is_tie || names.give(new_key, key) {
                    keys.give(new_key, key);
                }
                metadata.insert(new_key, value);
            }
        }
        names.clashes.append(&mut keys.clashes);
        (self.base.metadata.as_deref() != Some(&metadata)).then_some(metadata)
    }
}

/// Removes the list of tensors that `torch.distributed.checkpoint` keeps in the metadata, once it
/// lacks some. Without it, torch takes each tensor to be whole.
fn forget_stale_list(built: &mut Checkpoint) {
    if built.origin.incomplete.is_none() && !built.names_missing_from_list().is_empty() {
        let kept = built.metadata.as_ref().map(|all| all.filtered(|key| key != BY_TENSOR));
        built.metadata = kept.map(Arc::new);
    }
}

#[derive(Default)]
struct Names {
    /// The old name of each new one, for those that are no tensors.
    holders: HashMap<String, String>,
    /// Each is a new name, and two old ones that would both get it.
    clashes: Vec<[String; 3]>,
}

impl Names {
    /// Assigns the name `new` to `old`. If it is taken, records the clash and returns false.
    fn give(&mut self, new: &str, old: &str) -> bool {
        let Some(holder) = self.holders.get(new) else {
            self.holders.insert(new.to_owned(), old.to_owned());
            return true;
        };
        self.clashes.push([new, holder, old].map(str::to_owned));
        false
    }

    fn clash_error(&self) -> Option<Error> {
        let [new, first, second] = self.clashes.first()?.each_ref().map(|name| quoted(name));
        let more = match self.clashes.len() - 1 {
            0 => String::new(),
            more => format!(", and {more} more would lose their names in the same way"),
        };
        let message = format!("{first} and {second} would both be named {new}{more}");
        let hint = "make the pattern narrower, or drop one of them first";
        Some(Error::invalid(message).with_hint(hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::dtype::{Dtype, Spec};
    use crate::tensor::content;

    fn tensor() -> Tensor {
        Tensor { spec: Spec::new(Dtype::U8, [1]), content: content::bytes([0]) }
    }

    fn named(names: &[&str]) -> Vec<(String, Tensor)> {
        names.iter().map(|&name| (name.to_owned(), tensor())).collect()
    }

    fn base() -> Arc<Checkpoint> {
        let ties = [("head", "k"), ("twin", "v")].map(|(key, value)| (key.into(), value.into()));
        Arc::new(Checkpoint {
            tensors: named(&["qkv", "k", "v", "norm"]).into_iter().collect(),
            metadata: Some(Metadata::from_iter(ties).into()),
            ..Checkpoint::empty()
        })
    }

    #[test]
    fn many_tensors_replace_many() {
        let base = base();
        let mut findings = Findings::default();
        let mut builder = Builder::new(&base);
        builder.set("new", tensor());
        builder.replace(&["qkv"], named(&["a", "b"]));
        builder.replace(&["k", "v"], named(&["kv"]));
        let built = builder.finish(&mut findings);
        assert!(built.names().eq(["a", "b", "kv", "norm", "new"]));
        assert!((0..5).map(|n| built.home_of(n)).eq([Some(0), Some(0), Some(1), Some(3), None]));
        assert_eq!([built.predecessor_of(0), built.predecessor_of(1)], [Some(0), None]);
        assert!(built.metadata().eq([("head", "kv")]));
        assert!(findings.into_result().unwrap().is_empty());
    }

    #[test]
    fn no_two_get_one_name() {
        for outputs in [["a", "a"], ["a", "norm"], ["a", "head"], ["a", "__metadata__"]] {
            let base = base();
            let mut findings = Findings::default();
            let mut builder = Builder::new(&base);
            builder.replace(&["qkv"], named(&outputs));
            builder.finish(&mut findings);
            assert_eq!(findings.mistakes.len(), 1, "{outputs:?}");
        }
    }
}
