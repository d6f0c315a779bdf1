//! Giving each tensor and each plain value of a pickle its dotted path.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::tensors::{Storage, Tensors};
use crate::container::collection::{Collection, beyond_limit};
use crate::error::Unusable;
use crate::format::pickle::numpy::{self, Array};
use crate::format::pickle::{Call, Id, Object, Pickle, plain};
use crate::text::quoted;

const MAX_DEPTH: usize = 256;
/// The work budget for each object in the pickle. A step is one byte of a path or a value, and a
/// visit costs `VISIT` steps. Most objects are visited once.
const STEPS_PER_OBJECT: usize = 64;
const SPARE_STEPS: usize = 200_000_000;
/// The cost of visiting an object, in steps.
const VISIT: usize = 32;
/// The attributes of `nn.Module` that are left out of paths, as they are in `state_dict()`.
const OF_MODULES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

type WalkResult = Result<(), Unusable>;

/// Adds a pickle's tensors and values to `found` under the prefix `path`, which may be empty.
/// `name` is used for a lone unnamed tensor.
pub(super) fn walk(
    tensors: &Tensors<'_>,
    found: &mut Collection,
    path: &str,
    name: &str,
) -> WalkResult {
    let pickle = tensors.pickle;
    let mut walk = Walk {
        pickle,
        tensors,
        found,
        name,
        path: Some(path.to_owned()).filter(|path| !path.is_empty()),
        above: HashMap::new(),
        instances_above: 0,
        barren: HashSet::new(),
        steps: STEPS_PER_OBJECT * pickle.len() + SPARE_STEPS,
        is_quiet: false,
    };
    walk.visit(pickle.root)?;
    let strays = pickle.stray_persistent_ids().filter_map(|id| Storage::of(pickle, id));
    for key in strays.map(|storage| storage.key).collect::<BTreeSet<_>>() {
        found.add(&format!("storage.{key}"), Err("put in place only by running code".into()))?;
    }
    Ok(())
}

struct Walk<'a> {
    pickle: &'a Pickle,
    tensors: &'a Tensors<'a>,
    found: &'a mut Collection,
    name: &'a str,
    /// The current dotted path. The root is `None`, since an empty string is a valid key.
    path: Option<String>,
    /// The ancestors of the current object, each with the value of `instances_above` on entering
    /// it.
    above: HashMap<Id, usize>,
    instances_above: usize,
    /// The instances that have been visited, and led to no tensor.
    barren: HashSet<Id>,
    /// The remaining work budget.
    steps: usize,
    /// Whether plain values are skipped, as they are in modules and private attributes.
    is_quiet: bool,
}

