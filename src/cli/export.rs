use std::path::PathBuf;
use std::time::Instant;

use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::{Exit, SUCCESS, output};
use crate::error::{Error, Result};
use crate::format::size::parse_size;
use crate::gpu_export::{Buffer, Device, Exporter};
use crate::progress::Bar;
use crate::tensor::Tensor;
use crate::text::{counted, in_units, quoted};

/// Load a checkpoint onto a GPU and report the throughput; the buffers end with the command
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A checkpoint or a mount
    source: PathBuf,
    /// Files or folders of its tree, such as `slices/NAME/0:4` [default: tensors]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// cuda:N or mps
    #[arg(long)]
    device: Device,
    /// Stop in pinned host memory
    #[arg(long)]
    pinned: bool,
    /// The most pinned memory that copies pass through
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "256MiB")]
    host_memory: u64,
    /// Read every buffer back and compare it with the source
    #[arg(long)]
    verify: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let tree = self.edits.tree(&self.source, &self.opening)?;
        let paths = if self.paths.is_empty() { vec!["tensors".into()] } else { self.paths };
        let found = paths.iter().map(|path| tree.tensors_at(path)).collect::<Result<Vec<_>>>()?;
        let (names, tensors): (Vec<_>, Vec<_>) =
            found.into_iter().flatten().map(|(name, tensor)| (name, tensor.decoded())).unzip();
        let nbytes: u64 = tensors.iter().map(Tensor::nbytes).sum();

        let mut bar = Bar::new("exporting").catching_signals();
        let mut exporter = Exporter::new(self.device)?.with_host_memory(self.host_memory);
        let started = Instant::now();
        let buffers =
            exporter.load(&tensors, self.pinned, &mut |done, total| bar.update(done, total))?;
        let seconds = started.elapsed().as_secs_f64();
        let mut done = 0;
        for ((name, tensor), buffer) in
            names.iter().zip(&tensors).zip(&buffers).filter(|_| self.verify)
        {
            verify(name, tensor, buffer, |length| {
                done += length;
                bar.update(done, nbytes)
            })?;
        }
        drop(bar);

        if self.json {
            output::print_json(&serde_json::json!({
                "device": self.device.to_string(),
                "pinned": self.pinned,
                "tensors": tensors.len(),
                "nbytes": nbytes,
                "seconds": seconds,
                "verified": self.verify,
            }))?;
        } else {
            let count = counted(tensors.len(), "tensor");
            let size = in_units(nbytes);
            let rate = in_units((nbytes as f64 / seconds) as u64);
            let place =
                if self.pinned { "pinned memory".to_owned() } else { self.device.to_string() };
            let verified = if self.verify { "; verified" } else { "" };
            output::print(|out| {
                writeln!(out, "{count}, {size} to {place} in {seconds:.3} s: {rate}/s{verified}")
            })?;
        }
        Ok(SUCCESS)
    }
}

fn verify(
    name: &str,
    tensor: &Tensor,
    buffer: &Buffer,
    mut advance: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let mut offset = 0;
    let mut found = Vec::new();
    tensor.content.stream(|expected| {
        found.resize(expected.len(), 0);
        buffer.read_at(offset, &mut found)?;
        if found != expected {
            let at = offset + found.iter().zip(expected).take_while(|(a, b)| a == b).count() as u64;
            return Err(Error::invalid(format!(
                "{} differs from its source at byte {at}",
                quoted(name)
            ))
            .with_hint("suspect the GPU or its driver, and please report it"));
        }
        offset += expected.len() as u64;
        advance(expected.len() as u64)
    })
}
