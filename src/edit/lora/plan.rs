//! What becomes of each tensor of the base.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indexmap::IndexMap;

use super::adapter::{Change, Factors, Target};
use super::settings::Settings;
use super::tied::{self, Tie};
use crate::checkpoint::Checkpoint;
use crate::error::{Examples, quoted};
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::format::layers;
use crate::quantized::Scales;
use crate::tensor::formula::Formula;
use crate::tensor::low_rank::Update;
use crate::tensor::real::Real;
use crate::tensor::{Tensor, sum};

/// What is done to one tensor, in this order.
#[derive(Default)]
pub(super) struct Steps {
    pub whole: Option<Tensor>,
    sum: Option<(Tensor, f64)>,
    updates: Vec<Update>,
}

pub(super) struct Plan<'a> {
    base: &'a Checkpoint,
    scales: Scales<'a>,
    model_type: Option<String>,
    /// `None` once the adapter has given the head a weight of its own.
    pub tie: Option<Tie<'a>>,
    pub is_untied: bool,
    /// Some may be new to the base.
    pub tensors: IndexMap<String, Steps>,
    pub unmatched: Examples,
    pub quantized: Examples,
    /// Each says what does not fit.
    pub misfits: Vec<String>,
}

impl<'a> Plan<'a> {
    pub fn new(base: &'a Checkpoint, config: Option<&Config>, targets: &[Target<'_>]) -> Self {
        let tie = Tie::of(base, config);
        let unties = |target: &Target<'_>| {
            (tied::is_head(&target.path) || tied::is_embedding(&target.path))
                && target.settings.is_some_and(|it| it.saves(&target.path) && !it.keeps_ties())
        };
        let is_untied = tie.is_some() && targets.iter().any(unties);
        let mut tensors = IndexMap::new();
        if let Some(Tie { embedding, head: None }) = tie.as_ref().filter(|_| is_untied) {
            let named = targets.iter().find(|target| tied::is_head(&target.path));
            let head = named.map_or("lm_head.weight", |target| &target.path);
            let whole = Some(base.tensors[*embedding].clone());
            tensors.insert(head.to_owned(), Steps { whole, ..Steps::default() });
        }
        Self {
            base,
            scales: Scales::of(base),
            model_type: config.and_then(|config| config.get("model_type").ok()?),
            tie: tie.filter(|_| !is_untied),
            is_untied,
            tensors,
            unmatched: Examples::default(),
            quantized: Examples::default(),
            misfits: Vec::new(),
        }
    }

    /// The tensors that a target changes. `found` is the base's tensor of its name, and `root` the
    /// prefix of its component.
    pub fn names_for(&self, target: &Target<'_>, found: Option<&str>, root: &str) -> Vec<String> {
        let path = &target.path;
        let could_be_tied = tied::is_head(path) || tied::is_embedding(path);
        let is_new = || {
            matches!(target.change, Change::Whole(_))
                && target.settings.is_some_and(|settings| settings.saves(path))
        };
        match (&self.tie, found) {
            (Some(tie), _) if found.map_or(could_be_tied, |name| tie.has(name)) => {
                tie.names().map(str::to_owned).collect()
            }
            (_, Some(name)) => vec![name.to_owned()],
            (_, None) if self.tensors.contains_key(path) || is_new() => {
                vec![format!("{root}{path}")]
            }
            (_, None) => Vec::new(),
        }
    }

    /// Whole tensors have to come first, since they can change a shape.
    pub fn add(&mut self, target: &Target<'_>, name: String) {
        let old = self.base.tensors.get(&name);
        let is_tied = self.tie.as_ref().is_some_and(|tie| tie.has(&name));
        // Such a head's adapter is the embedding's own, under a second name.
        if is_tied
            && tied::is_head(&target.path)
            && target.settings.is_some_and(Settings::keeps_ties)
        {
            return;
        }
        let is_whole = matches!(target.change, Change::Whole(_));
        if old.is_some_and(|old| {
            self.scales.is_quantized(&name, old.dtype())
                || (!old.dtype().is_castable() && (!is_whole || old.shape().len() > 1))
        }) {
            return self.quantized.push(&name);
        }
        let mut steps = self.tensors.get_mut(&name).map(std::mem::take).unwrap_or_default();
        let shape = steps.whole.as_ref().or(old).map(|it| it.shape().to_vec());
        let misfit = match (&target.change, shape.as_deref()) {
            (Change::Whole(new), shape)
                if shape.is_none_or(|shape| can_replace(target, new, shape)) =>
            {
                steps.whole = Some(new.clone());
                None
            }
            (Change::Sum(added, factor), Some(shape)) if added.shape() == shape => {
                steps.sum = Some((added.clone(), *factor));
                None
            }
            (Change::Whole(tensor) | Change::Sum(tensor, _), _) => Some(tensor.shape().to_vec()),
            (Change::Product(factors), shape) => {
                let update = shape.and_then(|shape| self.update(target, factors, shape));
                let misfit = update.is_none().then(|| factors.shape());
                steps.updates.extend(update);
                misfit
            }
        };
        if let Some(wanted) = misfit {
            let (key, name, shape) = (quoted(target.key), quoted(&name), shape.unwrap_or_default());
            self.misfits.push(format!("{key} is for {wanted:?}, and {name} is {shape:?}"));
        }
        self.tensors.insert(name, steps);
    }

    fn update(&self, target: &Target<'_>, factors: &Factors, shape: &[u64]) -> Option<Update> {
        let module = target.path.strip_suffix(".weight").unwrap_or_default();
        let known = layers::is_transposing(self.model_type.as_deref(), module);
        if let Some(is_transposed) = factors.is_embedding.then_some(true).or(known) {
            return factors.update(shape, is_transposed);
        }
        // The setting is one for the whole adapter, and PEFT ignores it for ordinary layers.
        let is_said = target.settings.is_some_and(Settings::is_transposing);
        factors.update(shape, is_said).or_else(|| factors.update(shape, false))
    }
}

/// A vocabulary can grow, and a head that was trained anew can have other labels.
fn can_replace(target: &Target<'_>, new: &Tensor, shape: &[u64]) -> bool {
    let path = target.path.replace(".bias", ".weight");
    let can_grow = tied::is_head(&path)
        || tied::is_embedding(&path)
        || target.settings.is_some_and(|settings| settings.saves(&path));
    new.shape() == shape || (can_grow && new.shape().get(1..) == shape.get(1..))
}

impl Steps {
    /// It keeps the dtype of `old`. A tensor that is new has its own.
    pub fn result(&self, old: Option<&Tensor>, overflow: Arc<AtomicBool>) -> Option<Tensor> {
        let start = self.whole.as_ref().or(old)?;
        let dtype = old.filter(|old| old.dtype().is_castable()).unwrap_or(start).dtype();
        Some(match (&self.sum, dtype) {
            (Some(added), _) => sum::weighted(vec![(start.clone(), 1.0), added.clone()], 1.0)
                .rounded(dtype, Some(overflow)),
            _ if self.updates.is_empty() => start.cast_watched(dtype, Some(overflow)),
            (_, Dtype::F64) => self.updated::<f64>(start).rounded(dtype, Some(overflow)),
            _ => self.updated::<f32>(start).rounded(dtype, Some(overflow)),
        })
    }

    fn updated<T: Real>(&self, start: &Tensor) -> Formula<T> {
        self.updates.iter().fold(Formula::of(start), |values, update| update.added_to(values))
    }
}
