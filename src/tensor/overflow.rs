//! Failing where arithmetic has changed a finite value into an infinity or NaN.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::lru;
use crate::error::{Error, Result};
use crate::text::quoted;

const KEEP: &str = "--allow non-finite (`allow=` in Python) keeps such values all the same";

/// Decides what an overflow in one tensor leads to: an error, unless a [`Permit`] is held.
#[derive(Debug)]
pub(crate) struct Overflow {
    /// A lazy tensor has no name until it is put in a checkpoint.
    tensor: OnceBox<String>,
    permits: AtomicUsize,
}

/// Lets some tensors have infinities and NaNs for as long as it lives.
pub(crate) struct Permit(Vec<Arc<Overflow>>);

impl Overflow {
    pub fn of(tensor: &str) -> Arc<Self> {
        let overflow = Self::unnamed();
        overflow.name(tensor);
        overflow
    }

    pub(super) fn unnamed() -> Arc<Self> {
        Arc::new(Self { tensor: OnceBox::new(), permits: AtomicUsize::new(0) })
    }

    /// Gives it this tensor's name, unless it has one.
    pub fn name(&self, tensor: &str) {
        self.tensor.get_or_init(|| tensor.to_owned().into());
    }

    /// For a computation whose values are checked elsewhere.
    pub(super) fn ignored() -> Arc<Self> {
        Arc::new(Self { tensor: OnceBox::new(), permits: AtomicUsize::new(1) })
    }

    /// Fails if `has_happened`, which is not called while that is permitted.
    pub(super) fn check(&self, has_happened: impl FnOnce() -> bool) -> Result<()> {
        if self.permits.load(Relaxed) > 0 || !has_happened() {
            return Ok(());
        }
        let name = self.shown_name();
        Err(Error::invalid(format!("a finite value of {name} would become infinite or NaN"))
            .with_hint(
                "choose a dtype with more range, such as bf16, or leave that tensor out of the \
                 edit; `safetfs check --values` finds infinity and NaN in what you mix in",
            )
            .and_hint(KEEP))
    }

    /// As [`Overflow::check`], for values that are not finite to begin with.
    pub(super) fn check_stored(&self, has_any: impl FnOnce() -> bool) -> Result<()> {
        self.check(has_any).map_err(|_| {
            Error::invalid(format!("{} would have infinite or NaN values", self.shown_name()))
                .with_hint("its training may have diverged: `safetfs check --values` finds them")
                .and_hint(KEEP)
        })
    }

    fn shown_name(&self) -> String {
        self.tensor.get().map_or_else(|| "a lazy tensor".into(), |name| quoted(name))
    }
}

impl FromIterator<Arc<Overflow>> for Permit {
    fn from_iter<I: IntoIterator<Item = Arc<Overflow>>>(tensors: I) -> Self {
        let tensors = Vec::from_iter(tensors);
        for each in &tensors {
            each.permits.fetch_add(1, Relaxed);
        }
        Self(tensors)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        for each in &self.0 {
            each.permits.fetch_sub(1, Relaxed);
        }
        // What has been cached meanwhile was not checked.
        if !self.0.is_empty() {
            lru::clear();
        }
    }
}
