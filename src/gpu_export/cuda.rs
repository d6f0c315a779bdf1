//! CUDA, through the driver's own functions: contexts, memory and streams.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{self, CUresult};

use super::Backend;
use super::driver::Driver;
use crate::error::{Error, Kind, Result};
use crate::load::buffer::{Address, Memory};

/// A device's primary context: the one that torch, CuPy and JAX use too.
pub(crate) struct Context {
    driver: &'static Driver,
    index: u32,
    device: sys::CUdevice,
    handle: usize,
}

/// Calls a driver function that has an out-parameter, initially `value`, and returns what it wrote.
fn written<T>(mut value: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T, DriverError> {
    call(&raw mut value).result().map(|()| value)
}

fn failure(index: u32, action: &str, cause: DriverError) -> Error {
    let message = format!("cannot {action} on cuda:{index}: {:?}", cause.0);
    match cause.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::new(Kind::OutOfMemory, message).with_hint(
            "free some of that memory, or load less: fewer tensors, slices, or a narrower dtype",
        ),
        CUresult::CUDA_ERROR_NOT_INITIALIZED => Error::invalid(message)
            .with_hint("CUDA does not survive a fork: start worker processes by spawning"),
        CUresult::CUDA_ERROR_STUB_LIBRARY => Error::invalid(message).with_hint(
            "install the NVIDIA driver, and take the toolkit's `stubs` folder off LD_LIBRARY_PATH",
        ),
        _ => Error::invalid(message).with_hint("check the driver and the GPU with `nvidia-smi`"),
    }
}

impl Driver {
    fn count_devices(&self) -> Result<u32, DriverError> {
        // SAFETY: the driver may be started any number of times, and writes one integer.
        let count = unsafe {
            (self.cuInit)(0).result().and_then(|()| written(0, |to| (self.cuDeviceGetCount)(to)))
        };
        match count {
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
            count => Ok(count? as u32),
        }
    }

    fn device(&self, index: u32) -> Result<sys::CUdevice, DriverError> {
        // SAFETY: the driver checks the index, and writes one integer.
        written(0, |to| unsafe { (self.cuDeviceGet)(to, index as i32) })
    }

    /// Whether anything in this process has the device's primary context.
    fn is_in_use(&self, index: u32) -> Result<bool, DriverError> {
        let device = self.device(index)?;
        let mut flags = 0;
        // SAFETY: the driver has just given us the device, and writes two integers.
        let state = |to| unsafe { (self.cuDevicePrimaryCtxGetState)(device, &raw mut flags, to) };
        Ok(written(0, state)? != 0)
    }
}

impl Context {
    pub fn open(index: u32) -> Result<Arc<Self>> {
        let driver = Driver::load()?;
        let count = driver.count_devices().map_err(|cause| failure(index, "start CUDA", cause))?;
        if index >= count {
            return Err(Error::invalid(format!(
                "there is no device cuda:{index}: the driver sees {count}"
            ))
            .with_hint("check `nvidia-smi -L` and CUDA_VISIBLE_DEVICES"));
        }
        let open = || {
            let device = driver.device(index)?;
            // SAFETY: the driver has just given us the device.
            let retain = |to| unsafe { (driver.cuDevicePrimaryCtxRetain)(to, device) };
            let handle = written(null_mut(), retain)? as usize;
            Ok(Arc::new(Self { driver, index, device, handle }))
        };
        open().map_err(|cause| failure(index, "open a context", cause))
    }

    /// Calls the driver with this context current, then puts the thread's own back.
    fn call<T>(
        &self,
        action: &str,
        call: impl FnOnce(&Driver) -> Result<T, DriverError>,
    ) -> Result<T> {
        let driver = self.driver;
        // SAFETY: the context is retained for as long as `self`, and each push has its pop.
        let result = unsafe {
            (driver.cuCtxPushCurrent_v2)(self.handle as sys::CUcontext).result().and_then(|()| {
                let result = call(driver);
                (driver.cuCtxPopCurrent_v2)(&mut null_mut()).result().and(result)
            })
        };
        result.map_err(|cause| failure(self.index, action, cause))
    }

    /// Waits for the work that is queued on `stream`.
    ///
    /// # Safety
    /// `stream` is a live stream of this device, or 0.
    pub unsafe fn wait_for(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        let wait = |driver: &Driver| unsafe { (driver.cuStreamSynchronize)(stream as _).result() };
        // SAFETY: the driver writes one integer.
        let current = written(-1, |to| unsafe { (self.driver.cuCtxGetDevice)(to) });
        // Stream 0 is that of the caller's context, if it has one on this device.
        if current.is_ok_and(|device| device == self.device) {
            return wait(self.driver)
                .map_err(|cause| failure(self.index, "wait for a stream", cause));
        }
        self.call("wait for a stream", wait)
    }

