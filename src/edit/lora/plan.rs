//! What becomes of each tensor of the base.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::adapter::{AdapterTarget, Delta};
use super::changes::TensorChanges;
use super::factors::Factors;
use super::tied::Matched;
use crate::checkpoint::Checkpoint;
use crate::format::config::Config;
use crate::model::{Place, conv1d, first_part, head};
use crate::quantized::Scales;
use crate::tensor::Tensor;
use crate::tensor::low_rank::Update;
use crate::text::{NameList, quoted};

/// A tensor of the loaded model that the base has in other pieces.
pub(super) struct Placed<'a> {
    pub place: Place<'a>,
    /// Its values before the merge.
    tensor: Tensor,
    /// The name of one of the adapter's tensors for it.
    pub key: &'a str,
}

pub(super) struct MergePlan<'a> {
    base: &'a Checkpoint,
    scales: Scales<'a>,
    /// Whether the model has `Conv1D` layers, if its config tells.
    has_conv1d: Option<bool>,
    /// The first name segments of the layers that the base has or the adapter updates.
    trunks: HashSet<String>,
    /// The changes by tensor name. Some names may be new to the base.
    pub tensors: IndexMap<String, TensorChanges>,
    /// Those of `tensors` that are not the base's own, under names that are made up for them.
    pub placed: IndexMap<String, Placed<'a>>,
    pub quantized: NameList,
    /// A message for each shape mismatch.
    pub misfits: Vec<String>,
}

impl<'a> MergePlan<'a> {
    pub fn new(base: &'a Checkpoint, config: Option<&Config>, matched: &Matched<'_, '_>) -> Self {
        let adapted = matched.iter().filter(|(it, _)| matches!(it.change, Delta::Product(_)));
        let adapted = adapted.map(|(target, _)| &*target.path);
        Self {
            base,
            scales: Scales::of(base),
            has_conv1d: config.and_then(conv1d::has_conv1d),
            trunks: base.names().chain(adapted).map(|name| first_part(name).to_owned()).collect(),
            tensors: IndexMap::new(),
            placed: IndexMap::new(),
            quantized: NameList::default(),
            misfits: Vec::new(),
        }
    }

    /// Everything in the plan that depends on the base's config, as text.
    pub fn settings_text(&self) -> String {
        let names: Vec<_> = self.tensors.keys().collect();
        serde_json::json!([self.has_conv1d, names]).to_string()
    }

    /// The names of the tensors that the adapter replaces or adds whole.
    pub fn wholes(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().filter(|(_, it)| it.whole.is_some()).map(|(name, _)| &**name)
    }

    pub fn is_added(&self, name: &str) -> bool {
        self.tensors.contains_key(name) && self.old(name).is_none()
    }

    /// What the base has for one of the plan's tensors.
    pub fn old(&self, name: &str) -> Option<&Tensor> {
        self.placed.get(name).map(|it| &it.tensor).or_else(|| self.base.tensors.get(name))
    }

    /// Whether a target that the base lacks is a new module. Unless `are_names_known`, anything but a
    /// head is more likely there under another name.
    pub fn is_new(&self, target: &AdapterTarget<'_>, are_names_known: bool) -> bool {
        let path = &target.path;
        let is_saved_module = matches!(target.change, Delta::Whole(_))
            && (are_names_known || !self.trunks.contains(first_part(path)))
            && !(head::is_head(path) && self.base.names().any(head::is_head))
            && target.settings.is_some_and(|settings| settings.saves(path));
        is_saved_module || self.tensors.contains_key(path)
    }

    fn is_quantized(&self, name: &str, target: &AdapterTarget<'_>) -> bool {
        let is_whole = matches!(target.change, Delta::Whole(_));
        self.base.tensors.get(name).is_some_and(|old| {
            self.scales.is_quantized(name, old.dtype())
                || (!old.dtype().is_castable() && (!is_whole || old.shape().len() > 1))
        })
    }