impl Walk<'_> {
    fn path(&self) -> &str {
        self.path.as_deref().unwrap_or(self.name)
    }

    fn spend(&mut self, steps: usize) -> WalkResult {
        self.steps = self.steps.saturating_sub(steps);
        if self.steps == 0 {
            return Err(beyond_limit(
                "has a pickle whose references multiply into millions of paths",
            )
            .into());
        }
        Ok(())
    }

    fn visit(&mut self, id: Id) -> WalkResult {
        self.spend(VISIT)?;
        // A cycle through an instance is a normal back-reference, and is skipped. A cycle of only
        // lists and dicts is refused.
        match self.above.get(&id) {
            Some(&instances) if instances < self.instances_above => return Ok(()),
            Some(_) => {
                let path = quoted(self.path());
                return Err(beyond_limit(&format!(
                    "has a pickle with a cycle: {path} holds itself"
                ))
                .into());
            }
            None if self.barren.contains(&id) => return Ok(()),
            None if self.above.len() == MAX_DEPTH => {
                return Err(beyond_limit("has a pickle that is nested more than 256 deep").into());
            }
            None => {}
        }
        if let Some(text) = self.plain(id) {
            let key = self.path.as_deref().unwrap_or(self.name);
            return if self.is_quiet { Ok(()) } else { Ok(self.found.add_value(key, &text)?) };
        }
        self.above.insert(id, self.instances_above);
        self.enter(id)?;
        self.above.remove(&id);
        Ok(())
    }

    /// A string as it is, and any other plain value as JSON.
    fn plain(&mut self, id: Id) -> Option<String> {
        if let Object::Text(text) | Object::Global(text) = self.pickle.get(id) {
            self.steps = self.steps.saturating_sub(text.len());
            return Some(text.to_string());
        }
        plain::json_of(self.pickle, id, &mut self.steps)
    }

    fn enter(&mut self, id: Id) -> WalkResult {
        if let Some(pieces) = self.tensors.pieces(id)? {
            self.spend(VISIT * pieces.as_ref().map_or(0, |it| it.fragments.len()))?;
            return Ok(self.found.add_pieces(self.path.as_deref().unwrap_or(self.name), pieces)?);
        }
        if let Some(rebuilt) = self.tensors.rebuild(id)? {
            self.found.add(self.path.as_deref().unwrap_or(self.name), rebuilt.tensor_or_reason)?;
            return self
                .within_instance(|walk| walk.quietly(true, |walk| walk.state(rebuilt.state)));
        }
        match self.pickle.get(id) {
            Object::Sequence(items) => self.items(items),
            Object::Dict(_) => self.entries(id),
            &Object::Call(call) => {
                let before = self.found.count();
                self.instance(id, call)?;
                // An enum's member or a path has no state, and is worth showing at each use.
                let has_state = !self.pickle.entries(call.state).is_empty();
                self.barren.extend((has_state && self.found.count() == before).then_some(id));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn under(&mut self, key: &str, id: Id) -> WalkResult {
        self.spend(key.len())?;
        let length = self.path.as_ref().map(String::len);
        match &mut self.path {
            Some(path) => path.extend([".", key]),
            None => self.path = Some(key.to_owned()),
        }
        self.visit(id)?;
        self.path = self.path.take().zip(length).map(|(mut path, length)| {
            path.truncate(length);
            path
        });
        Ok(())
    }

    fn quietly(
        &mut self,
        is_quiet: bool,
        work: impl FnOnce(&mut Self) -> WalkResult,
    ) -> WalkResult {
        let was_quiet = self.is_quiet;
        self.is_quiet |= is_quiet;
        work(self).map(|()| self.is_quiet = was_quiet)
    }

    fn within_instance(&mut self, work: impl FnOnce(&mut Self) -> WalkResult) -> WalkResult {
        self.instances_above += 1;
        work(self).map(|()| self.instances_above -= 1)
    }

    fn items(&mut self, items: &[Id]) -> WalkResult {
        items
            .iter()
            .enumerate()
            .try_for_each(|(number, &item)| self.under(&number.to_string(), item))
    }

    fn entries(&mut self, dict: Id) -> WalkResult {
        let pickle = self.pickle;
        pickle
            .entries(dict)
            .iter()
            .enumerate()
            .try_for_each(|(number, &[key, value])| self.entry(number, key, value))
    }

    /// Visits one dict entry. A key that is not a plain value is named by its position, and is
    /// itself searched for tensors.
    fn entry(&mut self, number: usize, key: Id, value: Id) -> WalkResult {
        let member =
            |(_, arguments): (_, &[Id])| Some(*arguments.first().filter(|_| arguments.len() == 1)?);
        let name = self.plain(key).or_else(|| self.plain(member(self.pickle.call(key)?)?));
        if let Some(name) = name {
            return self.under(&name, value);
        }
        self.quietly(true, |walk| walk.under(&format!("{number}.key"), key))?;
        self.under(&number.to_string(), value)
    }

    /// Visits a class instance: its constructor's arguments, its items and its state.
    fn instance(&mut self, id: Id, call: Call) -> WalkResult {
        let pickle = self.pickle;
        let class = pickle.global(call.callee);
        let arguments = pickle.sequence(call.arguments);
        let items = pickle.sequence(call.items).unwrap_or_default();
        match (class.unwrap_or_default(), arguments.unwrap_or_default(), numpy::array(pickle, id)) {
            (_, _, Some(Array::Objects(all))) => self.visit(all),
            (_, _, Some(_)) | ("_codecs.encode", ..) => Ok(()),
            // A state dict has the versions of its modules as an attribute.
            ("collections.OrderedDict" | "collections.defaultdict", arguments, _) => {
                // Python 2 passes the entries to the constructor as a list of pairs.
                let pairs = arguments.iter().filter_map(|&all| pickle.sequence(all)).flatten();
                for (number, &pair) in pairs.enumerate() {
                    match pickle.sequence(pair) {
                        Some(&[key, value]) => self.entry(number, key, value)?,
                        _ => self.under(&number.to_string(), pair)?,
                    }
                }
                self.entries(id)?;
                self.within_instance(|walk| walk.quietly(true, |walk| walk.state(call.state)))
            }
            (class, arguments, _) => self.within_instance(|walk| {
                let content =
                    ["_content", "_val"].into_iter().find_map(|it| pickle.attribute(id, it));
                match (class, arguments, content) {
                    (_, _, Some(content)) if class.starts_with("omegaconf.") => {
                        return walk.visit(content);
                    }
                    ("copy_reg._reconstructor" | "copyreg._reconstructor", &[_, _, value], _) => {
                        walk.unless_none(value)?;
                    }
                    (_, &[value, ..], _) if class.starts_with("torch.jit._pickle.") => {
                        walk.visit(value)?;
                    }
                    (_, &[only], _) => walk.visit(only)?,
                    (_, [], _) => {}
                    _ => walk.visit(call.arguments)?,
                }
                // What is called can itself be the result of a call, and hold anything.
                if class.is_empty() {
                    walk.quietly(true, |walk| walk.visit(call.callee))?;
                }
                walk.items(items)?;
                walk.entries(id)?;
                walk.state(call.state)
            }),
        }
    }

    fn unless_none(&mut self, id: Id) -> WalkResult {
        if id == Pickle::NONE { Ok(()) } else { self.visit(id) }
    }

    /// Visits an object's pickled state: usually a dict of attributes, or with `__slots__` two
    /// dicts.
    fn state(&mut self, state: Id) -> WalkResult {
        let pickle = self.pickle;
        let is_dict = |id: Id| {
            let is_ordered = matches!(pickle.call(id), Some(("collections.OrderedDict", [])));
            id == Pickle::NONE || is_ordered || matches!(pickle.get(id), Object::Dict(_))
        };
        match pickle.sequence(state) {
            _ if is_dict(state) => self.attributes(state),
            Some(&[own, slots]) if is_dict(own) && is_dict(slots) => {
                self.attributes(own).and_then(|()| self.attributes(slots))
            }
            _ => self.visit(state),
        }
    }

    fn attributes(&mut self, dict: Id) -> WalkResult {
        let pickle = self.pickle;
        let is_module = pickle.entry(dict, "_parameters").is_some();
        for (number, &[key, value]) in pickle.entries(dict).iter().enumerate() {
            match pickle.text(key) {
                Some(name) if is_module && OF_MODULES.contains(&name) => {
                    self.quietly(true, |walk| walk.visit(value))?;
                }
                Some(name) => {
                    self.quietly(is_module || name.starts_with('_'), |it| it.under(name, value))?;
                }
                None => self.entry(number, key, value)?,
            }
        }
        Ok(())
    }
}
