//! A tensor with adapters merged into it, by one edit after another.
//!
//! The column norms of each DoRA depend on all the adapters under it. A pass for each would compute
//! those again every time. So the last one goes through the whole chain, a strip of columns at a
//! time, and finds the norms of all of them.

use std::any::Any;
use std::sync::Arc;

use super::content::{Content, ContentRef, Progress, Visitor};
use super::formula::Formula;
use super::index::Item;
use super::low_rank::Update;
use super::overflow::Overflow;
use super::pass::Pass;
use super::real::Real;
use super::{Tensor, dora};
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};

/// The bytes in a strip, of which two are in memory at a time.
const STRIP: u64 = 32 << 20;

/// What has been done to a matrix, in which no column has depended on another.
struct Chain<T> {
    start: Tensor,
    last: Option<Arc<Link<T>>>,
}

struct Link<T> {
    before: Option<Arc<Self>>,
    action: Action<T>,
}

enum Action<T> {
    Add(Update),
    /// An update with magnitudes of columns, and the pass that gives its factors.
    Dora(Update, Arc<Pass<Vec<T>>>),
    Round(Dtype),
}

impl Tensor {
    /// This tensor with `updates` added, computed in `T` and rounded to `to`. A finite value that
    /// becomes infinite or NaN is reported to `overflow`.
    pub(crate) fn adapted<T: Real>(
        &self,
        updates: &[Update],
        to: Dtype,
        overflow: &Arc<Overflow>,
    ) -> Self {
        let mut chain = (self.shape().len() == 2).then(|| Chain::<T>::of(self));
        let mut values = Formula::<T>::of(self);
        for update in updates {
            values = update.added_to(values, overflow);
            let Some(magnitudes) = &update.magnitudes else {
                chain = chain.map(|chain| chain.and(Action::Add(update.clone())));
                continue;
            };
            chain = chain.filter(|_| magnitudes.are_of_columns);
            if !dora::needs_a_pass(&values, magnitudes) {
                values = dora::with_row_norms(values, &magnitudes.values, overflow.clone());
                continue;
            }
            let pass = Pass::new(values.inputs.clone(), {
                let under = chain.as_ref().map(Chain::share);
                let (whole, update, magnitudes) =
                    (values.clone(), update.clone(), magnitudes.clone());
                move |progress| match under.as_ref().filter(|it| it.is_worth_strips()) {
                    Some(under) => under.factors_in_strips(&update, STRIP, progress),
                    None => dora::factors(&whole, &magnitudes, progress),
                }
            });
            chain = chain.map(|chain| chain.and(Action::Dora(update.clone(), pass.clone())));
            values = dora::with_factors(values, magnitudes, pass, overflow.clone());
        }
        let Self { spec, content } =
            values.rounded(to, Some(overflow.clone())).watched(overflow.clone());
        let Some(chain) = chain.map(|chain| chain.and(Action::Round(to))) else {
            return Self { spec, content };
        };
        Self { spec: spec.clone(), content: Arc::new(Adapted { content, spec, chain }) }
    }
}

impl<T: Real> Chain<T> {
    fn of(tensor: &Tensor) -> Self {
        let adapted = tensor.content.as_any().and_then(<dyn Any>::downcast_ref::<Adapted<T>>);
        match adapted.filter(|adapted| adapted.spec == tensor.spec) {
            Some(adapted) => adapted.chain.share(),
            None => Self { start: tensor.clone(), last: None },
        }
    }

    fn share(&self) -> Self {
        Self { start: self.start.clone(), last: self.last.clone() }
    }

    fn and(self, action: Action<T>) -> Self {
        Self { last: Some(Arc::new(Link { before: self.last, action })), ..self }
    }

    /// Its actions, from the last to the first.
    fn actions(&self) -> impl Iterator<Item = &Action<T>> {
        let links = std::iter::successors(self.last.as_deref(), |link| link.before.as_deref());
        links.map(|link| &link.action)
    }

    /// Strips pay if they spare a pass, unless each would fetch or compute the start anew.
    fn is_worth_strips(&self) -> bool {
        let start = &self.start;
        let is_one_strip = start.elements() * size_of::<T>() as u64 <= STRIP;
        self.actions().any(|action| matches!(action, Action::Dora(_, pass) if !pass.is_done()))
            && (is_one_strip || (start.steps() == 0 && !start.content.is_fetched()))
    }

