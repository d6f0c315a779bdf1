//! Weighted sums, whose factors are given or come from a pass.

use std::sync::Arc;

use super::Inputs;
use crate::error::Result;
use crate::tensor::Tensor;
use crate::tensor::content::Progress;
use crate::tensor::formula::Formula;
use crate::tensor::overflow::Overflow;
use crate::tensor::sum::{BATCH, WeightedSum};

pub(super) fn merge(Inputs { base, others }: Inputs, overflow: Arc<Overflow>) -> Tensor {
    let divisor = if others[0].weight.is_some() { 1.0 } else { 1.0 + others.len() as f64 };
    let dtype = base.dtype();
    let own = (base, 1.0 - others.iter().filter_map(|it| it.weight).sum::<f64>());
    let others = others.into_iter().map(|it| (it.tensor, it.weight.unwrap_or(1.0)));
    WeightedSum { own, others: others.collect(), divisor }.rounded(dtype, overflow)
}

impl Inputs {
    /// A sum in which `factors` gives that of the base, and that of every other.
    pub(super) fn weighted_by(
        &self,
        overflow: Arc<Overflow>,
        factors: impl Fn(&Self, Progress<'_>) -> Result<[f64; 2]> + Send + Sync + 'static,
    ) -> Tensor {
        let pass = self.pass(move |inputs, progress| {
            let [own, other] = factors(inputs, progress)?;
            // Zero times a mask's infinity would be NaN.
            let others = inputs.others.iter().filter(|_| other != 0.0);
            let others = others.map(|it| (it.tensor.clone(), other)).collect();
            Ok(WeightedSum { own: (inputs.base.clone(), own), others, divisor: 1.0 })
        });
        let flag = overflow.clone();
        let sum = Formula::new(self.base.shape(), &pass.as_input(), move |first, count| {
            pass.get()?.values(first, count, &flag)
        });
        self.finished(sum.in_batches_of(BATCH), overflow)
    }
}
