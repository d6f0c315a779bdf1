//! A tensor that a user's function makes from another, all at once.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::Tensor;
use super::content::{Content, Extent, Visitor};
use super::finite::{any_lost, are_finite};
use super::lru::LruCache;
use super::overflow::Overflow;
use super::real::Real;
use super::records::BATCH;
use crate::error::{Error, Result};
use crate::text::quoted;

pub(crate) trait Function: Any + Send + Sync {
    /// The new values for the tensor of this name, which is not read yet.
    fn call(&self, name: &str, tensor: &Tensor) -> Result<Tensor>;
}

pub(crate) type FunctionRef = Arc<dyn Function>;

impl Tensor {
    /// What `function` makes of this tensor. It runs at the first read, and its result is let go
    /// once that has all been read.
    pub(crate) fn through(
        &self,
        function: FunctionRef,
        name: &str,
        overflow: Arc<Overflow>,
    ) -> Self {
        let mapped = Mapped {
            input: self.clone(),
            name: name.to_owned(),
            function,
            overflow: overflow.clone(),
            cache: LruCache::for_whole_tensors(),
            served: 0.into(),
            checksum: OnceBox::new(),
        };
        Self { spec: self.spec.clone(), content: Arc::new(mapped) }
            .watched_by(self.steps(), overflow)
    }

    /// This tensor, read into memory whole at its first read, for reads in any order.
    pub(super) fn held(&self) -> Self {
        self.through(Arc::new(Identity), "", Overflow::ignored())
    }
}

struct Identity;

impl Function for Identity {
    fn call(&self, _: &str, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.clone())
    }
}

struct Mapped {
    input: Tensor,
    name: String,
    function: FunctionRef,
    overflow: Arc<Overflow>,
    cache: LruCache,
    /// The total length of the reads so far.
    served: AtomicU64,
    /// That of the first result, which any later one has to match.
    checksum: OnceBox<u32>,
}

impl Mapped {
    fn compute(&self) -> Result<Vec<u8>> {
        let result = self.function.call(&self.name, &self.input)?;
        if result.is_same_as(&self.input) {
            return result.content.read_vec(0, self.len());
        }
        let own = &self.input.spec;
        // NumPy widens a dtype of its own accord, as when BF16 is multiplied by a float.
        let are_floats = own.dtype.is_castable() && result.dtype().is_castable();
        if result.shape() != &*own.shape || !(are_floats || result.dtype() == own.dtype) {
            let name = quoted(&self.name);
            let message = format!("the function gave {} for {name}, which is {own}", result.spec);
            return Err(Error::invalid(message).with_hint(
                "map keeps each shape and dtype: use `only=` to pass over a tensor, or assign a new one",
            ));
        }
        if own.dtype.is_castable() || own.dtype.is_small_float() {
            if result.dtype().fits_f32() && own.dtype.fits_f32() {
                self.check_finite::<f32>(&result)?;
            } else {
                self.check_finite::<f64>(&result)?;
            }
        }
        let bytes =
            result.cast(own.dtype, Some(self.overflow.clone())).content.read_vec(0, self.len())?;
        let checksum = crc32fast::hash(&bytes);
        if *self.checksum.get_or_init(|| checksum.into()) != checksum {
            let name = quoted(&self.name);
            return Err(Error::invalid(format!(
                "the function gave other values for {name} when it was read again"
            ))
            .with_hint("seed any random numbers by the name, or save the result and open that"));
        }
        Ok(bytes)
    }

    fn check_finite<T: Real>(&self, result: &Tensor) -> Result<()> {
        for first in (0..result.elements()).step_by(BATCH) {
            let count = BATCH.min((result.elements() - first) as usize);
            let new = T::read(result, first, count)?;
            if !are_finite(&new) {
                let old = T::read(&self.input, first, count)?;
                self.overflow.check(|| any_lost(&old, &new))?;
            }
        }
        Ok(())
    }
}

impl Content for Mapped {
    fn len(&self) -> u64 {
        self.input.nbytes()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let bytes = self.cache.get(0, self.len(), || self.compute())?;
        buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
        let length = buffer.len() as u64;
        // Once it has been read through, it is seldom needed again.
        let before = self.served.fetch_add(length, Relaxed);
        if before < self.len() && before + length >= self.len() {
            self.cache.mark_spent();
        }
        Ok(())
    }

    // The whole is paid for once, however its reads are cut up.
    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.input.content.cost(offset, length)
    }

    fn visit_inputs(&self, _: u64, _: u64, visitor: &mut dyn Visitor) {
        visitor.visit_function();
        // The function reads its tensor by itself, so nothing is fetched ahead for it.
        if !visitor.wants_each_read() {
            self.input.content.visit_inputs(0, self.len(), visitor);
        }
    }
}

impl dyn Content + '_ {
    /// Whether reading it calls a user's function. One thread then reads it, in order, so that the
    /// function runs once for each tensor, and one result is in memory at a time.
    pub fn calls_a_function(&self) -> bool {
        struct Finder(bool);

        impl Visitor for Finder {
            fn visit(&mut self, _: Extent) {}

            fn visit_function(&mut self) {
                self.0 = true;
            }
        }

        let mut finder = Finder(false);
        self.visit_inputs(0, self.len(), &mut finder);
        finder.0
    }
}
