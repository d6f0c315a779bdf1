//! An adapter's tensors, gathered by what they change.

use indexmap::IndexMap;

use super::factors::{Factors, Module};
use super::keys::{self, Key, KeyRole};
use super::settings::{Settings, unknown};
use super::stacked::{self, Stack};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::LoadedNames;
use crate::tensor::Tensor;
use crate::text::{NameList, quoted};

/// What an adapter does to one tensor of its base.
pub(super) struct AdapterTarget<'a> {
    /// The name of one of the adapter's tensors, for messages.
    pub key: &'a str,
    pub component: &'static str,
    /// The name of the base's tensor within that component, as the adapter spells it.
    pub path: String,
    pub change: Delta,
    pub settings: Option<&'a Settings>,
}

pub(super) enum Delta {
    Product(Factors),
    /// A product for each matrix of a stack.
    Products(Stack),
    /// A tensor to add, and its scale.
    Sum(Tensor, f64),
    /// New values for the rows with these numbers.
    Rows(Tensor, Vec<u64>),
    Whole(Tensor),
}

impl Delta {
    /// The shape of the tensor that it is for, unless that is transposed or has other rows too.
    pub fn shape(&self) -> Vec<u64> {
        match self {
            Self::Product(factors) => factors.shape(),
            Self::Products(stack) => stack.shape(),
            Self::Sum(tensor, _) | Self::Rows(tensor, _) | Self::Whole(tensor) => {
                tensor.shape().to_vec()
            }
        }
    }
}

/// Groups an adapter's tensors into changes to the base's tensors. `strength` multiplies each
/// scale.
pub(super) fn targets<'a>(
    adapter: &'a Checkpoint,
    settings: &'a IndexMap<String, Settings>,
    base: &LoadedNames<'_>,
    strength: f64,
) -> Result<Vec<AdapterTarget<'a>>> {
    let mut targets = Vec::new();
    for ((component, path, depth), module) in modules(adapter)? {
        let settings = settings.get(component).or(settings.get(""));
        let layer = Layer { module, path, depth, settings, strength };
        let changes = layer.changes(base)?.into_iter();
        targets.extend(changes.map(|(key, path, change)| AdapterTarget {
            key,
            component,
            path,
            change,
            settings,
        }));
    }
    stacked::orient(targets.iter_mut().filter_map(|target| match &mut target.change {
        Delta::Products(stack) => Some((target.key, stack)),
        _ => None,
    }))?;
    Ok(targets)
}

/// The adapter's tensors by their component, their path, and their depth among PEFT's wrappers.
fn modules(adapter: &Checkpoint) -> Result<IndexMap<(&'static str, String, usize), Module<'_>>> {
    let mut modules = IndexMap::<_, Module<'_>>::new();
    let is_of_mlx = adapter.names().any(keys::is_of_mlx);
    for (name, tensor) in adapter.tensors().filter(|(name, _)| !keys::is_spare(name, adapter)) {
        if let Some(kind) = keys::other_kind(name) {
            return Err(unknown(&format!("{kind}, in {}", quoted(name))));
        }
        let Key { component, path, role, depth, .. } = Key::parse(name);
        let (path, role) = match path.strip_suffix(".m").filter(|_| is_of_mlx) {
            Some(module) => (module.to_owned(), KeyRole::Magnitudes),
            None => (path, role),
        };
        let module = modules.entry((component, path, depth)).or_default();
        if let Some((other, _)) = module.insert(role, (name, tensor)) {
            let name = quoted(name);
            let other = quoted(other);
            return Err(Error::invalid(format!("{other} and {name} stand for the same thing")));
        }
    }
    if !adapter.unsupported.is_empty() {
        let names: NameList = adapter.unsupported.keys().collect();
        return Err(Error::invalid(format!("some of its tensors cannot be read: {names}")));
    }
    let empty: NameList =
        adapter.tensors().filter(|(_, it)| it.nbytes() == 0).map(|(name, _)| name).collect();
    if modules.is_empty() || !empty.is_empty() {
        let what = if modules.is_empty() {
            "it has no tensors".into()
        } else {
            format!("there are no values in {empty}")
        };
        return Err(Error::invalid(format!("it is empty: {what}")).with_hint(
            "ZeRO-3 and FSDP save that unless the ranks' weights are gathered first: save it again",
        ));
    }
    let is_change = |role: &KeyRole| ![KeyRole::Whole, KeyRole::Alpha].contains(role);
    if !modules.values().flat_map(Module::keys).any(is_change) {
        let names: NameList = adapter.names().collect();
        return Err(Error::invalid(format!("it has no LoRA factors among its tensors: {names}"))
            .with_hint("to mix in a whole model, blend it"));
    }
    Ok(modules)
}

/// What an adapter has for one layer.
struct Layer<'a> {
    module: Module<'a>,
    path: String,
    depth: usize,
    settings: Option<&'a Settings>,
    strength: f64,
}

