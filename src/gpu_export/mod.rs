//! Tensors, slices and whole checkpoints into accelerator memory, with no extra host copy.
//!
//! One build runs everywhere. The CUDA driver is looked for when a device is first asked for, and
//! its absence is an ordinary error.
//!
//! ```no_run
//! use safetfs::gpu_export::{Device, Exporter};
//!
//! let checkpoint = safetfs::Checkpoint::open("model.safetensors")?;
//! let tensors: Vec<_> = checkpoint.tensors().map(|(_, tensor)| tensor.clone()).collect();
//! let mut exporter = Exporter::new(Device::Cuda(0))?;
//! for buffer in exporter.to_device(&tensors, |_done, _total| true)? {
//!     println!("{} bytes at {:#x}", buffer.nbytes(), buffer.handle());
//! }
//! # Ok::<(), safetfs::Error>(())
//! ```

pub(crate) mod cuda;
mod driver;
#[cfg(target_os = "macos")]
mod metal;
mod ring;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use self::ring::Ring;
use crate::error::{Error, Result};
pub use crate::load::buffer::Buffer;
use crate::load::buffer::{Address, Memory};
use crate::load::fill;
use crate::tensor::Tensor;
use crate::tensor::content::Progress;
use crate::text::quoted;

/// An accelerator. It prints as `cuda:N` or `mps`, and also parses from torch's other spellings:
/// `cuda`, `N` and `mps:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// An NVIDIA GPU, by the driver's index.
    Cuda(u32),
    /// The Mac's GPU.
    Metal,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cuda" => Some(Self::Cuda(0)),
            "mps" | "mps:0" => Some(Self::Metal),
            _ => text.strip_prefix("cuda:").unwrap_or(text).parse().ok().map(Self::Cuda),
        }
        .ok_or_else(|| {
            Error::usage(format!("{} is not a device such as cuda:0 or mps", quoted(text)))
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(index) => write!(formatter, "cuda:{index}"),
            Self::Metal => formatter.write_str("mps"),
        }
    }
}

/// An accelerator's memory allocator.
trait Backend: Send + Sync {
    /// Allocates `length` bytes of device memory, or of pinned host memory. `length` must not be 0.
    fn allocate(&self, length: usize, pinned: bool) -> Result<Box<dyn Memory>>;
}

/// Loads tensors onto one device. It keeps its pinned staging buffers from call to call.
///
/// Every call returns with its copies complete, whether it succeeds or fails, and leaves the
/// calling thread's CUDA context as it was. Each takes a function that is told the bytes done and
/// the total, on the calling thread, and cancels the call by returning false.
pub struct Exporter {
    backend: Box<dyn Backend>,
    /// The staging buffers. `None` for Metal, where the CPU writes device memory directly.
    ring: Option<Ring>,
}

fn cancellable(mut go_on: impl FnMut(u64, u64) -> bool) -> impl FnMut(u64, u64) -> Result<()> {
    move |done, total| if go_on(done, total) { Ok(()) } else { Err(Error::interrupted()) }
}

impl Exporter {
    /// Opens `device` for export.
    ///
    /// # Errors
    /// If there is no driver, or no such device.
    pub fn new(device: Device) -> Result<Self> {
        match device {
            Device::Cuda(index) => {
                let context = cuda::Context::open(index)?;
                Ok(Self { backend: Box::new(context.clone()), ring: Some(Ring::new(context)) })
            }
            #[cfg(target_os = "macos")]
            Device::Metal => Ok(Self { backend: Box::new(metal::Gpu::open()?), ring: None }),
            #[cfg(not(target_os = "macos"))]
            Device::Metal => Err(Error::invalid("the device mps exists only on macOS")
                .with_hint("use cuda:N for an NVIDIA GPU")),
        }
    }

    /// Bounds the pinned memory that copies pass through: 256 MiB unless set, and at least 8 KiB.
    #[must_use]
    pub fn with_host_memory(mut self, bytes: u64) -> Self {
        self.ring = self.ring.map(|ring| ring.with_budget(bytes));
        self
    }

    /// A new buffer on the device for each tensor.
    ///
    /// # Errors
    /// If memory runs out, a read or a copy fails, or it is cancelled. Nothing stays allocated.
    pub fn to_device(
        &mut self,
        tensors: &[Tensor],
        go_on: impl FnMut(u64, u64) -> bool,
    ) -> Result<Vec<Buffer>> {
        self.load(tensors, false, &mut cancellable(go_on))
    }

    /// A new buffer of pinned host memory for each tensor, read into directly. With Metal, where
    /// host and device share memory, this is [`Exporter::to_device`].
    ///
    /// # Errors
    /// As [`Exporter::to_device`].
    pub fn to_pinned(
        &mut self,
        tensors: &[Tensor],
        go_on: impl FnMut(u64, u64) -> bool,
    ) -> Result<Vec<Buffer>> {
        self.load(tensors, true, &mut cancellable(go_on))
    }

    /// Copies each tensor to the CUDA device address beside it, once the work already queued on
    /// `stream` (a `CUstream`; 0 is the default one) has finished.
    ///
    /// # Safety
    /// Each address starts [`Tensor::nbytes`] bytes of this device's memory, which nothing else
    /// uses during the call, and `stream` is a live stream of this device.
    ///
    /// # Errors
    /// As [`Exporter::to_device`], and for a device that is not CUDA.
    pub unsafe fn to_addresses(
        &mut self,
        jobs: &[(Tensor, u64)],
        stream: usize,
        go_on: impl FnMut(u64, u64) -> bool,
    ) -> Result<()> {
        let ring =
            self.ring.as_mut().ok_or_else(|| Error::invalid("only CUDA has device addresses"))?;
        let jobs: Vec<_> =
            jobs.iter().map(|(tensor, address)| (&tensor.content, *address)).collect();
        // SAFETY: the caller vouches for the stream and the addresses.
        unsafe {
            ring.context.wait_for(stream)?;
            ring.upload(&jobs, &mut cancellable(go_on))
        }
    }

    pub(crate) fn load(
        &mut self,
        tensors: &[Tensor],
        pinned: bool,
        progress: Progress<'_>,
    ) -> Result<Vec<Buffer>> {
        let mut buffers = Vec::new();
        let mut direct = Vec::new();
        let mut staged = Vec::new();
        for tensor in tensors {
            let memory = self.backend.allocate(tensor.nbytes().max(1) as usize, pinned)?;
            match memory.place() {
                Address::Host(address) | Address::Metal { contents: address, .. } => {
                    direct.push((&tensor.content, address));
                }
                Address::Cuda { address, .. } => staged.push((&tensor.content, address)),
            }
            // SAFETY: it was just allocated with that size.
            buffers.push(unsafe { Buffer::new(Arc::from(memory), tensor.nbytes()) });
        }
        // SAFETY: every address is that of a new buffer of the right size, which only we have.
        unsafe {
            fill::read(&direct, progress)?;
            self.ring.iter_mut().try_for_each(|ring| ring.upload(&staged, progress))?;
        }
        Ok(buffers)
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Exporter").finish_non_exhaustive()
    }
}
