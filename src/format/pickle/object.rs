//! The objects of a pickle. They refer to each other by number, so they can form cycles.

use std::borrow::Cow;

pub(crate) type Id = u32;

pub(crate) enum Object {
    None,
    Bool(bool),
    Integer(i64),
    /// An integer too large for `i64`, as JSON: a number, or beyond 128 bits a string of its two's
    /// complement in hexadecimal.
    LongInteger(Box<str>),
    Float(f64),
    Text(Box<str>),
    Bytes(Box<[u8]>),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// A dict, as alternating keys and values.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(Box<str>),
    Call(Call),
    /// Something that is stored outside the pickle, by its id.
    Persistent(Id),
}

/// The result of calling something, which is usually an instance of a class.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub callee: Id,
    /// The sequence of arguments.
    pub arguments: Id,
    /// The state that `BUILD` set. This and the next two fields are `Pickle::NONE` if unset.
    pub state: Id,
    /// The sequence of items that were appended to the result.
    pub items: Id,
    /// The dict of entries that were set on the result.
    pub entries: Id,
}

pub(crate) struct Pickle {
    pub(super) objects: Vec<Object>,
    pub root: Id,
}

impl Pickle {
    /// The id of Python's `None` in every pickle.
    pub const NONE: Id = 0;

    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id as usize]
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn persistent_ids(&self) -> impl Iterator<Item = Id> {
        self.objects.iter().filter_map(|object| match object {
            Object::Persistent(id) => Some(*id),
            _ => None,
        })
    }

    /// The persistent ids that are unreachable from the root. Only running the pickle would put
    /// their objects in place.
    pub fn stray_persistent_ids(&self) -> impl Iterator<Item = Id> {
        let mut is_reached = vec![false; self.len()];
        let mut waiting = vec![self.root];
        while let Some(id) = waiting.pop() {
            if !std::mem::replace(&mut is_reached[id as usize], true) {
                match self.get(id) {
                    Object::Sequence(inner) | Object::Dict(inner) => waiting.extend(inner),
                    &Object::Call(Call { callee, arguments, state, items, entries }) => {
                        waiting.extend([callee, arguments, state, items, entries]);
                    }
                    &Object::Persistent(inner) => waiting.push(inner),
                    _ => {}
                }
            }
        }
        self.persistent_ids().filter(move |&id| !is_reached[id as usize])
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        match self.get(id) {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The object as a non-negative integer.
    pub fn count(&self, id: Id) -> Option<u64> {
        self.integer(id)?.try_into().ok()
    }

    pub fn integer(&self, id: Id) -> Option<i64> {
        match *self.get(id) {
            Object::Integer(number) => Some(number),
            _ => None,
        }
    }

    pub fn is_true(&self, id: Id) -> bool {
        matches!(self.get(id), Object::Bool(true) | Object::Integer(1))
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        match self.get(id) {
            Object::Global(name) => Some(name),
            // torch's old format stores a module's class with its source code.
            Object::Persistent(id) => match self.sequence(*id)? {
                &[kind, class, ..] if self.text(kind) == Some("module") => match self.get(class) {
                    Object::Global(name) => Some(name),
                    _ => None,
                },
                _ => None,
            },
            _ => None,
        }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        match self.get(id) {
            Object::Sequence(items) => Some(items),
            _ => None,
        }
    }

    /// The name of what was called, and its arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let Object::Call(call) = self.get(id) else { return None };
        Some((self.global(call.callee)?, self.sequence(call.arguments)?))
    }

    /// The key-value pairs of a dict or a dict-like instance. Empty for any other object.
    pub fn entries(&self, id: Id) -> &[[Id; 2]] {
        let id = if let Object::Call(call) = self.get(id) { call.entries } else { id };
        match self.get(id) {
            Object::Dict(flat) => flat.as_chunks().0,
            _ => &[],
        }
    }

    /// The state of an instance, or `Pickle::NONE` if the object has none.
    pub fn state(&self, id: Id) -> Id {
        if let Object::Call(call) = self.get(id) { call.state } else { Self::NONE }
    }

    /// Looks up `key` in a dict. Only the first 256 entries are searched, to bound the time.
    pub fn entry(&self, dict: Id, key: &str) -> Option<Id> {
        let mut entries = self.entries(dict).iter().take(256);
        entries.find(|&&[each, _]| self.text(each) == Some(key)).map(|&[_, value]| value)
    }

    pub fn attribute(&self, instance: Id, name: &str) -> Option<Id> {
        self.entry(self.state(instance), name)
    }

    /// A shape, from a `torch.Size` or a tuple of up to 64 non-negative integers.
    pub fn sizes(&self, id: Id) -> Option<Vec<u64>> {
        let id = if let Some(("torch.Size", &[inner])) = self.call(id) { inner } else { id };
        let items = self.sequence(id).filter(|it| it.len() <= crate::format::MAX_DIMENSIONS)?;
        items.iter().map(|&item| self.count(item)).collect()
    }

    /// The object as bytes, in any encoding: Python 2 pickles them as strings, and protocol 2 as
    /// Latin-1 text.
    pub fn bytes(&self, id: Id) -> Option<Cow<'_, [u8]>> {
        match (self.get(id), self.call(id)) {
            (Object::Bytes(bytes), _) => Some(Cow::Borrowed(bytes)),
            (Object::Text(text), _) => Some(Cow::Borrowed(text.as_bytes())),
            (_, Some(("_codecs.encode", &[text, _]))) => {
                self.text(text)?.chars().map(|each| u8::try_from(each).ok()).collect()
            }
            (_, Some(("__builtin__.bytes" | "builtins.bytes", []))) => Some(Cow::Borrowed(&[])),
            _ => None,
        }
    }

    /// As [`Pickle::bytes`], but only for the few bytes of one scalar. It rejects longer ones in
    /// constant time.
    pub(super) fn short_bytes(&self, id: Id) -> Option<Vec<u8>> {
        let spelt =
            if let Some(("_codecs.encode", &[text, _])) = self.call(id) { text } else { id };
        match self.get(spelt) {
            Object::Text(text) if text.len() <= 16 => self.bytes(id).map(Cow::into_owned),
            Object::Bytes(bytes) if bytes.len() <= 8 => Some(bytes.to_vec()),
            _ => None,
        }
    }
}
