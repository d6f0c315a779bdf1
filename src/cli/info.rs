use std::path::PathBuf;

use serde_json::json;

use super::{Exit, SUCCESS, output};
use crate::checkpoint::Tensor;
use crate::error::{Result, counted, printable};

/// Show totals, metadata and a table of the tensors
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let checkpoint = super::open(&self.sources)?;
        let parameters: u64 = checkpoint.tensors.values().map(Tensor::elements).sum();
        let files = &checkpoint.origin.files;
        if self.json {
            let tensors = checkpoint.tensors().map(|(name, tensor)| {
                let (dtype, shape, nbytes) = (tensor.dtype(), tensor.shape(), tensor.nbytes());
                (name.to_owned(), json!({"dtype": dtype, "shape": shape, "nbytes": nbytes}))
            });
            output::print_json(&json!({
                "files": files.iter().map(|file| file.path.to_string_lossy()).collect::<Vec<_>>(),
                "parameters": parameters,
                "nbytes": checkpoint.nbytes(),
                "metadata": checkpoint.metadata.clone().unwrap_or_default(),
                "tensors": tensors.collect::<serde_json::Map<_, _>>(),
            }))?;
            return Ok(SUCCESS);
        }
        let mut rows = vec![["name", "dtype", "shape", "size"].map(str::to_owned)];
        rows.extend(checkpoint.tensors().map(|(name, tensor)| {
            let shape = format!("{:?}", tensor.shape());
            [printable(name), tensor.dtype().to_string(), shape, output::size(tensor.nbytes())]
        }));
        output::print(|out| {
            let (tensors, files) = (checkpoint.tensors.len(), counted(files.len(), "file"));
            let (parameters, size) =
                (output::grouped(parameters), output::size(checkpoint.nbytes()));
            writeln!(
                out,
                "{}, {parameters} parameters, {size} in {files}",
                counted(tensors, "tensor")
            )?;
            for (key, value) in checkpoint.metadata() {
                writeln!(out, "{}: {}", printable(key), printable(value))?;
            }
            writeln!(out)?;
            output::table(out, &rows, 1)
        })?;
        Ok(SUCCESS)
    }
}
