//! CUDA, through cudarc's thin layer over the driver. Its safe layer would not do: it leaves a
//! context current on the caller's thread, and its pinned memory is write-combined.

use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};

use super::{Backend, Memory, Place};
use crate::error::{Error, Kind, Result};

/// A device's primary context: the one that torch, CuPy and JAX use too.
pub(crate) struct Context {
    index: u32,
    device: sys::CUdevice,
    handle: usize,
}

fn failure(index: u32, action: &str, cause: DriverError) -> Error {
    let message = format!("cannot {action} on cuda:{index}: {:?}", cause.0);
    match cause.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::new(Kind::OutOfMemory, message).with_hint(
            "free some of that memory, or load less: fewer tensors, slices, or a narrower dtype",
        ),
        CUresult::CUDA_ERROR_NOT_INITIALIZED => Error::invalid(message)
            .with_hint("CUDA does not survive a fork: start worker processes by spawning"),
        _ => Error::invalid(message).with_hint("check the driver and the GPU with `nvidia-smi`"),
    }
}

impl Context {
    pub fn open(index: u32) -> Result<Arc<Self>> {
        // SAFETY: this loads the system's driver library, as any CUDA program does. Without it,
        // every other call of cudarc would panic.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::invalid("there is no CUDA driver: libcuda.so was not found")
                .with_hint("install the NVIDIA driver, or start the container with `--gpus all`"));
        }
        let count = match result::init().and_then(|()| result::device::get_count()) {
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
            count => count.map_err(|cause| failure(index, "start CUDA", cause))?,
        };
        if i64::from(index) >= i64::from(count) {
            return Err(Error::invalid(format!(
                "there is no device cuda:{index}: the driver sees {count}"
            ))
            .with_hint("check `nvidia-smi -L` and CUDA_VISIBLE_DEVICES"));
        }
        let open = || {
            let device = result::device::get(index as i32)?;
            // SAFETY: the driver has just given us the device.
            let handle = unsafe { result::primary_ctx::retain(device) }? as usize;
            Ok(Arc::new(Self { index, device, handle }))
        };
        open().map_err(|cause| failure(index, "open a context", cause))
    }

    /// Calls the driver with this context current, then puts the thread's own back.
    fn call<T>(&self, action: &str, call: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        // SAFETY: the context is retained for as long as `self`, and each push has its pop.
        let result = unsafe {
            sys::cuCtxPushCurrent_v2(self.handle as sys::CUcontext).result().and_then(|()| {
                let result = call();
                sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()).result().and(result)
            })
        };
        result.map_err(|cause| failure(self.index, action, cause))
    }

    /// # Safety
    /// `stream` is a live stream of this device, or 0.
    pub unsafe fn wait_for(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and `device` outlives the call that sets it.
        let wait = || unsafe { result::stream::synchronize(stream as sys::CUstream) };
        let mut device = -1;
        // SAFETY: as above. Stream 0 is that of the caller's context, if it has one on this device.
        if unsafe { sys::cuCtxGetDevice(&raw mut device) }.result().is_ok() && device == self.device
        {
            return wait().map_err(|cause| failure(self.index, "wait for a stream", cause));
        }
        self.call("wait for a stream", wait)
    }

    /// Waits for the work of every stream.
    #[cfg(feature = "python")]
    pub fn wait_for_all(&self) -> Result<()> {
        self.call("wait for queued work", result::ctx::synchronize)
    }

    /// # Safety
    /// `address` starts `out.len()` bytes of this device's memory.
    pub unsafe fn download(&self, address: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the copy ends before the call does.
        self.call("copy to the host", || unsafe { result::memcpy_dtoh_sync(out, address) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this pairs with the retain, and all that was made in the context holds `self`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

impl Backend for Arc<Context> {
    fn allocate(&self, length: usize, pinned: bool) -> Result<Box<dyn Memory>> {
        if pinned {
            return Ok(Box::new(Pinned::new(self, length)?));
        }
        let action = format!("allocate {length} bytes of device memory");
        // SAFETY: the memory is filled before anyone else is given it.
        let address = self.call(&action, || unsafe { result::malloc_sync(length) })?;
        Ok(Box::new(OnDevice { context: self.clone(), address }))
    }
}

struct OnDevice {
    context: Arc<Context>,
    address: u64,
}

impl Memory for OnDevice {
    fn place(&self) -> Place {
        Place::Cuda { index: self.context.index, address: self.address }
    }

    unsafe fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller keeps the range within the allocation.
        unsafe { self.context.download(self.address + offset, out) }
    }
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed only here. The driver waits for work that still uses it.
        let _ = self.context.call("free", || unsafe { result::free_sync(self.address) });
    }
}

struct Pinned {
    context: Arc<Context>,
    address: usize,
}

impl Pinned {
    fn new(context: &Arc<Context>, length: usize) -> Result<Self> {
        let action = format!("allocate {length} bytes of pinned host memory");
        // SAFETY: the memory is filled before it is read.
        let allocate = || unsafe { result::malloc_host(length, sys::CU_MEMHOSTALLOC_PORTABLE) };
        Ok(Self { context: context.clone(), address: context.call(&action, allocate)? as usize })
    }
}

impl Memory for Pinned {
    fn place(&self) -> Place {
        Place::Host(self.address)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed only here.
        let _ = self.context.call("free", || unsafe { result::free_host(self.address as *mut _) });
    }
}

/// A pinned buffer, and a stream of its own on which it is copied out.
pub(super) struct Slot {
    memory: Pinned,
    length: usize,
    stream: usize,
}

impl Slot {
    pub fn new(context: &Arc<Context>, length: usize) -> Result<Self> {
        let memory = Pinned::new(context, length)?;
        let create = || result::stream::create(result::stream::StreamKind::NonBlocking);
        Ok(Self { memory, length, stream: context.call("create a stream", create)? as usize })
    }

    /// Waits until no copy is reading the buffer.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the slot.
        let wait = || unsafe { result::stream::synchronize(self.stream as sys::CUstream) };
        self.memory.context.call("copy to the device", wait)
    }

    /// The buffer, as soon as it may be overwritten.
    pub fn reclaim(&mut self) -> Result<&mut [u8]> {
        self.wait()?;
        // SAFETY: it has that length, `&mut self` keeps other code from it, and no copy is left.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.address as *mut u8, self.length) })
    }

    /// Starts copying consecutive runs of the buffer, each a length and where it goes.
    ///
    /// # Safety
    /// The runs fit the buffer, and their destinations stay valid until [`Slot::wait`].
    pub unsafe fn send(&self, mut runs: impl Iterator<Item = (usize, u64)>) -> Result<()> {
        let mut from = self.memory.address;
        self.memory.context.call("copy to the device", || {
            runs.try_for_each(|(length, to)| {
                let start = from;
                from += length;
                // SAFETY: the caller vouches for both ends, and the buffer is neither rewritten
                // nor freed without a wait.
                unsafe {
                    let bytes = std::slice::from_raw_parts(start as *const u8, length);
                    result::memcpy_htod_async(to, bytes, self.stream as sys::CUstream)
                }
            })
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: it is ours, and destroyed only here.
        let destroy = || unsafe { result::stream::destroy(self.stream as sys::CUstream) };
        let _ = self.memory.context.call("destroy a stream", destroy);
    }
}
