//! `safetfs._native`: convert, call, map the error. The package in `python/` is the interface.

mod call;
mod comparing;
mod dlpack;
mod editing;
mod exclusive;
mod executor;
mod foreign;
mod function;
mod lazy;
mod permit;
mod pickling;
mod planned;
mod saving;
mod source;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        comparing::diff,
        editing::{accept_commit, edit, save},
        lazy::Lazy,
        permit::LoadPermit,
        pickling::{replay_plan, save_plan},
        saving::{Writer, serialize, serialize_file},
        source::Source,
        tensor::{Exporter, Tensor, read},
    };

    #[cfg(feature = "remote")]
    #[pymodule_export]
    use super::executor::do_task;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    #[expect(clippy::unnecessary_wraps, reason = "PyO3's signature for this function")]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        super::call::import_errors(module.py());
        Ok(())
    }

    #[pyo3::pyfunction]
    fn run_command_line(py: pyo3::Python<'_>, words: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| crate::cli::run(words))
    }

    /// Formats a size in bytes, such as "548.1 MB".
    #[pyo3::pyfunction]
    fn in_units(bytes: u64) -> String {
        crate::text::in_units(bytes)
    }

    /// The header's name for a dtype, however it is spelt.
    #[pyo3::pyfunction]
    fn dtype_name(spelling: &str) -> pyo3::PyResult<&'static str> {
        Ok(super::call::dtype(spelling)?.name())
    }

    /// The frameworks' names for the dtypes, by the header's.
    #[pyo3::pyfunction]
    fn dtype_aliases() -> Vec<(&'static str, &'static str)> {
        crate::Dtype::ALL.iter().map(|dtype| (dtype.name(), dtype.alias())).collect()
    }
}