/// The name of one of the adapter's tensors, that of the base's tensor, and what happens to it.
type Change<'a> = (&'a str, String, Delta);

impl<'a> Layer<'a> {
    fn changes(mut self, base: &LoadedNames<'_>) -> Result<Vec<Change<'a>>> {
        let path = self.path.clone();
        let mut changes = Vec::new();
        if let Some((key, tensor)) = self.module.shift_remove(&KeyRole::Whole) {
            changes.push((key, path.clone(), Delta::Whole(tensor.clone())));
        }
        for (role, leaf) in [(KeyRole::Difference, "weight"), (KeyRole::BiasDifference, "bias")] {
            if let Some((key, tensor)) = self.module.shift_remove(&role) {
                changes.push((
                    key,
                    format!("{path}.{leaf}"),
                    Delta::Sum(tensor.clone(), self.strength),
                ));
            }
        }
        if let Some((key, rows)) = self.module.shift_remove(&KeyRole::Tokens) {
            // PEFT passes over such a norm, and no weights can stand for that.
            if base.has(&format!("{path}.embed_norm.weight")) {
                return Err(unknown("trainable_token_indices on an embedding with its own norm")
                    .with_hint("load it unmerged, or train the embedding with modules_to_save"));
            }
            let indices =
                self.settings.and_then(|it| it.token_indices(&path)).ok_or_else(|| {
                    Error::invalid(format!(
                        "no trainable_token_indices says which rows {} has",
                        quoted(key)
                    ))
                    .with_hint("put its adapter_config.json beside it")
                })?;
            changes.push((
                key,
                format!("{path}.weight"),
                Delta::Rows(rows.clone(), indices.to_vec()),
            ));
        }
        match (self.module.len(), self.module.get(&KeyRole::Alpha)) {
            (0, _) => {}
            // With no factors beside it, this is a parameter that happens to have that name.
            (1, Some(&(key, tensor))) => {
                changes.push((key, format!("{path}.alpha"), Delta::Whole(tensor.clone())));
            }
            _ => changes.extend(self.products(base)?),
        }
        Ok(changes)
    }

    fn products(&self, base: &LoadedNames<'_>) -> Result<Vec<Change<'a>>> {
        let Self { module, path, depth, settings, strength } = self;
        let (key, first) = module[0];
        if let Some(settings) = settings {
            if keys::is_of_mlx(key) && first.shape().len() == 3 {
                let experts =
                    stacked::of_mlx(module, path, settings.scale(path, 1)? * strength, base)?;
                return Ok(experts
                    .into_iter()
                    .map(|(name, it)| (key, name, Delta::Product(it)))
                    .collect());
            }
            if let Some(parameter) =
                stacked::parameters_of(path, settings, base)?.into_iter().nth(*depth)
            {
                let change =
                    match stacked::of_peft(module, &parameter, settings, (base, *strength))? {
                        Some(stack) => Delta::Products(stack),
                        None => Delta::Product(Factors::of(
                            module,
                            &parameter,
                            Some(settings),
                            *strength,
                        )?),
                    };
                return Ok(vec![(key, parameter, change)]);
            }
        }
        let factors = Factors::of(module, path, *settings, *strength)?;
        let bias = module.get(&KeyRole::UpBias);
        let bias = bias
            .map(|&(key, it)| (key, format!("{path}.bias"), Delta::Sum(it.clone(), factors.scale)));
        Ok(bias
            .into_iter()
            .chain([(key, format!("{path}.weight"), Delta::Product(factors))])
            .collect())
    }
}

/// Whether no factor has been trained: every B is still zero. It reads up to the first that is not.
pub(super) fn is_untrained(adapter: &Checkpoint) -> Result<bool> {
    const CHUNK: u64 = 1024;
    let mut ups =
        adapter.tensors().filter(|(name, _)| Key::parse(name).role == KeyRole::Up).peekable();
    let has_any = ups.peek().is_some();
    for (name, up) in ups {
        // An embedding's A starts at zero instead.
        if Key::parse(name).is_embedding {
            return Ok(false);
        }
        for first in (0..up.elements()).step_by(CHUNK as usize) {
            let values = up.read_f64(first, CHUNK.min(up.elements() - first) as usize)?;
            if values.iter().any(|&value| value != 0.0) {
                return Ok(false);
            }
        }
    }
    Ok(has_any)
}
