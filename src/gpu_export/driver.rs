//! Loading the CUDA driver and its functions at run time.
//!
//! Only cudarc's types are used. Its loader tries `libcuda.so` first, which can be the toolkit's
//! stub. Once loaded, the stub would also be found as `libcuda.so.1`, and so break torch.

use std::ffi::{CStr, c_int, c_uint, c_void};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUresult, CUstream};
use once_cell::race::OnceBox;

use crate::error::{Error, Result};

/// The library names to try. The driver installs the first, and the CUDA runtime loads that one.
const NAMES: [&CStr; 2] = [c"libcuda.so.1", c"libcuda.so"];

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[expect(non_snake_case, reason = "the driver's own names")]
        pub(super) struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> CUresult,)*
        }

        impl Driver {
            fn of(library: *mut c_void) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the address is not null, and `cuda.h` gives it this signature.
                    $name: unsafe {
                        std::mem::transmute::<
                            *mut c_void,
                            unsafe extern "C" fn($($argument),*) -> CUresult,
                        >(symbol(library, stringify!($name))?)
                    },
                )*})
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxSynchronize();
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr, usize);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
    cuStreamDestroy_v2(CUstream);
}

fn symbol(library: *mut c_void, name: &str) -> Result<*mut c_void> {
    // SAFETY: the library is never closed, and the name ends with a NUL.
    let address = unsafe { libc::dlsym(library, format!("{name}\0").as_ptr().cast()) };
    if address.is_null() {
        return Err(Error::invalid(format!("the CUDA driver has no function {name}"))
            .with_hint("install an NVIDIA driver for CUDA 12 or later"));
    }
    Ok(address)
}

impl Driver {
    pub fn load() -> Result<&'static Self> {
        static LOADED: OnceBox<Driver> = OnceBox::new();
        if let Some(driver) = LOADED.get() {
            return Ok(driver);
        }
        // SAFETY: this loads the system's driver library, as any CUDA program does.
        let open = |name: &CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) };
        let library = NAMES.into_iter().map(open).find(|library| !library.is_null());
        let driver = Self::of(library.ok_or_else(|| {
            Error::invalid("there is no CUDA driver: libcuda.so.1 was not found")
                .with_hint("install the NVIDIA driver, or start the container with `--gpus all`")
        })?)?;
        Ok(LOADED.get_or_init(|| Box::new(driver)))
    }
}