    /// Records a target's change to a tensor that the base has in other pieces.
    pub fn add_at(&mut self, target: &AdapterTarget<'a>, place: Place<'a>) {
        if let Some(name) = place.names().find(|name| self.is_quantized(name, target)) {
            return self.quantized.push(name);
        }
        let (first, run) = &place.runs[0];
        let shape = target.change.shape();
        // A layer can be linear in one library and a convolution of size 1 in another.
        let own = self.base.tensors[*first].shape();
        let shape = if place.runs.len() == 1
            && run.end - run.start == self.base.tensors[*first].elements()
        {
            own.to_vec()
        } else {
            shape
        };
        let Some(tensor) = place.tensor(self.base, &shape) else {
            let found = &self.base.tensors[*first].spec;
            let [key, first] = [target.key, first].map(quoted);
            return self.misfits.push(format!("{key} is for {shape:?}, and {first} is {found}"));
        };
        let name = format!("{first}[{}:]", run.start);
        self.placed.insert(name.clone(), Placed { place, tensor, key: target.key });
        self.add(target, name);
    }

    /// Records a target's change to the tensor `name`. Whole tensors must be added first, since
    /// they can change a shape.
    pub fn add(&mut self, target: &AdapterTarget<'_>, name: String) {
        if self.is_quantized(&name, target) {
            return self.quantized.push(&name);
        }
        let old = self.old(&name).cloned();
        let mut steps = self.tensors.get_mut(&name).map(std::mem::take).unwrap_or_default();
        let current = steps.whole.clone().or(old.clone());
        let shape = current.as_ref().map(Tensor::shape);
        let fits = match (&target.change, shape) {
            (Delta::Whole(new), _) if old.is_none_or(|old| can_replace(target, new, &old)) => {
                steps.whole = Some(new.clone());
                steps.frozen_copy =
                    target.key.ends_with(".base_layer.weight").then(|| target.key.into());
                true
            }
            (Delta::Sum(added, factor), Some(shape)) if added.shape() == shape => {
                steps.sums.push((added.clone(), *factor));
                true
            }
            (Delta::Rows(rows, numbers), Some(&[count, width]))
                if rows.shape() == [numbers.len() as u64, width] =>
            {
                steps.rows = Some((rows.clone(), numbers.clone()));
                numbers.iter().all(|&number| number < count)
            }
            (Delta::Product(factors), Some(shape)) => self
                .update(target, factors, shape)
                .map(|update| steps.updates.push(update))
                .is_some(),
            (Delta::Products(stack), Some(shape)) if stack.shape() == shape => {
                let is_transposed = stack.is_transposed == Some(true);
                steps.by_matrix = stack
                    .experts
                    .iter()
                    .filter_map(|it| it.update(&shape[1..], is_transposed))
                    .collect();
                true
            }
            _ => false,
        };
        if !fits {
            let wanted = match &target.change {
                Delta::Whole(tensor) | Delta::Sum(tensor, _) => tensor.spec.to_string(),
                Delta::Rows(rows, numbers) => {
                    format!("rows of {} up to {}", rows.spec, numbers.iter().max().unwrap_or(&0))
                }
                products => format!("{:?}", products.shape()),
            };
            let [key, name] = [target.key, &name].map(quoted);
            let found = current.map(|it| it.spec.to_string()).unwrap_or_default();
            self.misfits.push(format!("{key} is for {wanted}, and {name} is {found}"));
        }
        self.tensors.insert(name, steps);
    }

    fn update(
        &self,
        target: &AdapterTarget<'_>,
        factors: &Factors,
        shape: &[u64],
    ) -> Option<Update> {
        let module = target.path.strip_suffix(".weight").unwrap_or_default();
        let straight = factors.update(shape, false);
        let transposed = factors.update(shape, true);
        // `fan_in_fan_out` is one setting for the whole adapter, which PEFT ignores for ordinary
        // layers. So the model and the layer's name count for more.
        let is_said = target.settings.is_some_and(|it| it.is_transposing);
        match (self.has_conv1d, conv1d::is_named_as_conv1d(module)) {
            _ if factors.is_embedding => transposed,
            (Some(true), true) => transposed,
            (Some(true), false) => straight,
            _ if !is_said => straight,
            (Some(false), false) => straight.or(transposed),
            _ => transposed.or(straight),
        }
    }
}

/// Whether `new` may replace `old`. The first axis may differ where a vocabulary can grow, or a
/// retrained head can have other labels.
fn can_replace(target: &AdapterTarget<'_>, new: &Tensor, old: &Tensor) -> bool {
    let path = target.path.replace(".bias", ".weight");
    let can_grow = head::is_head(&path)
        || head::is_embedding(&path)
        || target.settings.is_some_and(|settings| settings.saves(&path));
    let fits =
        new.shape() == old.shape() || (can_grow && new.shape().get(1..) == old.shape().get(1..));
    fits && new.dtype().is_castable() == old.dtype().is_castable()
}