    /// Waits for the work of every stream.
    pub fn wait_for_all(&self) -> Result<()> {
        // SAFETY: it needs only a current context.
        self.call("wait for queued work", |driver| unsafe { (driver.cuCtxSynchronize)().result() })
    }

    /// Frees memory once no queued work can be using it, which CUDA's own calls do not promise.
    /// Any device may be copying from pinned memory or from a peer's, so all in use are waited for.
    /// A context whose wait fails runs no more work.
    fn free(&self, free: impl FnOnce(&Driver) -> CUresult) {
        let devices = 0..self.driver.count_devices().unwrap_or(0);
        for other in devices.filter(|&index| index != self.index) {
            if self.driver.is_in_use(other).unwrap_or(false) {
                let _ = Self::open(other).and_then(|context| context.wait_for_all());
            }
        }
        let _ = self.wait_for_all();
        let _ = self.call("free", |driver| free(driver).result());
    }

    /// Copies device memory at `address` into `out`.
    ///
    /// # Safety
    /// `address` starts `out.len()` bytes of this device's memory.
    pub unsafe fn download(&self, address: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the copy ends before the call does.
        self.call("copy to the host", |driver| unsafe {
            (driver.cuMemcpyDtoH_v2)(out.as_mut_ptr().cast(), address, out.len()).result()
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this pairs with the retain, and all that was made in the context holds `self`.
        let _ = unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

impl Backend for Arc<Context> {
    fn allocate(&self, length: usize, pinned: bool) -> Result<Box<dyn Memory>> {
        if pinned {
            return Ok(Box::new(Pinned::new(self, length)?));
        }
        let action = format!("allocate {length} bytes of device memory");
        let address = self.call(&action, |driver| {
            // SAFETY: the memory is filled before anyone else is given it.
            written(0, |to| unsafe { (driver.cuMemAlloc_v2)(to, length) })
        })?;
        Ok(Box::new(OnDevice { context: self.clone(), address }))
    }
}

struct OnDevice {
    context: Arc<Context>,
    address: u64,
}

impl Memory for OnDevice {
    fn place(&self) -> Address {
        Address::Cuda { index: self.context.index, address: self.address }
    }

    unsafe fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller keeps the range within the allocation.
        unsafe { self.context.download(self.address + offset, out) }
    }
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed only here.
        self.context.free(|driver| unsafe { (driver.cuMemFree_v2)(self.address) });
    }
}

struct Pinned {
    context: Arc<Context>,
    address: usize,
}

impl Pinned {
    fn new(context: &Arc<Context>, length: usize) -> Result<Self> {
        let action = format!("allocate {length} bytes of pinned host memory");
        let address = context.call(&action, |driver| {
            // SAFETY: the call only writes the address.
            written(null_mut(), |to| unsafe {
                (driver.cuMemHostAlloc)(to, length, sys::CU_MEMHOSTALLOC_PORTABLE)
            })
        })?;
        // SAFETY: it was just allocated with that length. It is read into as a `&mut [u8]`, whose
        // bytes have to be initialised.
        unsafe { address.cast::<u8>().write_bytes(0, length) };
        Ok(Self { context: context.clone(), address: address as usize })
    }
}

impl Memory for Pinned {
    fn place(&self) -> Address {
        Address::Host(self.address)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is ours, and freed only here.
        self.context.free(|driver| unsafe { (driver.cuMemFreeHost)(self.address as *mut _) });
    }
}

/// A pinned staging buffer, with its own stream for copies to the device.
pub(super) struct Slot {
    memory: Pinned,
    length: usize,
    stream: usize,
}

impl Slot {
    pub fn new(context: &Arc<Context>, length: usize) -> Result<Self> {
        let memory = Pinned::new(context, length)?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let stream = context.call("create a stream", |driver| {
            // SAFETY: the driver writes one handle.
            written(null_mut(), |to| unsafe { (driver.cuStreamCreate)(to, flags) })
        })?;
        Ok(Self { memory, length, stream: stream as usize })
    }

    /// Waits until no copy is reading the buffer.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the slot.
        self.memory.context.call("copy to the device", |driver| unsafe {
            (driver.cuStreamSynchronize)(self.stream as _).result()
        })
    }

    /// Waits for pending copies, and returns the buffer for overwriting.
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
        self.memory.context.call("copy to the device", |driver| {
            runs.try_for_each(|(length, to)| {
                let start = from;
                from += length;
                // SAFETY: the caller vouches for both ends, and the buffer is neither rewritten
                // nor freed without a wait.
                unsafe {
                    (driver.cuMemcpyHtoDAsync_v2)(to, start as _, length, self.stream as _).result()
                }
            })
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: it is ours, and destroyed only here.
        let _ = self.memory.context.call("destroy a stream", |driver| unsafe {
            (driver.cuStreamDestroy_v2)(self.stream as _).result()
        });
    }
}
