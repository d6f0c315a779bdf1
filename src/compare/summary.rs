//! Where in a model the differences are: by layer, and by kind of module.

use indexmap::IndexMap;
use serde::Serialize;

use super::values::{Difference, Norms};
use crate::text::is_digits;

/// A tensor that both sides have.
pub(crate) struct Measured<'a> {
    pub name: &'a str,
    pub is_changed: bool,
    /// How the values differ, or `None` if they cannot be compared.
    pub values: Option<Difference>,
}

#[derive(Default, Serialize)]
pub(crate) struct Summary<'a> {
    /// The tensors in which a NaN or an infinity came or went.
    pub non_finite: Vec<&'a str>,
    /// The layers with a changed tensor: first those with non-finite changes, then the most
    /// changed.
    pub layers: Vec<Group>,
    pub modules: Vec<Group>,
    #[serde(skip)]
    pub all: Group,
}

#[derive(Default, Serialize)]
pub(crate) struct Group {
    pub name: String,
    pub tensors: usize,
    pub changed: usize,
    /// The relative L2 distance over all the group's changed tensors together.
    pub relative_l2: Option<f64>,
    pub non_finite: u64,
    #[serde(skip)]
    norms: Norms,
}

impl Group {
    fn add(&mut self, tensor: &Measured<'_>) {
        self.tensors += 1;
        self.changed += usize::from(tensor.is_changed);
        if let Some(values) = tensor.values.filter(|_| tensor.is_changed) {
            self.norms = self.norms.merge(values.norms);
            self.relative_l2 = Some(self.norms.relative_l2());
            self.non_finite += values.non_finite;
        }
    }
}

impl<'a> Summary<'a> {
    pub fn of(tensors: &[Measured<'a>]) -> Self {
        let mut all = Group::default();
        for tensor in tensors {
            all.add(tensor);
        }
        let bad = tensors.iter().filter(|each| each.values.is_some_and(|v| v.non_finite > 0));
        Self {
            non_finite: bad.map(|each| each.name).collect(),
            layers: grouped(tensors, layer_of),
            modules: grouped(tensors, kind_of),
            all,
        }
    }
}

fn grouped(tensors: &[Measured<'_>], name_of: fn(&str) -> String) -> Vec<Group> {
    let mut groups = IndexMap::<String, Group>::new();
    for tensor in tensors {
        groups.entry(name_of(tensor.name)).or_default().add(tensor);
    }
    let changed = groups.into_iter().filter(|(_, group)| group.changed > 0);
    let mut groups: Vec<_> = changed.map(|(name, group)| Group { name, ..group }).collect();
    groups.sort_by(|left, right| {
        let size = |group: &Group| group.relative_l2.unwrap_or(-1.0);
        (right.non_finite > 0).cmp(&(left.non_finite > 0)).then(size(right).total_cmp(&size(left)))
    });
    groups
}

/// The name without its last part, which is `weight` or the like.
fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}

/// The layer of a tensor: `h.5` for `h.5.mlp.c_fc.weight`. A name with no number gives its module.
fn layer_of(name: &str) -> String {
    match name.split('.').position(is_digits) {
        Some(place) => name.split('.').take(place + 1).collect::<Vec<_>>().join("."),
        None => module_of(name).to_owned(),
    }
}

/// The kind of module, with numbers as wildcards: `h.*.mlp.c_fc` for `h.5.mlp.c_fc.weight`.
fn kind_of(name: &str) -> String {
    let parts = module_of(name).split('.').map(|part| if is_digits(part) { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}
