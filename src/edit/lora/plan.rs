//! What becomes of each tensor of the base.

use crate::tensor::overflow::Overflow;
use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexMap;

use super::adapter::{AdapterTarget, Delta, Factors};
use super::tied::Matched;
use crate::checkpoint::Checkpoint;
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::model::conv1d;
use crate::model::head;
use crate::quantized::Scales;
use crate::tensor::Tensor;
use crate::tensor::low_rank::Update;
use crate::tensor::sum::WeightedSum;
use crate::text::{NameList, quoted};

/// What is done to one tensor, in this order.
#[derive(Default)]
pub(super) struct TensorChanges {
    pub whole: Option<Tensor>,
    sum: Option<(Tensor, f64)>,
    updates: Vec<Update>,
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
            trunks: base.names().chain(adapted).map(|name| trunk(name).to_owned()).collect(),
            tensors: IndexMap::new(),
            quantized: NameList::default(),
            misfits: Vec::new(),
        }
    }

    /// Everything in the plan that depends on the base's config, as text.
    pub fn settings_text(&self) -> String {
        let names: Vec<_> = self.tensors.keys().collect();
        serde_json::json!([self.has_conv1d, names]).to_string()
    }

    /// Whether a target that the base lacks is a new module. Anything but a head is more likely
    /// there under another name.
    pub fn is_new(&self, target: &AdapterTarget<'_>) -> bool {
        let path = &target.path;
        let is_saved_head = matches!(target.change, Delta::Whole(_))
            && !self.trunks.contains(trunk(path))
            && !(head::is_head(path) && self.base.names().any(head::is_head))
            && target.settings.is_some_and(|settings| settings.saves(path));
        is_saved_head || self.tensors.contains_key(path)
    }

    /// Records a target's change to the tensor `name`. Whole tensors must be added first, since
    /// they can change a shape.
    pub fn add(&mut self, target: &AdapterTarget<'_>, name: String) {
        let old = self.base.tensors.get(&name);
        let is_whole = matches!(target.change, Delta::Whole(_));
        if old.is_some_and(|old| {
            self.scales.is_quantized(&name, old.dtype())
                || (!old.dtype().is_castable() && (!is_whole || old.shape().len() > 1))
        }) {
            return self.quantized.push(&name);
        }
        let mut steps = self.tensors.get_mut(&name).map(std::mem::take).unwrap_or_default();
        let shape = steps.whole.as_ref().or(old).map(|it| it.shape().to_vec());
        let misfit = match (&target.change, shape.as_deref()) {
            (Delta::Whole(new), _) if old.is_none_or(|old| can_replace(target, new, old)) => {
                steps.whole = Some(new.clone());
                None
            }
            (Delta::Sum(added, factor), Some(shape)) if added.shape() == shape => {
                steps.sum = Some((added.clone(), *factor));
                None
            }
            (Delta::Whole(tensor) | Delta::Sum(tensor, _), _) => Some(tensor.spec.to_string()),
            (Delta::Product(factors), shape) => {
                let update = shape.and_then(|shape| self.update(target, factors, shape));
                let misfit = update.is_none().then(|| format!("{:?}", factors.shape()));
                steps.updates.extend(update);
                misfit
            }
        };
        if let Some(wanted) = misfit {
            let key = quoted(target.key);
            let name = quoted(&name);
            let found =
                steps.whole.as_ref().or(old).map(|it| it.spec.to_string()).unwrap_or_default();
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

fn trunk(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

impl TensorChanges {
    /// The tensor with the changes applied. It keeps the dtype of `old`; a new tensor keeps its
    /// own.
    pub fn result(&self, old: Option<&Tensor>, overflow: Arc<Overflow>) -> Option<Tensor> {
        let start = self.whole.as_ref().or(old)?;
        let dtype = old.filter(|old| old.dtype().is_castable()).unwrap_or(start).dtype();
        Some(match (&self.sum, dtype) {
            (Some(added), _) => {
                let others = vec![added.clone()];
                WeightedSum { own: (start.clone(), 1.0), others, divisor: 1.0 }
                    .rounded(dtype, overflow)
            }
            _ if self.updates.is_empty() => start.cast(dtype, Some(overflow)).edited(),
            (_, Dtype::F64) => start.adapted::<f64>(&self.updates, dtype, &overflow),
            _ => start.adapted::<f32>(&self.updates, dtype, &overflow),
        })
    }
}
