//! Memory that holds a tensor's bytes, wherever it is.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::tensor::content::{Content, MEMORY_REQUEST, Visitor};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Address {
    Host(usize),
    Cuda {
        #[cfg_attr(not(feature = "python"), expect(dead_code))]
        index: u32,
        address: u64,
    },
    #[cfg_attr(not(target_os = "macos"), expect(dead_code))]
    Metal {
        object: usize,
        contents: usize,
    },
}

/// A host or device allocation that is freed on drop.
pub(crate) trait Memory: Send + Sync {
    fn place(&self) -> Address;

    /// Copies the bytes from `offset` on into `out`.
    ///
    /// # Safety
    /// The range is within the allocation.
    unsafe fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (Address::Host(address) | Address::Metal { contents: address, .. }) = self.place()
        else {
            return Err(Error::invalid("the processor cannot read this device's memory"));
        };
        // SAFETY: the caller keeps the range within the allocation, which `self` keeps alive.
        unsafe { out.as_mut_ptr().copy_from((address + offset as usize) as *const u8, out.len()) };
        Ok(())
    }
}

/// A tensor's bytes in device or pinned memory, which is freed when the last clone is dropped.
#[derive(Clone)]
pub struct Buffer {
    pub(crate) memory: Arc<dyn Memory>,
    nbytes: u64,
}

impl Buffer {
    /// Wraps `memory` that holds `nbytes` bytes.
    ///
    /// # Safety
    /// For as long as `memory` lives, `nbytes` can be read from its place.
    pub(crate) unsafe fn new(memory: Arc<dyn Memory>, nbytes: u64) -> Self {
        Self { memory, nbytes }
    }

    /// The tensor's length in bytes.
    #[must_use]
    pub fn nbytes(&self) -> u64 {
        self.nbytes
    }

    /// The native handle: a `CUdeviceptr`, the address of pinned memory, or an `id<MTLBuffer>`.
    #[must_use]
    pub fn handle(&self) -> u64 {
        match self.memory.place() {
            Address::Host(address) | Address::Metal { object: address, .. } => address as u64,
            Address::Cuda { address, .. } => address,
        }
    }

    /// Copies its bytes from `offset` on back into `out`.
    ///
    /// # Errors
    /// If the range ends past [`Buffer::nbytes`], or the device fails.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        (self as &dyn Content).check_range(offset, out.len())?;
        // SAFETY: the range is within `nbytes`, for which the caller of `new` has vouched.
        if out.is_empty() { Ok(()) } else { unsafe { self.memory.read(offset, out) } }
    }
}

impl Content for Buffer {
    fn len(&self) -> u64 {
        self.nbytes
    }

    fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn Visitor) {}

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        Self::read_at(self, offset, buffer)
    }

    fn cost(&self, _: u64, length: u64) -> u64 {
        // A copy from a device takes some microseconds to start.
        let is_on_device = matches!(self.memory.place(), Address::Cuda { .. });
        length + if is_on_device { 64 << 10 } else { MEMORY_REQUEST }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} bytes, {:x?})", self.nbytes, self.memory.place())
    }
}
