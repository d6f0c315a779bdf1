//! Metal. A shared-storage buffer is ordinary memory to the processor, so `pread` fills it.

use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLBuffer, MTLCreateSystemDefaultDevice, MTLDevice, MTLResourceOptions};

use super::Backend;
use crate::error::{Error, Kind, Result};
use crate::load::buffer::{Address, Memory};

// Without CoreGraphics, a program that has no window is told that there is no device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

pub(super) struct Gpu(Retained<ProtocolObject<dyn MTLDevice>>);

impl Gpu {
    pub fn open() -> Result<Self> {
        MTLCreateSystemDefaultDevice().map(Self).ok_or_else(|| {
            Error::invalid("there is no Metal device")
                .with_hint("a virtual machine may have none: load on the CPU")
        })
    }
}

impl Backend for Gpu {
    fn allocate(&self, length: usize, _pinned: bool) -> Result<Box<dyn Memory>> {
        let buffer = (length <= self.0.maxBufferLength()).then(|| {
            self.0.newBufferWithLength_options(length, MTLResourceOptions::StorageModeShared)
        });
        let buffer = buffer.flatten().ok_or_else(|| {
            Error::new(
                Kind::OutOfMemory,
                format!("cannot allocate a Metal buffer of {length} bytes"),
            )
            .with_hint("free some memory, or load slices or a narrower dtype")
        })?;
        Ok(Box::new(SharedBuffer(buffer)))
    }
}

struct SharedBuffer(Retained<ProtocolObject<dyn MTLBuffer>>);

// SAFETY: we only ask for its address and release it, which Metal allows from any thread.
unsafe impl Send for SharedBuffer {}
// SAFETY: as above.
unsafe impl Sync for SharedBuffer {}

impl Memory for SharedBuffer {
    fn place(&self) -> Address {
        Address::Metal {
            object: Retained::as_ptr(&self.0) as usize,
            contents: self.0.contents().as_ptr() as usize,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::format::dtype::{Dtype, Spec};
    use crate::gpu_export::{Device, Exporter};
    use crate::tensor::{Tensor, content};

    fn bytes(data: &[u8]) -> Tensor {
        Tensor { spec: Spec::new(Dtype::U8, [data.len() as u64]), content: content::bytes(data) }
    }

    #[test]
    fn buffers_hold_tensors_and_slices() {
        let data: Vec<u8> = (0..251).cycle().take(20_000_000).collect();
        let tensors = [bytes(&data), bytes(&data).slice("::-1").unwrap(), bytes(&[])];
        let buffers =
            Exporter::new(Device::Metal).unwrap().to_device(&tensors, |_, _| true).unwrap();
        let reversed: Vec<_> = data.iter().rev().copied().collect();
        for (buffer, expected) in buffers.iter().zip([data, reversed, Vec::new()]) {
            let mut found = vec![0; buffer.nbytes() as usize];
            buffer.read_at(0, &mut found).unwrap();
            assert!(found == expected);
        }
    }

    #[test]
    fn a_buffer_too_large_is_an_error() {
        use super::Backend;
        let error = super::Gpu::open().unwrap().allocate(1 << 60, false).err().unwrap();
        assert!(error.to_string().contains("cannot allocate"));
    }
}
