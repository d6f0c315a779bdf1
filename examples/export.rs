//! Loads a checkpoint onto a GPU: `cargo run --example export -- SOURCE cuda:0`

use safetfs::gpu_export::Exporter;
use safetfs::{Checkpoint, Result, Tensor};

fn export(source: &str, device: &str) -> Result<()> {
    let checkpoint = Checkpoint::open(source)?;
    let tensors: Vec<Tensor> = checkpoint.tensors().map(|(_, tensor)| tensor.clone()).collect();
    let mut exporter = Exporter::new(device.parse()?)?.with_host_memory(64 << 20);
    let buffers = exporter.to_device(&tensors, |_done, _total| true)?;
    for ((name, tensor), buffer) in checkpoint.tensors().zip(&buffers) {
        println!("{name}: {} {:?} at {:#x}", tensor.dtype(), tensor.shape(), buffer.handle());
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let words: Vec<String> = std::env::args().collect();
    let [_, source, device] = &words[..] else {
        eprintln!("usage: export SOURCE DEVICE");
        return 2.into();
    };
    let result = export(source, device);
    result.as_ref().inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}