    /// The factors of the DoRA `next`, which follows this chain. Those of each DoRA in the chain are
    /// found on the way, and given to their passes.
    fn factors_in_strips(
        &self,
        next: &Update,
        strip: u64,
        progress: Progress<'_>,
    ) -> Result<Vec<T>> {
        self.start.content.prepare(0, self.start.nbytes(), progress)?;
        let mut actions: Vec<_> = self.actions().map(|action| (action, Vec::new())).collect();
        let mut last = Vec::new();
        let [rows, columns] = [0, 1].map(|axis| self.start.shape()[axis]);
        let width = (strip / size_of::<T>() as u64 / rows).max(1);
        for left in (0..columns).step_by(width as usize) {
            let [start, stop] = [left, left + width].map(|column| Some(column as i64));
            let picked = Item::Range { start, stop, step: None };
            let mut values = Formula::of(&self.start.select(&[Item::WHOLE, picked])?);
            for (action, factors) in actions.iter_mut().rev() {
                values = match action {
                    Action::Round(dtype) => Formula::of(&values.rounded(*dtype, None)),
                    Action::Add(update) | Action::Dora(update, _) => {
                        update_strip(values, &update.of_columns(picked)?, factors, progress)?
                    }
                };
            }
            update_strip(values, &next.of_columns(picked)?, &mut last, progress)?;
        }
        for (action, factors) in actions {
            if let Action::Dora(_, pass) = action {
                pass.set(factors);
            }
        }
        Ok(last)
    }
}

/// Applies an update to a strip, and appends its factors if it is a DoRA.
fn update_strip<T: Real>(
    values: Formula<T>,
    update: &Update,
    factors: &mut Vec<T>,
    progress: Progress<'_>,
) -> Result<Formula<T>> {
    let sum = update.added_to(values, &Overflow::ignored());
    let Some(magnitudes) = &update.magnitudes else { return Ok(sum) };
    let sum = sum.in_memory(progress)?;
    let own = dora::factors(&sum, magnitudes, progress)?;
    factors.extend(&own);
    let pass = Pass::new(sum.inputs.clone(), move |_| Ok(own.clone()));
    Ok(dora::with_factors(sum, magnitudes, pass, Overflow::ignored()))
}

/// Content from which the next adapter can learn the chain that made it.
struct Adapted<T> {
    content: ContentRef,
    spec: Spec,
    chain: Chain<T>,
}

impl<T: Real> Content for Adapted<T> {
    fn len(&self) -> u64 {
        self.content.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.content.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.content.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        self.content.visit_inputs(offset, length, visitor);
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::content;
    use crate::tensor::low_rank::Magnitudes;

    #[test]
    fn strips_give_the_same_bytes_as_one_adapter_at_a_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut matrix = |rows: u64, columns: u64| {
            let values: Vec<_> = (0..rows * columns).map(|_| random.f32() - 0.5).collect();
            let content = content::bytes(bytemuck::cast_slice(&values).to_vec());
            Tensor { spec: Spec::new(Dtype::F32, [rows, columns]), content }
        };
        let start = matrix(37, 50).cast(Dtype::BF16, None);
        let updates = [true, false, true, true].map(|is_dora| Update {
            left: matrix(3, 37).transposed(),
            right: matrix(50, 3).transposed(),
            scale: 0.3,
            magnitudes: is_dora.then(|| Magnitudes { values: matrix(1, 50), are_of_columns: true }),
        });
        let merge = |tensor: Tensor, update: &Update| {
            tensor.adapted::<f32>(std::slice::from_ref(update), Dtype::BF16, &Overflow::ignored())
        };
        let bytes = |tensor: &Tensor| tensor.content.read_vec(0, tensor.nbytes()).unwrap();
        let stored = |tensor: Tensor| Tensor { content: content::bytes(bytes(&tensor)), ..tensor };
        let expected = updates.iter().fold(start.clone(), |so_far, it| stored(merge(so_far, it)));
        assert_eq!(bytes(&updates.iter().fold(start.clone(), merge)), bytes(&expected));

        // Narrow strips, which leave the earlier passes with nothing to do.
        let under = updates[..3].iter().fold(start, merge);
        let chain = Chain::<f32>::of(&under);
        assert!(chain.is_worth_strips());
        chain.factors_in_strips(&updates[3], 37 * 4 * 7, &mut |_, _| Ok(())).unwrap();
        assert!(!chain.is_worth_strips());
        assert_eq!(bytes(&merge(under, &updates[3])), bytes(&expected));
    }
}
